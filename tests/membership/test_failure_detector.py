"""Who is evicted for a hang on a mesh, with the heartbeats in their most awkward order."""

from dataclasses import replace

import pytest

from elastic.membership.coordinator import Coordinator
from elastic.protocol.membership import (
    Assignment,
    CoordinatorSnapshot,
    CoordinatorState,
    Died,
    Notice,
    Rules,
    WorkerStatus,
)

RULES = Rules(2, 2, 0, 15, hang_timeout_s=600, startup_timeout_s=900, max_failures=5)


def evicted(coordinator, now, *inputs):
    commands = coordinator.decide(now, list(inputs))
    return [c.worker for c in commands if isinstance(c, Notice) and c.kind == "eviction"]


def stuck(worker, collectives, phase_s=601):
    return WorkerStatus(
        worker, port=1, built=0, phase="compute", phase_s=phase_s, collectives=collectives
    )


@pytest.fixture
def coordinator():
    """Workers 0 and 1 are one replica, and train."""
    coordinator = Coordinator(
        RULES,
        CoordinatorSnapshot(CoordinatorState(2, next_worker=2), {0: Assignment(), 1: Assignment()}),
        0,
    )
    coordinator.decide(0, [WorkerStatus(worker, port=1, phase="idle") for worker in (0, 1)])
    coordinator.decide(0, [stuck(worker, 0, phase_s=0) for worker in (0, 1)])
    assert len(coordinator.state.plan.members) == 2
    return coordinator


def test_the_waiter_gets_time_to_be_freed_once_the_culprit_is_gone(coordinator):
    assert evicted(coordinator, 601, stuck(0, 8), stuck(1, 7)) == [1]
    assert evicted(coordinator, 601.1) == []
    assert evicted(coordinator, 602, stuck(0, 8, 602)) == []


def test_the_waiter_is_not_blamed_when_the_culprit_dies_by_itself(coordinator):
    assert evicted(coordinator, 601, stuck(0, 8), Died(1, "killed")) == []


def test_one_that_stays_stuck_goes_even_if_it_has_a_new_sibling(coordinator):
    assert evicted(coordinator, 601, stuck(0, 8), stuck(1, 7)) == [1]
    newcomer = WorkerStatus(2, port=1, phase="idle")
    assert evicted(coordinator, 602, stuck(0, 8, 602), newcomer) == []
    assert evicted(coordinator, 618, stuck(0, 8, 618), replace(newcomer, phase="build")) == [0]
