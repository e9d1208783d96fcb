"""A node that Ray marks as draining, as a cloud's preemption notice does."""

import time
from collections import Counter

import pytest
import ray
import torch
from ray._raylet import GcsClient
from ray.cluster_utils import Cluster
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

from elastic import ElasticTrainer
from elastic.control.client import Client
from elastic.control.lookup import look_up
from elastic.ray_backend.connect import quiet_environment
from elastic.ray_backend.internals import forget_token, loopback_only
from elastic.rundir.history import read_events
from elastic.rundir.storage import Folder
from elastic.util.environment import environment
from tests.support.drivers import actors
from tests.support.faults import Script, events, kill, members, resize, settled, until
from tests.support.ports import agent_ports
from tests.support.raylets import passing_listen_port
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED, Noisy, Slow, Tokens


def add_node(cluster, **options):
    small = {"object_store_memory": 100 << 20, "resources": {"TPU": 0}}
    with passing_listen_port():
        cluster.add_node(**small, **agent_ports(), **options)


@pytest.fixture
def two_nodes(tmp_path):
    forget_token()
    with environment(quiet_environment(tmp_path) | {"RAY_worker_niceness": "0"}), loopback_only():
        cluster = Cluster()
        try:
            add_node(cluster, num_cpus=0, include_dashboard=False)
            for _ in range(2):
                add_node(cluster, num_cpus=1)
            ray.init(address=cluster.address)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
            forget_token()


def test_the_last_copy_leaves_a_preempted_node_with_nothing_redone(two_nodes, configure, fit):
    nodes = []

    def preempt(trainer):
        (first,) = members(trainer)
        (coordinator,) = actors("ElasticCoordinator")
        assert (
            f"--node_id={ray.get_runtime_context().get_node_id()}" in coordinator.parent().cmdline()
        )
        deadline_ms = int(time.time() + 300) * 1000
        accepted, _ = GcsClient(two_nodes.address).drain_node(
            first.node, DRAIN_NODE_REASON_PREEMPTION, "spot", deadline_ms
        )
        assert accepted
        (second,) = until(lambda: [w for w in members(trainer) if w.id != first.id])
        nodes.extend([first.node, second.node])

    script = Script({4: preempt})
    config = configure(train=GATED, faults={"max_failures": 0})
    result = ElasticTrainer(Noisy(), config, [script]).fit()
    assert nodes[0] != nodes[1]
    assert [event.node for event in events(result, "drain")] == nodes[:1]
    assert script.steps == list(range(1, 13))
    assert_same_bits(result, fit(Noisy(), train=GATED))


@pytest.mark.slow
def test_replicas_keep_to_their_nodes_and_hold_nothing_that_they_left(two_nodes, configure):
    for _ in range(3):
        add_node(two_nodes, num_cpus=3)

    def check(workers):
        def action(trainer):
            settled(workers)(trainer)
            assert set(Counter(w.node for w in members(trainer)).values()) == {2}
            until(lambda: ray.available_resources()["CPU"] == 11 - workers, "the rest to be free")

        return action

    def drain(trainer):
        gone = trainer.drain(members(trainer)[0].node)
        until(lambda: not {w.id for w in trainer.status().workers} & set(gone))

    until(lambda: ray.available_resources()["CPU"] == 11)
    actions = {2: check(4), 4: [kill(0), check(4)], 6: [drain, check(4)], 8: [resize(2), check(2)]}
    config = configure((2, 4), train=GATED, mesh={"shard": 2})
    assert len(ElasticTrainer(Tokens(), config, [Script(actions)]).fit().history) == 12


@pytest.mark.slow
def test_a_detached_run_outlives_the_node_of_its_driver_and_coordinator(two_nodes, configure, fit):
    before = set(two_nodes.worker_nodes)
    add_node(two_nodes, num_cpus=0, labels={"role": "driver"})
    (doomed,) = two_nodes.worker_nodes - before
    config = configure(run={"detached": True}, train={"steps": 10**6, "micro_batch_size": 10})
    run = Folder.at(config["run"]["storage_path"]) / config["run"]["name"]

    @ray.remote(num_cpus=0, max_retries=0, label_selector={"role": "driver"})
    def drive():
        ElasticTrainer(Slow(), config).fit()

    def past(step):
        def check():
            status = run.exists("run.json") and look_up(Client(run))
            return hasattr(status, "workers") and status.step > step and status

        return until(check, "more steps", 200, every_s=0.2)

    drive.remote()
    first = past(2)
    two_nodes.remove_node(doomed, allow_graceful=False)
    until(lambda: "coordinator" in [event.kind for event in read_events(run)], "a successor")
    assert past(first.step + 5).workers == first.workers

    script = Script({"resume": lambda trainer: trainer.stop()})
    result = ElasticTrainer(Slow(), config, [script]).fit()
    assert script.steps == list(range(script.events[0].step + 1, len(result.history) + 1))
    calm = fit(Slow(pace_s=0), train={"steps": len(result.history), "micro_batch_size": 10})
    torch.testing.assert_close(result.state_dict(), calm.state_dict(), rtol=0, atol=0)
