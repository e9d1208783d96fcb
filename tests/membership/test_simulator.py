from dataclasses import replace

import pytest

from elastic.coordinator.publisher import Publisher
from elastic.membership import judgment
from elastic.membership.disputes import Disputes
from elastic.membership.failure_detector import FailureDetector
from elastic.membership.journal import Journal
from elastic.membership.ledger import Ledger, Outbox
from elastic.membership.newcomers import Newcomers
from elastic.membership.recovery import Shards
from elastic.membership.roster import Roster
from elastic.membership.salvage import Salvage
from elastic.membership.silent_nodes import SilentNodes
from elastic.rundir import checkpoints
from tests.membership import simulated_copies
from tests.membership.simulator import Violation, simulate


def test_one_lineage_of_steps_whatever_happens():
    seen = simulate(range(400))
    hard = ["death", "eviction", "rollback", "coordinator", "waiting", "verdict passed on"]
    hard += ["fenced", "attach", "joiner failed", "flawed newcomer", "saved, then failed"]
    hard += [
        "recovery",
        "round cut off",
        "shard spoilt",
        "protected loss",
        "conviction",
        "discarded",
        "silent node",
        "ping answered",
    ]
    assert all(seen[kind] > 2 for kind in hard), dict(seen)


def test_a_tie_with_no_room_for_a_third_worker_saves_and_names_both():
    cluster = {"size": 1, "nodes": 2, "per_node": 1, "spares": 0}
    assert simulate(range(8), workers=2, mood="wrong numbers", **cluster)["tie without room"]


def test_64_workers():
    assert simulate(range(4), workers=64)["regroup"] >= 4


@pytest.mark.slow
@pytest.mark.timeout(7200)
@pytest.mark.parametrize(("histories", "workers"), [(100_000, None), (5, 1024)])
def test_at_scale(histories, workers):
    assert simulate(range(histories), workers)["regroup"] >= histories


def accept_any_record(ledger, lineage, records):
    return records


def publish_at_once(outbox, published):
    return list(outbox.records)


def give_up_after_any_loss(roster, plan, holders=Roster.holders):
    return holders(roster, plan) if plan and roster.survivors(plan) == list(plan.replicas) else []


def act_before_the_journal(journal, effect):
    effect()


def confirm_unstored_rows(publisher, lineage, records, publish=Publisher.publish):
    new = publish(publisher, lineage, records)
    publisher._record.stored = publisher.ledger.mark
    return new


def end_at_once(salvage):
    salvage._context.commands.append(salvage._state.failure)


def any_copy_vouches(shards, last, copies):
    return {copy.state for copy in copies}


def next_sibling_keeps(nodes):
    return [(position + 1) % len(nodes) for position in range(len(nodes))]


def first_claim_is_true(group):
    return min(group).digest


def hear_no_answer(silent_nodes, result, hear=SilentNodes.hear):
    hear(silent_nodes, replace(result, answered=False))


def prune_the_trusted(folder, newest, keep, damaged, trusted, prune=checkpoints.prune):
    prune(folder, newest, keep, damaged)


# Kinds of history in which each mistake soon shows
PLAIN = {"mood": "anything", "size": 1, "verify_every": 0}
PAIR = {"mood": "shards", "size": 1, "workers": 2}
CALM = {"mood": "harmless", "size": 1}
TWO_BY_TWO = {"mood": "shards", "size": 2, "workers": 4}
LONE = {"mood": "one loss", "size": 4, "workers": 4, "per_node": 2, "memory_every": 3}
DRAINS = {"mood": "drains", "size": 2, "workers": 2}
WRONG = {"mood": "wrong numbers", "size": 1, "workers": 3, "keep": 1}
APART = {"mood": "one loss", "size": 1, "workers": 2, "per_node": 1}
SPLIT = {"mood": "one loss", "size": 2, "workers": 2, "per_node": 1}

TWICE = "one number|one generation|twice"
MISTAKES = {
    "ledger": (Ledger, "accept", accept_any_record, PLAIN, "missed or repeated|hole|did not end"),
    "votes": (Outbox, "due", publish_at_once, PAIR, "two lineages|off the history"),
    "holders": (Roster, "holders", give_up_after_any_loss, PLAIN, "were lost|saving|did not end"),
    "epochs": (Journal, "_require_newest", lambda _: None, CALM, f"{TWICE}|did not end"),
    "write-ahead": (Journal, "then", act_before_the_journal, PLAIN, f"{TWICE}|after step"),
    "receipts": (Publisher, "publish", confirm_unstored_rows, PLAIN, "history|missed|after step"),
    "joiners": (Newcomers, "includes", lambda *_: False, CALM, "the run failed"),
    "salvage": (Salvage, "steer", end_at_once, PLAIN, "without saving"),
    "tips": (Shards, "_tips", lambda *_: set(), TWO_BY_TWO, "each position had a survivor"),
    "vouching": (Shards, "_tips", any_copy_vouches, LONE, "redone in its lineage"),
    "parting": (Shards, "are_coming", lambda _: False, TWO_BY_TWO, "a survivor|copies|dismissed"),
    "lenders": (Shards, "lenders", lambda _: frozenset(), DRAINS, "dismissed|a failure"),
    "keepers": (simulated_copies, "keepers", next_sibling_keeps, LONE, "too few|more steps"),
    "truth": (judgment, "_truth", first_claim_is_true, WRONG, "healthy worker"),
    "poison": (Disputes, "_go_back", lambda *_: None, WRONG, "culprit's numbers"),
    "offences": (Disputes, "_count_offence", lambda *_: None, WRONG, "two verdicts"),
    "pings": (SilentNodes, "hear", hear_no_answer, APART, "taken for silent"),
    "haste": (FailureDetector, "_state_was_heard_after", lambda *_: True, SPLIT, "in haste"),
    "pins": (checkpoints, "prune", prune_the_trusted, WRONG, "was pruned"),
}
FIRST_SEEDS = {"votes": 136, "write-ahead": 456, "lenders": 95, "truth": 40, "haste": 45}
"""Where the rarer mistakes show. It only saves time: the search goes on from there."""


@pytest.mark.parametrize("mistake", MISTAKES)
def test_it_catches_a_broken_protocol(monkeypatch, mistake):
    owner, name, broken, setting, noticed = MISTAKES[mistake]
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(Violation, match=noticed):
        simulate(range(FIRST_SEEDS.get(mistake, 0), 3000), **setting)
