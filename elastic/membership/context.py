"""The state that the coordinator's decisions share, and the commands that keep it true."""

from dataclasses import replace

from elastic.membership.roster import Roster, RosterEntry
from elastic.protocol.membership import (
    Assignment,
    Command,
    CoordinatorSnapshot,
    Directive,
    End,
    Kill,
    Plan,
    Replica,
    Rules,
    Tell,
)


class DecisionContext:
    def __init__(self, rules: Rules, snapshot: CoordinatorSnapshot, now: float) -> None:
        self.rules, self.now = rules, now
        self.state = replace(snapshot.state)
        self.roster = Roster(
            {n: RosterEntry(n, now, assignment) for n, assignment in snapshot.assignments.items()}
        )
        for number, status in snapshot.statuses.items():
            self.roster[number].hear(status, now)
        self.out: list[Command] = []
        self.cause = "a worker was lost"
        """Of the last failure."""
        self.excused = False
        """The last loss was of a drained worker, which counts as no failure."""
        self.failed_at = -float("inf")
        self.quarantine: dict[str, tuple[float, float]] = {}
        """By node: until when, and for how long, its workers may not join."""

    def kill(self, worker: RosterEntry) -> None:
        del self.roster[worker.id]
        self.state.leaving -= {worker.id}
        self.out.append(Kill(worker.id))

    def count_failure(self) -> None:
        excused, self.excused = self.excused, False
        if excused:
            return
        self.state.failures += 1
        self.failed_at = self.now
        if self.state.failures > self.rules.max_failures:
            message = (
                f"Giving up after {self.state.failures} failures without getting past step "
                f"{self.state.highest_step} (faults.max_failures is {self.rules.max_failures}). "
                "If workers are killed for lack of memory, lower train.micro_batch_size. "
                f"The last failure: {self.cause}"
            )
            self.out.append(End("ClusterError", message))

    def assignment(
        self,
        worker: RosterEntry,
        replica: Replica | None,
        plan: Plan | None = None,
        directive: Directive = Directive.RUN,
    ) -> None:
        worker.assignment = Assignment(worker.assignment.number + 1, replica, plan, directive)
        self.send(worker)

    def send(self, worker: RosterEntry) -> None:
        worker.told = self.now
        self.out.append(Tell(worker.id, worker.assignment))
