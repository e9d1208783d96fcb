import shutil
from pathlib import Path

import pytest
from torch.optim import lr_scheduler

import elastic
from elastic import ConfigError, ElasticError, ElasticTrainer, Schedule, TaskError
from elastic.comm.group import GroupBroken
from elastic.data import Mixture
from tests.support.faults import Fault, die, events, mailbox, miss_the_end, settled, until
from tests.support.kinds import TRAIN, changed, rows_of
from tests.support.reference import assert_same_bits
from tests.support.shaking import assert_survives_shaking
from tests.support.tasks import Regression, table


class Recording:
    """A scheduler that keeps the metrics that it got, and halves the rate for each."""

    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.got = []

    def step(self, metric):
        self.got.append(metric)
        self.optimizer.param_groups[0]["lr"] = 0.02 / 2 ** len(self.got) + 1e-6 * sum(self.got)

    def state_dict(self):
        return {"got": list(self.got)}

    def load_state_dict(self, state):
        self.got = state["got"]


class Scheduled(Regression):
    lr, interval, metric = 0.02, "epoch", None

    def scheduler(self, optimizer):
        made = Recording(optimizer) if self.metric else lr_scheduler.ExponentialLR(optimizer, 0.5)
        return Schedule(made, self.interval, self.metric)


class Streamed(Scheduled):
    def dataset(self):
        return lambda: iter(list(table(50)))


@pytest.fixture
def local(configure):
    def fit(task, name=None, **train):
        run = {"local": True} | ({"name": name} if name else {})
        return ElasticTrainer(task, configure(train=train, run=run)).fit()

    return fit


def assert_follows(result, metric, steps):
    """The scheduler got that column of these steps, each in time for the next step."""
    rows = result.history.to_pylist()
    for row in rows:
        got = [rows[step - 1][metric] for step in steps if step < row["step"]]
        assert row["lr"] == 0.02 / 2 ** len(got) + 1e-6 * sum(got), row


@pytest.mark.parametrize(
    ("task", "halvings"),
    [
        (Scheduled(), [0, 0, 0, 1, 1, 1, 2, 2]),
        (Streamed(), [0, 0, 0, 1, 1, 1, 2, 2]),
        (Scheduled(interval="eval"), [0, 0, 1, 1, 2, 2, 3, 3]),
        (Scheduled(interval="step"), [0, 1, 2, 3, 4, 5, 5, 6]),
    ],
)
def test_only_a_schedule_by_step_waits_for_a_skipped_step(local, task, halvings):
    result = local(task, steps=8, eval_every_steps=2, skip_steps=[6])
    assert result.history["lr"].to_pylist() == [0.02 / 2**n for n in halvings]


def test_a_training_metric_is_that_of_the_last_step_that_was_not_skipped(local):
    task = Scheduled(metric="loss")
    result = local(task, steps=8, skip_steps=[6])
    rows = result.history.to_pylist()
    assert rows[7]["lr"] == 0.02 / 4 + 1e-6 * (rows[2]["loss"] + rows[4]["loss"])
    assert_follows(local(Scheduled(interval="step", metric="grad_norm")), "grad_norm", range(1, 13))


@pytest.mark.parametrize("kind", [Scheduled, Streamed])
def test_an_evaluations_metric_by_epoch_has_the_run_evaluate_there(local, kind):
    task = kind(metric="eval_loss")
    result = local(task, steps=10, eval_every_steps=5)
    evaluated = [row["step"] for row in result.history.to_pylist() if row["eval_loss"] is not None]
    assert evaluated == [3, 5, 6, 9, 10]
    assert_follows(result, "eval_loss", [3, 6, 9])
    assert elastic.replay(task, result, 10).matches


def test_a_finished_run_goes_on_as_if_it_had_been_longer(local):
    task = Scheduled(interval="eval", metric="eval_loss")
    for steps in (4, 4, 7, 12):  # the evaluation at the end counts only where it was due anyway
        result = local(task, "extended", steps=steps, eval_every_steps=4)
    assert_follows(result, "eval_loss", [4, 8])
    assert elastic.replay(task, result, 9).matches


