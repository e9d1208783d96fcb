"""Real actors, on one cluster for the module."""

import os
import signal

import psutil
import pytest
import ray

from actors.worker import gpu_index
from elastic import ClusterError, ConfigError, ElasticTrainer
from elastic.ray_backend import internals
from elastic.util import private_names
from tests.support.faults import Script, events, kill, members, resize, settled, until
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


def test_on_a_full_cluster_a_drained_shard_makes_room_for_its_replacement(
    configure, fit, monkeypatch
):
    # Each worker that is sent to a node is also asked for again, as if that node had been full.
    monkeypatch.setattr("elastic.ray_backend.pool._PATIENCE_S", 0)

    def drain(trainer):
        with pytest.raises(ConfigError, match="only node"):
            trainer.drain(members(trainer)[0].address)
        trainer.drain(0)
        until(lambda: [w.id for w in members(trainer)] == [1, 2], "the replacement")

    half = {"resources_per_worker": {"memory": ray.cluster_resources()["memory"] // 2}}
    sections = {"train": GATED, "mesh": {"shard": 2}}
    config = configure(2, scaling=half, **sections)
    result = ElasticTrainer(Tokens(), config, [Script({4: drain})]).fit()
    assert [event.step for event in events(result, "resume")] == [4]
    assert not events(result, "death")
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
    monkeypatch.setattr(
        "elastic.ray_backend.connect.is_embedded", lambda: False
    )  # it might yet grow
    script = Script()
    with pytest.raises(ClusterError, match=r"startup_timeout_s.*needs CPU: 1, ssdd: 1.*has CPU: 6"):
        ElasticTrainer(Noisy(), config, [script]).fit()
    (waiting,) = (event for event in script.events if event.kind == "waiting")
    assert "No node has ssdd" in waiting.message


def test_rays_private_parts_are_where_we_expect_them():
    assert internals.draining_nodes() == set()
    assert internals.free_resources().keys() == {ray.get_runtime_context().get_node_id()}
    assert not private_names._warned


def test_a_gpu_is_picked_by_its_place_among_the_visible_ones():
    assert (gpu_index(2, None), gpu_index("5", "4, 5"), gpu_index("GPU-b", "GPU-a,GPU-b")) == (
        2,
        1,
        1,
    )
