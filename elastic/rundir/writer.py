"""The coordinator's writer: the one thread that changes a live run's folder."""

import contextlib
import json
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from typing import Any

import pyarrow as pa

from elastic.config import Config
from elastic.errors import CheckpointError, ConfigError, ElasticError
from elastic.events import Event
from elastic.protocol import inbox
from elastic.protocol.membership import End, FindCheckpoint, Restore
from elastic.protocol.records import CheckpointId, StepMark
from elastic.protocol.worker import BuildSummary, CheckpointPart
from elastic.rundir.files import STORAGE_ERRORS, RunFiles, storage_errors, storage_limit_s
from elastic.rundir.keeper import CheckpointKeeper
from elastic.rundir.lease import BEAT_S, PROBES, Claim, Lease, State
from elastic.rundir.rows import between, last_step, rows_of
from elastic.rundir.settings import Span, deciding_keys
from elastic.rundir.storage import Folder
from elastic.util.credentials import without_credentials
from elastic.util.serial import Serial, no_answer, result_within

_HANG = "faults.hang_timeout_s"
_STARTUP = "faults.startup_timeout_s"


class RunWriter:
    """Only `close` and `wait_until_open` block, so that slow storage delays no recovery.

    Its first job is to take the lease. Outcomes go to `post`, and `report` gets the closed folder.
    """

    def __init__(
        self,
        folder: Folder,
        config: Config,
        post: inbox.Post,
        claim: Claim,
        report: Callable[[Folder], object],
    ) -> None:
        self.is_open = False
        self._folder = folder
        self._config = config
        self._post = post
        self._claim = claim
        self._report = report
        self._keeper = CheckpointKeeper(folder, config.checkpoint.keep, self._warn)
        self._limit_s = storage_limit_s(config)
        self._abandoned = threading.Event()
        self._lease: Lease | None = None
        self._table: pa.Table | None = None
        """The history as of the last flush, for other threads."""
        self._mark: StepMark | None = None
        self._events = 0
        self._flushing: Future[None] | None = None
        self._awaited: deque[tuple[float, Future[None], inbox.Message]] = deque()
        """Jobs that the supervisor waits for, with what it is told if they are late."""
        self._thread = Serial("elastic-writer")
        self._opened = self._thread.submit(self._open)

    # Opening

    def wait_until_open(self) -> bool:
        self._opened.exception()
        return self.is_open

    def _open(self) -> None:
        warned = False
        while not (self.is_open or self._abandoned.is_set()):
            try:
                self._take_folder()
            except ElasticError as error:
                self._post(inbox.FolderLost(error))
                return
            except STORAGE_ERRORS as error:
                if not warned:  # the workers train on meanwhile
                    self._warn(f"Cannot use {self._folder}, and will keep trying: {error}")
                warned = True
                self._abandoned.wait(BEAT_S)

    def _take_folder(self) -> None:
        if self._lease is None:
            self._lease = Lease(self._folder, self._abandoned, self._claim)
            self._lease.keep(on_beat=self.flush_soon, on_loss=self._lose)
        if self._abandoned.is_set():
            self._lease.let_go()
            return
        self._files = RunFiles(self._folder, self._config, self._lease)
        self._files.take_warnings()  # the driver, or an earlier coordinator, has given them
        self._table = self._files.history.table()
        self.is_open = True

    def _lose(self, error: Exception) -> None:
        assert isinstance(error, ElasticError)
        self._post(inbox.FolderLost(error))

    # Files that are not essential

    def accept_config(self) -> None:
        """Replace config.yaml, once a worker has shown that the new config fits the run."""

        def accept() -> None:
            self._files.replace_config()
            self._files.fork.keep()

        self._submit(accept)

    def go_on_from(self, mark: StepMark, rewind: bool) -> None:
        """The next rows follow `mark`. Without `rewind`, later rows in the folder stay."""

        def go_on() -> None:
            history = self._files.history
            step = mark.step if rewind else max(mark.step, last_step(history.table()))
            history.truncate(step)
            self._files.tensorboard.truncate(step)
            self._mark = StepMark(mark.lineage, step)

        self._submit(go_on)

    def begin_span(self, step: int, summary: BuildSummary, compatibility: dict[str, Any]) -> None:
        """Record that the steps after `step` are taken under this launch's settings."""
        span = Span(
            first_step=step + 1,
            config=deciding_keys(self._config),
            hardware=summary.hardware,
            hash_seed=compatibility.get("hash_seed"),
            task=json.loads(json.dumps(compatibility["task"])),  # as plain as in a manifest
            dataset=summary.shape["dataset()"],
            samples=summary.digests.get("dataset()", ""),
        )
        self._submit(lambda: self._files.settings.begin(span))
        self._submit(lambda: self._flush(scalars=False))

    def add_rows(self, rows: list[dict[str, Any]]) -> None:
        def add() -> None:
            assert self._mark is not None
            if new := [row for row in rows if row["step"] > self._mark.step]:
                self._files.history.add(new)
                self._files.tensorboard.add(new)
                self._mark = StepMark(self._mark.lineage, new[-1]["step"])

        self._submit(add)

    def replace_evaluation(self, evaluation: dict[str, Any]) -> None:
        """Give the last row these `eval_*` columns, in place of those that it has."""

        def replace() -> None:
            if row := self._files.history.replace_evaluation(evaluation):
                self._files.tensorboard.truncate(row["step"] - 1)
                self._files.tensorboard.add([row])

        self._submit(replace)

    def add_events(self, events: list[Event], count: int, may_repeat: bool = False) -> None:
        """`count` is how many the launch has had with these. A predecessor's `may_repeat`."""

        def add() -> None:
            known = self._files.history.events
            last = known[len(known) - len(events) :] if len(known) > len(events) else list(known)
            known += [event for event in events if not (may_repeat and event in last)]
            self._events = count

        self._submit(add)

    def renew_probe(self) -> None:
        def renew() -> None:
            probes = self._folder / PROBES
            with contextlib.suppress(*STORAGE_ERRORS):  # the next joiner reports it
                if not probes.exists(self._claim.fit):
                    self._held().guarded(lambda: probes.write(self._claim.fit, b""))

        self._submit(renew)

    def flush_soon(self) -> None:
        if self._flushing is None or self._flushing.done():
            self._flushing = self._submit(self._flush)

    def _flush(self, scalars: bool = True) -> None:
        rows, events = self._files.flush(scalars)
        self._table = self._files.history.table()
        self._post(inbox.Stored(self._mark if rows else None, self._events if events else None))
        for warning in self._files.take_warnings():
            self._post(inbox.Trouble(warning, once=True))

    def rows(self, after: int, last: int) -> list[dict[str, Any]] | None:
        """Flushed rows, as the workers sent them. None until the folder has been read."""
        if self._table is None:
            return None
        return rows_of(between(self._table, after, last))

    # Checkpoints

    def note_newest(self, newest: CheckpointId | None, damaged: Collection[CheckpointId]) -> None:
        """Before any other job on checkpoints."""
        self._keeper.newest = newest
        self._keeper.damaged.update(damaged)

    def commit(
        self, parts: list[CheckpointPart], compatibility: dict[str, Any], trusted: int | None = None
    ) -> None:
        """Write the manifest, after the history that leads up to it. Posts `CheckpointOutcome`."""

        def commit() -> None:
            if not any(part.failure for part in parts):  # else a full disk needs clearing first
                self._flush(scalars=False)
            failure, name = self._keeper.commit(self._held(), parts, compatibility, trusted)
            self._post(inbox.CheckpointOutcome(parts[0], without_credentials(failure), name))

        late = inbox.CheckpointOutcome(parts[0], no_answer(self._limit_s, _HANG), parts[0].name)
        self._await(commit, self._limit_s, late)

    def sweep(self, before_generation: int, under_way: Collection[CheckpointId]) -> None:
        self._submit(lambda: self._keeper.sweep(self._held(), before_generation, under_way))

    def find_newest(self, wanted: FindCheckpoint) -> None:
        """Posts `Restore`, once the commits under way are finished."""

        def find() -> None:
            if wanted.up_to is not None:
                self._keeper.discard_after(self._held(), wanted.up_to, wanted.may_restart)
            found = self._keeper.find()
            self._post(Restore(found[0] if found else None))

        limit_s = storage_limit_s(self._config, _STARTUP)  # verifying reads whole checkpoints
        error = CheckpointError(f"Cannot use {self._folder}: {no_answer(limit_s, _STARTUP)}")
        self._await(find, limit_s, inbox.Fail(error))

    def finish_after_commits(self, end: End) -> None:
        self._await(lambda: self._post(inbox.Finish(end)), self._limit_s, inbox.Finish(end))

    def fail_overdue(self) -> None:
        """Post a failure for each late job. If storage comes back, its outcome follows."""
        while self._awaited:
            deadline, done, late = self._awaited[0]
            if not done.done():
                if time.monotonic() < deadline:
                    return
                self._post(late)
            self._awaited.popleft()

    # Closing

    def close(self, state: State, event: Event | None) -> list[Event]:
        """Store all, and give up the lease. Returns the warnings that this has caused."""
        warnings: list[Event] = []

        def warn(messages: list[str]) -> None:
            step = self._mark.step if self._mark else 0
            new = [Event("warning", step, time.time(), without_credentials(m)) for m in messages]
            warnings.extend(new)
            self._files.history.events += new

        def close() -> None:
            files = self._files
            lease = self._held()
            try:
                if files.attempt("run.json", lease.renew):
                    files.flush(scalars=False)
                    files.attempt("tensorboard", files.tensorboard.close)
                    files.attempt(PROBES, lambda: self._folder.delete(PROBES))
                    warn(files.take_warnings())
                    if event and event not in files.history.events[-10:]:
                        files.history.events.append(event)
                    files.attempt("events.jsonl", files.history.flush_events)
                    lease.release(state, event.message if event else "")
                    self._report(self._folder)
            except STORAGE_ERRORS as error:
                warn([f"Cannot write the state or the report of {self._folder}: {error}"])
            finally:
                lease.let_go()
                warn(files.take_warnings())

        if not self.is_open and self._opened.done():
            raise CheckpointError(f"{self._folder} could not be opened.")
        try:
            result_within(self._limit_s, self._submit(close), _HANG)
        except TimeoutError as error:
            if not self.is_open:
                raise CheckpointError(f"Cannot use {self._folder}: {error}") from None
            warn([f"Cannot close {self._folder}: {error}"])
        finally:
            self.abandon()
        return warnings

    def contents(self) -> tuple[pa.Table, list[Event]]:
        """The history and the events, after `close`."""
        return self._files.history.table(), list(self._files.history.events)

    def abandon(self) -> None:
        """Write no more."""
        self._abandoned.set()
        if self._lease:
            self._lease.let_go()
        self._thread.finish(wait=False)

    # The thread

    def after_queue(self, work: Callable[[Any], object], argument: object) -> None:
        self._thread.submit(lambda: work(argument))

    def _held(self) -> Lease:
        assert self._lease is not None
        return self._lease

    def _warn(self, message: str) -> None:
        self._post(inbox.Trouble(message))

    def _await(self, work: Callable[[], None], limit_s: float, late: inbox.Message) -> None:
        self._awaited.append((time.monotonic() + limit_s, self._submit(work), late))

    def _submit(self, work: Callable[[], None]) -> Future[None]:
        def guarded() -> None:
            try:
                if self.is_open and not self._abandoned.is_set():
                    with storage_errors(self._folder):
                        work()
            except ConfigError as error:  # only the lease raises it
                self._lose(error)
            except Exception as error:
                self._post(inbox.Fail(error))

        return self._thread.submit(guarded)
