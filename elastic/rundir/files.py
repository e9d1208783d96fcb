"""A run's files that are not essential. Trouble with any of them is a warning."""

import contextlib
from collections.abc import Callable, Iterator

import pyarrow as pa

from elastic.config import Config, dump_config
from elastic.errors import CheckpointError, ConfigError
from elastic.rundir.fork import Fork
from elastic.rundir.history import History
from elastic.rundir.lease import Lease
from elastic.rundir.settings import SettingsLog
from elastic.rundir.storage import Folder
from elastic.rundir.tensorboard import TensorBoardLog
from elastic.rundir.upkeep import Warnings, WatchedFile
from elastic.util.credentials import without_credentials

STORAGE_ERRORS = (OSError, pa.ArrowException)
_LEAST_S = 30.0
"""A short limit, meant for a model's quick steps, should not fail a disk that is merely busy."""


def storage_limit_s(config: Config, setting: str = "faults.hang_timeout_s") -> float:
    return max(getattr(config.faults, setting.removeprefix("faults.")), _LEAST_S)


@contextlib.contextmanager
def storage_errors(folder: Folder) -> Iterator[None]:
    try:
        yield
    except STORAGE_ERRORS as error:
        raise CheckpointError(without_credentials(f"Cannot use {folder}: {error}")) from None


class RunFiles:
    """Making one reads them. Only the lease's holder may have one, and use it from one thread."""

    def __init__(self, folder: Folder, config: Config, lease: Lease) -> None:
        self.history = History(folder)
        self.settings = SettingsLog(folder)
        self.fork = Fork(folder, self.history, self.settings)
        self.tensorboard = TensorBoardLog(folder, self.history.table)
        self._folder = folder
        self._config = config
        self._lease = lease
        self._warnings = Warnings()
        self._config_file = WatchedFile(folder, "config.yaml", self._warnings)
        self._owes_config = False
        self._failing: set[str] = set()

    def replace_config(self) -> None:
        """The next `flush` writes config.yaml."""
        self._owes_config = True

    def flush(self, scalars: bool = True) -> tuple[bool, bool]:
        """Returns whether the rows, and the events, are all in the folder."""
        self.attempt("fork.json", self.fork.flush)
        # An older release's config.yaml is the only record of its steps, until settings.yaml is.
        if self.attempt("settings.yaml", self.settings.flush):
            self.attempt("config.yaml", self._flush_config)
        rows = self.attempt("history", self.history.flush_rows)
        events = self.attempt("events.jsonl", self.history.flush_events)
        if scalars:
            self.attempt("tensorboard", self.tensorboard.flush)
        return rows, events

    def attempt(self, name: str, write: Callable[[], object]) -> bool:
        """A file that keeps failing gets one warning."""
        try:
            self._lease.guarded(write)
        except ConfigError:  # the folder is another's
            raise
        except Exception as error:
            if name not in self._failing:
                self._warnings.add(f"Cannot write {self._folder / name}: {error}")
            self._failing.add(name)
            return False
        self._failing.discard(name)
        return True

    def take_warnings(self) -> list[str]:
        parts = (self.history, self.settings, self.fork, self.tensorboard)
        while self._lease.warnings:
            self._warnings.add(self._lease.warnings.pop(0))
        return [*(each for part in parts for each in part.take_warnings()), *self._warnings.take()]

    def _flush_config(self) -> None:
        self._owes_config |= self._config_file.is_lost()
        if self._owes_config:
            self._config_file.write(dump_config(self._config).encode())
            self._owes_config = False
