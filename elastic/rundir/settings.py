"""`settings.yaml`: which settings held from which step on. `config.yaml` has only the last."""

import contextlib
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import yaml

from elastic.config import Config, dump_config
from elastic.errors import CheckpointError
from elastic.rundir.storage import Folder
from elastic.rundir.upkeep import Warnings, WatchedFile, content, set_aside

FORMAT = 1
FILE = "settings.yaml"
_MALFORMED = (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class Span:
    """What decided the bits of the steps from `first_step` up to the next span."""

    first_step: int
    config: dict[str, Any]
    """The keys of the config that bear on the bits, without secrets. `load_config` reads it."""
    hardware: str = ""
    hash_seed: int | None = None
    task: dict[str, Any] = field(default_factory=dict)
    """The Task's plain attributes."""
    dataset: str = ""
    """Its size, as in a manifest."""
    samples: str = ""
    """A digest of a few of them."""
    assumed: bool = False
    """The run kept no record of these steps, so `config` is that of its last `fit()`."""


def deciding_keys(config: Config) -> dict[str, Any]:
    """`Span.config`. Numbers are resolved: a replay may lack the variables that they came from."""
    keys = _deciding(yaml.safe_load(dump_config(config)))
    keys["run"]["seed"] = config.run.seed
    return keys | {
        "train": asdict(config.train),
        "scaling": {"cpus_per_worker": config.scaling.cpus_per_worker},
        "mesh": asdict(config.mesh),
    }


def _deciding(written: dict[str, Any]) -> dict[str, Any]:
    return {
        "task": written["task"],
        "run": {key: written["run"][key] for key in ("seed", "init_from")},
        "train": written["train"],
        "scaling": {"cpus_per_worker": written["scaling"]["cpus_per_worker"]},
        "mesh": written["mesh"],
    }


def read_spans(run: Folder) -> list[Span]:
    """A run's spans, in order. Without a readable record, one is assumed from `config.yaml`."""
    spans = _decoded(run, content(run, FILE))
    return _assumed(run) if spans is None else spans


def _decoded(run: Folder, data: bytes | None) -> list[Span] | None:
    with contextlib.suppress(*_MALFORMED):
        stored = yaml.safe_load(data or b"")
        if stored["format"] > FORMAT:
            raise CheckpointError(
                f"{run / FILE} has format {stored['format']}, and this release reads up to "
                f"{FORMAT}. Upgrade elastic-trainer."
            )
        known = {each.name for each in fields(Span)}
        spans = [Span(**{k: v for k, v in span.items() if k in known}) for span in stored["spans"]]
        kinds = {(type(span.first_step), type(span.config), type(span.task)) for span in spans}
        # Every span that was written whole has its last key.
        if kinds <= {(int, dict, dict)} and all("assumed" in span for span in stored["spans"]):
            return spans
    return None


def _assumed(run: Folder) -> list[Span]:
    with contextlib.suppress(*_MALFORMED):
        written = yaml.safe_load(content(run, "config.yaml") or b"")
        return [Span(1, _deciding(written), assumed=True)]
    return []


class SettingsLog:
    """A run's spans in memory. Only the thread of `RunWriter` uses it. `flush` can be repeated."""

    def __init__(self, run: Folder) -> None:
        self._run = run
        self._warnings = Warnings()
        self._file = WatchedFile(run, FILE, self._warnings)
        data = content(run, FILE)
        stored = _decoded(run, data)
        self.spans = _assumed(run) if stored is None else list(stored)
        self._stored: list[Span] | None = stored or []
        self._damaged = data is not None and stored is None
        if self._damaged:
            self._warnings.add(
                f"{run / FILE} is damaged, and is kept under a name that begins with _. A replay "
                "assumes that the steps so far were taken under the last config.yaml."
            )
        elif data:
            self._file.size = len(data)

    def take_warnings(self) -> list[str]:
        """What has been found wrong with the file since the last call."""
        return self._warnings.take()

    def begin(self, span: Span) -> None:
        """`span` replaces whatever held from its first step on."""
        self.spans = [each for each in self.spans if each.first_step < span.first_step]
        if not self.spans or replace(self.spans[-1], first_step=span.first_step) != span:
            self.spans.append(span)

    def flush(self) -> None:
        if self._damaged and self._run.exists(FILE):
            set_aside(self._run, FILE)
        self._damaged = False
        if self._file.is_lost():
            self._stored = None
        if self.spans != self._stored:
            record = {"format": FORMAT, "spans": [asdict(span) for span in self.spans]}
            self._file.write(yaml.safe_dump(record, sort_keys=False).encode())
            self._stored = list(self.spans)
