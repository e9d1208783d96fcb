"""A Task's methods in a unit test."""

from dataclasses import dataclass

import pytest

from elastic import Progress, Task, TaskError
from tests.support.tasks import Regression

THIRD = Progress(step=3, epoch=0, total_steps=10, training=True)


class Ramp(Task):
    def loss(self, model, batch):
        return batch * self.progress.step / self.progress.total_steps


def test_progress_can_be_set_as_the_error_says():
    task = Ramp()
    with pytest.raises(TaskError, match=r"task\.progress = .*object\.__setattr__"):
        task.loss(None, 10)
    task.progress = THIRD
    assert task.loss(None, 10) == 3
    frozen = dataclass(frozen=True)(type("Frozen", (Ramp,), {}))()
    object.__setattr__(frozen, "progress", THIRD)
    assert frozen.loss(None, 10) == 3


def test_an_attribute_of_that_name_is_refused_unless_the_class_declares_it():
    with pytest.raises(AttributeError, match="another name"):
        Ramp().progress = 0.5

    @dataclass
    class Own(Task):
        progress: float = 0.0

    assert Own(0.5).progress == 0.5


def test_progress_from_a_unit_test_does_not_reach_a_worker(fit):
    class Early(Regression):
        def setup(self, device):
            return self.progress

    task = Early()
    task.progress = THIRD
    with pytest.raises(TaskError, match="known on a worker from optimizer"):
        fit(task)
