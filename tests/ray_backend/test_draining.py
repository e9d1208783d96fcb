"""A node that Ray marks as draining, as a cloud's preemption notice does."""

import time
from collections import Counter

import pytest
import ray
from ray._raylet import GcsClient
from ray.cluster_utils import Cluster
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

from elastic import ElasticTrainer
from elastic.ray_backend.connect import quiet_environment
from elastic.ray_backend.internals import forget_token, loopback_only
from elastic.util.environment import environment
from tests.support.faults import Script, events, kill, members, resize, settled, until
from tests.support.ports import agent_ports
from tests.support.raylets import passing_listen_port
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED, Noisy, Tokens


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
