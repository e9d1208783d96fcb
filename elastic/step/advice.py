"""Warnings about steps that run, but most likely not as their author meant."""

from torch.optim import lr_scheduler

from elastic.comm.generation import GenerationGroups
from elastic.state.optimizers import EVERY
from elastic.step.context import StepContext
from elastic.step.vote import Verdict
from elastic.task import JointTask

_ABSOLUTE = (
    lr_scheduler.LambdaLR,
    lr_scheduler.OneCycleLR,
    lr_scheduler.CyclicLR,
    lr_scheduler.CosineAnnealingWarmRestarts,
)
_VANISHED = 0.011
"""Of the highest rate so far: just over what two tenfold cuts leave."""


def advise(context: StepContext, groups: GenerationGroups, verdict: Verdict) -> None:
    """Before `after_update`. Every member would say the same, so the first one does."""
    if groups.rank or context.mesh.position:
        return
    _on_idle_workers(context, verdict)
    _on_vanished_rates(context, verdict.step)
    _on_overruled_schedulers(context)
    if verdict.stepping != EVERY:
        _on_stray_losses(context, verdict)
    elif isinstance(context.task, JointTask) and not verdict.used:
        context.warn_once(
            "The joint loss of a step depended on no trainable parameter. Look for .detach() or "
            "no_grad() in embed()"
        )
    for name in (name for name, total in verdict.sums.items() if total.isnan().any()):
        context.warn_once(
            f"Loss.sums[{name!r}] adds up to NaN. Sums have no weights, so a micro-batch with a "
            "weight of 0 counts too"
        )


def _on_idle_workers(context: StepContext, verdict: Verdict) -> None:
    sampler = context.source.sampler
    count = sampler.micro_batches(verdict.step)
    if sampler.ends_epoch(verdict.step):  # its short last batch is no matter of the settings
        count = max(count, sampler.micro_batches(1))
    if count * context.mesh.tensor < verdict.workers:
        context.warn_once(
            "A step has fewer micro-batches than there are workers, so some workers will idle. "
            "Lower train.micro_batch_size, or scaling.max_workers"
        )


def _on_vanished_rates(context: StepContext, step: int) -> None:
    source = context.source
    total = source.total_steps
    if not source.has_epochs or source.sampler.epoch(step) or context.config.train.epochs == 1:
        return
    # A schedule over the whole run rightly vanishes near its end, in whichever epoch that is.
    if total and (2 * step > total or total <= (source.sampler.steps_per_epoch or 0)):
        return
    for entry in context.state.optimizers.schedules.entries:
        if entry.is_bare:
            rate = entry.rate()
            entry.peak = max(entry.peak, rate)
            if rate < _VANISHED * entry.peak:
                context.warn_once(
                    f"{entry} has cut the learning rate to about a hundredth or less within the "
                    "first epoch: a bare scheduler steps after every update. If it counts epochs, "
                    'let scheduler() return elastic.Schedule(scheduler, "epoch"), in a new run. If '
                    'this is meant, elastic.Schedule(scheduler, "step") says so'
                )


def _on_overruled_schedulers(context: StepContext) -> None:
    entries = context.state.optimizers.schedules.entries
    for entry in entries:
        is_shared = sum(each.index == entry.index for each in entries) > 1
        if is_shared and isinstance(entry.schedule.scheduler, _ABSOLUTE):
            context.warn_once(
                f"{entry} sets the rate from the step alone, and so undoes what the optimizer's "
                "other schedulers do. For a warm-up, use LinearLR"
            )


def _on_stray_losses(context: StepContext, verdict: Verdict) -> None:
    if not verdict.stepping:
        context.warn_once("Every loss of a step was None, so it trained nothing")
    for index, own in enumerate(context.bits_by_optimizer):
        if verdict.stepping >> index & 1 and own and not own & verdict.used:
            context.warn_once(
                f"Loss.value[{index}] reaches no parameter of optimizer {index} (from 0), which so "
                "learns nothing. Give the losses in the order of the optimizers, and None for one "
                "that sits a step out"
            )
