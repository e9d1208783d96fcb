"""Running the membership's state machine, whose decisions go into the journal."""

from elastic.coordinator.launch import RunJournal
from elastic.membership.coordinator import Coordinator
from elastic.protocol.membership import (
    Command,
    CoordinatorState,
    Input,
    Overdue,
    Rules,
    WorkerStatus,
)


class Decisions:
    def __init__(self, journal: RunJournal, rules: Rules) -> None:
        self.snapshot = journal.record.snapshot
        self.coordinator = Coordinator(rules, self.snapshot, journal.record.now)
        self.snapshot.state = self.coordinator.state
        self._journal = journal
        self._beat_s = rules.beat_s
        self._statuses: dict[int, WorkerStatus] = {}
        """For the next batch. Only each worker's newest status counts."""
        self._inputs: list[Input] = []
        self._urgent = True
        self._decided_at = 0.0

    @property
    def state(self) -> CoordinatorState:
        return self.snapshot.state

    def add(self, item: Input, urgent: bool = True) -> None:
        """Queue an input. A status that is not `urgent` may wait for half a beat."""
        if isinstance(item, WorkerStatus):
            self._statuses[item.worker] = item
        else:
            self._inputs.append(item)
            if not isinstance(item, Overdue):  # a successor sees that for itself
                self._journal.touch()
        self._urgent |= urgent

    def decide(self) -> list[Command] | None:
        """The commands to carry out, or None if no decision is due."""
        now = self._journal.record.now
        if not self._urgent and now - self._decided_at < self._beat_s / 2:
            return None
        inputs: list[Input] = [*self._statuses.values(), *self._inputs]
        self._statuses = {}
        self._inputs = []
        self._urgent = False
        self._decided_at = now
        commands = self.coordinator.decide(now, inputs)
        self.snapshot.note(inputs, commands, self.coordinator.state)
        if commands:
            self._journal.touch()
        return commands
