"""When pings have a node evicted, and when they do not: the real Coordinator, on a fake clock."""

import pytest

from elastic.config import Config
from elastic.driver.preflight import rules
from elastic.membership.silent_nodes import BAN_S, MOST_AT_ONCE
from elastic.protocol import membership as m
from elastic.protocol.copies import ShardCopy
from elastic.protocol.pings import PingResult
from elastic.protocol.records import StateId
from tests.membership.obedient_run import HANG_S, SILENCE_S, Run

FOUND_S = 2
"""One second to be overdue, and one for the ping."""


class PingedRun(Run):
    """Worker n is on `nodes[n]`. Each ping has its results one second later."""

    def __init__(self, nodes, head="head", **options):
        self.head, self.results, self.cuts = head, [], set()
        self.nodes = nodes
        super().__init__(len(nodes), **options)

    def silence(self, node):
        self.frozen |= {n for n, each in enumerate(self.nodes) if each == node}
        self.cuts |= {(side, node) for side in (self.head, *self.nodes) if side != node}

    def decide(self, *inputs):
        for worker, node in enumerate(self.nodes):
            if worker in self.statuses:
                self.set(worker, node=node, address=node)
        before = len(self.commands)
        super().decide(*inputs, *self.results, *map(m.Overdue, self.frozen))
        self.results = [
            PingResult(sent.ping.number, side, (side, sent.ping.address) not in self.cuts)
            for sent in self.commands[before:]
            if isinstance(sent, m.SendPing)
            for side in (self.head, *(self.nodes[n] for n in sent.witnesses))
        ]

    def sent(self, kind):
        return [command for command in self.commands if isinstance(command, kind)]


@pytest.mark.parametrize("phase", ["compute", "reduce", "boot", "restore"])
def test_all_workers_of_a_silent_node_go_at_once_and_the_others_keep_the_state(phase):
    run = PingedRun("abbc", phase=phase)
    lineage = run.plan.lineage
    run.silence("b")
    assert run.wait(FOUND_S) == [1, 2]
    assert "its node went silent 2.0 s ago" in run.evictions[0].message
    run.wait(1)
    assert (run.members, run.plan.lineage, len(run.sent(m.Spawn))) == ([0, 3], lineage, 1)


def test_a_silent_spare_goes_without_a_new_generation():
    run = PingedRun("abc", spares=1)
    run.decide(m.Scale(2))
    run.wait(2)
    plan = run.plan
    run.silence("c")
    assert run.wait(FOUND_S) == [2]
    assert run.plan == plan


@pytest.mark.parametrize(
    "cuts",
    [(), ("head",), ("b",), ("head", "b")],
    ids=["paused", "the coordinator is cut off", "a witness is", "one witness of two gets through"],
)
def test_one_answer_gives_a_worker_the_whole_silence_timeout(cuts):
    run = PingedRun("abc")
    run.frozen.add(0)
    run.cuts = {(side, "a") for side in cuts}
    assert run.wait(SILENCE_S) == []
    assert run.wait(1) == [0]


def test_a_node_that_goes_silent_while_its_worker_is_paused_is_found_too():
    run = PingedRun("ab")
    run.frozen.add(0)
    assert run.wait(5) == []
    run.silence("a")
    assert run.wait(FOUND_S + 1) == [0]


def test_a_long_pause_gets_few_pings():
    run = PingedRun("ab", phase="restore")
    run.frozen.add(0)
    assert run.wait(HANG_S) == []
    assert len(run.sent(m.SendPing)) < 32  # from four sides, they fit a backlog of 128


def test_a_node_is_not_pinged_while_one_of_its_workers_is_heard():
    run = PingedRun("aab")
    run.frozen.add(0)
    run.wait(SILENCE_S)
    assert not run.sent(m.SendPing)


def test_a_heartbeat_voids_the_pings_before_it():
    run = PingedRun("ab")
    run.silence("a")
    run.wait(1)
    run.frozen.clear()
    assert run.wait(SILENCE_S) == []


