"""Opening the user's data: `prepare_data`, `setup`, and the hooks that give the loaders."""

import contextlib
import logging
import os
import tempfile
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch.utils.data import DataLoader

from elastic import TaskError
from elastic.adapters.lightning.library import overrides, own_generators, package_of

TRAINING = "train_dataloader"
VALIDATION = "val_dataloader"
logger = logging.getLogger(__name__)
_PREPARE_LIMIT_S = 24 * 3600  # a worker gives up earlier, at faults.startup_timeout_s


@dataclass(frozen=True)
class Preparation:
    """Calls `prepare_data` once on each node, for all processes that have a copy of this."""

    token: str = field(default_factory=lambda: uuid.uuid4().hex)
    in_driver: bool = True

    def run(self, owner: Any) -> None:
        if not overrides(owner, "prepare_data"):
            return
        if not (self.in_driver or owner.prepare_data_per_node):
            return
        name = f"{type(owner).__name__}.prepare_data()"
        entry = f"{name} in {os.getcwd()!r}"
        done = self._file("done")
        logger.info("Running %s, or waiting for the process on this node that does", name)
        try:
            with FileLock(self._file("lock"), timeout=_PREPARE_LIMIT_S), own_generators(0):
                entries = done.read_text("utf-8").splitlines() if done.exists() else []
                if entry in entries:
                    return
                before = dict(vars(owner))
                owner.prepare_data()
                # One that sets attributes has to run in every process, which then take turns.
                if all(before.get(key) is value for key, value in vars(owner).items()):
                    done.write_text("\n".join([*entries, entry]), "utf-8")
        except Timeout as error:
            raise TaskError(f"{name} has waited a day for the lock {error.lock_file}.") from None

    def remove_files(self) -> None:
        for kind in ("done", "lock"):
            with contextlib.suppress(OSError):
                self._file(kind).unlink()

    def _file(self, kind: str) -> Path:
        return Path(tempfile.gettempdir(), f"elastic-prepare-{self.token}.{kind}")


class Data:
    """What `make_data()` gives. As in Lightning, the module's own hooks fill in what it lacks."""

    def __init__(self, make_data: Callable[[], Any] | None) -> None:
        self.datamodule: Any = None
        self._given: dict[str, Any] = {}
        if make_data is None:
            return
        made = make_data()
        if package_of(made, "LightningDataModule"):
            self.datamodule = made
        elif isinstance(made, DataLoader):
            self._given = {TRAINING: made}
        elif isinstance(made, tuple) and len(made) == 2:
            self._given = {TRAINING: made[0], VALIDATION: made[1]}
        else:
            raise TaskError(
                f"make_data() returned {type(made).__name__}. Return a LightningDataModule, a "
                "DataLoader, or a tuple of the training loader and the validation loaders."
            )

    def giver(self, hook: str, module: Any) -> Any:
        """Whose `hook` gives those loaders. None if `make_data()` has, or if nobody does."""
        if self._given.get(hook) is not None:
            return None
        return next((each for each in (self.datamodule, module) if overrides(each, hook)), None)

    def loaders(self, hook: str, module: Any) -> Any:
        """Those of `TRAINING` or `VALIDATION`, or None."""
        giver = self.giver(hook, module)
        return self._given.get(hook) if giver is None else getattr(giver, hook)()
