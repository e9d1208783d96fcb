"""No replica is whole, but every position of the mesh has a survivor."""

import contextlib
from functools import partial

import pytest
import torch

from elastic import TaskError
from elastic.comm import generation
from tests.support.faults import Fault, Script, die, events, mailbox, me, settled, until
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED_MESH, Block, Noisy, Regression, Tokens

slow = partial(pytest.param, marks=pytest.mark.slow)
SHARDS = {"shard": 2}


def place():
    """Inside a worker, while there are two replicas: its replica's rank, and its position."""
    assignment = mailbox().assignment
    if assignment.plan and len(assignment.plan.replicas) == 2:
        rank = assignment.plan.replicas.index(assignment.replica)
        return rank, assignment.replica.position(me())
    return None


def die_crosswise(folder):
    """Each replica loses another shard. The two wait for each other, and die together."""
    if place() in ((0, 0), (1, 1)):
        (folder / f"doomed-{me()}").touch()
        until(lambda: len(list(folder.glob("doomed-*"))) == 2, "the other victim")
        die()


def crosswise(folder, after, phase):
    return Fault(None, after, phase, partial(die_crosswise, folder))


def assert_nothing_redone(result, script, baseline):
    assert_same_bits(result, baseline)
    assert script.steps == list(range(1, len(baseline.history) + 1))
    assert len(events(result, "death")) == 2
    assert events(result, "recovery")
    assert not events(result, "rollback") + events(result, "resume")


@pytest.fixture
def no_replacements():
    """Two workers die, and the cluster has no room for others."""

    def shrink(trainer):
        settled(4)(trainer)
        trainer.cluster.resize(2)

    return Script({2: shrink})


@pytest.mark.parametrize(
    ("after", "phase"),
    [
        slow(4, "load"),
        slow(4, "compute"),
        slow(4, "reduce"),
        slow(4, "vote"),
        slow(4, "update"),
        slow(6, "evaluate"),
        slow(8, "audit"),
    ],
)
def test_two_replicas_lose_different_shards(
    fit, undisturbed, tmp_path, no_replacements, after, phase
):
    task = Tokens(faults=[crosswise(tmp_path, after, phase)])
    result = fit(task, (2, 4), no_replacements, train=GATED_MESH, mesh=SHARDS)
    baseline = undisturbed(Tokens(), 2, train=GATED_MESH, mesh=SHARDS)
    assert_nothing_redone(result, no_replacements, baseline)


class Interrupted(Regression):
    """`strike` comes in step 5, between two blocks. The root's weights are then gathered in half
    precision, and loss() has changed a mode and frozen a weight for the time being."""

    strike, in_backward = None, False

    def model(self):
        nn = torch.nn
        return nn.Sequential(Block(8), nn.Dropout(0.2), Block(8), nn.Linear(8, 1))

    def loss(self, model, batch):
        def maybe_strike(_):
            if self.strike and self.progress.step == 5 and not self.progress.rehearsal:
                self.strike()

        def between(module, inputs, output):
            output.register_hook(maybe_strike) if self.in_backward else maybe_strike(None)

        trains = model[1].training
        frozen = model[2].up.bias.requires_grad_(False)
        model[1].eval()
        with torch.no_grad(), contextlib.ExitStack() as hooks:
            if not self.in_backward:
                hooks.enter_context(model[1].register_forward_hook(between))
            teacher = model(batch[0]).float()
        model[1].train(trains)
        frozen.requires_grad_(True)
        with contextlib.ExitStack() as hooks:
            if self.in_backward and trains:
                hooks.enter_context(model[1].register_forward_hook(between))
            return (model(batch[0]).float() - batch[1] - 0.1 * teacher).square().mean()


HALF = {"train": GATED_MESH | {"precision": "bf16"}, "mesh": SHARDS}


@pytest.mark.parametrize("in_backward", [False, slow(True)])
def test_they_lose_them_in_the_middle_of_a_pass(
    fit, undisturbed, tmp_path, no_replacements, in_backward
):
    task = Interrupted(strike=partial(die_crosswise, tmp_path), in_backward=in_backward)
    result = fit(task, (2, 4), no_replacements, **HALF)
    assert_nothing_redone(result, no_replacements, undisturbed(Interrupted(), 2, **HALF))


