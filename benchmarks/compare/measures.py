"""The rows of the table: a figure of ours, what it is held against, and its target."""

from dataclasses import dataclass
from typing import Literal

ELASTIC_PEERS = ("torchft", "torchrun-elastic", "ray-train")


@dataclass(frozen=True)
class Target:
    relation: Literal["at most", "below", "at least"]
    bound: float
    relative: bool = True
    """The bound is on our median over the best peer's. If false, on our median itself."""

    def holds(self, value: float) -> bool:
        if self.relation == "at least":
            return value >= self.bound
        return value < self.bound if self.relation == "below" else value <= self.bound


@dataclass(frozen=True)
class Row:
    measure: str
    """The name that `--only` takes."""
    title: str
    figure: str
    """The key in a trial's figures. Its ending gives the unit."""
    against: tuple[str, ...]
    target: Target | None
    """None: every round of ours and theirs must give the same value."""
    ours: str = "elastic"

    @property
    def experiment(self) -> str:
        return "stalls" if self.measure in ("kill", "join") else self.measure


def _at_most(bound: float) -> Target:
    return Target("at most", bound)


def _limit(bound: float) -> Target:
    return Target("at most", bound, relative=False)


_DDP = ("ddp",)
_COPY = ("memory-copy",)
_BELOW = Target("below", 1)

ROWS = [
    Row("step-3m", "Step, 3M GPT, 2 workers", "step_s", _DDP, _at_most(0.95)),
    Row("step-50m", "Step, 50M GPT, 2 workers", "step_s", _DDP, _at_most(0.95)),
    Row("step-mlp", "Step, tiny MLP, against DDP", "step_s", _DDP, _at_most(1.15)),
    Row("step-mlp", "Step, tiny MLP, against torchft", "step_s", ("torchft",), _BELOW),
    Row("step-solo", "Step, 3M GPT, 1 worker", "step_s", ("plain",), _at_most(1.02)),
    Row("kill", "Stall at a kill", "kill_stall_s", ELASTIC_PEERS, _at_most(1 / 3)),
    Row(
        "kill",
        "Stall at a kill, beyond the unfinished step",
        "kill_beyond_unfinished_s",
        (),
        _limit(0.15),
    ),
    Row("join", "Stall at a join, against the peers", "join_stall_s", ELASTIC_PEERS, _BELOW),
    Row("join", "Stall at a join", "join_stall_s", (), _limit(0.25)),
    Row("churn", "Fixed work, a kill every 10 s", "finish_s", ELASTIC_PEERS, _at_most(0.8)),
    Row("churn", "Samples lost in that work", "lost_samples", (), _limit(0)),
    Row(
        "slow-worker",
        "Throughput, one worker 3 times slower",
        "samples_per_s",
        _DDP,
        Target("at least", 1.6),
    ),
    Row("slow-worker", "Final weights with that worker", "digest", ("elastic-even",), None),
    Row("checkpoint", "Checkpoint pause, between steps", "pause_s", _COPY, _at_most(1.5)),
    Row("checkpoint", "Checkpoint pause, by the worker", "own_pause_s", _COPY, _at_most(1.5)),
    Row(
        "memory",
        "Peak memory, deterministic off",
        "peak_bytes",
        _DDP,
        _at_most(1),
        ours="elastic-nondeterministic",
    ),
    Row(
        "memory",
        "Peak memory, deterministic on, less its buffers",
        "peak_less_buffers_bytes",
        _DDP,
        _at_most(1),
    ),
    Row("startup", "From fit() to the first step", "startup_s", ("ray-train",), _at_most(1)),
    Row("overlap", "Step, 3M GPT, slowed link", "step_s", _DDP, _at_most(1)),
]

MEASURES = list(dict.fromkeys(row.measure for row in ROWS))
