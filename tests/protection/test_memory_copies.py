"""`checkpoint.memory_every_steps`: one replica loses workers, and reads no storage."""

import os
import signal
import time
from functools import partial

import pytest

from elastic import CheckpointError, ClusterError
from elastic.protocol.membership import Drain
from elastic.worker import hooks
from elastic.worker.checkpointer import Checkpointer
from tests.support.faults import (
    Fault,
    Script,
    die,
    events,
    freeze,
    members,
    settled,
    until,
)
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED_MESH, Noisy, Tokens

slow = partial(pytest.param, marks=pytest.mark.slow)


class Unread(Noisy):
    """Fails if a checkpoint is read."""

    def setup(self, device):
        super().setup(device)
        Checkpointer.restore = None


def rollbacks(result):
    return [int(e.message.split("step ")[1].split()[0]) for e in events(result, "rollback")]


def kill_node(node):
    def action(trainer):
        victims = [worker for worker in members(trainer) if worker.node == node]
        for victim in victims:
            os.kill(victim.pid, signal.SIGKILL)
        until(lambda: {w.id for w in victims}.isdisjoint(w.id for w in trainer.status().workers))

    return action


def die_in_the_next_copy():
    hooks.current().before_memory_copy = die


def test_four_shards_lose_a_worker_then_a_node_then_a_worker_in_mid_copy(fit, undisturbed):
    sections = {"train": GATED_MESH | {"steps": 10}, "mesh": {"shard": 4}}
    faults = [Fault(1, 2, "reduce"), Fault(5, 8, "update", die_in_the_next_copy)]
    nodes = [0, 0, 1, 1, 0, 1, 1, 0, 0, 0]
    result = fit(
        Unread(faults=faults),
        4,
        {8: kill_node("node-1")},
        {"node_of": lambda worker: f"node-{nodes[worker]}"},
        checkpoint={"memory_every_steps": 3},
        **sections,
    )
    assert_same_bits(result, undisturbed(Noisy(), 4, **sections))
    assert len(events(result, "death")) == 4
    assert rollbacks(result) == [0, 6, 6]


@pytest.mark.parametrize(
    ("kind", "mesh", "train"),
    [
        slow(Noisy, {"shard": 2}, {"precision": "fp16", "offload_optimizer": True}),
        slow(Tokens, {"tensor": 2}, {}),
        slow(Tokens, {"shard": 2}, {"deterministic": False}),
    ],
)
def test_a_copy_holds_all_of_the_state(fit, undisturbed, kind, mesh, train):
    sections = {"train": GATED_MESH | train, "mesh": mesh}
    task = kind(faults=[Fault(0, 4, "compute"), Fault(1, 7, "compute")])
    result = fit(task, 2, checkpoint={"memory_every_steps": 3}, **sections)
    assert_same_bits(result, undisturbed(kind(), 2, **sections))
    assert rollbacks(result) == [3, 6]


@pytest.mark.slow
def test_a_checkpoint_brings_a_copy_with_it(fit, undisturbed):
    sections = {"train": GATED_MESH, "mesh": {"shard": 2}}
    checkpoint = {"memory_every_steps": 100, "every_steps": 5}
    result = fit(Unread(faults=[Fault(0, 7, "compute")]), 2, checkpoint=checkpoint, **sections)
    assert_same_bits(result, undisturbed(Noisy(), 2, **sections))
    assert rollbacks(result) == [5]


@pytest.mark.slow
def test_a_silent_worker_whose_shard_has_a_copy_is_not_waited_for(fit, undisturbed):
    sections = {"train": GATED_MESH, "mesh": {"shard": 2}}
    task = Unread(faults=[Fault(0, 4, "compute", freeze)])
    faults = {"silence_timeout_s": 5}
    result = fit(task, 2, checkpoint={"memory_every_steps": 3}, faults=faults, **sections)
    assert_same_bits(result, undisturbed(Noisy(), 2, **sections))
    assert rollbacks(result) == [3]


