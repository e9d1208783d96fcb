"""The folder `format-2` is `Regression()` after 3 of 6 steps. It stays as it is for good."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.faults import events
from tests.support.tasks import Regression

FOLDER = Path(__file__).parent / "format-2"
TRAIN = {"steps": 6, "global_batch_size": 16, "micro_batch_size": 4, "eval_every_steps": 3}


def test_a_run_folder_of_format_2_resumes(fit, tmp_path):
    assert json.loads((FOLDER / "run.json").read_text())["format"] == 2
    shutil.copytree(FOLDER, tmp_path / "run")
    resumed = fit(Regression(), run={"name": "run"}, train=TRAIN)
    fresh = fit(Regression(), train=TRAIN)
    assert [event.step for event in events(resumed, "resume")] == [3]
    torch.testing.assert_close(resumed.state_dict(), fresh.state_dict())
    for column in ("loss", "eval_loss"):
        expected = pytest.approx(fresh.history[column].to_pylist())
        assert resumed.history[column].to_pylist() == expected
