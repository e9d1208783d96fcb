"""Calling a function under another hash seed, which takes a new Python process."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from elastic.errors import ElasticError
from elastic.util.hash_seed import VARIABLE


def call_under_hash_seed(seed: int, pickled_call: bytes, title: str) -> None:
    """Raises the call's `ElasticError`. Any other failure shows its traceback on stderr."""
    variables = {VARIABLE: str(seed), "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as folder:
        raised = Path(folder, "error")
        command = [sys.executable, "-m", __name__, str(raised)]
        done = subprocess.run(command, input=pickled_call, env=os.environ | variables, check=False)
        if raised.exists():
            raise pickle.loads(raised.read_bytes())
    if done.returncode:
        raise ElasticError(
            f"{title} failed: its process ended with status {done.returncode}. See what it has "
            "printed, or without a traceback, whether memory ran out."
        )


if __name__ == "__main__":
    try:
        pickle.load(sys.stdin.buffer)()
    except ElasticError as error:
        Path(sys.argv[1]).write_bytes(pickle.dumps(error))
