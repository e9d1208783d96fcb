"""A side thread that gathers evidence while the training thread makes no progress."""

import socket
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

from elastic.protocol.membership import Assignment, Member, Rules, is_stranded
from elastic.protocol.states import OWN_WORK, WAITING_FOR_PEERS, Directive
from elastic.util import descriptors
from elastic.worker import hooks
from elastic.worker.mailbox import Mailbox

_COLLECTIVES = ("torch/distributed", "torch/cuda", "elastic/comm")
_FREED_BY_ABORT = ("form", "transfer", "reduce")


class Watchdog:
    """Reports peers that cannot be reached, and an abort that has left `thread` stuck."""

    def __init__(self, mailbox: Mailbox, rules: Rules, thread: threading.Thread) -> None:
        self._mailbox = mailbox
        self._rules = rules
        self._thread = thread
        self._assignment = mailbox.assignment
        self._assigned_at = time.monotonic()
        threading.Thread(target=self._watch, name="elastic-watchdog", daemon=True).start()

    def stack(self) -> traceback.StackSummary:
        frame = sys._current_frames().get(self._thread.ident or 0)
        return traceback.extract_stack(frame) if frame else traceback.StackSummary()

    def _watch(self) -> None:
        mailbox = self._mailbox
        rules = self._rules
        while True:
            time.sleep(rules.beat_s / 2)
            assignment = mailbox.assignment
            phase, seconds = mailbox.phases.read()
            if assignment is not self._assignment:
                self._assignment = assignment
                self._assigned_at = time.monotonic()
            if min(seconds, time.monotonic() - self._assigned_at) > rules.silence_timeout_s:
                self._check_abort(assignment, phase)
            unreachable: tuple[int, ...] = ()
            is_late = seconds > rules.silence_timeout_s / 2
            if is_late and (peers := self._awaited(assignment, phase)):
                try:
                    silent = self._probe(peers)
                except descriptors.OutOfDescriptors as error:
                    mailbox.update(fatal=str(error))
                    return
                if mailbox.phases.read()[1] > seconds:  # else the wait has ended meanwhile
                    unreachable = silent
            if unreachable != mailbox.status.unreachable:
                mailbox.update(unreachable=unreachable)

    def _awaited(self, assignment: Assignment, phase: str) -> list[Member]:
        """The workers that this one may be waiting for, in this phase."""
        if assignment.replica is None:
            return []
        peers = list(assignment.replica.members)
        if assignment.plan and phase in WAITING_FOR_PEERS:
            position = assignment.replica.position(self._mailbox.status.worker)
            peers += [replica.members[position] for replica in assignment.plan.replicas]
        elif phase not in OWN_WORK and phase != "build":
            return []
        return [peer for peer in peers if peer.id != self._mailbox.status.worker]

    def _probe(self, peers: list[Member]) -> tuple[int, ...]:
        """The ids of those that do not answer. Raises `OutOfDescriptors` if it cannot ask."""
        # The probes must not take the last descriptors from the training thread.
        at_once = max(1, min(64, len(peers), descriptors.free() // 2))
        with ThreadPoolExecutor(at_once) as probes:
            answers = list(probes.map(self._answers, peers))
        return tuple(peer.id for peer, ok in zip(peers, answers, strict=True) if not ok)

    def _answers(self, peer: Member) -> bool:
        """Whether the peer's store takes a connection, as its kernel does for a busy process."""
        try:
            with descriptors.blamed():
                socket.create_connection(
                    (peer.address, peer.port), self._rules.silence_timeout_s / 2
                ).close()
        except OSError:
            return False
        return not hooks.current().is_cut_off_from(peer)

    def _check_abort(self, assignment: Assignment, phase: str) -> None:
        """Give this process up if an abort has not freed the training thread."""
        if is_stranded(assignment, self._mailbox.status):
            files = [frame.filename for frame in self.stack()[-3:]]
            stuck = phase != "build" and any(place in f for f in files for place in _COLLECTIVES)
        else:
            stuck = assignment.directive == Directive.ABORT and phase in _FREED_BY_ABORT
        if stuck:
            self._mailbox.update(fatal=f"an abort did not free it from a collective in '{phase}'")
