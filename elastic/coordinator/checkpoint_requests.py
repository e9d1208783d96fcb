"""Requests for a checkpoint, from the timer or the user, and the answers to them."""

import math
from concurrent.futures import Future
from functools import partial
from typing import Any

from elastic.coordinator.launch import RunJournal
from elastic.coordinator.worker_channels import EPOCH_BITS
from elastic.errors import CheckpointError
from elastic.protocol.inbox import CheckpointOutcome


class CheckpointRequests:
    """Requests are numbered, and a checkpoint meets all up to the number that its workers saw."""

    def __init__(self, journal: RunJournal, every_s: float | None) -> None:
        self._journal = journal
        self._record = journal.record
        self._every_s = every_s
        self._asked = journal.epoch << EPOCH_BITS
        self._waiting: list[tuple[int, Future[Any]]] = []

    @property
    def open_request(self) -> int:
        """The number of the newest request that is not yet met, or 0."""
        return self._asked if self._record.wants_save else 0

    @property
    def saved_step(self) -> int:
        return self._record.newest.step if self._record.newest else 0

    def ask(self, answer: Future[Any] | None = None) -> None:
        self._asked += 1
        self._record.wants_save = True
        if answer:
            self._waiting.append((self._asked, answer))

    def timer_is_due(self) -> bool:
        record = self._record
        overdue = self._every_s is not None and record.now - record.last_save >= self._every_s
        return overdue and not record.wants_save

    def finish(self, outcome: CheckpointOutcome) -> None:
        record = self._record
        record.last_save = record.now
        if not outcome.failure:
            record.newest = outcome.name
        if not (record.final and outcome.part.name < record.final.part.name):  # else it is late
            record.final = outcome if outcome.part.ends_generation else None
        # After a generation's final checkpoint no step follows, so it meets later requests too.
        met = math.inf if record.final else outcome.part.request
        if met >= self._asked:
            record.wants_save = False
        self.answer(met, outcome.failure)

    def answer_at_rest(self, step: int, state_is_held: bool) -> None:
        """While nothing trains, answer with the outcome of the last save of `step`.

        If that save failed and workers still hold the state, requests wait for another try.
        """
        record = self._record
        if record.newest and record.newest.step == step:
            self.answer(math.inf, "")
        elif record.final and record.final.part.name.step == step and not state_is_held:
            self.answer(math.inf, record.final.failure)

    def answer(self, up_to: float, failure: str) -> None:
        """Answer the requests up to this number, with the newest checkpoint or with `failure`."""
        newest = None if failure else self._record.newest
        result = newest or CheckpointError(failure or "The run has nothing to save yet.")
        for number, waiting in self._waiting:
            if number <= up_to:
                self._journal.then(partial(waiting.set_result, result))
        self._waiting = [(number, waiting) for number, waiting in self._waiting if number > up_to]
