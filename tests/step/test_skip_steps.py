"""`train.skip_steps`: no update, and the data moves on."""

import math

import pytest

from elastic import Loss
from tests.support.faults import Fault, events
from tests.support.reference import assert_same_bits
from tests.support.tasks import Noisy

SKIPPED = [1, 4, 5, 12]


class Poisoned(Noisy):
    def collate(self, samples):
        assert self.progress.step not in SKIPPED or not self.progress.training
        return super().collate(samples)


class Weightless(Noisy):
    def loss(self, model, batch):
        loss = super().loss(model, batch)
        left_out = self.progress.training and self.progress.step in SKIPPED
        return Loss(loss.value, 0) if left_out else loss


@pytest.mark.parametrize("faults", [[], [Fault(0, 3, "vote")]], ids=["calm", "killed"])
def test_they_load_nothing_and_equal_steps_without_weight(fit, undisturbed, faults):
    train = {"micro_batch_size": 2}
    skipping = train | {"skip_steps": SKIPPED, "max_skipped_steps": 1}
    result = fit(Poisoned(faults=faults), 2, train=skipping)

    assert_same_bits(result, undisturbed(Weightless(), train=train))
    rows = result.history.to_pylist()
    assert [row["step"] for row in rows if row["skipped"]] == SKIPPED
    assert [row["step"] for row in rows if math.isnan(row["loss"])] == SKIPPED
    assert len(events(result, "death")) == len(faults)


def test_with_loader_processes_and_on_a_mesh(fit):
    train = {"global_batch_size": 8, "micro_batch_size": 2, "loader_workers": 1}
    sections = {"mesh": {"shard": 2}, "train": train}
    expected = fit(Weightless(), 2, **sections)
    sections["train"]["skip_steps"] = SKIPPED

    assert_same_bits(fit(Poisoned(), 2, **sections), expected)


def test_a_step_that_cannot_be_skipped_gets_a_warning(fit):
    def warnings(steps, skip_steps):
        result = fit(Noisy(), run={"name": "run"}, train={"steps": steps, "skip_steps": skip_steps})
        return [event.message for event in events(result, "warning")]

    (late,) = warnings(4, [2, 130])
    assert "[130], past the last step, 4" in late
    assert warnings(6, [2, 5]) == [late]
    _, trained = warnings(8, [2, 3, 5, 7])
    assert "[3], which the run has already trained on" in trained
