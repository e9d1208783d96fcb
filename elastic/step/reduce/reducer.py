"""Summing the workers' gradients across the replicas."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from elastic.comm.generation import GenerationGroups
from elastic.comm.mesh import Mesh
from elastic.step.reduce.accumulator import GradientAccumulator
from elastic.step.reduce.buckets import Bucket
from elastic.step.reduce.overlap import OverlapThread
from elastic.step.reduce.routes import peers
from elastic.step.reduce.shares import Round, Shares
from elastic.step.reduce.sparse import reduce_sparse
from elastic.step.reduce.tree_reduction import TreeReduction


@dataclass
class _Progress:
    """How much of one attempt's reduction has been started."""

    groups: GenerationGroups
    shares: Shares
    tree: TreeReduction
    early: list[Round]
    """The rounds before the last one that have yet to start."""
    full: set[Bucket] = field(default_factory=set)
    sent: int = 0
    """How many buckets of the last round have gone to the overlap thread."""


class GradientReducer:
    """Reduces an accumulator's buckets into its total, in the same order on every worker.

    In each attempt at a step, the training thread calls `begin`, then `after_leaves` as it gets on,
    and at its end `finish` or `abandon`. In the last backward, hooks may call `send_early`.
    """

    def __init__(self, gradients: GradientAccumulator, mesh: Mesh) -> None:
        self._gradients = gradients
        self._mesh = mesh
        self._overlap = OverlapThread(mesh.device)
        self._progress: _Progress | None = None

    def link(self, groups: GenerationGroups) -> None:
        """Connect to the peers that the buckets' routes use. All members call it together."""
        if self._gradients.ordered:
            lengths = {bucket.length for bucket in self._gradients.buckets}
            used = peers(groups.rank, groups.nodes, lengths)
            groups.data.link(used, used)

    def run_first(self, job: Callable[[], None]) -> None:
        """Run `job` on the overlap thread. The next reduction leaves the groups to it till then."""
        self._overlap.submit(job)

    def begin(self, groups: GenerationGroups, shares: Shares) -> None:
        self._progress = None
        if groups.size > 1:
            tree = TreeReduction(groups, self._gradients.pool, shares.leaves)
            early = list(shares.rounds[:-1]) if self._gradients.ordered else []
            self._progress = _Progress(groups, shares, tree, early)

    def after_leaves(self, computed: int) -> None:
        """Start the rounds that are due, now that this worker has computed so many leaves."""
        # Not on a mesh, whose own collectives could deadlock with these.
        if (progress := self._progress) is None or self._mesh.size > 1:
            return
        rank = progress.groups.rank
        while progress.early:
            round_ = progress.early[0]
            if rank in round_.subtrees:
                if round_.subtrees[rank] not in self._gradients.tree.finished:
                    return
            elif computed * progress.shares.costs[rank] < round_.due:
                return  # on a GPU, a receive that is posted early takes cores from the compute
            self._start_round(progress)

    def _start_round(self, progress: _Progress) -> None:
        with self._gradients.pool.copying():
            self._overlap.submit(self._early_round(progress))

    def _early_round(self, progress: _Progress) -> Callable[[], None]:
        round_ = progress.early.pop(0)
        subtree = round_.subtrees.get(progress.groups.rank)
        flats = self._gradients.tree.finished[subtree].flats if subtree else {}

        def run() -> None:
            for bucket in self._gradients.buckets:
                progress.tree.collect(bucket, round_, flats.get(bucket), None)
            progress.tree.drain()

        return run

    def send_early(self, full: Bucket) -> None:
        """During the last backward: start on each full bucket whose turn has come."""
        if (progress := self._progress) is None:
            return
        if (
            self._gradients.ordered
            and progress.groups.rank not in progress.shares.rounds[-1].subtrees
        ):
            return  # its last subtree goes out in an earlier round, once it is whole
        buckets = self._gradients.buckets
        progress.full.add(full)
        # The last bucket is left to `finish`: by then there is nothing to overlap it with.
        while progress.sent < len(buckets) - 1 and buckets[progress.sent] in progress.full:
            while progress.early:
                self._start_round(progress)
            self._overlap.submit(partial(self._reduce_bucket, progress, buckets[progress.sent]))
            progress.sent += 1

    def finish(self, groups: GenerationGroups, shares: Shares) -> None:
        """Reduce what is left. All members call it, and their `totals` then cover all leaves."""
        self._gradients.finish()
        self._overlap.finish()
        if progress := self._progress:
            while progress.early:
                self._early_round(progress)()
            for bucket in self._gradients.buckets[progress.sent :]:
                self._reduce_bucket(progress, bucket)
            progress.tree.drain()
        reduce_sparse(groups.control, self._gradients.sparse, shares.leaves)

    def _reduce_bucket(self, progress: _Progress, bucket: Bucket) -> None:
        gradients = self._gradients
        total = gradients.total.flats[bucket]
        if not gradients.ordered:
            progress.groups.data.allreduce(total)
            return
        round_ = progress.shares.rounds[-1]
        subtree = round_.subtrees.get(progress.groups.rank)
        own = gradients.tree.finished[subtree].flats[bucket] if subtree else None
        progress.tree.collect(bucket, round_, own, total)

    def abandon(self) -> bool:
        """After a failure, once the groups are closed. True if this worker keeps its sums."""
        self._overlap.discard()
        progress, self._progress = self._progress, None
        gradients = self._gradients
        if self._mesh.size > 1 or gradients.sparse or gradients.arrived_twice:
            return False
        if progress and progress.tree.has_written:
            gradients.drop_total()
        return gradients.ordered

    def close(self) -> None:
        self._overlap.close()
