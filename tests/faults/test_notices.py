"""A cloud's notice, SIGTERM to a worker, and a drain of the coordinator's own node."""

import signal

import pytest

from tests.support.cloud import metadata_service
from tests.support.faults import events, members, saved, settled, until
from tests.support.tasks import Noisy


@pytest.fixture
def shared_memory():
    return True


def gone(worker):
    return lambda trainer: until(lambda: worker not in [w.id for w in trainer.status().workers])


@pytest.mark.parametrize("cloud", ["aws", "gcp", "azure"])
def test_a_notice_drains_the_nodes_that_get_it_and_the_run_saves(survives, cloud):
    def withdraw(trainer):
        service.override = lambda request: request.reply(503, "")
        trainer.cluster.resize(1)

    with metadata_service(cloud) as service:
        faults = {"preemption_notices": cloud, "preemption_endpoint": service.url}
        notice = [lambda t: t.cluster.resize(0), lambda _: service.preempt()]
        result = survives(
            Noisy(),
            1,
            {4: [*notice, saved(4), gone(0), withdraw]},
            cluster={"node_of": "node-{}".format},
            faults=faults | {"max_failures": 0},
        )
    (drain,) = events(result, "drain")
    assert drain.node == "node-0"
    assert not events(result, "rollback")


def test_sigterm_drains_a_worker(survives):
    def terminate(trainer):
        trainer.cluster.signal(members(trainer)[0].id, signal.SIGTERM)

    script = {2: settled(2), 4: [terminate, gone(0)]}
    result = survives(Noisy(), (1, 2), script, faults={"max_failures": 0})
    assert "SIGTERM" in events(result, "drain")[0].message
    assert not events(result, "death")


def test_the_run_saves_at_once_when_the_coordinators_node_drains(survives):
    result = survives(Noisy(), 1, {4: [lambda t: t.cluster.drain_node("head"), saved(4)]})
    assert [event.step for event in events(result, "checkpoint")] == [4, 12]
    assert not events(result, "leave")
