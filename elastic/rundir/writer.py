"""The one writer of a run's folder: history, events, manifests and pruning."""

import contextlib
import json
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import pyarrow as pa

from elastic.config import Config, dump_config
from elastic.errors import CheckpointError, ConfigError
from elastic.events import Event
from elastic.protocol.driver import CheckpointOutcome, Fail, Post, StorageWarning
from elastic.protocol.records import CheckpointId
from elastic.protocol.worker import BuildSummary, CheckpointPart
from elastic.rundir import checkpoints
from elastic.rundir.fork import Fork, require_other_run
from elastic.rundir.history import History
from elastic.rundir.lease import BEAT_S, LAPSE_S, Lease, State
from elastic.rundir.settings import SettingsLog, Span, deciding_keys
from elastic.rundir.storage import Folder
from elastic.rundir.tensorboard import TensorBoardLog
from elastic.util.credentials import without_credentials
from elastic.util.serial import Serial, no_answer, result_within, within

T = TypeVar("T")
_SETTING = "faults.hang_timeout_s"
_LEAST_S = 30.0
"""A short limit, meant for a model's quick steps, should not fail a disk that is merely busy."""


@contextlib.contextmanager
def storage_errors(folder: Folder) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise CheckpointError(without_credentials(f"Cannot use {folder}: {error}")) from None


