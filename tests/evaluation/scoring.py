"""Tasks and helpers that the tests of `evaluate()` share."""

import ctypes
import os
import tempfile
from pathlib import Path

import torch
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from elastic import Loss
from tests.support.local import LocalTrainer
from tests.support.tasks import Noisy, Regression, table


class Predicting(Regression):
    """Its outputs tell the sample, the prediction, and the progress that `loss` saw."""

    eval_rows = 7

    def eval_dataset(self):
        return TensorDataset(*table(self.eval_rows, seed=1).tensors, torch.arange(self.eval_rows))

    def loss(self, model, batch):
        predicted = model(batch[0]).float()
        value = F.mse_loss(predicted, batch[1])
        if self.progress.training:
            return value
        seen = [(self.progress.step, self.progress.epoch)] * len(predicted)
        return Loss(value, outputs={"row": batch[2], "predicted": predicted, "seen": seen})


class Talking(Predicting):
    """Prints, and gives text that a terminal or a spreadsheet would obey."""

    def loss(self, model, batch):
        print("chatter")
        ctypes.CDLL(None).printf(b"from C")
        loss = super().loss(model, batch)
        return Loss(loss.value, outputs={**loss.outputs, "text": ["=1+1"] * len(batch[0])})

    def eval_metrics(self, outputs):
        return {"nothing": float("nan"), "said": ["\x1b[2J", "more"]}


class Long(Noisy):
    """Takes several rounds, draws random numbers, and notes each micro-batch in the file `log`."""

    log = None

    def eval_dataset(self):
        return TensorDataset(*table(900, seed=1).tensors, torch.arange(900))

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        if self.progress.training:
            return loss
        if self.log:
            with open(self.log, "a") as file:
                file.write(f"{int(batch[2][0])}\n")
        outputs = {"row": batch[2], "drawn": model(batch[0]) + torch.randn(len(batch[0]), 1)}
        return Loss(loss.value, loss.weight, loss.metrics, outputs)


class Evaluator(LocalTrainer):
    """Fails if one of the Task's faults never strikes, or if anything is left in the storage."""

    def evaluate(self, checkpoint=None):
        storage = self.config.run.storage_path
        with tempfile.TemporaryDirectory() as self._strikes:
            try:
                evaluation = super().evaluate(checkpoint)
            finally:
                assert not list(Path(storage).glob(".evaluation-*"))
            assert len(os.listdir(self._strikes)) == len(getattr(self.task, "faults", ()))
        return evaluation


def eval_columns(row):
    return {name: value for name, value in row.items() if name.startswith("eval_")}


def assert_same(evaluation, other):
    assert evaluation.metrics == other.metrics
    assert evaluation.outputs.keys() == other.outputs.keys()
    for key, value in evaluation.outputs.items():
        torch.testing.assert_close(value, other.outputs[key], rtol=0, atol=0)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}
