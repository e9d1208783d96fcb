import os
import re
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_the_demo_goes_down_to_one_worker_and_ends_with_equal_weights(tmp_path):
    # Nothing listens at this address, so the demo passes only on a Ray of its own.
    places = {"RAY_ADDRESS": "127.0.0.1:1", "TMPDIR": str(tmp_path), "RAY_TMPDIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-m", "elastic", "demo", "--cpu"],
        cwd=tmp_path,
        env=os.environ | places,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    first, second = re.findall(r"\b[0-9a-f]{64}\b", done.stdout)
    assert first == second
    assert re.search(r"Ran on: +the CPU\n", done.stdout)
    assert done.stdout.count("kill -9") == done.stdout.count(" died") >= 2
    assert "The run ended before" not in done.stdout
    assert re.search(r"Stalls: +\d.*\nSteps lost: +0\n", done.stdout)
    assert done.stderr == ""
    assert list(tmp_path.iterdir()) == []
