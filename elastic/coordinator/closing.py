"""Closing the folder of a run that has ended: on the driver's word, or alone if there is none."""

import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import Any

from elastic import errors
from elastic.coordinator.launch import RunJournal
from elastic.events import Event
from elastic.protocol.driver import Closed, EndState
from elastic.protocol.membership import End
from elastic.rundir.writer import RunWriter
from elastic.status import RunStatus
from elastic.util import descriptors
from elastic.util.credentials import without_credentials


def as_end(error: BaseException) -> End:
    """An error, in a form that the journal and the driver can take."""
    if isinstance(error, errors.ElasticError):
        return End(errors.public_name(error), str(error))
    if descriptors.ran_out(error):
        return End("ClusterError", f"The coordinator cannot go on: {descriptors.shortage()}")
    text = without_credentials("".join(traceback.format_exception(error)).rstrip())
    return End(
        "ElasticError",
        "elastic-trainer itself failed in the coordinator. This is a bug of ours, not of the Task. "
        f"Please report it with this traceback:\n\n{text}",
    )


class Closing:
    """The work is done on a thread of its own, so that the supervisor goes on answering."""

    def __init__(
        self, journal: RunJournal, writer: RunWriter, before_close: Callable[[], None]
    ) -> None:
        self._journal = journal
        self._writer = writer
        self._before_close = before_close
        self._closed: Future[Closed | errors.ElasticError] | None = None

    @property
    def is_done(self) -> bool:
        return self._closed is not None and self._closed.done()

    def begin(self, state: EndState, event: Event | None, answer: Future[Any] | None) -> None:
        if self._closed is None:
            self._closed = Future()
            thread = Thread(target=self._close, args=(state, event), name="elastic-close")
            thread.daemon = True
            self._journal.then(thread.start)
        if answer:
            self._closed.add_done_callback(lambda closed: answer.set_result(closed.result()))

    def begin_alone(self, status: RunStatus) -> None:
        end = self._journal.record.end
        assert end is not None
        if end.error:
            text = without_credentials(end.message)
            self.begin("failed", Event("failure", status.step, time.time(), text), None)
        else:
            self.begin(
                "finished" if status.step == status.total_steps > 0 else "stopped", None, None
            )

    def _close(self, state: EndState, event: Event | None) -> None:
        assert self._closed is not None
        record = self._journal.record
        newest = str(record.newest) if record.newest else None
        try:
            self._before_close()
            warnings = self._writer.close(state, event)
            history, events = self._writer.contents()
            self._closed.set_result(Closed(history, events, newest, warnings, record.scores))
        except Exception as error:
            self._closed.set_result(errors.named(as_end(error).error, as_end(error).message))
