"""The driver's line to the coordinator, which may die at any moment."""

from collections.abc import Callable

from elastic.driver.backend import Backend
from elastic.errors import ClusterError
from elastic.protocol.membership import (
    Command,
    CoordinatorLost,
    CoordinatorSnapshot,
    Decision,
    Input,
    Rules,
    WorkerStatus,
)


class CoordinatorChannel:
    """One batch of inputs is out at a time. If its answer never comes, a new coordinator gets
    what the last answer left, and the same batch again."""

    def __init__(
        self,
        backend: Backend,
        rules: Rules,
        snapshot: CoordinatorSnapshot,
        announce: Callable[[str], None],
    ) -> None:
        self.snapshot = snapshot
        self._backend, self._rules, self._announce = backend, rules, announce
        self._incarnation = 0
        self._losses = 0
        """In a row, with no answer in between."""
        self._statuses: dict[int, WorkerStatus] = {}
        self._inputs: list[Input] = []
        self._urgent = True
        self._out: list[Input] | None = None
        self._sent = 0.0
        self._answered = False
        backend.new_coordinator(0, self.snapshot, 0.0)

    def add(self, item: Input, urgent: bool = True) -> None:
        if isinstance(item, WorkerStatus):
            self._statuses[item.worker] = item
        else:
            self._inputs.append(item)
        self._urgent |= urgent

    def tick(self, now: float) -> None:
        if self._out is not None:
            limit = (
                self._rules.silence_timeout_s if self._answered else self._rules.startup_timeout_s
            )
            if now - self._sent > limit:
                self.lost(CoordinatorLost(self._incarnation, "it did not answer"), now)
        elif self._urgent or now - self._sent >= self._rules.beat_s / 2:
            self._out = [*self._statuses.values(), *self._inputs]
            self._statuses, self._inputs, self._urgent, self._sent = {}, [], False, now
            self._backend.decide(now, self._out)

    def answered(self, decision: Decision) -> list[Command]:
        if decision.incarnation != self._incarnation or self._out is None:
            return []
        self.snapshot.note(self._out, decision.commands, decision.state)
        self._out, self._answered, self._losses = None, True, 0
        return decision.commands

    def lost(self, loss: CoordinatorLost, now: float) -> None:
        if loss.incarnation != self._incarnation:
            return
        self._losses += 1
        if self._losses > self._rules.max_failures + 1:
            raise ClusterError(
                f"The coordinator was lost {self._losses} times in a row: {loss.reason}"
            )
        self._announce(f"The coordinator was lost, and a new one takes over: {loss.reason}")
        self._incarnation += 1
        self._backend.new_coordinator(self._incarnation, self.snapshot, now)
        unanswered = self._out or []
        newer, self._statuses = (
            self._statuses,
            {i.worker: i for i in unanswered if isinstance(i, WorkerStatus)},
        )
        self._statuses |= newer
        self._inputs[:0] = [item for item in unanswered if not isinstance(item, WorkerStatus)]
        self._out, self._urgent, self._answered = None, True, False
