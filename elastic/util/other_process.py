"""Calling a function under another hash seed, which takes a new Python process."""

import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle

from elastic.errors import ElasticError, TaskError
from elastic.util.hash_seed import VARIABLE


def call_under_hash_seed(seed: int, pickled_call: bytes) -> Any:
    """The call's result. What it raises comes back as an `ElasticError`."""
    variables = {VARIABLE: str(seed), "PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder, "answer")
        command = [sys.executable, "-m", __name__, str(answer)]
        done = subprocess.run(command, input=pickled_call, env=os.environ | variables, check=False)
        if done.returncode:
            raise ElasticError(
                f"The process that builds the run's model again ended with status "
                f"{done.returncode}. If it has printed no cause, memory may have run out."
            )
        with answer.open("rb") as file:
            return unwrapped(pickle.load(file))


def unwrapped(outcome: Any) -> Any:
    if isinstance(outcome, ElasticError):
        raise outcome
    return outcome


def outcome_of(call: Callable[[], Any]) -> Any:
    """Its result or its error, to be sent to the calling process."""
    try:
        return call()
    except ElasticError as error:
        return error
    except Exception as error:  # the user's own may not survive pickling
        traceback.print_exc()
        return TaskError(f"The Task raised {type(error).__name__}: {error}")


if __name__ == "__main__":
    with open(sys.argv[1], "wb") as answer_file:
        cloudpickle.dump(outcome_of(lambda: pickle.load(sys.stdin.buffer)()), answer_file)
