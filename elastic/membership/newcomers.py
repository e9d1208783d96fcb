"""What follows when a worker fails before it has trained. Once a run has begun, it never ends it.

The worker is refused, and another is asked for after a pause that doubles with each wave of them.
"""

import math
import re

from elastic.membership.context import DecisionContext
from elastic.membership.recovery import Shards
from elastic.membership.roster import RosterEntry
from elastic.protocol.membership import Notice

FIRST_PAUSE_S = 1.0
LONGEST_PAUSE_S = 60.0
_BAN_PAUSES = 4
"""A node that keeps failing is avoided for this many pauses, so that Ray tries another."""
_DEATHS_UNWARNED = 2
_MOST_WARNINGS = 8


class Newcomers:
    def __init__(self, context: DecisionContext, shards: Shards) -> None:
        self._context = context
        self._shards = shards
        self._state = context.state
        self._roster = context.roster
        self._saving_at = -math.inf
        """When a worker was last seen to save. Its manifest follows a little later."""

    def note_veterans(self) -> None:
        """Call it after each batch of statuses."""
        state = self._state
        if any(each.status and each.status.saving for each in self._roster.values()):
            self._saving_at = self._context.now
        proven = {
            replica.id
            for replica in self._roster.holders(state.plan)
            if all(status.proven for status in self._roster.statuses(replica))
        }
        if not proven <= state.veterans:
            state.veterans |= proven
            state.trained = True
            state.strikes = state.failed_recoveries = 0
            state.warned = frozenset()
            if state.plan and state.plan.train:
                state.waiting_since = None

    def includes(self, worker: RosterEntry) -> bool:
        """Whether the run can do without this worker, whatever is wrong with it."""
        state = self._state
        replica = worker.assignment.replica
        if replica not in self._roster.survivors(state.plan):
            return state.began
        if replica not in self._roster.holders(state.plan):
            return state.trained
        if replica.id in state.veterans:
            return False
        if self._context.surviving_veterans():
            return True
        # With no veteran to show that the Task is sound, each such refusal counts as a failure.
        has_tries = state.trained and state.failures < self._context.rules.max_failures
        rest = self._shards.best(without={worker.id})
        kept_step = max(state.saved_step, rest.state.step if rest else 0)
        is_kept = worker.status is not None and worker.status.step <= kept_step
        has_copy = any(
            other != replica and not any(status.error for status in self._roster.statuses(other))
            for other in self._roster.holders(state.plan)
        )
        return has_tries and (is_kept or has_copy)

    def awaits_save(self, worker: RosterEntry) -> bool:
        """Whether a save under way may yet let the run do without this worker."""
        state = self._state
        rules = self._context.rules
        now = self._context.now
        assert worker.status and worker.error_since is not None
        is_new = (
            state.trained and not worker.status.proven and worker.status.step > state.saved_step
        )
        is_due = now - self._saving_at < rules.silence_timeout_s
        return is_new and is_due and now - worker.error_since < rules.hang_timeout_s

    def refuse(self, worker: RosterEntry, reason: str) -> None:
        """`reason` may hold a traceback, whose last line names the error."""
        gist = reason.strip().splitlines()[-1]
        self._state.cause = f"Worker {worker.id} was refused: {gist}"
        self._context.commands.append(
            Notice("eviction", self._state.cause, worker.id, worker.node or None)
        )
        self._context.kill(worker)
        self._strike(worker)
        warning = f"Worker {worker.id} was refused. Others will be tried, at growing intervals."
        self._warn(re.sub(r"\w*\d\w*", "", gist), f"{warning} {reason}")

    def note_loss(self, worker: RosterEntry) -> None:
        """For a worker that has died or was evicted, and was not being drained."""
        state = self._state
        if worker.status and worker.status.proven:
            state.spawn_at = self._context.now  # its replacement does not wait for others' faults
            return
        self._strike(worker)
        if state.strikes == 1:  # on spot machines, one loss says nothing
            state.spawn_at = self._context.now
        elif state.strikes > _DEATHS_UNWARNED:
            warning = "New workers keep being lost before they train, and are now asked for at"
            self._warn("lost", f"{warning} growing intervals. The last: {state.cause}")

    def lift_bans(self) -> None:
        state = self._state
        bans = {node: until for node, until in state.bans.items() if until > self._context.now}
        if bans != state.bans:
            state.bans = bans
            # A pending worker would avoid those nodes for good, so it is asked for anew.
            for worker in [each for each in self._roster.values() if each.status is None]:
                self._context.kill(worker)

    def _strike(self, worker: RosterEntry) -> None:
        state = self._state
        now = self._context.now
        if worker.spawned >= state.struck_at or not state.strikes:
            state.strikes += 1
            state.struck_at = now
        pause_s = min(LONGEST_PAUSE_S, FIRST_PAUSE_S * 2 ** min(state.strikes - 1, 30))
        state.spawn_at = now + pause_s
        members = state.plan.members if state.plan else []
        elsewhere = members and all(m.node != worker.node or m.id == worker.id for m in members)
        if state.strikes > 1 and worker.node and elsewhere:
            state.bans = state.bans | {worker.node: now + _BAN_PAUSES * pause_s}

    def _warn(self, kind: str, message: str) -> None:
        state = self._state
        if kind not in state.warned and len(state.warned) < _MOST_WARNINGS:
            state.warned |= {kind}
            self._context.commands.append(Notice("warning", message))
