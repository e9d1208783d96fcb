"""A generation's audit and hand-over, beside its first step instead of before it.

Weights and optimizer state stand still until a step commits. So the holders digest and send them on
side threads while they compute. The joiners receive and install the state, and digest it during
the step, in which they get micro-batches only if the transfer is short. One more vote, before the
step's own, compares all digests. If any differs, all drop the step and hold an ordinary audit,
which heals or refuses.
"""

import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from elastic.comm.generation import GenerationGroups
from elastic.comm.group import GroupBroken
from elastic.membership.agreement import CommitState
from elastic.membership.ledger import Outbox
from elastic.state.background_digest import BackgroundDigest
from elastic.state.snapshot import Snapshot, capture, capture_parameters, install
from elastic.state.transfer import transfer
from elastic.step.context import StepContext
from elastic.step.reduce.tree import Subtree
from elastic.step.vote import Verdict
from elastic.worker.data_access import catch_up_unless_stopped
from elastic.worker.mailbox import Mailbox
from elastic.worker.state_sync import make_room

_BYTES_PER_S = 5e8
_SET_UP_S = 0.02
"""A guess at a transfer's time. It decides only whether the joiners sit the step out."""


class StatesDiffer(Exception):
    """All members raise it together, before the step's vote."""


class Opening(NamedTuple):
    """A worker's ballot in the first vote of a generation."""

    commit: CommitState
    is_free: bool
    """The worker has nothing to do before the next step, and needs no peer to compute it."""
    outline: str | None
    """A free holder's hardware, and its state but for the tensors' values."""
    links: int
    """Tells apart the workers whose buckets would have NCCL connect other peers."""
    kept: tuple[Subtree, ...]
    """What it has summed in an interrupted attempt at the next step."""
    state_bytes: int
    compute_s: float
    """All replicas' time for the last step's micro-batches. 0 if the worker did not see it."""


def _is_worth_waiting(openings: Sequence[Opening], donors: int) -> bool:
    """Whether the joiners' help should save the step more time than they need to get the state."""
    transfer_s = _SET_UP_S + max(each.state_bytes for each in openings) / _BYTES_PER_S
    compute_s = max(each.compute_s for each in openings)
    return compute_s / donors - compute_s / len(openings) > transfer_s


def can_overlap(openings: Sequence[Opening]) -> bool:
    """Equal outlines make the transfer and the reduction fit together, whatever the values."""
    outlines = {each.outline for each in openings if each.commit.step is not None}
    links = {each.links for each in openings}
    return all(each.is_free for each in openings) and len(outlines) == len(links) == 1


class OverlappedSync:
    """All members call `start`, and take a step that calls `after_compute` and `confirm`.

    However that ends, they call `close`. `snapshot` is None on a joiner. All calls come from the
    training thread.
    """

    def __init__(
        self,
        mailbox: Mailbox,
        context: StepContext,
        groups: GenerationGroups,
        openings: Sequence[Opening],
        snapshot: Snapshot | None,
    ) -> None:
        self._mailbox = mailbox
        self._context = context
        self._groups = groups
        self._snapshot = snapshot
        self._device = context.mesh.device
        self.joiners = [rank for rank, each in enumerate(openings) if each.commit.step is None]
        self._donors = [rank for rank in range(groups.size) if rank not in self.joiners]
        self.is_joiner = groups.rank in self.joiners
        self.idle = [] if _is_worth_waiting(openings, len(self._donors)) else self.joiners
        """The ranks that sit the step out."""
        self._state_digest: BackgroundDigest | None = None
        self._parameter_digest: BackgroundDigest | None = None
        self._began = time.perf_counter()
        self._took_s: float | None = None
        """From the start until all digests were found equal."""

    def start(self) -> None:
        """A holder returns at once, and a joiner when it has installed the state."""
        self._began = time.perf_counter()
        self._context.drop_held()  # else `abandon_step` would not wait for the transfer
        snapshot, self._snapshot = self._snapshot, None
        if snapshot is None:
            self._receive()
        else:
            self._give(snapshot)
        context = self._context
        if context.state.cursor and not catch_up_unless_stopped(context.source, self._mailbox):
            raise GroupBroken("the run was stopped while a worker read its way to the cursor")

    def _give(self, snapshot: Snapshot) -> None:
        self._state_digest = BackgroundDigest(snapshot, self._device)
        if self.joiners:
            self._mailbox.phases.enter("transfer")
            records = self._mailbox.copy_outbox()
            self._context.reducer.run_first(partial(self._send, snapshot, records))

    def _send(self, snapshot: Snapshot, records: Outbox) -> None:
        """On the overlap thread, which has the groups to itself until this returns."""
        assert self._state_digest
        transfer(self._groups, self._device, self._donors, self.joiners, snapshot, records, {})
        sent = self._state_digest.result()
        # A Task that writes to a parameter fails in this step. No joiner may save what it wrote.
        self._groups.vote(None if self._context.changed_parameter() else sent)

    def _receive(self) -> None:
        mailbox = self._mailbox
        context = self._context
        groups = self._groups
        mailbox.phases.enter("transfer")
        room = make_room(mailbox, context)
        received = transfer(groups, self._device, self._donors, self.joiners, None, None, room)
        assert received
        tree, parts, records = received
        # A donor that was aborted leaves garbage behind, and only its absence from this vote tells.
        mailbox.phases.enter("vote")
        ballots = groups.vote(None)
        sent = {ballots[donor][0] for donor in self._donors}
        mailbox.phases.enter("update")
        install(context.state, tree, parts)
        context.reset()
        step = context.state.step

        def adopt_if_sent(installed: str) -> None:
            if sent == {installed}:
                mailbox.adopt(records, step, groups.generation)

        mailbox.phases.enter("audit")
        installed = capture(context.state).steadied()
        self._state_digest = BackgroundDigest(installed, self._device, adopt_if_sent)

    def after_compute(self) -> None:
        """Digest the parameters again: a joiner misses what a pass writes to them by `.data`."""
        if self.joiners and not self._parameter_digest:
            parameters = capture_parameters(self._context.state)
            self._parameter_digest = BackgroundDigest(parameters, self._device)

    def confirm(self) -> None:
        """Before the step's vote. Raises `StatesDiffer` unless all members have one state."""
        if self._took_s is not None:  # the step is being redone
            return
        self.after_compute()
        self._mailbox.phases.enter("audit")
        own = tuple(each.result() for each in self._digests())
        self._mailbox.phases.enter("vote")
        if any(replica != [own] for replica in self._groups.vote(own)):
            if self.is_joiner:
                self._mailbox.update(holds=None)
            raise StatesDiffer
        self._took_s = time.perf_counter() - self._began

    def step_s(self, verdict: Verdict) -> float:
        """How long the step would have taken without a wait for the transfer."""
        if not self.idle or self._took_s is None:
            return verdict.step_s
        # The verdict has the shortest time, a joiner's, which began once the transfer had ended.
        return min(self._took_s, max(verdict.compute_s) + verdict.step_s)

    def break_off(self) -> None:
        """After `GroupBroken`. A joiner finishes its check, since it may be the last holder now."""
        self._groups.abort()  # on a GPU, a digest may be queued behind a stuck kernel
        if self.is_joiner and self._state_digest:
            self._mailbox.phases.enter("audit")
            self._state_digest.result()

    def close(self) -> None:
        for each in self._digests():
            each.cancel()

    def _digests(self) -> list[BackgroundDigest]:
        return [each for each in (self._state_digest, self._parameter_digest) if each]
