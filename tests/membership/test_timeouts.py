"""When each time limit runs out and who is blamed then: the real Coordinator, on a fake clock."""

import pytest

from elastic.protocol import membership as m
from elastic.protocol.copies import ShardCopy
from elastic.protocol.records import StateId
from tests.membership.obedient_run import HANG_S, SILENCE_S, STARTUP_S, Run


@pytest.mark.parametrize("phase", ["compute", "reduce", "update", "callbacks"])
def test_a_silent_worker_goes_after_the_silence_timeout_and_the_others_keep_the_state(phase):
    run = Run(3, phase=phase)
    lineage = run.plan.lineage
    run.frozen.add(0)
    assert run.wait(SILENCE_S) == []
    assert run.wait(1) == [0]
    assert "did not answer for 16.0 s" in run.evictions[0].message
    assert run.wait(1) == []
    assert (run.members, run.plan.lineage) == ([1, 2], lineage)


@pytest.mark.parametrize("phase", ["boot", "restore"])
def test_a_worker_that_is_silent_while_it_starts_has_the_startup_timeout(phase):
    run = Run(2, phase="callbacks")
    run.enter(phase, 1)
    run.decide()
    run.frozen.add(1)
    assert run.wait(STARTUP_S) == []
    assert run.wait(1) == [1]


@pytest.mark.parametrize("workers", [1, 2])
def test_the_last_copies_may_be_silent_until_the_hang_timeout(workers):
    run = Run(workers)
    run.frozen |= set(range(workers))
    assert run.wait(HANG_S) == []
    assert run.wait(1) == list(range(workers))
    assert run.plan is None


def test_a_last_copy_that_wakes_goes_on_in_the_same_plan():
    run = Run(1, phase="callbacks")
    plan = run.plan
    run.frozen.add(0)
    assert run.wait(HANG_S) == []
    run.frozen.clear()
    assert run.wait(HANG_S) == []
    assert run.plan == plan


def test_of_two_silent_copies_the_second_goes_once_the_first_has_woken():
    run = Run(2)
    run.frozen |= {0, 1}
    assert run.wait(3 * SILENCE_S) == []
    run.frozen.remove(1)
    assert run.wait(1) == [0]


@pytest.mark.parametrize(
    ("kept", "lineages_ago", "limit_s"),
    [((0, 1), 0, SILENCE_S), ((1,), 0, HANG_S), ((0, 1), 1, HANG_S)],
    ids=["covered", "not covered", "void copies"],
)
def test_a_silent_worker_of_a_lone_replica_goes_soon_if_a_sibling_has_its_shard(
    kept, lineages_ago, limit_s
):
    run = Run(2, replica_size=2, phase="callbacks")
    lineage = run.plan.lineage - lineages_ago
    copies = [ShardCopy(position=at, state=StateId(lineage, 3), lineage=lineage) for at in kept]
    run.set(1, copies=tuple(copies))
    run.frozen.add(0)
    assert run.wait(limit_s) == []
    assert run.wait(1) == [0]


def test_steps_that_outlast_the_silence_timeout_evict_nobody():
    run = Run(2)
    plan = run.plan
    assert run.wait(HANG_S // 2) == []
    run.enter("reduce", 0)
    assert run.wait(HANG_S // 2) == []
    assert run.plan == plan


@pytest.mark.parametrize(
    ("phase", "limit_s"),
    [
        *((phase, HANG_S) for phase in ("load", "compute", "update", "evaluate", "audit", "check")),
        *((phase, STARTUP_S) for phase in ("build", "restore")),
    ],
)
def test_a_hung_worker_goes_with_its_stack_and_those_that_wait_for_it_stay(phase, limit_s):
    run = Run(3, phase="vote")
    run.enter(phase, 1, stack="in __getitem__")
    assert run.wait(limit_s) == []
    assert run.wait(2) == [1]
    assert run.evictions[0].message.endswith(f"'{phase}' for {limit_s + 1} s, at:\nin __getitem__")
    assert run.members == [0, 2]


@pytest.mark.parametrize(("phase", "limit_s"), [("compute", HANG_S), ("build", STARTUP_S)])
def test_on_a_mesh_the_sibling_that_lags_goes_although_the_waiter_is_overdue_first(phase, limit_s):
    run = Run(2, replica_size=2)
    run.enter(phase, 0, collectives=8)
    run.wait(10)
    run.enter(phase, 1, collectives=7)
    assert run.wait(limit_s) == []
    assert run.wait(1) == [1]
    assert run.wait(2 * SILENCE_S) == []


def test_when_all_wait_for_each_other_they_get_a_new_group_and_nobody_goes():
    run = Run(3, phase="reduce")
    generation = run.plan.generation
    run.wait(HANG_S)
    assert run.plan.generation == generation
    run.wait(2)
    assert (run.plan.generation, run.members, run.evictions) == (generation + 1, [0, 1, 2], [])


@pytest.mark.parametrize(("claimant", "peer"), [(0, 1), (1, 0)])
def test_of_two_that_cannot_reach_each_other_the_younger_goes(claimant, peer):
    run = Run(3, phase="reduce")
    run.set(claimant, unreachable=(peer,))
    assert run.wait(2) == []
    assert run.wait(1) == [1]
    assert "it and worker 0 cannot reach each other" in run.evictions[0].message


def test_a_worker_that_cannot_reach_a_frozen_peer_is_not_blamed_for_it():
    run = Run(2, phase="reduce")
    run.frozen.add(0)
    run.set(1, unreachable=(0,))
    assert run.wait(SILENCE_S) == []
    assert run.wait(1) == [0]


def test_a_worker_that_both_its_peers_and_the_driver_have_lost_costs_no_timeout():
    run = Run(2)
    run.frozen.add(0)
    run.decide(m.Unanswered(0))
    assert run.wait(1) == []  # one witness is not enough
    run.enter("idle", 1, left=run.plan.generation, broken="connection reset")
    assert run.wait(2) == [0]


def test_the_wait_for_min_workers_lasts_while_one_reads_its_way_through_the_data():
    run = Run(2, least=2, phase="callbacks")
    run.decide(m.Died(0, "killed"))
    run.statuses[2] = m.WorkerStatus(2, "node-2", phase="idle", reading=True)
    run.wait(2 * STARTUP_S)
    run.set(2, reading=False)
    run.wait(STARTUP_S - 2)
    assert not any(isinstance(command, m.End) for command in run.commands)
    run.wait(5)
    assert any(isinstance(command, m.End) for command in run.commands)


def test_the_wait_for_min_workers_ends_after_the_startup_timeout():
    def ends():
        return [command for command in run.commands if isinstance(command, m.End)]

    run = Run(2, least=2, phase="callbacks")
    run.decide(m.Died(0, "killed"))
    run.decide()
    run.decide()
    run.wait(STARTUP_S)
    assert (run.members, run.plan.train, ends()) == ([1], False, [])
    run.wait(2)
    (end,) = ends()
    assert end.starved
    assert "(faults.startup_timeout_s), 1 of the 2 workers" in end.message
