"""A Task that is not the one that was trained never gets its scores in silence."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset, TensorDataset

from elastic import ConfigError, TaskError
from tests.evaluation.scoring import Predicting
from tests.support.tasks import table

LOCAL = {"local": True}


class Vocabulary(Predicting):
    """Its attributes are plain, and `_order` stands for a file that has changed."""

    def __init__(self, heads=1, rows=40, order=0):
        super().__init__()
        self.heads, self._rows, self._order = heads, rows, order

    def dataset(self):
        return Augmented(table(self._rows, seed=self._order))


class Augmented(Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        inputs, target = self.rows[index]
        return inputs + torch.rand(()), target


class Streamed(Vocabulary):
    def dataset(self):
        rows = table(self._rows, seed=self._order)
        return lambda: iter(rows)


def warned(caplog):
    return [each.getMessage() for each in caplog.records if each.levelname == "WARNING"]


@pytest.mark.parametrize("kind", [Vocabulary, Streamed])
def test_other_arguments_or_training_data_are_warned_of(kind, fit, evaluate, caplog):
    path = fit(kind(), run=LOCAL).path
    cases = [(kind(heads=4), "heads from 1 to 4"), (kind(order=1), "samples of dataset() differ")]
    cases += [(kind(rows=42), "dataset() was")] * (kind is Vocabulary)
    for task, words in cases:
        caplog.clear()
        evaluate(task, path, run=LOCAL)
        assert [words in each and "scores are wrong" in each for each in warned(caplog)] == [True]
    caplog.clear()
    evaluate(kind(), path, run=LOCAL | {"seed": 5})
    evaluate(kind(), path, run=LOCAL, train={"global_batch_size": 6, "micro_batch_size": 6})
    assert not warned(caplog)


class Language(Predicting):
    def __init__(self, is_tied):
        super().__init__()
        self.is_tied = is_tied

    def model(self):
        model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 10, bias=False))
        if self.is_tied:
            model[1].weight = model[0].weight
        return model

    def dataset(self):
        return TensorDataset(torch.arange(60) % 10, torch.arange(1, 61) % 10)

    eval_dataset = dataset

    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])


@pytest.mark.parametrize("file", ["", "/model.safetensors"])
def test_weights_that_were_not_tied_are_not_scored_tied(file, fit, evaluate):
    untied, tied = (fit(Language(each), run=LOCAL) for each in (False, True))
    with pytest.raises(ConfigError, match=r"0\.weight and 1\.weight are one tensor"):
        evaluate(Language(True), untied.checkpoint.path + file, run=LOCAL)
    scored = evaluate(Language(True), tied.checkpoint.path + file, run=LOCAL)
    assert scored.metrics["eval_loss"] == tied.metrics["eval_loss"]


@pytest.mark.parametrize(
    ("sets", "words"),
    [
        ([table(4), table(4)], "name several evaluation sets"),
        ({128: table(4)}, "need strings as names"),
        (dict(zip("xy", table(4).tensors, strict=True)), "a dict of columns"),
    ],
)
def test_several_sets_in_another_form_are_told_the_right_one(sets, words, trained, evaluate):
    class Other(Predicting):
        def eval_dataset(self):
            return sets

    with pytest.raises(TaskError, match=words):
        evaluate(Other(), trained.path, run=LOCAL)
