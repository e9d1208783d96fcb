"""The folder `format-2` is `Varied()` after 3 of 6 steps. It stays as it is for good."""

import json
import shutil
from collections import deque
from pathlib import Path

import pytest
import torch
from torch import nn

from elastic import load_weights
from tests.support.faults import events
from tests.support.tasks import Regression

FOLDER = Path(__file__).parent / "format-2"
TRAIN = {"steps": 6, "global_batch_size": 16, "micro_batch_size": 4, "eval_every_steps": 3}


class Doubling(torch.optim.Optimizer):
    """A wrapper with an attribute, transposed state, and other weights for evaluation."""

    def __init__(self, parameters):
        self.inner = torch.optim.SGD(parameters, 0.02, momentum=0.9)
        super().__init__(self.inner.param_groups, {})
        self.norms = deque(maxlen=2)
        self.factor = 1.0

    def step(self):
        weight = self.param_groups[0]["params"][0]
        mean = self.state[weight].setdefault("mean", torch.zeros_like(weight).T)
        assert not mean.is_contiguous()
        self.norms.append(mean.lerp_(weight.grad.T, 0.5).norm().item())
        weight.grad.mul_(sum(self.norms))
        self.inner.step()

    def eval(self):
        self._switch(2.0)

    def train(self):
        self._switch(1.0)

    def _switch(self, factor):
        self.param_groups[0]["params"][0].data.mul_(factor / self.factor)
        self.factor = factor


class Varied(Regression):
    """It has some of all that format 2 added."""

    def model(self):
        model = nn.Sequential(nn.Linear(8, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
        model.register_buffer("phase", torch.tensor(1j, dtype=torch.complex128))
        return model

    def optimizer(self, model):
        return Doubling(model.parameters())

    def after_update(self, model):
        model.phase.mul_(0.5j)
        if self.progress.step == 2:
            model[1].eval()


def test_a_run_folder_of_format_2_resumes(fit, tmp_path):
    (manifest,) = FOLDER.glob("checkpoints/*/manifest.json")
    assert json.loads(manifest.read_text())["format"] == 2
    assert load_weights(FOLDER)["phase"] == 0.125
    shutil.copytree(FOLDER, tmp_path / "run")
    resumed, fresh = fit(Varied(), run={"name": "run"}, train=TRAIN), fit(Varied(), train=TRAIN)
    assert events(resumed, "resume")[0].step == 3
    torch.testing.assert_close(resumed.state_dict(), fresh.state_dict())
    assert resumed.history["loss"].to_pylist() == pytest.approx(fresh.history["loss"].to_pylist())
