"""Which trials are run against each other, and how often."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from benchmarks.compare import cluster_scenarios, scenarios, turns
from benchmarks.compare.measures import LINK_SIZES
from benchmarks.compare.running import Running
from benchmarks.compare.trial import Trial

MLP = Trial("elastic", "mlp", global_batch=32, micro_batch=16)
GPT_3M = Trial("elastic", "gpt-3m", global_batch=16, micro_batch=4)
GPT_50M = Trial("elastic", "gpt-50m", global_batch=4, micro_batch=1)

RESTART_CHECKPOINT_EVERY = 5
"""Steps between a restarting peer's saves: near the optimum, sqrt(2 x save time x kill period)."""


@dataclass(frozen=True)
class Experiment:
    scenario: Callable[[Running], scenarios.Figures]
    rounds: int
    contenders: dict[str, Trial]
    """The trials, by the name that the table gives them."""
    on_request: dict[str, Trial] = field(default_factory=dict)
    """Further trials, which run only if `--systems` names them."""


@dataclass(frozen=True)
class Paired:
    """An experiment whose contenders are alive at once."""

    scenario: Callable[[Mapping[str, Running]], dict[str, scenarios.Figures]]
    rounds: int
    contenders: dict[str, Trial]


def _on(trial: Trial, *systems: str) -> dict[str, Trial]:
    return {system: replace(trial, system=system) for system in systems}


def _with_faults(trial: Trial) -> dict[str, Trial]:
    trial = replace(trial, faults=True)
    restarting = replace(trial, checkpoint_every=RESTART_CHECKPOINT_EVERY)
    return _on(trial, "elastic", "torchft") | _on(restarting, "torchrun-elastic", "ray-train")


def _sleeping(
    workers: int, micro_batches: int, compute_s: float, workload: str = "gpt-3m"
) -> Trial:
    """A trial in which the longest of even shares sleeps for `compute_s` a step."""
    pass_s = compute_s / math.ceil(micro_batches / workers)
    return Trial("elastic", workload, micro_batches, 1, workers=workers, pass_s=pass_s)


def _over_link(trial: Trial) -> Trial:
    # Small buckets, or DDP would send the whole 3M GPT after its backward pass.
    return replace(trial, link_mbit=2000, bucket_mb=1.0)


_SILENT = replace(_sleeping(3, 12, 0.4), faults=True, nodes=True)
_JOINING = replace(
    _over_link(_sleeping(2, 4, 0.5, "gpt-50m")), faults=True, late_join=True, timeout_s=30
)
_KILLED = replace(_sleeping(8, 64, 0.9), spares=1, faults=True, note_passes=True)
# Eight workers that restart on shared cores are further apart than the usual timeout.
_RESTARTED = replace(_KILLED, checkpoint_every=RESTART_CHECKPOINT_EVERY, timeout_s=60)
_UNEVEN = replace(_sleeping(2, 16, 0.08, "mlp"), slowdown=3.0, note_passes=True)
_SLOW = replace(GPT_3M, global_batch=32, micro_batch=2, steps=16)
_SAVED = replace(GPT_50M, workers=1, global_batch=1)

EXPERIMENTS: dict[str, Experiment | Paired] = {
    "step-3m": Experiment(
        partial(scenarios.steady, warm_up=5, timed=25),
        rounds=3,
        contenders=_on(GPT_3M, "elastic", "ddp"),
        on_request=_on(GPT_3M, "torchft", "ray-train"),
    ),
    "step-50m": Experiment(
        partial(scenarios.steady, warm_up=3, timed=7),
        rounds=3,
        contenders=_on(GPT_50M, "elastic", "ddp"),
        on_request=_on(GPT_50M, "torchft", "ray-train"),
    ),
    "step-mlp": Experiment(
        partial(scenarios.steady, warm_up=200, timed=800),
        rounds=3,
        contenders=_on(MLP, "elastic", "ddp", "torchft"),
        on_request=_on(MLP, "ray-train"),
    ),
    "step-solo": Experiment(
        partial(scenarios.steady, warm_up=3, timed=15),
        rounds=3,
        contenders=_on(replace(GPT_3M, workers=1), "elastic", "plain"),
    ),
    "stalls": Experiment(
        scenarios.join_then_kill,
        rounds=1,
        contenders=_with_faults(replace(GPT_3M, late_join=True)),
    ),
    "churn": Experiment(
        scenarios.churn,
        rounds=1,
        contenders=_with_faults(replace(GPT_3M, steps=150, tally=True)),
    ),
    "slow-worker": Experiment(
        partial(scenarios.slow_worker, warm_up=8),
        rounds=1,
        contenders=_on(replace(_SLOW, slowdown=3.0), "elastic", "ddp") | {"elastic-even": _SLOW},
    ),
    "checkpoint": Experiment(
        scenarios.checkpoint,
        rounds=1,
        contenders={"elastic": replace(_SAVED, checkpoint_every=8)} | _on(_SAVED, "memory-copy"),
    ),
    "memory": Experiment(
        scenarios.memory,
        rounds=1,
        contenders=_on(GPT_50M, "elastic", "ddp")
        | {"elastic-nondeterministic": replace(GPT_50M, deterministic=False)},
    ),
    "startup": Experiment(
        scenarios.startup, rounds=2, contenders=_on(GPT_3M, "elastic", "ray-train")
    ),
    "overlap": Experiment(
        partial(scenarios.slowed_link, warm_up=4, timed=15),
        rounds=2,
        contenders=_on(_over_link(GPT_3M), "elastic", "ddp"),
    ),
    "step-3m-paired": Paired(
        partial(turns.take_turns, warm_up=8, windows=25, turns=2),
        rounds=2,
        contenders=_on(GPT_3M, "elastic", "ddp"),
    ),
    "step-50m-paired": Paired(
        partial(turns.take_turns, warm_up=3, windows=16, turns=4),
        rounds=2,
        contenders=_on(GPT_50M, "elastic", "ddp"),
    ),
    **{
        f"link-{workers}": Experiment(
            partial(scenarios.slowed_link, warm_up=3, timed=7),
            rounds=1,
            contenders=_on(_over_link(_sleeping(workers, 64, 1.0)), "elastic", "ddp"),
        )
        for workers in LINK_SIZES
    },
    "silent": Experiment(
        partial(cluster_scenarios.silent_node, cut_off_s=20),
        rounds=1,
        contenders={
            "elastic": _SILENT,
            "torchft": replace(_SILENT, system="torchft", tuned=False, async_quorum=True),
        },
    ),
    "join-link": Experiment(
        cluster_scenarios.join_over_link,
        rounds=1,
        contenders=_on(_JOINING, "elastic", "torchft")
        | {"torchft-async": replace(_JOINING, system="torchft", async_quorum=True)},
    ),
    "spare": Experiment(
        partial(cluster_scenarios.kills, undisturbed=10, count=4, every_s=15),
        rounds=1,
        contenders=_on(replace(_KILLED, timeout_s=1), "elastic", "torchft")
        | _on(_RESTARTED, "torchrun-elastic", "ray-train"),
    ),
    "split": Experiment(
        partial(cluster_scenarios.uneven_split, split=(12, 4), warm_up=15, timed=35),
        rounds=1,
        contenders=_on(_UNEVEN, "elastic", "ddp"),
    ),
}
