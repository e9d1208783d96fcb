"""Real actors, on one cluster for the module."""

import os
import signal

import psutil
import pytest
import ray
from ray.util import placement_group_table

from actors import internals
from actors.worker import gpu_index
from elastic import ClusterError, ElasticTrainer
from tests.support.faults import Fault, Script, events, kill, members, resize, settled, until
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED, Noisy, Tokens

pytestmark = pytest.mark.usefixtures("ray_cluster")


def actors(kind="Elastic"):
    def title(process):
        try:
            return " ".join(process.cmdline())
        except psutil.Error:
            return ""

    return [p for p in psutil.Process().children(True) if title(p).startswith(f"ray::{kind}")]


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    until(lambda: not actors(), "the actors to end")
    until(lambda: ray.available_resources().get("CPU") == 6, "the resources to be free")
    assert {group["state"] for group in placement_group_table().values()} <= {"REMOVED"}


def test_kills_a_freeze_and_a_dead_coordinator_leave_the_bits_and_the_survivor(
    configure, fit, capfd
):
    pids = []

    def kill_coordinator(trainer):
        (coordinator,) = until(lambda: actors("ElasticCoordinator"))
        coordinator.kill()

    def freeze_youngest(trainer):
        victim = members(trainer)[-1]
        os.kill(victim.pid, signal.SIGSTOP)
        until(lambda: victim.id not in [w.id for w in trainer.status().workers], "the eviction")

    def note(trainer):
        pids.append([worker.pid for worker in members(trainer)])

    script = Script(
        {
            2: [settled(3), note],
            4: resize(2),
            6: [kill_coordinator, kill(0), settled(2)],
            8: freeze_youngest,
            10: note,
        }
    )
    config = configure((1, 3), train=GATED, faults={"silence_timeout_s": 6})
    result = ElasticTrainer(Noisy(), config, [script]).fit()
    assert_same_bits(result, fit(Noisy(), train=GATED))
    assert script.steps == list(range(1, 13))
    assert pids[1][0] == pids[0][1]
    kinds = [event.kind for event in result.events]
    assert [kinds.count(kind) for kind in ("coordinator", "death", "eviction")] == [1, 1, 1]
    assert "A worker died" not in "".join(capfd.readouterr())


def test_a_replica_gets_a_placement_group_and_a_replacement_takes_the_empty_seat(configure, fit):
    groups = []

    def count_groups(trainer):
        groups.append([g["state"] for g in placement_group_table().values()].count("CREATED"))

    sections = {"train": GATED, "mesh": {"shard": 2}}
    script = Script({2: count_groups, 4: [lambda t: t.checkpoint()], 8: count_groups})
    task = Tokens(faults=[Fault(1, 5, "compute")])
    result = ElasticTrainer(task, configure(2, **sections), [script]).fit()
    assert groups == [1, 1]
    assert [event.step for event in events(result, "rollback")] == [4]
    assert_same_bits(result, fit(Tokens(), 2, **sections))


@pytest.mark.parametrize(
    ("scaling", "missing"),
    [({"use_gpu": True}, "GPU"), ({"resources_per_worker": {"ssdd": 1}}, "ssdd")],
)
def test_a_resource_that_no_node_has(configure, monkeypatch, scaling, missing):
    if missing in ray.cluster_resources():
        pytest.skip("this machine has one")
    config = configure(scaling=scaling, faults={"startup_timeout_s": 7})
    with pytest.raises(ClusterError, match=f"This machine cannot hold.*No node has {missing}"):
        ElasticTrainer(Noisy(), config).fit()
    if missing == "GPU":
        return
    monkeypatch.setattr("actors.cluster.is_embedded", lambda: False)  # it might yet grow
    script = Script()
    with pytest.raises(ClusterError, match=r"startup_timeout_s.*needs CPU: 1, ssdd: 1.*has CPU: 6"):
        ElasticTrainer(Noisy(), config, [script]).fit()
    (waiting,) = (event for event in script.events if event.kind == "waiting")
    assert "No node has ssdd" in waiting.message


def test_rays_private_parts_are_where_we_expect_them():
    assert internals.draining_nodes() == set()


def test_a_gpu_is_picked_by_its_place_among_the_visible_ones():
    assert (gpu_index(2, None), gpu_index("5", "4, 5"), gpu_index("GPU-b", "GPU-a,GPU-b")) == (
        2,
        1,
        1,
    )
