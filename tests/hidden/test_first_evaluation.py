"""The evaluation is tried when the model is built."""

import os
import warnings

import pytest
import torch
from torch import nn

from elastic import Loss, TaskError
from elastic.config import load_config
from elastic.state.snapshot import capture, digest
from elastic.step.evaluate import evaluate
from elastic.step.hidden import search
from elastic.worker.solo import open_solo
from tests.support.faults import events
from tests.support.reference import assert_same_bits
from tests.support.tasks import Noisy, Regression, Tokens, table

CONFIG = load_config({"train": {"steps": 3, "global_batch_size": 8, "micro_batch_size": 4}})


class Scored(Regression):
    eval_rows = 301

    def eval_dataset(self):
        return table(self.eval_rows, seed=1)

    def loss(self, model, batch):
        return Loss(super().loss(model, batch), outputs={"y": batch[1]})

    def eval_metrics(self, outputs):
        return self.metrics(self, outputs)


def notes(task):
    with open_solo(task, CONFIG) as solo:
        findings = search.start_search(solo.context).findings
        assert findings.all == []
        return findings.new()


def test_a_metric_that_raises_gives_one_warning_before_the_first_step_ends(fit):
    class Mistyped(Scored):
        def eval_metrics(self, outputs):
            if self.progress.rehearsal:
                raise KeyError(object())
            return {}

    (warning,) = events(fit(Mistyped(), 2, train={"micro_batch_size": 4}), "warning")
    assert warning.step <= 1
    head, traceback = warning.message.split("\n", 1)
    assert "the first 8 samples" in head and "untrained weights" in head and "save and end" in head
    assert traceback.splitlines()[1].endswith("in eval_metrics")
    assert traceback.endswith("raise KeyError(object())\nKeyError: <object object>")


class BadInEvalMode(Regression):
    def loss(self, model, batch):
        return super().loss(model, batch if model.training else (batch[0][:, :3], batch[1]))


class BadSamples(Regression):
    def eval_dataset(self):
        return [None] * 3


def whole_then_mistyped(task, outputs):
    error = outputs["y"] - task.eval_dataset().tensors[1]
    return {"error": error.avg()}


def auc(task, outputs):
    if len(set((outputs["y"] > 99).flatten().tolist())) < 2:
        raise ValueError("Only one class present in y_true.")


@pytest.mark.parametrize(
    ("task", "says"),
    [
        (Scored(metrics=lambda _, outputs: outputs["logits"]), "KeyError: 'logits'"),
        (Scored(metrics=lambda _, outputs: 0.5), "returned float, not a dict"),
        (Scored(metrics=lambda _, outputs: outputs), "eval_metrics()['y']"),
        (Scored(metrics=whole_then_mistyped), "no attribute 'avg'"),
        (Scored(metrics=auc, eval_rows=40), "Only one class"),
        (BadInEvalMode(), "cannot be multiplied"),
        (BadSamples(), "the first 3 samples"),
    ],
)
def test_what_would_end_the_run_at_its_first_evaluation_is_named(task, says):
    (note,) = notes(task)
    assert says in note


def undefined(task, outputs):
    warnings.warn("It is not defined in that case.", stacklevel=1)
    return {"auc": float("nan")}


@pytest.mark.parametrize(
    "metrics",
    [
        lambda task, outputs: {"error": (outputs["y"] - task.eval_dataset().tensors[1]).sum()},
        lambda task, outputs: {"top": outputs["y"].flatten().topk(100).values.mean()},
        lambda task, outputs: {"rate": 1 / task.progress.step},
        auc,
        undefined,
    ],
    ids=["whole set", "top 100", "by step", "one class", "warns"],
)
def test_a_metric_that_only_needs_more_samples_gets_no_warning(metrics, recwarn):
    assert notes(Scored(metrics=metrics)) == []
    assert not [each for each in recwarn if "not defined" in str(each.message)]


class Meddling(Noisy):
    scored = 0

    def optimizer(self, model):
        self.net, self.made = model, super().optimizer(model)
        return self.made

    def eval_metrics(self, outputs):
        assert not self.progress.training
        self.scored += 1
        self.made.param_groups[0]["lr"] /= 2
        self.net[0].weight.mul_(2)
        self.net(torch.randn(4, 8))
        self.net.eval()
        if self.raises:
            raise KeyError
        return {}


@pytest.mark.parametrize("raises", [False, True])
def test_the_try_changes_no_bit(monkeypatch, raises):
    def trained():
        with open_solo(Meddling(raises=raises), CONFIG) as solo:
            found = search.start_search(solo.context)
            solo.step()
            state = digest(capture(solo.context.state))
            return len(found.findings.new()), solo.task.scored, state, found.digests

    tried = trained()
    monkeypatch.setattr(search, "try_evaluation", lambda *_: None)
    assert tried == (raises, 0, *trained()[2:])


def test_what_cannot_be_done_twice_is_done_once(tmp_path):
    class MakesAFolder(Regression):
        made = False

        def eval_metrics(self, outputs):
            if not self.made:
                os.mkdir(tmp_path / "predictions")
                self.made = True
            (tmp_path / f"predictions/{self.progress.step}-{self.progress.rehearsal}").touch()
            return {"one": 1}

    with open_solo(MakesAFolder(), CONFIG) as solo:
        assert search.start_search(solo.context).findings.new() == []
        solo.step()
        assert evaluate(solo.context, solo.groups).columns["eval_one"] == 1
    assert {"0-True", "1-False"} <= set(os.listdir(tmp_path / "predictions"))


class FailsWhenTried(Tokens):
    def loss(self, model, batch):
        loss = super().loss(model, batch)
        if self.progress.rehearsal and not self.progress.training:
            raise KeyError("tried")
        return loss


def test_a_mesh_goes_on_with_its_bits(fit, undisturbed):
    sections = {
        "train": {"steps": 8, "global_batch_size": 12, "micro_batch_size": 2, "clip_norm": 2.0}
        | {"eval_every_steps": 2},
        "mesh": {"shard": 2, "tensor": 1},
    }
    result = fit(FailsWhenTried(), 2, **sections)
    assert ["KeyError: 'tried'" in each.message for each in events(result, "warning")] == [True]
    assert_same_bits(result, undisturbed(Tokens(), 2, **sections))


@pytest.mark.slow
def test_on_a_mesh_an_error_inside_the_model_ends_the_run_at_its_start(fit):
    class Inside(BadInEvalMode):
        def model(self):
            return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 1))

    with pytest.raises(TaskError, match=r"(?s)try_evaluation.*cannot be multiplied"):
        fit(Inside(), 2, train={"micro_batch_size": 2}, mesh={"shard": 2})
