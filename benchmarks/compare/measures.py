"""The rows of the table: a figure of ours, what it is held against, and its target."""

from dataclasses import dataclass
from typing import Literal

ELASTIC_PEERS = ("torchft", "torchrun-elastic", "ray-train")
LINK_SIZES = (2, 3, 7, 8)


@dataclass(frozen=True)
class Target:
    relation: Literal["at most", "below", "at least", "above"]
    bound: float
    relative: bool = True
    """The bound is on our median over the best peer's. If false, on our median itself."""

    @property
    def more_is_better(self) -> bool:
        return self.relation in ("at least", "above")

    def holds(self, value: float) -> bool:
        if value == self.bound:
            return self.relation in ("at most", "at least")
        return value > self.bound if self.more_is_better else value < self.bound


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
    paired: bool = False
    """The ratio is the median of those of the windows in which both took turns."""
    open_ended: bool = False
    """A trial that was cut off gives only a lower bound of the figure."""
    beside: tuple[tuple[str, str], ...] = ()
    """Further figures to show, as (label, key)."""

    @property
    def experiment(self) -> str:
        return "stalls" if self.measure in ("kill", "join") else self.measure


def _at_most(bound: float) -> Target:
    return Target("at most", bound)


def _limit(bound: float) -> Target:
    return Target("at most", bound, relative=False)


def _sleeping(title: str) -> str:
    return f"{title} (compute is a sleep)"


_DDP = ("ddp",)
_COPY = ("memory-copy",)
_BELOW = Target("below", 1)


def _link_rows(workers: int) -> list[Row]:
    measure = f"link-{workers}"
    where = f"slowed link, {workers} workers"
    # DDP's bytes are a ring's.
    most = _at_most(1.35 if workers == 7 else 2)
    return [
        Row(measure, _sleeping(f"Step, {where}"), "step_s", _DDP, _at_most(1)),
        Row(measure, _sleeping(f"Bytes a step, {where}"), "link_bytes_per_step", _DDP, most),
    ]


ROWS = [
    Row("step-3m", "Step, 3M GPT, 2 workers", "step_s", _DDP, _at_most(1)),
    Row("step-50m", "Step, 50M GPT, 2 workers", "step_s", _DDP, _at_most(1)),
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
    Row(
        "churn",
        "Fixed work, a kill every 10 s",
        "finish_s",
        ELASTIC_PEERS,
        _at_most(0.8),
        open_ended=True,
    ),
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
    Row(
        "step-3m-paired",
        "Step, 3M GPT, 2 workers, in turns",
        "step_s",
        _DDP,
        _at_most(1),
        paired=True,
    ),
    Row(
        "step-50m-paired",
        "Step, 50M GPT, 2 workers, in turns",
        "step_s",
        _DDP,
        _at_most(1),
        paired=True,
    ),
    *(row for workers in LINK_SIZES for row in _link_rows(workers)),
    Row(
        "silent",
        _sleeping("Stall at a silent node"),
        "silent_stall_s",
        (),
        _limit(3),
        open_ended=True,
    ),
    Row(
        "silent",
        _sleeping("Stall at a silent node, against torchft's defaults"),
        "silent_stall_s",
        ("torchft",),
        _BELOW,
        open_ended=True,
    ),
    Row(
        "join-link",
        _sleeping("Stall at a join, 50M GPT, slowed link"),
        "join_stall_s",
        ("torchft", "torchft-async"),
        _BELOW,
    ),
    Row(
        "join-link",
        _sleeping("That stall, beyond the transfer less the compute"),
        "beyond_transfer_s",
        (),
        _limit(0.1),
        beside=(("transfer", "transfer_s"), ("compute", "compute_s")),
    ),
    Row(
        "spare",
        _sleeping("Throughput kept, 8 workers and a spare, a kill every 15 s"),
        "throughput_share",
        (),
        Target("at least", 0.97, relative=False),
        beside=(("kills", "kills"), ("undisturbed step", "undisturbed_step_s")),
    ),
    Row(
        "spare",
        _sleeping("That throughput, against the peers"),
        "throughput_share",
        ELASTIC_PEERS,
        Target("above", 1),
    ),
    Row(
        "split",
        _sleeping("First step split 12 to 4, one worker 3 times slower"),
        "split_step",
        (),
        _limit(15),
        open_ended=True,
        beside=(("later steps so split", "split_share"),),
    ),
    Row(
        "split",
        _sleeping("Throughput with that worker, against an even split"),
        "samples_per_s",
        _DDP,
        Target("at least", 1.7),
    ),
]

MEASURES = list(dict.fromkeys(row.measure for row in ROWS))