class RunWriter:
    """Works on a thread of its own, so that slow storage delays no recovery.

    Whoever waits for that thread gives up after `faults.hang_timeout_s`. Making one takes the
    folder's lease. Outcomes and errors go to `post`, and `on_close` gets the finished folder.
    """

    def __init__(
        self,
        folder: Folder,
        config: Config,
        post: Post,
        on_close: Callable[[Folder], object],
    ) -> None:
        require_other_run(folder, config.run.fork_from)
        self.folder = folder
        self.checkpoints = folder / "checkpoints"
        self.fit_id = uuid.uuid4().hex
        self._config = config
        self._post = post
        self._on_close = on_close
        self._damaged: set[CheckpointId] = set()
        self._newest: CheckpointId | None = None
        self._failing = False
        self._fork_is_prepared = False
        self._closed = threading.Event()
        self._flushing: Future[None] | None = None
        self._tensorboard: TensorBoardLog | None = None
        self._limit_s = max(config.faults.hang_timeout_s, _LEAST_S)
        self._commits: deque[tuple[float, CheckpointPart, Future[None]]] = deque()
        self._thread = Serial("elastic-writer")
        taken = self._thread.submit(self._take_folder)
        try:
            with storage_errors(folder):
                # It may first have to outlast a crashed run's lease.
                result_within(self._limit_s + 2 * LAPSE_S, taken, _SETTING)
        except BaseException:
            self._closed.set()
            self._thread.submit(lambda: self._give_back(taken))
            self._thread.finish(wait=taken.done() and taken.exception() is not None)
            raise
        self._beats = threading.Thread(target=self._beat, name="elastic-lease", daemon=True)
        self._beats.start()

    def _take_folder(self) -> None:
        self._lease = Lease(self.folder, self._closed)
        try:
            self.history = History(self.folder)
            self._settings = SettingsLog(self.folder)
            self.fork = Fork(self.folder, self.history, self._settings)
        except BaseException as error:
            self._lease.release("failed", str(error))
            raise

    def _give_back(self, taken: Future[None]) -> None:
        if taken.exception() is None:
            self._lease.release("stopped")

    def open(self) -> int:
        """Prepare the folder for workers. Returns the last generation that wrote to it."""

        def prepare() -> int:
            if not self.folder.exists("config.yaml"):
                self._write_config()
            (self.folder / ".probes").write(self.fit_id, b"")
            self._tensorboard = TensorBoardLog(self.folder)
            return max((name.generation for name in checkpoints.names(self.checkpoints)), default=0)

        return self._call(prepare)

    def accept_config(self) -> None:
        """Replace config.yaml, once a worker has shown that the new config fits the run."""
        self._submit(self._write_config)
        self._submit(self.fork.keep)

    def _write_config(self) -> None:
        self._settings.flush()  # an older release's config.yaml is the only record of its steps
        self.folder.write("config.yaml", dump_config(self._config).encode())

    def newest(self) -> tuple[CheckpointId, dict[str, Any]] | None:
        """The newest whole checkpoint, once those under way are finished.

        For a new fork, the first call copies it from `run.fork_from`.
        """

        def warn(message: str) -> None:
            self._post(StorageWarning(message))

        def on_damage(name: CheckpointId, problem: str) -> None:
            if name not in self._damaged:
                self._damaged.add(name)
                warn(f"{problem} Trying the checkpoint before it")

        def find() -> tuple[CheckpointId, dict[str, Any]] | None:
            if not self._fork_is_prepared:
                self.fork.prepare(self._config.run.fork_from, warn)
                self._fork_is_prepared = True
            found = checkpoints.newest_whole(self.checkpoints, on_damage)
            self._newest = found[0] if found else None
            return found

        self.flush_queue()
        # Verifying reads whole checkpoints, for which a worker has this long too.
        limit_s = max(self._config.faults.startup_timeout_s, _LEAST_S)
        with storage_errors(self.folder):
            return result_within(limit_s, self._thread.submit(find), "faults.startup_timeout_s")

    def flush_queue(self) -> None:
        """Wait until all that was handed over so far is done."""
        self._call(lambda: None)

    def rewind(self, step: int) -> None:
        """Drop the history after `step`."""

        def rewind() -> None:
            self.history.truncate(step)
            if self._tensorboard:
                self._tensorboard.truncate(step)

        self._call(rewind)

    def begin_span(self, step: int, summary: BuildSummary, compatibility: dict[str, Any]) -> None:
        """Record that the steps after `step` are taken under this `fit()`'s settings."""
        span = Span(
            first_step=step + 1,
            config=deciding_keys(self._config),
            hardware=summary.hardware,
            hash_seed=compatibility.get("hash_seed"),
            task=json.loads(json.dumps(compatibility["task"])),  # as plain as in a manifest
            dataset=summary.shape["dataset()"],
            samples=summary.digests.get("dataset()", ""),
        )

        def begin() -> None:
            self._settings.begin(span)
            with contextlib.suppress(OSError):  # the next flush reports it
                self._settings.flush()

        self._submit(begin)

    def add_rows(self, rows: list[dict[str, Any]]) -> None:
        def add() -> None:
            self.history.add(rows)
            if self._tensorboard:
                self._tensorboard.add(rows)

        self._submit(add)

    def replace_evaluation(self, evaluation: dict[str, Any]) -> None:
        """Give the last row these `eval_*` columns, in place of those that it has."""

        def replace() -> None:
            row = self.history.replace_evaluation(evaluation)
            if row and self._tensorboard:
                self._tensorboard.truncate(row["step"] - 1)
                self._tensorboard.add([row])

        self._submit(replace)

    def add_event(self, event: Event) -> None:
        self._submit(lambda: self.history.events.append(event))

    def commit(self, parts: list[CheckpointPart], compatibility: dict[str, Any]) -> None:
        """Write the manifest, after the history that leads up to it. Posts `CheckpointOutcome`."""
        done = self._submit(lambda: self._commit(parts, compatibility))
        self._commits.append((time.monotonic() + self._limit_s, parts[0], done))

    def fail_overdue_commits(self) -> None:
        """Post a failure for each late manifest. If storage comes back, a success follows."""
        while self._commits:
            deadline, part, done = self._commits[0]
            if not done.done():
                if time.monotonic() < deadline:
                    return
                self._post(CheckpointOutcome(part, no_answer(self._limit_s, _SETTING), part.name))
            self._commits.popleft()

    def _commit(self, parts: list[CheckpointPart], compatibility: dict[str, Any]) -> None:
        name = parts[0].name
        if self._newest and (name.step == self._newest.step or name < self._newest):
            # A step's first save stays, as somebody may hold its path. A late one may be pruned.
            with contextlib.suppress(OSError):
                self.checkpoints.delete(str(name))
            self._post(CheckpointOutcome(parts[0], "", self._newest))
            return
        failure = next((part.failure for part in parts if part.failure), "")
        files = {file: info for part in parts for file, info in part.files.items()}
        try:
            if not failure:
                self._lease.renew()
                self._store()
                content = {"step": name.step, "time": time.time(), "files": files, **compatibility}
                checkpoints.write_manifest(self.checkpoints / str(name), content)
                self._newest = name
        except (OSError, pa.ArrowException) as error:
            failure = str(error)
        try:
            if failure:
                self.checkpoints.delete(str(name))  # on a full disk, this makes room again
            else:
                checkpoints.prune(
                    self.checkpoints, name, self._config.checkpoint.keep, self._damaged
                )
        except OSError as error:
            self._post(StorageWarning(f"Cannot remove old checkpoints: {error}"))
        self._post(CheckpointOutcome(parts[0], without_credentials(failure), name))

    def close(self, state: State, error: str = "") -> None:
        """Store all, and give up the lease. Raises if the history cannot be stored."""
        self._closed.set()
        with storage_errors(self.folder):
            within(self._limit_s, lambda: self._close(state, error), _SETTING)

    def _close(self, state: State, error: str) -> None:
        self._beats.join()
        self._thread.finish()
        try:
            self._lease.renew()
            self._store()
            if self._tensorboard:
                self._tensorboard.close()
            self.folder.delete(".probes")
        except OSError as failure:
            state = "failed"
            error = error or without_credentials(str(failure))
            raise
        finally:
            self._lease.release(state, error)
        self._on_close(self.folder)

    def _beat(self) -> None:
        while not self._closed.wait(BEAT_S):
            try:
                self._lease.renew()
            except OSError:
                pass  # the next flush reports it
            except (ConfigError, CheckpointError) as error:
                self._post(Fail(error))
                return
            if self._flushing is None or self._flushing.done():
                self._flushing = self._submit(self._flush)

    def _flush(self) -> None:
        try:
            self._store()
            if self._tensorboard:
                self._tensorboard.flush()
            self._failing = False
        except (OSError, pa.ArrowException) as error:
            if not self._failing:
                self._post(
                    StorageWarning(f"Cannot write the history, which stays in memory: {error}")
                )
            self._failing = True

    def _store(self) -> None:
        self.fork.flush()
        self._settings.flush()
        self.history.flush()

    def _submit(self, work: Callable[[], None]) -> Future[None]:
        def guarded() -> None:
            try:
                with storage_errors(self.folder):
                    work()
            except Exception as error:
                self._post(Fail(error))

        return self._thread.submit(guarded)

    def _call(self, work: Callable[[], T]) -> T:
        with storage_errors(self.folder):
            return result_within(self._limit_s, self._thread.submit(work), _SETTING)
