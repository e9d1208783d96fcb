"""`elastic.testing.check` and `elastic check`."""

import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import elastic
from elastic import TaskError
from elastic.cli import main
from elastic.testing import check
from tests.support import hiding as h
from tests.support.tasks import Noisy, Regression, table

CONFIG = {"train": {"steps": 100, "global_batch_size": 16, "micro_batch_size": 4}}


@pytest.mark.parametrize("named", h.HIDING)
def test_hidden_state_is_an_error_that_names_it_alone(named):
    with pytest.raises(TaskError) as raised:
        check(h.HIDING[named], CONFIG)

    assert named in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("task", [*h.HARMLESS.values(), h.Logging(), Noisy()])
def test_a_sound_task_passes_and_is_left_as_it_was(task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = dict(vars(task)), torch.get_rng_state().tolist()

    assert elastic.testing.check(task, CONFIG) is None

    assert (vars(task), torch.get_rng_state().tolist()) == before
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("steps", [1, 2])
def test_a_run_shorter_than_the_check_passes(steps):
    assert check(Regression(), {"train": CONFIG["train"] | {"steps": steps}}) is None


class Forgetful(torch.optim.lr_scheduler.StepLR):
    def load_state_dict(self, state):
        pass


class Forgets(Regression):
    def scheduler(self, optimizer):
        return Forgetful(optimizer, 2)


class UnseededData(Regression):
    def dataset(self):
        generator = torch.Generator()
        generator.seed()
        x = torch.randn(50, 8, generator=generator)
        return torch.utils.data.TensorDataset(x, x[:, :1])


class Widening(Regression):
    builds = iter(range(8, 100))

    def model(self):
        width = next(Widening.builds)
        return nn.Sequential(nn.Linear(8, width), nn.Linear(width, 1))


@pytest.mark.parametrize(
    ("task", "named"),
    [
        (h.Around(layer=h.ActNorm), "changed the parameter 1.shift"),
        (h.Accuracy(), "(in MulticlassAccuracy)"),
        (Forgets(), "load_state_dict()"),
        (UnseededData(), "dataset() gives other samples"),
        (Widening(), "parameter 0.bias differs"),
        (Regression(lock=threading.Lock()), "because of self.lock"),
        (Regression(optimizer_name="LBFGS"), "needs a closure"),
    ],
)
def test_other_ways_to_depend_on_the_cluster_are_named(task, named):
    with pytest.raises(TaskError) as raised:
        check(task, CONFIG)

    assert named in str(raised.value)


def test_the_tasks_own_error_is_the_cause():
    class Broken(Regression):
        def eval_metrics(self, outputs):
            return outputs["logits"]

    with pytest.raises(TaskError, match="KeyError") as raised:
        check(Broken(), CONFIG)

    assert isinstance(raised.value.__cause__, KeyError)


@pytest.mark.parametrize(
    ("target", "status", "says"),
    [("tasks.Regression", 0, "Regression passes"), ("hiding.Cooling", 1, "self.temperature")],
)
def test_the_command(tmp_path, capsys, target, status, says):
    config = tmp_path / "run.yaml"
    config.write_text("train: {steps: 9, global_batch_size: 16, micro_batch_size: 4}")

    assert main(["check", str(config), f"task._target_=tests.support.{target}"]) == status
    assert says in "".join(capsys.readouterr())


class WholeEvaluation(Regression):
    def eval_dataset(self):
        return table(300)

    def loss(self, model, batch):
        return elastic.Loss(F.mse_loss(model(batch[0]), batch[1]), outputs={"y": batch[1]})

    def eval_metrics(self, outputs):
        return {"error": (outputs["y"] - table(300).tensors[1]).sum()}


def test_a_metric_may_need_the_whole_evaluation_set():
    assert check(WholeEvaluation(), CONFIG) is None


def test_weights_that_the_seed_does_not_decide_are_an_error():
    class Unseeded(Regression):
        def model(self):
            model = super().model()
            model[0].bias.data += np.random.default_rng().normal()
            return model

    with pytest.raises(TaskError, match=r"model\(\) gives other weights"):
        check(Unseeded(), CONFIG)