@pytest.mark.slow
def test_the_loss_of_a_shard_and_its_copy_goes_back_to_storage(fit, undisturbed):
    sections = {"train": GATED_MESH, "mesh": {"shard": 2}}
    script = {2: lambda trainer: trainer.checkpoint(), 6: kill_node("node-0")}
    result = fit(Noisy(), 2, script, checkpoint={"memory_every_steps": 3}, **sections)
    assert_same_bits(result, undisturbed(Noisy(), 2, **sections))
    assert ["checkpoint of step 2" in e.message for e in events(result, "rollback")] == [True]


@pytest.mark.slow
def test_a_worker_whose_copy_hangs_is_evicted(fit, undisturbed):
    def hang_in_the_next_copy():
        hooks.current().before_memory_copy = lambda: time.sleep(999)

    sections = {"train": GATED_MESH, "mesh": {"shard": 2}}
    task = Unread(faults=[Fault(1, 4, "compute", hang_in_the_next_copy)])
    faults = {"hang_timeout_s": 6}
    result = fit(task, 2, checkpoint={"memory_every_steps": 3}, faults=faults, **sections)
    assert [event.worker for event in events(result, "eviction")] == [1]
    assert_same_bits(result, undisturbed(Noisy(), 2, **sections))


@pytest.mark.slow
def test_a_copy_without_room_names_the_setting(fit):
    def fail():
        raise MemoryError

    def fail_in_the_next_copy():
        hooks.current().before_memory_copy = fail

    task = Noisy(faults=[Fault(1, 4, "compute", fail_in_the_next_copy)])
    sections = {"train": GATED_MESH, "mesh": {"shard": 2}, "faults": {"max_failures": 0}}
    with pytest.raises(ClusterError):
        fit(task, 2, script := Script(), checkpoint={"memory_every_steps": 3}, **sections)
    assert any("checkpoint.memory_every_steps: MemoryError" in e.message for e in script.events)


@pytest.mark.slow
def test_a_stop_that_can_save_only_an_earlier_step_says_so(fit):
    def kill_and_stop(trainer):
        until(lambda: {w.state for w in trainer.status().workers} == {"training", "spare"})
        trainer.cluster.signal(members(trainer)[1].id, signal.SIGSTOP)
        trainer.stop()
        until(lambda: trainer.status().state == "stopping")
        trainer.cluster.signal(members(trainer)[1].id)

    sections = {"train": GATED_MESH, "mesh": {"shard": 2}, "scaling": {"spares": 1}}
    with pytest.raises(CheckpointError, match=r"lost at step 4.*go on from step 3"):
        fit(Noisy(), 2, {4: kill_and_stop}, checkpoint={"memory_every_steps": 3}, **sections)


def drain(workers):
    def action(trainer):
        trainer.cluster.post(Drain(workers=frozenset(workers)))
        until(lambda: set(workers).isdisjoint(w.id for w in trainer.status().workers), "the drain")
        settled(2)(trainer)

    return action


@pytest.mark.parametrize(
    ("workers", "capacity", "every", "spares"),
    [([0], 2, 3, 0), slow([0], 4, 3, 0), slow([0, 1], 4, 3, 0), slow([1], 3, None, 1)],
    ids=["full cluster", "room", "whole replica", "a spare and no copies"],
)
def test_a_drain_hands_over_in_memory(fit, undisturbed, workers, capacity, every, spares):
    sections = {"train": GATED_MESH, "mesh": {"shard": 2}}

    def drain_members(trainer):
        until(lambda: {w.state for w in trainer.status().workers} <= {"training", "spare"})
        drain([members(trainer)[at].id for at in workers])(trainer)

    script = Script({4: drain_members})
    result = fit(
        Unread(),
        2,
        script,
        {"capacity": capacity},
        checkpoint={"memory_every_steps": every},
        scaling={"spares": spares},
        **sections,
    )
    assert_same_bits(result, undisturbed(Noisy(), 2, **sections))
    assert script.steps == list(range(1, 9))
    assert not events(result, "rollback") + events(result, "resume")


def test_without_a_mesh_the_setting_gets_a_warning(fit):
    result = fit(Noisy(), train={"steps": 1}, checkpoint={"memory_every_steps": 1})
    assert ["without a mesh" in event.message for event in events(result, "warning")] == [True]
