"""Who is evicted for a hang on a mesh, with the reports in their most awkward order."""

from dataclasses import replace

import pytest

from elastic.membership.machine import Machine
from elastic.membership.messages import (
    Died,
    Memory,
    Notice,
    Order,
    Recall,
    Rules,
    Status,
)

RULES = Rules(2, 2, 0, 15, hang_timeout_s=600, startup_timeout_s=900, max_failures=5)


def evicted(machine, now, *inputs):
    commands = machine.decide(now, list(inputs))
    return [c.worker for c in commands if isinstance(c, Notice) and c.kind == "eviction"]


def stuck(worker, collectives, phase_s=601):
    return Status(
        worker, port=1, built=0, phase="compute", phase_s=phase_s, collectives=collectives
    )


@pytest.fixture
def machine():
    """Workers 0 and 1 are one replica, and train."""
    machine = Machine(RULES, Recall(Memory(2, next_worker=2), {0: Order(), 1: Order()}), 0)
    machine.decide(0, [Status(worker, port=1, phase="idle") for worker in (0, 1)])
    machine.decide(0, [stuck(worker, 0, phase_s=0) for worker in (0, 1)])
    assert len(machine.memory.plan.members) == 2
    return machine


def test_the_waiter_gets_time_to_be_freed_once_the_culprit_is_gone(machine):
    assert evicted(machine, 601, stuck(0, 8), stuck(1, 7)) == [1]
    assert evicted(machine, 601.1) == []
    assert evicted(machine, 602, stuck(0, 8, 602)) == []


def test_the_waiter_is_not_blamed_when_the_culprit_dies_by_itself(machine):
    assert evicted(machine, 601, stuck(0, 8), Died(1, "killed")) == []


def test_one_that_stays_stuck_goes_even_if_it_has_a_new_sibling(machine):
    assert evicted(machine, 601, stuck(0, 8), stuck(1, 7)) == [1]
    newcomer = Status(2, port=1, phase="idle")
    assert evicted(machine, 602, stuck(0, 8, 602), newcomer) == []
    assert evicted(machine, 618, stuck(0, 8, 618), replace(newcomer, phase="build")) == [0]
