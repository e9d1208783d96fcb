"""Which trials are run against each other, and how often."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from benchmarks.compare import scenarios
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


def _on(trial: Trial, *systems: str) -> dict[str, Trial]:
    return {system: replace(trial, system=system) for system in systems}


def _with_faults(trial: Trial) -> dict[str, Trial]:
    trial = replace(trial, faults=True)
    restarting = replace(trial, checkpoint_every=RESTART_CHECKPOINT_EVERY)
    return _on(trial, "elastic", "torchft") | _on(restarting, "torchrun-elastic", "ray-train")


_SLOW = replace(GPT_3M, global_batch=32, micro_batch=2, steps=16)
_SAVED = replace(GPT_50M, workers=1, global_batch=1)

EXPERIMENTS = {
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
        # Small buckets, or DDP would send this whole model after its backward pass.
        contenders=_on(replace(GPT_3M, link_mbit=2000, bucket_mb=1.0), "elastic", "ddp"),
    ),
}
