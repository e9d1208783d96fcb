"""Computing a micro-batch a second time, to compare its gradient with another worker's.

A *lane* is a shard rank of a replica. Any lane gets the same bits from any micro-batch, up to the
sum over the shard ranks. Tensor ranks compute their lane's micro-batch together.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import xxhash

from elastic.comm.generation import GenerationGroups
from elastic.data.source import MicroBatchId
from elastic.protocol.disputes import Claim, Hearing, Sample, Witness
from elastic.step.backward import add_gradient
from elastic.step.checks import Check, Standing
from elastic.step.compute import forward
from elastic.step.context import StepContext
from elastic.step.gradient_digest import GradientDigest
from elastic.step.hidden.fingerprint import fingerprint
from elastic.step.joint import JointBatch, prepare_joint
from elastic.step.reduce.shares import Shares, cut_tree

_HEARD = 3
"""In a hearing, each worker computes this many micro-batches this many times."""


class CrossCheck:
    """One attempt at a verified step. Siblings use theirs together."""

    def __init__(
        self, context: StepContext, groups: GenerationGroups, step: int, shares: Shares
    ) -> None:
        self._context = context
        self._step = step
        self._generation = groups.generation
        shard = context.mesh.shard
        count = context.source.sampler.micro_batches(step)
        samples = [
            _pick([at for leaf in share if (at := leaf * shard + rank) < count], step)
            for share in shares
            for rank in range(shard)
        ]
        lane = groups.rank * shard + context.mesh.shard_rank
        self._own = samples[lane]
        """The micro-batch of this worker's share that another repeats. None if it has no share."""
        # Replicas are in the order of their nodes, so the opposite one is most likely on another.
        start = (lane + (groups.size // 2 * shard or shard // 2)) % len(samples)
        self._other = next(each for each in samples[start:] + samples if each is not None)
        self._digests: list[tuple[int, GradientDigest]] = []
        self._inputs = ""
        self._is_coupled = False

    def around_backward(self, micro_batch: int) -> AbstractContextManager[None]:
        return self._watching(micro_batch) if micro_batch == self._own else nullcontext()

    def _watching(self, micro_batch: int) -> AbstractContextManager[None]:
        self._digests.append((micro_batch, digest := GradientDigest()))
        return self._context.digesting(digest)

    def compute_other(self, joint: JointBatch | None) -> None:
        """After the worker's own share, so that no lasting fault can begin there unseen."""
        mesh = self._context.mesh
        before = mesh.tasks_collectives()
        self._compute(self._other, joint)
        self._is_coupled = mesh.tasks_collectives() > before

    def _compute(self, micro_batch: int, joint: JointBatch | None) -> None:
        context = self._context
        batch_id = MicroBatchId(self._step, micro_batch)
        context.phases.enter("load")
        batch, samples = context.loader.out_of_turn(batch_id)
        context.phases.enter("compute")
        loss = forward(context, batch_id, batch, samples, joint)
        with self._watching(micro_batch):
            add_gradient(context, None, loss, on_full=None)
        context.state.buffers.restore()
        if joint and not self._inputs:
            self._inputs = fingerprint(joint.parts)

    def claims(self, witness: Witness) -> list[Claim]:
        tensor_rank = self._context.mesh.tensor_rank
        return [
            Claim(
                witness,
                Sample(micro_batch, tensor_rank, self._inputs),
                digest.read(),
                turn=(self._generation, number),
            )
            for number, (micro_batch, digest) in enumerate(self._digests)
        ]

    def check(self, standing: Standing) -> Check:
        return Check(standing, self.claims(standing.witness), self._is_coupled)

    def repeat(self, disputed: Sequence[int], joint: JointBatch | None) -> None:
        """Compute the `disputed` micro-batches, and others, several times each."""
        count = self._context.source.sampler.micro_batches(self._step)
        others = [index for index in range(min(count, _HEARD)) if index not in disputed]
        chosen = [*disputed, *others][:_HEARD]
        for turn in range(_HEARD * _HEARD):
            self._compute(chosen[turn % len(chosen)], joint)
            if self._context.gradients.arrived_twice:
                self._context.gradients.stop_streaming()
                self._digests.pop()


def testify(
    context: StepContext, groups: GenerationGroups, hearing: Hearing, witness: Witness
) -> list[Claim]:
    """A worker's part in a hearing, which changes no state. All members call it together."""
    step = hearing.step
    context.prepare_next_step()
    context.attempt = None
    context.drop_held()
    context.note_versions()
    shares = cut_tree(context.leaves_of_step(step), (1.0,) * groups.size)
    joint = prepare_joint(context, groups, step, shares[groups.rank], for_any_share=True)
    check = CrossCheck(context, groups, step, shares)
    check.repeat(hearing.micro_batches, joint)
    context.versions = {}
    claims = check.claims(witness)
    context.phases.enter("vote")
    groups.vote(None)  # on a GPU, a pass that a sibling's death cut short ends quietly, on garbage
    return claims


def _pick(micro_batches: Sequence[int], step: int) -> int | None:
    """At random, so that no period of a fault can keep step with the checks."""
    draw = xxhash.xxh3_64_intdigest(str(step).encode())
    return micro_batches[draw % len(micro_batches)] if micro_batches else None
