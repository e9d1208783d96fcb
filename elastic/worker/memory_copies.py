"""`checkpoint.memory_every_steps`: each worker's shard goes to its own memory and a sibling's."""

import threading
from collections import Counter
from collections.abc import Sequence

import torch

from elastic.comm.generation import ReplicaBroken
from elastic.comm.group import Group, GroupBroken
from elastic.comm.waiter import brief
from elastic.protocol.copies import ShardCopy
from elastic.protocol.records import StateId
from elastic.protocol.worker import WorkerEvent
from elastic.state.host_copy import HostCopy, exchange
from elastic.state.snapshot import capture
from elastic.state.train_state import TrainState
from elastic.worker import hooks
from elastic.worker.copy_store import CopyNote, CopyStore
from elastic.worker.mailbox import Mailbox


def keepers(nodes: Sequence[str]) -> list[int]:
    """For each position, the sibling that keeps its copy: on another node, if there is one."""
    sizes = Counter(nodes)
    order = sorted(range(len(nodes)), key=lambda at: (-sizes[nodes[at]], nodes[at], at))
    most = max(sizes.values())
    if most < len(order) < 2 * most:  # the rest must keep several copies each
        crowd, rest = order[:most], order[most:]
        chosen = [rest[index % len(rest)] for index in range(most)] + crowd[: len(rest)]
    else:
        shift = most if most < len(order) else 1
        chosen = order[shift:] + order[:shift]
    return [keeper for _, keeper in sorted(zip(order, chosen, strict=True))]


class MemoryCopies:
    """Belongs to one replica, whose workers call each method together, but for `abort`.

    A round of copies runs beside a step, and ends before its vote. So the end of that vote shows
    that the round is whole on all siblings, and only then does the last one make room.
    `group` joins the siblings. It is None if no periodic copies are wanted.
    """

    def __init__(
        self, store: CopyStore, mailbox: Mailbox, group: Group | None, nodes: Sequence[str]
    ) -> None:
        self.store = store
        self._mailbox = mailbox
        self._group = group
        self._keepers = keepers(nodes)
        self._stream: torch.cuda.Stream | None = None
        self._spares: dict[int, HostCopy] = {}
        """By position: an obsolete copy, whose memory the next round uses."""
        self._round: threading.Thread | None = None
        self._has_copied = threading.Event()
        self._failure = ""
        self._last: tuple[int | None, StateId] | None = None
        """`WorkerStatus.holds` and the state, at the last round."""
        self._is_confirmed = True

    @property
    def are_periodic(self) -> bool:
        return self._group is not None

    @property
    def lacks_round(self) -> bool:
        """Whether there has been none since the worker was given the state."""
        return self._last is None or self._last[0] != self._mailbox.status.holds

    def connect(self) -> None:
        try:
            if self._group:
                self._group.connect()
        except GroupBroken as error:
            raise ReplicaBroken(str(error)) from None

    def start(self, state: TrainState) -> None:
        """Begin a round, once a vote has made the state's step final."""
        mailbox = self._mailbox
        outbox = mailbox.copy_outbox()
        if not self._group or self._last == (mailbox.status.holds, outbox.state):
            return
        self.wait()
        self._last = (mailbox.status.holds, outbox.state)
        self._is_confirmed = False
        mesh = state.mesh
        description = ShardCopy(position=mesh.position, state=outbox.state, lineage=outbox.lineage)
        view = HostCopy.view(capture(state), CopyNote(description, outbox), {})
        if mesh.device.type == "cuda":
            self._stream = self._stream or torch.cuda.Stream(mesh.device)
            self._stream.wait_stream(torch.cuda.current_stream(mesh.device))
        self._round = threading.Thread(
            target=self._copy, args=(self._group, view), name="elastic-copier", daemon=True
        )
        self._has_copied.clear()
        self._round.start()

    def _copy(self, group: Group, view: HostCopy) -> None:
        spares, self._spares = self._spares, {}
        try:
            hooks.current().before_memory_copy()
            own = view.copied(spares.get(group.rank), self._stream)
            self._has_copied.set()
            wards = {at: spares.get(at) for at, k in enumerate(self._keepers) if k == group.rank}
            for copy in [own, *exchange(group, {self._keepers[group.rank]: own}, wards)]:
                self.store.add(copy)
        except Exception as error:
            self._failure = f"a copy to memory failed: {brief(error)}"
            if not isinstance(error, GroupBroken):
                warning = (
                    f"A worker cannot make the copy of checkpoint.memory_every_steps: {error!r}"
                )
                self._mailbox.note(WorkerEvent("warning", warning))
            group.abort()
            self._has_copied.set()

    def wait(self) -> None:
        """Call it before a step's vote, and before anything else changes the state."""
        self._join()
        if self._failure:
            raise ReplicaBroken(self._failure)

    def _join(self) -> None:
        if not self._round:
            return
        if not self._has_copied.is_set():
            self._mailbox.phases.enter("update")  # should its own copy hang, it is to blame
            self._has_copied.wait()
        self._mailbox.phases.enter("vote")
        self._round.join()
        self._round = None

    def after_step(self) -> None:
        """Drop the copies that the finished step has made obsolete."""
        if not self._group:
            self.store.drop(lambda _: True)
        elif self._last and not self._is_confirmed:
            self._is_confirmed = True
            newest = self._last[1]
            gone = self.store.drop(lambda copy: copy.state != newest or copy.replica is not None)
            self._spares = {copy.note.description.position: copy for copy in gone if copy.block}

    def abort(self) -> None:
        if self._group:
            self._group.abort()

    def close(self) -> None:
        """Once this returns, the store has all that it will get."""
        if self._group:
            self._group.close()
        self._join()
        self._spares = {}
