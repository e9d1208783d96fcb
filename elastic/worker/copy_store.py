"""The copies of shards that a worker keeps in host memory, and lends when the coordinator asks."""

import contextlib
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch

from elastic.comm.gather import gather
from elastic.comm.group import Group, GroupBroken
from elastic.membership.ledger import Outbox
from elastic.protocol.copies import Loan, ShardCopy
from elastic.protocol.worker import WorkerSpec
from elastic.state.host_copy import HostCopy, exchange
from elastic.step.vote import Verdict
from elastic.worker.mailbox import Mailbox


class CopyNote(NamedTuple):
    """The `HostCopy.note` of a shard."""

    description: ShardCopy
    outbox: Outbox
    verdict: Verdict | None = None


class CopyStore:
    """It outlives the worker's replicas, and keeps `WorkerStatus.copies` true. For any thread."""

    def __init__(self, spec: WorkerSpec, mailbox: Mailbox, device: torch.device) -> None:
        self._device = device
        self._mailbox = mailbox
        self._beat_s = spec.rules.beat_s
        self._every = spec.config.checkpoint.memory_every_steps or 0
        self._copies: dict[ShardCopy, HostCopy] = {}
        self._lock = threading.Lock()

    def get(self, description: ShardCopy) -> HostCopy | None:
        return self._copies.get(description)

    def add(self, copy: HostCopy) -> None:
        """It replaces a copy of the same kind, position and state."""
        new: ShardCopy = copy.note.description

        def is_same(old: ShardCopy) -> bool:
            same_kind = (old.replica is None) == (new.replica is None)
            return same_kind and (old.position, old.state) == (new.position, new.state)

        self.drop(is_same, then_add={new: copy})

    def drop(
        self,
        is_obsolete: Callable[[ShardCopy], bool],
        then_add: dict[ShardCopy, HostCopy] | None = None,
    ) -> list[HostCopy]:
        """Returns the copies that have gone."""
        with self._lock:
            gone = [copy for each, copy in self._copies.items() if is_obsolete(each)]
            if gone or then_add:
                kept = {each: copy for each, copy in self._copies.items() if copy not in gone}
                self._copies = kept | (then_add or {})
                self._mailbox.update(copies=tuple(self._copies))
        return gone

    def serve(self, group_for: Callable[[Loan], Group]) -> None:
        """From now on, send the copies that assignments ask for, and drop those left behind."""
        threading.Thread(
            target=self._serve, args=(group_for,), name="elastic-lender", daemon=True
        ).start()

    def _serve(self, group_for: Callable[[Loan], Group]) -> None:
        mailbox = self._mailbox
        self._bind()
        served: tuple[Loan, ...] = ()
        while True:
            mailbox.wait_until(lambda: mailbox.assignment.loans != served, self._beat_s)  # noqa: B023
            if (loans := mailbox.assignment.loans) != served:
                served = loans
                for loan in loans:
                    work = (group_for(loan), self.get(loan.copy))
                    threading.Thread(target=self._lend, args=work, daemon=True).start()
            if mailbox.status.holds is None:  # a member drops them as it trains
                self.drop(self._is_left_behind)

    def _is_left_behind(self, copy: ShardCopy) -> bool:
        """Whether the run has published a step by which the members have newer copies."""
        return self._mailbox.published.step > copy.state.step + 1 + self._every

    def _lend(self, group: Group, copy: HostCopy | None) -> None:
        """A failure here fails the taker's vote, which tells the coordinator."""
        self._bind()
        with contextlib.closing(group), contextlib.suppress(GroupBroken):
            group.connect()
            if copy:
                exchange(group, {0: copy}, {})
                gather(group, None)  # closed any sooner, the group could cut off the taker

    def _bind(self) -> None:
        """A new thread is on device 0, where unpinning a dropped copy would open a context."""
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
