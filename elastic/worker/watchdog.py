"""A side thread that gathers evidence while the training thread makes no progress."""

import socket
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

from elastic.protocol.membership import Assignment, Directive, Member, Rules
from elastic.protocol.phases import OWN_WORK, WAITING_FOR_PEERS
from elastic.worker import hooks
from elastic.worker.mailbox import Mailbox

_COLLECTIVES = ("torch/distributed", "torch/cuda", "elastic/comm")


class Watchdog:
    def __init__(self, mailbox: Mailbox, rules: Rules, thread: threading.Thread) -> None:
        self._mailbox, self._rules, self._thread = mailbox, rules, thread
        self._assignment, self._assigned_at = mailbox.assignment, time.monotonic()
        threading.Thread(target=self._watch, name="elastic-watchdog", daemon=True).start()

    def stack(self) -> traceback.StackSummary:
        frame = sys._current_frames().get(self._thread.ident or 0)
        return traceback.extract_stack(frame) if frame else traceback.StackSummary()

    def _watch(self) -> None:
        mailbox, rules = self._mailbox, self._rules
        while True:
            time.sleep(rules.beat_s / 2)
            assignment, (phase, seconds) = mailbox.assignment, mailbox.phases.read()
            if assignment is not self._assignment:
                self._assignment, self._assigned_at = assignment, time.monotonic()
            if min(seconds, time.monotonic() - self._assigned_at) > rules.silence_timeout_s:
                self._check_abort(assignment, phase)
            unreachable: tuple[int, ...] = ()
            if seconds > rules.silence_timeout_s / 2 and (
                peers := self._awaited(assignment, phase)
            ):
                with ThreadPoolExecutor(min(64, len(peers))) as probes:
                    answers = list(probes.map(self._answers, peers))
                if mailbox.phases.read()[1] > seconds:  # else the wait has ended meanwhile
                    unreachable = tuple(
                        p.id for p, ok in zip(peers, answers, strict=True) if not ok
                    )
            if unreachable != mailbox.status.unreachable:
                mailbox.update(unreachable=unreachable)

    def _awaited(self, assignment: Assignment, phase: str) -> list[Member]:
        if assignment.replica is None:
            return []
        peers = list(assignment.replica.members)
        if assignment.plan and phase in WAITING_FOR_PEERS:
            position = [member.id for member in peers].index(self._mailbox.status.worker)
            peers += [replica.members[position] for replica in assignment.plan.replicas]
        elif phase not in OWN_WORK and phase != "build":
            return []
        return [peer for peer in peers if peer.id != self._mailbox.status.worker]

    def _answers(self, peer: Member) -> bool:
        """The peer's kernel answers for its store even while its process is busy."""
        try:
            socket.create_connection(
                (peer.address, peer.port), self._rules.silence_timeout_s / 2
            ).close()
        except OSError:
            return False
        return not hooks.current().is_cut_off_from(peer)

    def _check_abort(self, assignment: Assignment, phase: str) -> None:
        """An abort that does not free the training thread costs this process."""
        built = self._mailbox.status.built
        if built is not None and (assignment.replica is None or assignment.replica.id != built):
            files = [frame.filename for frame in self.stack()[-3:]]
            stuck = phase != "build" and any(place in f for f in files for place in _COLLECTIVES)
        else:
            stuck = assignment.directive == Directive.ABORT and phase in (
                "form",
                "transfer",
                "reduce",
            )
        if stuck:
            self._mailbox.update(fatal=f"an abort did not free it from a collective in '{phase}'")
