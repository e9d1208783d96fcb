"""Requests for a checkpoint, from the timer or the user, and the answers to them."""

import math
from concurrent.futures import Future

from elastic.errors import CheckpointError
from elastic.protocol.driver import CheckpointOutcome
from elastic.protocol.records import CheckpointId


class CheckpointRequests:
    """Requests are numbered, and a checkpoint meets all up to the number that its workers saw."""

    def __init__(self, every_s: float | None) -> None:
        self.open_request = 0
        """The number of the newest request that is not yet met, or 0."""
        self.newest: CheckpointId | None = None
        """The newest whole checkpoint."""
        self.final: CheckpointOutcome | None = None
        """The last outcome, if the workers stopped training with that checkpoint."""
        self._every_s = every_s
        self._asked = 0
        self._last_save = 0.0
        self._waiting: list[tuple[int, Future[CheckpointId]]] = []

    @property
    def saved_step(self) -> int:
        return self.newest.step if self.newest else 0

    def ask(self, answer: Future[CheckpointId] | None = None) -> None:
        self._asked += 1
        self.open_request = self._asked
        if answer:
            self._waiting.append((self._asked, answer))

    def timer_is_due(self, now: float) -> bool:
        overdue = self._every_s is not None and now - self._last_save >= self._every_s
        return overdue and not self.open_request

    def finish(self, outcome: CheckpointOutcome, now: float) -> None:
        self._last_save = now
        if not outcome.failure:
            self.newest = outcome.name
        self.final = outcome if outcome.part.ends_generation else None
        # After a generation's final checkpoint no step follows, so it meets later requests too.
        met = math.inf if self.final else outcome.part.request
        if met >= self.open_request:
            self.open_request = 0
        self.answer(met, outcome.failure)

    def answer_at_rest(self, step: int, state_is_held: bool) -> None:
        """While nothing trains, answer with the outcome of the last save of `step`.

        If that save failed and workers still hold the state, requests wait for another try.
        """
        if self.newest and self.newest.step == step:
            self.answer(math.inf, "")
        elif self.final and self.final.part.name.step == step and not state_is_held:
            self.answer(math.inf, self.final.failure)

    def answer(self, up_to: float, failure: str) -> None:
        """Answer the requests up to this number, with the newest checkpoint or with `failure`."""
        for number, waiting in self._waiting:
            if number > up_to:
                continue
            if failure or self.newest is None:
                error = CheckpointError(failure or "The run has nothing to save yet.")
                waiting.set_exception(error)
            else:
                waiting.set_result(self.newest)
        self._waiting = [(number, waiting) for number, waiting in self._waiting if number > up_to]
