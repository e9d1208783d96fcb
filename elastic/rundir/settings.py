"""`settings.yaml`: which settings held from which step on. `config.yaml` has only the last."""

import contextlib
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import yaml

from elastic.config import Config, dump_config
from elastic.errors import CheckpointError
from elastic.rundir.storage import Folder

FORMAT = 1
FILE = "settings.yaml"
_MALFORMED = (yaml.YAMLError, KeyError, TypeError, AttributeError, FileNotFoundError)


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
    with contextlib.suppress(*_MALFORMED):
        stored = yaml.safe_load(run.read(FILE))
        if stored["format"] > FORMAT:
            raise CheckpointError(
                f"{run / FILE} has format {stored['format']}, and this release reads up to "
                f"{FORMAT}. Upgrade elastic-trainer."
            )
        known = {each.name for each in fields(Span)}
        return [Span(**{k: v for k, v in span.items() if k in known}) for span in stored["spans"]]
    with contextlib.suppress(*_MALFORMED):
        return [Span(1, _deciding(yaml.safe_load(run.read("config.yaml"))), assumed=True)]
    return []


class SettingsLog:
    """A run's spans in memory. Only the thread of `RunWriter` uses it. `flush` can be repeated."""

    def __init__(self, run: Folder) -> None:
        self._run = run
        self.spans = read_spans(run)
        self._stored = list(self.spans) if run.exists(FILE) else []

    def begin(self, span: Span) -> None:
        """`span` replaces whatever held from its first step on."""
        self.spans = [each for each in self.spans if each.first_step < span.first_step]
        if not self.spans or replace(self.spans[-1], first_step=span.first_step) != span:
            self.spans.append(span)

    def flush(self) -> None:
        if self.spans != self._stored:
            content = {"format": FORMAT, "spans": [asdict(span) for span in self.spans]}
            self._run.write(FILE, yaml.safe_dump(content, sort_keys=False).encode())
            self._stored = list(self.spans)
