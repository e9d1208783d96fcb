"""Telling a node that has gone silent from one whose workers are only busy or paused.

When all heartbeats of a node are overdue, the coordinator and a few workers on other nodes, its
*witnesses*, ping the node's kernel. One answer clears it. It is silent if two sides get none. A
successor of the coordinator knows of no ping, and asks again.
"""

import math
from dataclasses import dataclass, field, replace

from elastic.membership.context import DecisionContext
from elastic.membership.roster import RosterEntry
from elastic.protocol.membership import SendPing
from elastic.protocol.pings import Ping, PingResult

WITNESSES = 3
BAN_S = 90.0
"""Ray takes up to 65 s to give a silent node up, and places workers there until then."""
MOST_AT_ONCE = 16
"""Each ping under way holds a thread and some sockets, on every side."""


@dataclass
class _Inquiry:
    ping: Ping
    asked_at: float
    results: list[PingResult] = field(default_factory=list)

    @property
    def answered(self) -> bool:
        return any(result.answered for result in self.results)


class SilentNodes:
    def __init__(self, context: DecisionContext) -> None:
        self._context = context
        self._rules = context.rules
        self._state = context.state
        self._roster = context.roster
        self._suspects: dict[str, _Inquiry] = {}
        """The last inquiry about each node whose workers are all overdue."""
        self._banned: dict[str, _Inquiry] = {}
        """The same for nodes that were found silent, and may come back."""

    def hear(self, result: PingResult) -> None:
        for inquiry in (*self._suspects.values(), *self._banned.values()):
            if inquiry.ping.number == result.number:
                inquiry.results.append(result)

    def found(self) -> dict[str, float]:
        """The nodes that are silent, each with the time at which it was pinged."""
        overdue = self._overdue() if self._suspects else {}
        self._suspects = {
            node: inquiry
            for node, inquiry in self._suspects.items()
            if node in overdue and all(w.heard <= inquiry.asked_at for w in overdue[node])
        }
        return {
            node: inquiry.asked_at
            for node, inquiry in self._suspects.items()
            if self._is_open(inquiry) and self._has_two_sides(node, inquiry)
        }

    def ban(self, node: str) -> None:
        """Keep new workers off a node in `found`, until it answers or Ray has given it up."""
        ban_s = min(BAN_S, self._rules.startup_timeout_s / 2)  # a wait for workers outlasts it
        until = self._context.now + ban_s
        if self._state.bans.get(node, -math.inf) < until:  # a longer ban has another cause
            self._state.bans = self._state.bans | {node: until}
            self._banned[node] = self._suspects[node]

    def ask(self) -> None:
        """Send the pings that are due. Call it after each decision's evictions."""
        if self._rules.node_timeout_s < self._rules.silence_timeout_s:
            self._ask_about_suspects()
            self._ask_about_banned()

    def _ask_about_suspects(self) -> None:
        overdue = self._overdue()
        under_way = [each for node, each in self._suspects.items() if node in overdue]
        room = MOST_AT_ONCE - sum(map(self._is_open, under_way))
        due = [(node, workers) for node, workers in overdue.items() if self._is_due(node, workers)]
        if not (due and (witnesses := self._witnesses())):
            return
        for node, workers in due[:room]:
            status = workers[0].status
            assert status
            if ports := tuple(port for port in (status.ping_port, status.port) if port):
                ping = Ping(0, status.address, ports, self._rules.node_timeout_s)
                self._suspects[node] = self._send(ping, witnesses)

    def _ask_about_banned(self) -> None:
        """Lift the bans of those that have answered, and ping the others, one at a time."""
        state = self._state
        back = [node for node, each in self._banned.items() if each.answered and node in state.bans]
        state.bans = state.bans | dict.fromkeys(back, -math.inf)
        banned = self._banned = {
            node: inquiry
            for node, inquiry in self._banned.items()
            if state.bans.get(node, -math.inf) > self._context.now
        }
        if banned and not any(map(self._is_open, banned.values())):
            node = min(banned, key=lambda each: banned[each].asked_at)
            banned[node] = self._send(banned[node].ping, self._witnesses())

    def _send(self, ping: Ping, witnesses: tuple[int, ...]) -> _Inquiry:
        ping = replace(ping, number=self._state.next_ping)
        self._state.next_ping += 1
        self._context.commands.append(SendPing(ping, witnesses))
        return _Inquiry(ping, self._context.now)

    def _overdue(self) -> dict[str, list[RosterEntry]]:
        """The workers of each node from which no heartbeat comes."""
        nodes: dict[str, list[RosterEntry]] = {}
        for worker in self._roster.values():
            if worker.overdue and worker.node:
                nodes.setdefault(worker.node, []).append(worker)
        alive = {w.node for w in self._roster.values() if not w.overdue} if nodes else set()
        return {node: workers for node, workers in nodes.items() if node not in alive}

    def _witnesses(self) -> tuple[int, ...]:
        """One worker of each of the nodes that were heard last."""
        heard = (w for w in self._roster.values() if w.status and not w.overdue)
        nodes: dict[str, int] = {}
        for worker in sorted(heard, key=lambda w: -w.heard):
            nodes.setdefault(worker.node, worker.id)
        return tuple(nodes.values())[:WITNESSES]

    def _is_open(self, inquiry: _Inquiry) -> bool:
        """Whether it may yet find the node silent. Results that come later are too old."""
        limit_s = self._rules.node_timeout_s + 2 * self._rules.beat_s
        return not inquiry.answered and self._context.now - inquiry.asked_at <= limit_s

    def _is_due(self, node: str, workers: list[RosterEntry]) -> bool:
        if (last := self._suspects.get(node)) is None:
            return True
        # A node whose workers stay paused is asked ever more rarely.
        pause_s = max(self._rules.beat_s, (last.asked_at - max(w.heard for w in workers)) / 4)
        return not self._is_open(last) and self._context.now - last.asked_at >= pause_s

    def _has_two_sides(self, node: str, inquiry: _Inquiry) -> bool:
        """The coordinator and a witness beside it are one side, unless there is no third node.

        Else a coordinator whose own node is cut off would evict all the others.
        """
        sides = {result.side for result in inquiry.results}
        others = {worker.node for worker in self._roster.values() if worker.status} - {node}
        return len(sides) > 1 or (len(inquiry.results) > 1 and sides == others)
