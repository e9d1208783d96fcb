"""Forward and backward over this worker's micro-batches."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial

import torch

from elastic.comm.team import Team
from elastic.data.batches import to_device
from elastic.data.feed import Place
from elastic.errors import TaskError
from elastic.step.learner import Learner
from elastic.step.precision import autocast
from elastic.step.tally import Computed, Outcome, outcome_of
from elastic.step.weights import Number, split


def places(
    learner: Learner, step: int, share: Sequence[int], count: int, training: bool
) -> list[Place]:
    """This worker's micro-batch of each leaf. Past the last of `count`, that one stands in."""
    shard, rank = learner.mesh.shard, learner.mesh.shard_rank
    return [Place(step, min(leaf * shard + rank, count - 1), training) for leaf in share]


def forward_passes(
    learner: Learner, share: Sequence[int], wanted: list[Place], then: Iterable[Place] = ()
) -> Iterator[tuple[int, int | None, Outcome]]:
    """(leaf, micro-batch, outcome) for each leaf. A stand-in has no number, and weighs nothing.

    The module buffers are put back before the next one.
    """
    mesh, config = learner.mesh, learner.config
    batches = learner.loader.batches(wanted, then)
    for leaf, place in zip(share, wanted, strict=True):
        learner.pulse.enter("load")
        batch, samples = next(batches)
        learner.pulse.enter("compute" if place.training else "evaluate")
        if mesh.device.type != "cpu":
            batch = to_device(batch, mesh.device)
        place.seed(config.run.seed, "loss")
        sharded = learner.sharding.forward_pass() if learner.sharding else nullcontext()
        with autocast(config.train.precision, mesh.device), sharded:
            outcome = outcome_of(learner.task.loss(learner.model, batch), samples)
        if place.micro_batch == leaf * mesh.shard + mesh.shard_rank:
            yield leaf, place.micro_batch, outcome
        else:
            yield leaf, None, outcome._replace(weight=0.0)
        learner.buffers.restore()


def compute(learner: Learner, team: Team, step: int, shares: tuple[range, ...]) -> Computed:
    order, earlier = learner.feed.order, learner.attempt
    kept = learner.gradients.begin(team, shares, again=earlier is not None)
    computed = learner.attempt = earlier.only(kept) if earlier else Computed()
    share = [leaf for leaf in shares[team.rank] if leaf not in kept]
    wanted = places(learner, step, share, order.micro_batches(step), True)
    versions = _versions(learner)
    for leaf, index, outcome in forward_passes(learner, share, wanted, _guess(learner, wanted)):
        used = _add_gradient(learner, leaf, outcome)
        if index is not None:
            computed.outcomes[index], computed.used[index] = outcome.detached(), used
        if index == 0:
            computed.buffers = learner.buffers.copy()
        if learner.mesh.size == 1:  # on a mesh the siblings would be left in a collective
            team.control.check()
    if (now := _versions(learner)) != versions:
        name = next(n for n, a, b in zip(learner.parameters, versions, now, strict=True) if a != b)
        raise TaskError(
            f"loss() changed the parameter {name} in place, so the workers' weights would "
            "drift apart. Change weights in after_update() instead."
        )
    if name := learner.thawed():
        raise TaskError(
            f"loss() thawed {name}, whose gradient the workers would not reduce in this step. "
            "Call requires_grad_() in after_update() instead."
        )
    return computed


def _add_gradient(learner: Learner, leaf: int, outcome: Outcome) -> int:
    factor, power = split(outcome.weight)
    backward = partial(run_backward, learner, outcome, factor)
    if learner.sharding is None:
        return learner.gradients.add(leaf, power, backward, learner.read_gradient)
    power = learner.sharding.begin_leaf(power)
    used = learner.gradients.add(leaf, power, backward, learner.read_gradient)
    return used & ~learner.sharding.unused_bits(learner.gradients.slots)


def run_backward(learner: Learner, outcome: Outcome, factor: Number) -> None:
    collective = learner.mesh.shard > 1
    if outcome.loss.requires_grad:
        if collective or isinstance(factor, torch.Tensor) or factor:
            scale = factor * learner.loss_scale.scale
            unit = not isinstance(scale, torch.Tensor) and scale == 1
            # In at least float32, where any loss scale fits.
            loss = outcome.loss.to(torch.promote_types(outcome.loss.dtype, torch.float32))
            (loss if unit else loss * scale).backward()
    elif collective or float(factor):
        raise TaskError(
            "loss() returned a value that depends on no trainable parameter. Look for .detach(), "
            ".item() or no_grad() on its way. A micro-batch with nothing to learn from can "
            "return Loss(value, weight=0); on a mesh it must still run the model."
        )


def _guess(learner: Learner, wanted: list[Place]) -> Iterator[Place]:
    """The next steps most likely deal this worker the same micro-batches."""
    for step in range(learner.step + 2, min(learner.step + 64, learner.feed.total_steps) + 1):
        count = learner.feed.order.micro_batches(step)
        yield from (p._replace(step=step) for p in wanted if p.micro_batch < count)


def _versions(learner: Learner) -> list[int]:
    return [parameter._version for parameter in learner.parameters.values()]
