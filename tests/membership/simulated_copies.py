"""The simulator's copies in memory, after `worker/{copy_store,memory_copies,recovery}.py`."""

from typing import NamedTuple

from elastic.membership.ledger import Outbox
from elastic.protocol.copies import ShardCopy
from elastic.protocol.records import StateId
from elastic.worker.memory_copies import keepers
from tests.membership.simulated_process import STEP_S, Link


class Copy(NamedTuple):
    description: ShardCopy
    chain: tuple
    outbox: Outbox
    held: Link | None = None
    verdict: Link | None = None


class Copies:
    def __init__(self, world):
        self.world, self.workers, self.setting = world, world.workers, world.setting
        self.lent = {}
        """By generation and position: a lender that has been asked, and its copy if it had one."""
        self.chains = {}
        """Of each state that there has been a copy of."""

    # A worker's store

    def add(self, process, copy):
        def key(each):
            return each.replica is None, each.position, each.state

        kept = {d: c for d, c in process.store.items() if key(d) != key(copy.description)}
        self.chains[copy.description.state] = copy.chain
        process.store = kept | {copy.description: copy}
        self.workers.update(process, copies=tuple(process.store))

    def drop(self, process, is_obsolete):
        kept = {each: copy for each, copy in process.store.items() if not is_obsolete(each)}
        if len(kept) < len(process.store):
            process.store = kept
            self.workers.update(process, copies=tuple(kept))

    def drop_left_behind(self, process):
        if process.status.holds is None:
            oldest = process.published - 1 - self.setting.memory_every
            self.drop(process, lambda copy: copy.state.step < oldest)

    # Parting copies

    def parting_copy(self, process):
        """What the worker would keep, should its replica end now."""
        if self.setting.size == 1 or process.status.holds is None or not process.sound:
            return None
        verdict = None if self.setting.updates_are_collective else process.applied
        description = ShardCopy(
            position=process.position,
            state=process.outbox.state,
            lineage=process.outbox.lineage,
            replica=process.replica.id,
            holds=process.status.holds,
            held=process.held and StateId(*process.held[:2]),
            has_verdict=verdict is not None,
        )
        return Copy(description, process.chain, process.outbox.copy(), process.held, verdict)

    def keep_shard(self, process):
        self.world.seen["round cut off"] += process.is_copying
        process.last_round = process.offered = None
        process.is_copying, process.is_confirmed = False, True
        if copy := self.parting_copy(process):
            if self.world.network_fails(0.08):
                self.world.seen["shard spoilt"] += 1
            else:
                self.add(process, copy)

    # Periodic copies

    def lacks_round(self, process):
        return not process.last_round or process.last_round[0] != process.status.holds

    def start_round(self, process):
        this = (process.status.holds, process.outbox.state)
        if not self.setting.memory_every or process.last_round == this:
            return
        outbox = process.outbox.copy()
        own = ShardCopy(position=process.position, state=outbox.state, lineage=outbox.lineage)
        process.last_round, process.offered = this, Copy(own, process.chain, outbox)
        process.is_copying, process.is_confirmed = True, False
        self.workers.later(self.world.random.uniform(0, STEP_S), self.finish_round, process)

    def finish_round(self, process):
        """It stays unfinished while a sibling whose copy this worker keeps does not send."""
        if not process.is_copying or process.is_parting:
            return
        members = process.replica.members
        chosen = zip(members, keepers([member.node for member in members]), strict=True)
        wards = [self.workers.processes[each.id] for each, at in chosen if at == process.position]
        if all(
            self.workers.awake(ward)
            and (ward.replica, ward.last_round) == (process.replica, process.last_round)
            for ward in wards
        ):
            process.is_copying = False
            for each in [process, *wards]:
                self.add(process, each.offered)

    def after_step(self, process):
        if not self.setting.memory_every:
            self.drop(process, lambda _: True)
        elif not process.is_confirmed:
            process.is_confirmed = True
            newest = process.last_round[1]
            self.drop(process, lambda copy: copy.state != newest or copy.replica is not None)

    # Loans

    def lend(self, process):
        if process.loans != process.assignment.loans:
            process.loans = process.assignment.loans
            for loan in process.loans:
                copy = process.store.get(loan.copy)
                self.lent[loan.generation, loan.copy.position] = process, copy
            self.world.faults.tempt(process)

    def fetch(self, plan, taker):
        """The taker's copy: None if it is gone, and False while the lender does not send."""
        number, description = plan.recovery.sources[taker.position]
        if number == taker.id:
            return taker.store.get(description)
        lender, copy = self.lent.get((plan.generation, taker.position), (None, None))
        return copy if lender and self.workers.awake(lender) else False
