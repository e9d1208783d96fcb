"""The state that the coordinator's decisions share, and the commands that keep it true."""

from dataclasses import replace
from typing import Any

from elastic.membership.roster import Roster, RosterEntry
from elastic.protocol.membership import (
    Assignment,
    Command,
    CoordinatorSnapshot,
    End,
    Kill,
    Plan,
    Replica,
    Rules,
    Tell,
)
from elastic.protocol.states import Directive


class DecisionContext:
    """What the coordinator and its planner both work on, and the commands of this decision."""

    def __init__(self, rules: Rules, snapshot: CoordinatorSnapshot, now: float) -> None:
        self.rules = rules
        self.now = now
        self.state = replace(snapshot.state)
        self.roster = Roster(
            {n: RosterEntry(n, now, assignment) for n, assignment in snapshot.assignments.items()}
        )
        for number, status in snapshot.statuses.items():
            self.roster[number].hear(status, now)
        self.commands: list[Command] = []

    @property
    def min_workers(self) -> int:
        """How many members the next plan needs. A tie takes more than were asked for."""
        return max(self.rules.min_workers, self._workers_for_tie)

    @property
    def target(self) -> int:
        return max(self.state.target, self._workers_for_tie)

    @property
    def _workers_for_tie(self) -> int:
        dispute = self.state.dispute
        return dispute.replicas * self.rules.replica_size if dispute else 0

    def answers(self, worker: RosterEntry) -> bool:
        """Whether it was heard so recently that a plan may rely on it."""
        return worker.heard >= self.now - 3 * self.rules.beat_s

    def quarantine(self, node: str) -> None:
        """Keep the node's workers from joining, for twice as long each time."""
        quarantines = self.state.quarantines
        _, last_s = quarantines.get(node, (0, self.rules.silence_timeout_s))
        self.state.quarantines = quarantines | {node: (self.now + 2 * last_s, 2 * last_s)}

    def is_quarantined(self, node: str) -> bool:
        return node in self.state.quarantines and self.now < self.state.quarantines[node][0]

    def surviving_veterans(self) -> list[Replica]:
        return [r for r in self.roster.holders(self.state.plan) if r.id in self.state.veterans]

    def fail(self, end: End) -> None:
        """The one way to end the run with an error. `Salvage` takes it from here."""
        self.state.failure = self.state.failure or end

    def kill(self, worker: RosterEntry) -> None:
        del self.roster[worker.id]
        self.state.leaving -= {worker.id}
        self.commands.append(Kill(worker.id))

    def count_failure(self) -> None:
        """End the run after too many failures with no new step in between."""
        self.state.failures += 1
        self.state.failed_at = self.now
        if self.state.failures > self.rules.max_failures:
            reached = f"step {self.state.highest_step}"
            if self.rules.only_evaluates and not self.rules.profiles:
                reached = f"{self.state.most_scored} scored micro-batches"
            message = (
                f"Giving up after {self.state.failures} failures without getting past {reached} "
                f"(faults.max_failures is {self.rules.max_failures}). "
                "If workers are killed for lack of memory, lower train.micro_batch_size. "
                f"The last failure: {self.state.cause}"
            )
            self.fail(End("ClusterError", message))

    def assign(
        self,
        worker: RosterEntry,
        replica: Replica | None,
        plan: Plan | None = None,
        directive: Directive = Directive.RUN,
    ) -> None:
        last = worker.assignment
        worker.assignment = Assignment(last.number + 1, replica, plan, directive, loans=last.loans)
        self.send(worker)

    def amend(self, worker: RosterEntry, **changes: Any) -> None:
        number = worker.assignment.number + 1
        worker.assignment = replace(worker.assignment, number=number, **changes)
        self.send(worker)

    def send(self, worker: RosterEntry) -> None:
        worker.told = self.now
        self.commands.append(Tell(worker.id, worker.assignment))
