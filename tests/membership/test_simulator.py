import pytest

from elastic.coordinator.publisher import Publisher
from elastic.membership.journal import Journal
from elastic.membership.ledger import Ledger, Outbox
from elastic.membership.newcomers import Newcomers
from elastic.membership.roster import Roster
from elastic.membership.salvage import Salvage
from tests.membership.simulator import Violation, simulate


def test_one_lineage_of_steps_whatever_happens():
    seen = simulate(range(400))
    hard = ["death", "eviction", "rollback", "coordinator", "waiting", "verdict passed on"]
    hard += ["fenced", "attach", "joiner failed", "flawed newcomer", "saved, then failed"]
    assert all(seen[kind] > 5 for kind in hard), seen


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


def confirm_rows_that_are_not_stored(publisher, lineage, records, publish=Publisher.publish):
    new = publish(publisher, lineage, records)
    publisher._record.stored = publisher.ledger.mark
    return new


def end_at_once(salvage):
    salvage._context.commands.append(salvage._state.failure)


@pytest.mark.parametrize(
    ("owner", "name", "broken", "noticed"),
    [
        (Ledger, "accept", accept_any_record, "missed or repeated|hole|did not end"),
        (Outbox, "due", publish_at_once, "two lineages|off the history"),
        (Roster, "holders", give_up_after_any_loss, "steps were lost|without saving|did not end"),
        (Journal, "_require_newest", lambda journal: None, "one number|one generation|twice"),
        (Journal, "then", act_before_the_journal, "one number|one generation|twice|after step"),
        (Publisher, "publish", confirm_rows_that_are_not_stored, "hole|missed|arrived after step"),
        (Newcomers, "includes", lambda newcomers, worker: False, "the run failed"),
        (Salvage, "steer", end_at_once, "without saving"),
    ],
    ids=["ledger", "votes", "holders", "epochs", "write-ahead", "receipts", "joiners", "salvage"],
)
def test_it_catches_a_broken_protocol(monkeypatch, owner, name, broken, noticed):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(Violation, match=noticed):
        simulate(range(3000))
