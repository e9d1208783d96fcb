"""A side thread that gathers evidence while the training thread makes no progress."""

import socket
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

from elastic.membership.messages import Member, Order, Rules, Stage
from elastic.pulse import OWN_WORK, WAITING_FOR_PEERS
from elastic.worker.desk import Desk

_COLLECTIVES = ("torch/distributed", "torch/cuda", "elastic/comm")


class Watchdog:
    def __init__(self, desk: Desk, rules: Rules, thread: threading.Thread) -> None:
        self._desk, self._rules, self._thread = desk, rules, thread
        self._order, self._ordered_at = desk.order, time.monotonic()
        threading.Thread(target=self._watch, name="elastic-watchdog", daemon=True).start()

    def stack(self) -> traceback.StackSummary:
        frame = sys._current_frames().get(self._thread.ident or 0)
        return traceback.extract_stack(frame) if frame else traceback.StackSummary()

    def _watch(self) -> None:
        desk, rules = self._desk, self._rules
        while True:
            time.sleep(rules.beat_s / 2)
            order, (phase, seconds) = desk.order, desk.pulse.read()
            if order is not self._order:
                self._order, self._ordered_at = order, time.monotonic()
            if min(seconds, time.monotonic() - self._ordered_at) > rules.silence_timeout_s:
                self._check_abort(order, phase)
            unreachable: tuple[int, ...] = ()
            if seconds > rules.silence_timeout_s / 2 and (peers := self._awaited(order, phase)):
                with ThreadPoolExecutor(min(64, len(peers))) as probes:
                    answers = list(probes.map(self._answers, peers))
                if desk.pulse.read()[1] > seconds:  # else the wait has ended meanwhile
                    unreachable = tuple(
                        p.id for p, ok in zip(peers, answers, strict=True) if not ok
                    )
            if unreachable != desk.status.unreachable:
                desk.update(unreachable=unreachable)

    def _awaited(self, order: Order, phase: str) -> list[Member]:
        if order.replica is None:
            return []
        peers = list(order.replica.members)
        if order.plan and phase in WAITING_FOR_PEERS:
            position = [member.id for member in peers].index(self._desk.status.worker)
            peers += [replica.members[position] for replica in order.plan.replicas]
        elif phase not in OWN_WORK and phase != "build":
            return []
        return [peer for peer in peers if peer.id != self._desk.status.worker]

    def _answers(self, peer: Member) -> bool:
        """The peer's kernel answers for its store even while its process is busy."""
        try:
            socket.create_connection(
                (peer.address, peer.port), self._rules.silence_timeout_s / 2
            ).close()
        except OSError:
            return False
        return True

    def _check_abort(self, order: Order, phase: str) -> None:
        """An abort that does not free the training thread costs this process."""
        built = self._desk.status.built
        if built is not None and (order.replica is None or order.replica.id != built):
            files = [frame.filename for frame in self.stack()[-3:]]
            stuck = phase != "build" and any(place in f for f in files for place in _COLLECTIVES)
        else:
            stuck = order.stage == Stage.ABORT and phase in ("form", "transfer", "reduce")
        if stuck:
            self._desk.update(fatal=f"an abort did not free it from a collective in '{phase}'")
