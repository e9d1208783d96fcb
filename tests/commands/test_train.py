import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

from elastic.rundir.history import read_history
from elastic.rundir.storage import Folder

CONFIG = Path(__file__).parents[2] / "conf/text_gpt.yaml"
# Not `python -m`, which would put the current folder on the path by itself.
ELASTIC = [sys.executable, "-P", "-c", "import sys, elastic.cli; sys.exit(elastic.cli.main())"]


def elastic(*arguments, cwd, **environment):
    options = {"capture_output": True, "text": True, "timeout": 280}
    done = subprocess.run([*ELASTIC, *arguments], cwd=cwd, env=os.environ | environment, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def test_a_task_in_the_current_folder_trains_from_a_config(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from elastic.recipes import TextGPT\nclass Mine(TextGPT): ..."
    )
    overrides = ["task._target_=mine.Mine", f"task.path={argparse.__file__}", "train.steps=3"]
    overrides += ["scaling.max_workers=1", "run.name=first"]
    output = elastic("train", CONFIG, *overrides, cwd=tmp_path).stdout
    assert re.search(r"^step 3/3  loss \S+ .*eval_loss", output, re.M)
    assert "\x1b" not in output
    assert Path(output.splitlines()[-1].removeprefix("Report: ")).exists()
    assert len(read_history(Folder.at(tmp_path / "runs/first"))) == 3


def test_the_demo_goes_down_to_one_worker_and_ends_with_equal_weights(tmp_path):
    # Nothing listens at this address, so the demo passes only on a Ray of its own.
    places = {"RAY_ADDRESS": "127.0.0.1:1", "TMPDIR": str(tmp_path), "RAY_TMPDIR": str(tmp_path)}
    done = elastic("demo", "--cpu", cwd=tmp_path, **places)
    first, second = re.findall(r"\b[0-9a-f]{64}\b", done.stdout)
    assert first == second
    assert re.search(r"Ran on: +the CPU\n", done.stdout)
    assert done.stdout.count("kill -9") == done.stdout.count(" died") >= 2
    assert "The run ended before" not in done.stdout
    assert re.search(r"Stalls: +\d.*\nSteps lost: +0\n", done.stdout)
    assert done.stderr == ""
    assert list(tmp_path.iterdir()) == []
