"""Events: what happens in a run apart from its steps, as callbacks and `events.jsonl` get it."""

from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal[
    "start",  # fit() began with a new run
    "resume",  # training goes on from a checkpoint, and no step repeats
    "fork",  # the run has taken another's state at `step`; a "resume" follows
    "waiting",  # too few workers to train; the message says what is awaited
    "join",  # `worker` became a member
    "leave",  # `worker` left at a step boundary, or lost its replica
    "death",  # `worker` died
    "eviction",  # `worker` was ended: silent, hung, cut off, wrong, or unlike the others
    "regroup",  # a new generation of `workers` workers began
    "stall",  # a change of membership cost `seconds`, ending at `time`
    "recovery",  # no replica was whole, and one is made of the survivors' shards; no step repeats
    "rollback",  # the state was lost, or may be wrong; steps after `step` repeat
    "dispute",  # workers got different gradients from one micro-batch of the step after `step`
    "verdict",  # a dispute is settled: `worker` computes wrong numbers, or with None, nobody does
    "scale",  # the run now aims at `workers` workers
    "drain",  # `worker` or `node` was asked to leave
    "rebalance",  # micro-batches moved from slow workers to fast ones
    "drift",  # the replica of `worker` differed from the majority and was healed
    "checkpoint",  # the checkpoint of `step` is whole; training paused `seconds` for it
    "coordinator",  # the coordinator was replaced
    "driver",  # the driver died or left, or one has attached
    "warning",
    "stop",  # fit() ended early, on request
    "finish",  # fit() ended after the last step
    "failure",  # fit() ended with an error
]


@dataclass(frozen=True)
class Event:
    kind: Kind
    step: int
    """The last finished step."""
    time: float
    """Unix seconds."""
    message: str
    worker: int | None = None
    node: str | None = None
    workers: int | None = None
    seconds: float | None = None

    def __getitem__(self, field: str) -> Any:
        """Events read like history rows too: `event["kind"]`."""
        return vars(self)[field]
