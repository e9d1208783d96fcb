"""Summing the workers' gradients across the replicas."""

from collections.abc import Callable
from functools import partial

from elastic.comm.generation import GenerationGroups
from elastic.comm.mesh import Mesh
from elastic.step.reduce.accumulator import GradientAccumulator
from elastic.step.reduce.buckets import Bucket
from elastic.step.reduce.overlap import OverlapThread
from elastic.step.reduce.routes import peers
from elastic.step.reduce.sparse import reduce_sparse
from elastic.step.reduce.tree_reduction import TreeReduction


class GradientReducer:
    """Reduces an accumulator's buckets in place, in the same order on every worker.

    In each attempt at a step, the training thread calls `begin`, and at its end `finish` or
    `abandon`. In between, autograd's hooks may call `send_early`. `shares` are the leaves of each
    replica, by rank.
    """

    def __init__(self, gradients: GradientAccumulator, mesh: Mesh) -> None:
        self._gradients = gradients
        self._mesh = mesh
        self._tree = TreeReduction()
        self._overlap = OverlapThread(mesh.device)
        self._full: set[Bucket] = set()
        self._sent = 0
        """How many buckets have gone to the overlap thread."""

    def link(self, groups: GenerationGroups) -> None:
        """Connect to the peers that the buckets' routes use. All members call it together."""
        if self._gradients.ordered:
            lengths = {bucket.length for bucket in self._gradients.buckets}
            used = peers(groups.rank, groups.nodes, lengths)
            groups.data.link(used, used)

    def run_first(self, job: Callable[[], None]) -> None:
        """Run `job` on the overlap thread. The next reduction leaves the groups to it till then."""
        self._overlap.submit(job)

    def wait(self) -> None:
        """Wait for the overlap thread's jobs, and raise the first one's failure."""
        self._overlap.finish()

    def begin(self) -> None:
        self._full.clear()
        self._sent = 0
        self._tree.has_written = False

    def send_early(self, groups: GenerationGroups, shares: tuple[range, ...], full: Bucket) -> None:
        """During the last backward: start on each full bucket whose turn has come."""
        buckets = self._gradients.buckets
        self._full.add(full)
        # The last bucket is left to `finish`: by then there is nothing to overlap it with.
        while self._sent < len(buckets) - 1 and buckets[self._sent] in self._full:
            self._overlap.submit(partial(self._reduce_bucket, groups, shares, self._sent))
            self._sent += 1

    def finish(self, groups: GenerationGroups, shares: tuple[range, ...]) -> None:
        """Reduce what is left. All members call it, and their `totals` then cover all leaves."""
        self._gradients.finish()
        self._overlap.finish()
        if groups.size > 1:
            for index in range(self._sent, len(self._gradients.buckets)):
                self._reduce_bucket(groups, shares, index)
        reduce_sparse(groups.control, self._gradients.sparse, shares[-1].stop)

    def _reduce_bucket(
        self, groups: GenerationGroups, shares: tuple[range, ...], index: int
    ) -> None:
        sums = self._gradients.sums_of_bucket(index)
        if self._gradients.ordered:
            self._tree(groups, shares, sums)
        else:
            groups.data.allreduce(sums[0])

    def abandon(self) -> bool:
        """After a failure, once the groups are closed. True if this worker's sums are intact."""
        self._overlap.discard()
        gradients = self._gradients
        plain = self._mesh.size == 1 and not (gradients.sparse or gradients.arrived_twice)
        return gradients.ordered and plain and not self._tree.has_written

    def close(self) -> None:
        self._overlap.close()
