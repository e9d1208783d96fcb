import pytest

from elastic.membership.ledger import Ledger, Outbox
from elastic.membership.roster import Roster
from tests.membership.simulator import Violation, simulate


def test_one_lineage_of_steps_whatever_happens():
    seen = simulate(range(400))
    hard = ("death", "eviction", "rollback", "coordinator", "waiting", "verdict passed on")
    assert all(seen[kind] > 10 for kind in hard), seen


def test_64_workers():
    assert simulate(range(4), workers=64)["regroup"] >= 4


@pytest.mark.slow
@pytest.mark.timeout(7200)
@pytest.mark.parametrize(("histories", "workers"), [(100_000, None), (5, 1024)])
def test_at_scale(histories, workers):
    assert simulate(range(histories), workers)["regroup"] >= histories


def accept_any_lineage(ledger, lineage, records, accept=Ledger.accept):
    return accept(ledger, ledger.mark.lineage, records)


def publish_at_once(outbox):
    return list(outbox.records)


def give_up_after_any_loss(roster, plan, holders=Roster.holders):
    return holders(roster, plan) if plan and roster.survivors(plan) == list(plan.replicas) else []


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (Ledger, "accept", accept_any_lineage),
        (Outbox, "due", publish_at_once),
        (Roster, "holders", give_up_after_any_loss),
    ],
)
def test_it_catches_broken_fencing(monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(Violation):
        simulate(range(3000))
