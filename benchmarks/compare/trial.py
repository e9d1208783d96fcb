"""One run of one system: everything that its processes need to know."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

THREADS = 1
CLIP_NORM = 1.0
ENDLESS = 100_000
"""Steps of a trial that is ended from outside, once it has shown enough."""


@dataclass(frozen=True)
class Trial:
    system: str
    workload: str
    global_batch: int
    micro_batch: int
    steps: int = ENDLESS
    workers: int = 2
    faults: bool = False
    """The system must survive a kill, and go on with one worker if it can."""
    late_join: bool = False
    """Start with one worker; the second comes on request."""
    checkpoint_every: int | None = None
    deterministic: bool = True
    slowdown: float = 1.0
    """How many times longer one of the workers takes for a micro-batch."""
    tally: bool = False
    """Let every sample leave a mark in the weights."""
    link_mbit: int | None = None
    bucket_mb: float = 25.0
    """DDP's bucket size."""
    gpu: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    """Further settings for elastic, by dotted key."""
    folder: str = ""

    def path(self, name: str) -> Path:
        return Path(self.folder, name)

    def save(self) -> None:
        self.path("trial.json").write_text(json.dumps(asdict(self)))

    @staticmethod
    def load(folder: str) -> "Trial":
        return Trial(**json.loads(Path(folder, "trial.json").read_text()))