def test_shaken(fit):
    result = assert_survives_shaking(fit, Scheduled(interval="eval", metric="eval_loss"))
    assert_follows(result, "eval_loss", range(2, 13, 2))


def test_an_evaluation_that_ends_for_some_workers_only_counts_once(fit, undisturbed):
    train = TRAIN | {"steps": 8, "eval_every_steps": 2}
    kind = {"interval": "eval", "metric": "eval_loss"}
    # Worker 1 misses the end of the evaluation's last vote, and worker 2 dies right after it.
    faults = [
        Fault(1, 4, "evaluate", lambda: miss_the_end(lambda: None)),
        Fault(2, 4, "evaluate", die, nth=3),
    ]
    result = fit(Scheduled(**kind, faults=faults), (2, 3), {2: settled(3)}, train=train)
    assert_same_bits(result, undisturbed(Scheduled(**kind), train=train))
    assert not events(result, "drift") + events(result, "rollback")


def await_the_stored_row():
    outbox, seen = mailbox().outbox, []
    confirm = outbox.confirm
    outbox.confirm = lambda stored: (confirm(stored), seen.append(stored.step))
    until(lambda: 4 in seen, "the row")
    del outbox.confirm
    raise GroupBroken("a peer is lost")


@pytest.mark.slow
def test_an_evaluation_counts_on_a_worker_that_missed_its_end_and_saw_it_stored(fit, undisturbed):
    train = TRAIN | {"steps": 8, "eval_every_steps": 2}
    kind = {"interval": "eval", "metric": "eval_loss"}
    faults = [Fault(1, 4, "evaluate", lambda: miss_the_end(await_the_stored_row))]
    result = fit(Scheduled(**kind, faults=faults), 2, train=train)
    assert_same_bits(result, undisturbed(Scheduled(**kind), train=train))
    assert not events(result, "drift")


def test_a_warm_up_by_step_goes_with_a_plateau_by_evaluation(local):
    def scheduler(self, optimizer):
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.99)
        return [
            lr_scheduler.LinearLR(optimizer, 0.25, 1, 3),
            Schedule(plateau, "eval", "eval_loss"),
        ]

    for steps in (4, 8):
        result = local(
            changed(Scheduled, scheduler=scheduler), "a", steps=steps, eval_every_steps=2
        )
    factors = [0.25, 0.5, 0.75, 1, 0.5, 0.5, 0.25, 0.25]
    assert result.history["lr"].to_pylist() == pytest.approx([0.02 * each for each in factors])


def test_a_scheduler_that_would_undo_another_gets_a_warning():
    def scheduler(self, optimizer):
        return [noam(optimizer), Schedule(lr_scheduler.StepLR(optimizer, 1), "epoch")]

    (warning,) = rows_of(changed(Regression, scheduler=scheduler), 2)[1]
    assert warning.startswith("LambdaLR sets the rate from the step alone")


def test_a_resume_makes_up_for_an_evaluation_that_raised(local):
    def eval_metrics(self, outputs):
        assert not (self.fails and self.progress.step == 4)
        return {}

    task = changed(Scheduled, interval="eval", metric="eval_loss", eval_metrics=eval_metrics)
    task.fails = True
    with pytest.raises(TaskError):
        local(task, "mended", eval_every_steps=4)
    task.fails = False
    result = local(task, "mended", eval_every_steps=4)
    assert_follows(result, "eval_loss", [4, 8])
    assert elastic.replay(task, result, 6).matches


def test_a_checkpoint_is_scored_on_other_sets_than_its_schedule_follows(local, configure):
    kind = {"interval": "eval", "metric": "eval_a_loss"}
    result = local(changed(Scheduled, **kind, eval_dataset=named), steps=2, eval_every_steps=2)
    task = changed(Scheduled, **kind, eval_dataset=lambda self: table(4))
    scored = ElasticTrainer(task, configure(run={"local": True})).evaluate(result.checkpoint)
    assert scored.metrics == {"eval_loss": result.metrics["eval_a_loss"]}


