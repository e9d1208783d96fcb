"""The promise as a property: a shaken Task ends with the undisturbed bits, or was told."""

import pytest

from elastic import TaskError
from tests.hidden.random_tasks import random_case
from tests.support.faults import events
from tests.support.reference import assert_same_bits
from tests.support.shaking import TRAIN, shaken

QUICK = 8
SEEDS = [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= QUICK)) for seed in range(1000)]
TOLD = ("depends on the cluster", "drift apart")


@pytest.mark.usefixtures("warm_libraries")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_task_keeps_its_bits_or_is_told(fit, seed):
    task, sections, shaking = random_case(seed)
    print(task, sections, shaking)

    try:
        result = shaken(fit, task, **shaking, **sections)
    except TaskError as error:
        assert task.hides and any(words in str(error) for words in TOLD), error
        return
    if told := [e.message for e in events(result, "warning") if "will idle" not in e.message]:
        assert task.hides and any(words in told[0] for words in TOLD), told
    else:
        assert_same_bits(result, fit(task, **sections | {"train": TRAIN | sections["train"]}))