def test_an_error_in_the_middle_of_a_pass_saves_the_last_steps_state(fit, undisturbed):
    with pytest.raises(TaskError, match="ZeroDivisionError"):
        fit(Interrupted(strike=lambda: 1 / 0), 2, run={"name": "run"}, **HALF)
    result = fit(Interrupted(), 2, run={"name": "run"}, **HALF)
    assert [event.step for event in events(result, "resume")] == [4]
    assert_same_bits(result, undisturbed(Interrupted(), 2, **HALF))


class Caching(Noisy):
    """What it keeps is harmless, and brings about a rehearsal."""

    def loss(self, model, batch):
        if self.progress.step == 4:
            self.cache = 1
        return super().loss(model, batch)


@pytest.mark.slow
def test_they_lose_them_in_a_rehearsal(fit, undisturbed, tmp_path, no_replacements):
    sections = {"train": GATED_MESH, "mesh": SHARDS}
    task = Caching(faults=[crosswise(tmp_path, 4, "check")])
    result = fit(task, (2, 4), no_replacements, **sections)
    assert_nothing_redone(result, no_replacements, undisturbed(Noisy(), 2, **sections))


def miss_the_verdict(folder):
    """The first replica commits the step. The second loses a worker in the vote's last moment."""
    among_siblings = generation.among_siblings

    def torn(siblings, value):
        if value is True:  # this worker has all ballots, and tells its siblings so
            until(lambda: (folder / "committed").exists(), "the other replica's commit")
            die()
        return among_siblings(siblings, value)

    if place() == (1, 1):
        generation.among_siblings = torn


def die_once_committed(folder):
    if place() == (0, 0):
        (folder / "committed").touch()
        die()


class Gathering(Tokens):
    def after_update(self, model):
        model.head.bias.full_tensor()


class Sparse(Tokens):
    optimizer_name = "SGD"

    def model(self):
        model = super().model()
        model.head.weight = torch.nn.Parameter(model.head.weight.detach().clone())
        model.embed.sparse = True
        return model


def torn_vote(folder, phase="load", after=5):
    return [
        Fault(None, 4, "reduce", partial(miss_the_verdict, folder)),
        Fault(None, after, phase, partial(die_once_committed, folder)),
    ]


@pytest.mark.parametrize(
    ("kind", "mesh", "train"),
    [
        (Noisy, SHARDS, {}),
        slow(Tokens, SHARDS, {"precision": "fp16", "offload_optimizer": True}),
        slow(Sparse, {"tensor": 2}, {}),
    ],
)
def test_a_survivor_that_missed_the_verdict_finishes_the_step(
    fit, undisturbed, tmp_path, no_replacements, kind, mesh, train
):
    sections = {"train": GATED_MESH | train, "mesh": mesh}
    result = fit(kind(faults=torn_vote(tmp_path)), (2, 4), no_replacements, **sections)
    assert_nothing_redone(result, no_replacements, undisturbed(kind(), 2, **sections))
    assert result.history["workers"].to_pylist()[4:6] == [4, 2]


@pytest.mark.slow
def test_an_update_that_needs_all_siblings_is_not_finished_alone(
    fit, undisturbed, tmp_path, no_replacements
):
    sections = {"train": GATED_MESH, "mesh": SHARDS}
    result = fit(Gathering(faults=torn_vote(tmp_path)), (2, 4), no_replacements, **sections)
    assert_same_bits(result, undisturbed(Gathering(), 2, **sections))
    assert [event.step for event in events(result, "rollback")] == [0]


@pytest.mark.slow
def test_survivors_that_are_too_few_to_train_save(fit, tmp_path, no_replacements):
    task = Tokens(faults=[crosswise(tmp_path, 5, "compute")])
    no_replacements.actions["checkpoint"] = lambda trainer: trainer.stop()
    result = fit(task, 4, no_replacements, train=GATED_MESH, mesh=SHARDS)
    assert [event.step for event in events(result, "checkpoint")] == [5]


@pytest.mark.slow
def test_a_stop_waits_for_the_survivors_to_save(fit, tmp_path, no_replacements):
    task = Tokens(faults=[crosswise(tmp_path, 5, "compute")])
    no_replacements.actions["death"] = lambda trainer: trainer.stop()
    result = fit(task, (2, 4), no_replacements, train=GATED_MESH, mesh=SHARDS)
    assert events(result, "checkpoint")[-1].step >= 5
    assert not events(result, "rollback")