def test_results_that_were_held_up_are_void_and_the_node_is_asked_again():
    run = PingedRun("ab")
    run.silence("a")
    run.wait(1)
    run.now += 3
    assert run.wait(1) == []
    assert run.wait(1) == [0]


@pytest.mark.parametrize(("nodes", "limit_s"), [("ab", FOUND_S), ("abc", SILENCE_S + 1)])
def test_the_coordinators_own_node_is_one_side_unless_there_is_no_third(nodes, limit_s):
    run = PingedRun(nodes, head="a")
    for node in nodes[1:]:
        run.silence(node)
    assert run.wait(limit_s - 1) == []
    assert run.wait(1) == list(range(1, len(nodes)))


def test_a_partition_is_resolved_a_bounded_number_of_nodes_at_a_time():
    nodes = [f"n{number}" for number in range(MOST_AT_ONCE + 3)]
    run = PingedRun(nodes)
    for node in nodes[1:]:
        run.silence(node)
    assert len(run.wait(FOUND_S)) == MOST_AT_ONCE
    assert len(run.wait(1)) == 2


def test_the_last_copy_keeps_the_hang_timeout_though_a_spare_confirms_its_silence():
    run = PingedRun("ab", spares=1, phase="callbacks")
    run.decide(m.Scale(1))
    run.wait(2)
    run.silence("a")
    assert run.wait(HANG_S) == []
    assert run.wait(1) == [0]


def test_a_copy_that_is_paused_does_not_vouch_for_the_state():
    run = PingedRun("abc", spares=1, phase="callbacks")
    run.decide(m.Scale(2))
    run.wait(2)
    run.silence("a")
    run.frozen.add(1)
    assert run.wait(2 * SILENCE_S) == []


@pytest.mark.parametrize(
    ("nodes", "copied", "limit_s"),
    [("abcd", (), FOUND_S), ("ab", (0, 1), SILENCE_S + 1), ("ab", (), HANG_S + 1)],
    ids=["another replica has it", "steps would repeat", "it is the last"],
)
def test_a_shard_is_given_up_at_once_only_if_no_step_is_lost(nodes, copied, limit_s):
    run = PingedRun(nodes, replica_size=2, phase="callbacks")
    lineage = run.plan.lineage
    copies = [ShardCopy(position=at, state=StateId(lineage, 3), lineage=lineage) for at in copied]
    run.set(1, copies=tuple(copies))
    run.silence("a")
    assert run.wait(limit_s - 1) == []
    assert run.wait(1) == [0]


@pytest.mark.parametrize("comes_back", [True, False])
def test_replacements_avoid_the_node_until_it_answers_or_ray_has_given_it_up(comes_back):
    def avoided():
        return run.sent(m.Spawn)[-1].avoid_nodes

    run = PingedRun("ab")
    run.silence("a")
    run.wait(FOUND_S + 30)
    assert avoided() == {"a"}
    if comes_back:
        run.cuts.remove(("b", "a"))
    run.wait(6 if comes_back else int(BAN_S) - 30)
    assert avoided() == set()
    pings = len(run.sent(m.SendPing))
    run.wait(10)
    assert len(run.sent(m.SendPing)) == pings


def test_a_node_timeout_as_long_as_the_silence_timeout_turns_pings_off():
    run = PingedRun("ab", node_timeout_s=SILENCE_S)
    run.silence("a")
    assert run.wait(SILENCE_S) == []
    assert not run.sent(m.SendPing)


@pytest.mark.parametrize(
    ("silence_s", "node_s", "expected_s"), [(15, None, 1), (2, None, 1), (120, None, 8), (15, 4, 4)]
)
def test_the_node_timeout_follows_the_silence_timeout_unless_it_is_set(
    silence_s, node_s, expected_s
):
    config = Config()
    config.faults.silence_timeout_s, config.faults.node_timeout_s = silence_s, node_s
    assert rules(config).node_timeout_s == expected_s
