import itertools
import random

import pytest
import torch

from elastic import Loss, TaskError
from elastic.step.sums import PartialSums, total_sums
from elastic.testing import check
from tests.support.kinds import TRAIN, Counting, changed, rows_of


def along_the_tree(values):
    if len(values) == 1:
        return values[0]
    half = 1 << (len(values) - 1).bit_length() - 1
    return along_the_tree(values[:half]) + along_the_tree(values[half:])


@pytest.mark.parametrize("leaves", [1, 2, 7, 13, 32])
def test_any_shares_give_the_bits_of_one_tree(leaves):
    draw = random.Random(leaves)
    for _ in range(30):
        given = [draw.random() < 0.7 for _ in range(leaves)]
        values = [torch.randn(64) * is_given for is_given in given]
        cuts = sorted(draw.choices(range(leaves + 1), k=3))
        replicas = []
        for start, stop in itertools.pairwise([0, *cuts, leaves]):
            own = PartialSums()
            for leaf in range(start, stop):
                if given[leaf] or draw.random() < 0.5:
                    own.add(leaf, leaves, {"x": values[leaf]} if given[leaf] else {})
            replicas.append([own.by_subtree()])
        assert torch.equal(total_sums(replicas).get("x", torch.zeros(64)), along_the_tree(values))


def summing(make, seen):
    def loss(self, model, batch):
        weight = float(len(batch[0]) == 3)
        return Loss(model(batch[0]).mean(), weight, sums={"it": make(model, batch[0])})

    def after_update(self, model):
        seen.append(self.progress.sums["it"])

    return changed(Counting, loss=loss, after_update=after_update)


@pytest.mark.parametrize(
    ("make", "total"),
    [
        (lambda model, x: len(x), torch.tensor(20)),  # also of a micro-batch without weight
        (lambda model, x: 0.1, torch.tensor(0.7, dtype=torch.float64)),
        (lambda model, x: torch.tensor([True, False]), torch.tensor([7, 0])),
        (lambda model, x: torch.tensor(200).byte(), torch.tensor(1400)),
        (lambda model, x: torch.tensor(60000).half(), torch.tensor(420000.0)),
        (lambda model, x: model.counts.add_(1), torch.tensor([7, 7, 7])),
    ],
)
def test_no_type_is_too_narrow_and_a_buffer_is_copied(make, total):
    seen = []
    rows_of(summing(make, seen))
    torch.testing.assert_close(seen, [total])


def test_a_breach_is_named():
    with pytest.raises(TaskError, match=r"shape \(3, 8\) in one micro-batch, and \(2, 8\)"):
        rows_of(summing(lambda model, x: x, []))
    with pytest.raises(TaskError, match=r"sums\['it'\] is a str"):
        rows_of(summing(lambda model, x: "many", []))
    with pytest.raises(KeyError, match=r"filled for after_update\(\) alone"):
        rows_of(changed(Counting, loss=lambda self, model, batch: self.progress.sums["x"]))


def test_a_sum_that_is_nan_gets_a_warning():
    def loss(self, model, batch):
        return Loss(model(batch[0]).mean(), sums={"mean": batch[0][:0].mean()})

    (warning,) = rows_of(changed(Counting, loss=loss, after_update=lambda *_: None), 2)[1]
    assert "['mean'] adds up to NaN" in warning


def test_after_update_adds_metrics_of_the_sums_to_the_row():
    def loss(self, model, batch):
        return Loss(model(batch[0]).mean(), metrics={"own": 1}, sums={"seen": len(batch[0])})

    def giving(name):
        def after_update(self, model):
            return Loss(None, metrics={name: self.progress.sums["seen"] ** 2})

        return changed(Counting, loss=loss, after_update=after_update)

    (row,), _ = rows_of(giving("squared"), global_batch_size=20)
    assert (row["own"], row["squared"]) == (1, 400)
    with pytest.raises(TaskError, match="'own', which the step already has"):
        rows_of(giving("own"))
    with pytest.raises(TaskError, match="has the key 'lr'"):
        rows_of(giving("lr"))


def test_hidden_state_in_after_updates_metrics_is_named():
    def after_update(self, model):
        self.calls = getattr(self, "calls", 0) + 1
        return Loss(None, metrics={"calls": self.calls})

    with pytest.raises(TaskError, match=r"after_update\(\)'s 'calls' depends on"):
        check(changed(Counting, after_update=after_update), {"train": TRAIN})
