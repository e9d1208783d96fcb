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
    spares: int = 0
    """Warm workers that wait for a member's death."""
    pass_s: float | None = None
    """If given, a micro-batch's compute is a sleep of this length."""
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
    note_passes: bool = False
    """Let the journal say which worker computed each micro-batch."""
    link_mbit: int | None = None
    nodes: bool = False
    """Each worker has a network namespace and an address of its own."""
    timeout_s: int = 3
    """A peer's collective timeout under `faults`."""
    tuned: bool = True
    """If false, torchft keeps its default timeouts."""
    async_quorum: bool = False
    """torchft finds its quorum, and heals a joiner, beside the members' compute."""
    bucket_mb: float = 25.0
    """DDP's bucket size."""
    gpu: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    """Further settings for elastic, by dotted key."""
    folder: str = ""

    @property
    def micro_batches(self) -> int:
        return self.global_batch // self.micro_batch

    @property
    def collective_timeout_s(self) -> int:
        """A peer's. torchft's default is 60 s."""
        return self.timeout_s if self.faults and self.tuned else 60

    def path(self, name: str) -> Path:
        return Path(self.folder, name)

    def save(self) -> None:
        self.path("trial.json").write_text(json.dumps(asdict(self)))

    @staticmethod
    def load(folder: str) -> "Trial":
        return Trial(**json.loads(Path(folder, "trial.json").read_text()))