def test_a_resume_refuses_another_interval(local):
    local(Scheduled(interval="step"), "changed", steps=2)
    with pytest.raises(ConfigError, match="was ExponentialLR, and is now ExponentialLR by epoch"):
        local(Scheduled(), "changed", steps=4)


def named(self):
    return {"a": table(4), "b": table(4)}


def returning(make):
    return {"scheduler": lambda self, optimizer: make(optimizer)}


BREACHES = {
    "interval is 'epochs'": {"interval": "epochs"},
    "eval_every_steps is not set": {"interval": "eval"},
    "a Mixture or a Planned has none": {"dataset": lambda s: Mixture({"a": table(9)}, {"a": 1})},
    "'val_loss' is in no step's row.*has step, epoch, loss": {"metric": "val_loss"},
    "depend on the cluster": {"metric": "time"},
    "has no eval_dataset": {"metric": "eval_loss", "eval_dataset": lambda self: None},
    "eval_a_loss or eval_b_loss": {"metric": "eval_loss", "eval_dataset": named},
    "in every step": {"metric": "eval_loss", "interval": "step"},
    "'eval_los' is not among the evaluation's numbers: eval_loss": {"metric": "eval_los"},
    r"StepLR.step\(\) takes no metric": returning(
        lambda optimizer: Schedule(lr_scheduler.StepLR(optimizer, 1), "epoch", "loss")
    ),
    "needs a metric": returning(lambda o: Schedule(lr_scheduler.ReduceLROnPlateau(o), "epoch")),
    "returned NoneType": returning(lambda optimizer: Schedule(None, "epoch")),
}


@pytest.mark.parametrize("message", BREACHES)
def test_check_names_a_breach(message):
    with pytest.raises(ElasticError, match=message):
        elastic.testing.check(changed(Scheduled, **BREACHES[message]), {"train": TRAIN})


def noam(optimizer):
    return lr_scheduler.LambdaLR(optimizer, lambda n: 1e-3 * min((n + 1) ** -0.5, (n + 1) / 8))


@pytest.mark.parametrize(
    ("make", "train", "warns"),
    [
        (lambda o: lr_scheduler.StepLR(o, 1, 0.5), {"epochs": 5}, True),
        (lambda o: lr_scheduler.MultiStepLR(o, [3, 6]), {"steps": 100}, True),
        (lambda o: lr_scheduler.CosineAnnealingLR(o, 5), {"epochs": 5}, True),
        (lambda o: Schedule(lr_scheduler.StepLR(o, 1, 0.5), "step"), {"epochs": 5}, False),
        (lambda o: lr_scheduler.StepLR(o, 3, 0.5), {"epochs": 5}, False),
        (lambda o: lr_scheduler.StepLR(o, 1, 0.1), {"steps": 10}, False),
        (lambda o: lr_scheduler.CosineAnnealingLR(o, 11), {"steps": 11}, False),
        (noam, {"epochs": 5}, False),
    ],
)
def test_a_bare_scheduler_whose_rate_vanishes_in_the_first_epoch(make, train, warns):
    task = changed(Regression, **returning(make))
    _, warnings = rows_of(task, 10, global_batch_size=5, **train)
    assert ['Schedule(scheduler, "epoch")' in each for each in warnings] == [True] * warns


def test_a_released_checkpoint_with_a_metric_that_is_yet_to_be_passed_on(local, tmp_path):
    """The folder is this Task after 4 steps. It stays as it is for good."""
    shutil.copytree(Path(__file__).parents[1] / "state" / "format-2-schedule", tmp_path / "old")
    task = Scheduled(interval="eval", metric="eval_loss")
    result = local(task, "old", eval_every_steps=2)
    assert events(result, "resume")[0].step == 4
    assert_follows(result, "eval_loss", range(2, 13, 2))
