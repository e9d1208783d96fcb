"""The examples that choose their own micro-batches."""

import copy
import itertools

import pytest

from elastic import ElasticTrainer, Loss
from elastic.util.seeds import seed_all
from examples import batch_ramp, token_budget
from tests.support.dying import dying
from tests.support.faults import events
from tests.support.local import LocalTrainer
from tests.support.reference import Reference, assert_matches, assert_same_bits

EXAMPLES = pytest.mark.parametrize(
    ("task", "train"),
    [
        (batch_ramp.BatchRamp(), batch_ramp.CONFIG["train"]),
        (token_budget.TokenBudget(), token_budget.CONFIG["train"]),
    ],
    ids=["batch_ramp", "token_budget"],
)


def plain_loop(task, steps):
    """Each step's samples in one pass, whatever micro-batches the plan cuts them into."""
    seed_all(0, "dataset")
    planned = task.dataset()
    seed_all(0, "model")
    model = task.model()
    reference = Reference(model, [task.optimizer(model)], [], [])
    for step in range(1, steps + 1):
        samples = [planned.data[index] for index in itertools.chain(*planned.plan(step))]
        loss = task.loss(model, task.collate(samples))
        loss = loss.value if isinstance(loss, Loss) else loss
        reference.step(loss)
    return reference


def local_run(configure, task, train):
    return ElasticTrainer(task, configure(run={"local": True}) | {"train": train}).fit()


@EXAMPLES
def test_an_example_follows_a_plain_loop(configure, task, train):
    reference = plain_loop(copy.deepcopy(task), train["steps"])
    assert_matches(local_run(configure, task, train), reference, tolerance=2e-4)
    assert reference.losses[-1] < 0.6 * reference.losses[0]


@pytest.mark.slow
@pytest.mark.usefixtures("warm_libraries")
@EXAMPLES
def test_an_example_has_the_same_bits_after_a_kill(configure, task, train):
    result = LocalTrainer(dying(task, 0, after=7), configure(2) | {"train": train}).fit()
    assert len(events(result, "death")) == 1
    idles = ["workers will idle" in each.message for each in events(result, "warning")]
    assert idles == [True] * isinstance(task, batch_ramp.BatchRamp)  # its first steps are small
    assert_same_bits(result, local_run(configure, task, train))


def test_the_ramp_grows_and_takes_each_sample_once_before_any_twice():
    planned = batch_ramp.BatchRamp().dataset()
    steps = [list(itertools.chain(*planned.plan(step))) for step in range(1, 51)]
    assert [len(step) for step in steps[::5]] == [16, 32, 48, 64, 80, 96, 112, 128, 128, 128]
    size = len(planned.data)
    assert sorted(list(itertools.chain(*steps))[:size]) == list(range(size))


def test_the_budget_holds_and_is_mostly_used_and_an_epoch_has_each_sample_once():
    task = token_budget.TokenBudget()
    planned = task.dataset()
    groups = [group for step in range(1, 101) for group in planned.plan(step)]
    sizes = [task.collate([planned.data[index] for index in group]).numel() for group in groups]
    assert 0.7 * token_budget.BUDGET < sum(sizes) / len(sizes) < max(sizes) <= token_budget.BUDGET
    size = len(planned.data)
    assert sorted(list(itertools.chain(*groups))[:size]) == list(range(size))
