"""The base of the callbacks that copy a run's history to an experiment tracker."""

import os
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

from elastic.callbacks.base import Callback
from elastic.callbacks.sender import Sender, described
from elastic.callbacks.tracked_run import Connection
from elastic.config.secrets import has_secret_name
from elastic.errors import ConfigError, ElasticError
from elastic.events import Event
from elastic.rundir.storage import Folder
from elastic.util.credentials import without_credentials
from elastic.util.printable import printable


class Tracker(Callback):
    """Hands rows and events to a `Sender`. It holds neither training nor a detached run."""

    _library: ClassVar[str]
    """The module to import, and the extra that installs it."""

    def __init__(self, name: str | None, tags: Mapping[str, Any] | None, timeout_s: float) -> None:
        own = type(self).__name__
        if not isinstance(tags, Mapping | None):
            raise ConfigError(f"{own}: tags is a {type(tags).__name__}. Give a dict.")
        if not (isinstance(timeout_s, int | float) and 0 < timeout_s <= 1_000_000):
            raise ConfigError(f"{own}: timeout_s is {timeout_s!r}. Give seconds, above 0.")
        try:
            # A folder named `wandb`, which W&B leaves behind, imports as an empty package.
            _ = import_module(self._library).__version__
        except (ImportError, AttributeError) as error:
            raise ConfigError(
                f"The tracker {own} needs the package {self._library} ({described(error)}). "
                f"Install it with: pip install 'elastic-trainer[{self._library}]'"
            ) from None
        self.name = name
        self.tags = {str(key): _public(str(key), value) for key, value in (tags or {}).items()}
        self.timeout_s = timeout_s
        self._sender: Sender | None = None

    def on_step(self, record: dict[str, Any]) -> None:
        if self._sender is None:
            raise ElasticError(
                f"{type(self).__name__} is called by another callback. Put it into the trainer's "
                "own `callbacks`, so that fit() opens and closes it."
            )
        self._sender.add_row(record)

    def on_event(self, event: Event) -> None:
        if self._sender:
            self._sender.add_event(event)

    def _begin(
        self, folder: Folder, settings: dict[str, Any], warn: Callable[[str], None]
    ) -> Sender:
        """The driver calls it once the run is its own."""
        self._sender = Sender(
            type(self).__name__, self._connect(warn), folder, settings, warn, self.timeout_s
        )
        return self._sender

    def _check(self) -> None:
        """Raise ConfigError for what can never work. The driver calls it before a run starts."""
        raise NotImplementedError

    def _connect(self, warn: Callable[[str], None]) -> Connection:
        """A new connection, which has contacted nobody yet."""
        raise NotImplementedError


def require_lasting(tracker: str, path: str, advice: str) -> None:
    """Raise if a tracker's only copy of the run would lie in a temporary folder of Ray's."""
    place = Path(os.path.realpath(path))
    owner = "Ray job" if "runtime_resources" in place.parts else None
    if "ray.tune" in sys.modules:  # a local run does not import Ray
        from elastic.ray_backend.tune import current_trial

        if (trial := current_trial()) and place.is_relative_to(os.path.realpath(trial.scratch)):
            owner = "Tune trial"
    if owner:
        raise ConfigError(
            f"{tracker} would keep the run in {printable(str(place))}, and this {owner}'s working "
            f"folder is a temporary one. {advice}"
        )


def _public(key: str, value: Any) -> str:
    return "<redacted>" if has_secret_name(key, value) else without_credentials(str(value))
