"""The driver's side of checkpoints: asking for them, and collecting their parts."""

import math
from concurrent.futures import Future

from elastic.errors import CheckpointError
from elastic.protocol.driver import CheckpointOutcome
from elastic.protocol.records import CheckpointId
from elastic.protocol.worker import CheckpointPart


class CheckpointRequests:
    def __init__(self, every_s: float | None, parts: int) -> None:
        self.request = 0
        """The number of the open request, or 0."""
        self.newest: CheckpointId | None = None
        self.parting: CheckpointOutcome | None = None
        """The last save, if the workers stopped training with it."""
        self._every_s, self._size = every_s, parts
        self._asked = 0
        self._since = 0.0
        self._waiting: list[tuple[int, Future[CheckpointId]]] = []
        self._parts: dict[CheckpointId, dict[int, CheckpointPart]] = {}

    @property
    def step(self) -> int:
        """The last that is saved."""
        return self.newest.step if self.newest else 0

    def ask(self, answer: Future[CheckpointId] | None = None) -> None:
        self.request = self._asked = self._asked + 1
        if answer:
            self._waiting.append((self.request, answer))

    def is_due(self, now: float, step: int) -> bool:
        unsaved = step > self.step
        overdue = self._every_s is not None and now - self._since >= self._every_s
        return unsaved and overdue and not self.request

    def collect(self, part: CheckpointPart) -> list[CheckpointPart] | None:
        """All parts of its checkpoint, if this was the last."""
        parts = self._parts.setdefault(part.name, {})
        parts[part.position] = part
        if len(parts) < self._size:
            return None
        self._parts = {name: parts for name, parts in self._parts.items() if name > part.name}
        return [parts[position] for position in sorted(parts)]

    def finish(self, committed: CheckpointOutcome, now: float) -> None:
        written, failure, self._since = committed.part, committed.failure, now
        if not failure:
            self.newest = committed.name
        self.parting = committed if written.ends_generation else None
        # After a parting save no further step boundary comes, and none is needed.
        met = math.inf if written.ends_generation else written.request
        if met >= self.request:
            self.request = 0
        self.answer(met, failure)

    def answer_at_rest(self, step: int, state_is_held: bool) -> None:
        """While nothing trains, a request gets what the last save of this step came to.

        After a failure it stays open for another try, if the state is still there.
        """
        if self.newest and self.newest.step == step:
            self.answer(math.inf, "")
        elif self.parting and self.parting.part.name.step == step and not state_is_held:
            self.answer(math.inf, self.parting.failure)

    def answer(self, up_to: float, failure: str) -> None:
        for number, waiting in self._waiting:
            if number <= up_to and (failure or self.newest is None):
                waiting.set_exception(
                    CheckpointError(failure or "The run has nothing to save yet.")
                )
            elif number <= up_to and self.newest:
                waiting.set_result(self.newest)
        self._waiting = [(number, waiting) for number, waiting in self._waiting if number > up_to]
