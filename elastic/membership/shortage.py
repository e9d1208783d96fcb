"""The wait for workers: it is explained once, and it ends."""

import math

from elastic.membership.context import DecisionContext
from elastic.membership.disputes import describe
from elastic.protocol.membership import End, Notice

PATIENCE_S = 5.0
"""A wait for workers is explained after this long."""


class Shortage:
    def __init__(self, context: DecisionContext) -> None:
        self.is_explained = False
        self._context = context
        self._state = context.state
        self._roster = context.roster
        self._reading_at = -math.inf

    def wait(self, replicas: int, at_once: bool) -> None:
        """With too few `replicas` to train: say so once, and give up at the time limit."""
        if self._state.waiting_since is None:
            self._state.waiting_since = self._context.now
        waited = self._context.now - self._state.waiting_since
        rules = self._context.rules
        pending = sum(worker.status is None for worker in self._roster.values())
        staying = len(self._roster) - pending - len(self._state.leaving)
        ready = max(0, min(replicas * rules.replica_size, staying))
        progress = (
            f"{ready} of the {rules.min_workers} workers of scaling.min_workers are ready, "
            f"and {pending} are yet to be started by Ray"
        )
        if (dispute := self._state.dispute) and dispute.replicas:
            progress = (
                f"{ready} of the {self._context.min_workers} workers are ready that it takes to "
                f"tell who computes wrong numbers. {describe(dispute)}. The steps before it may be "
                "wrong too"
            )
        if drained := sorted(node[:12] for node in self._state.drained_nodes):
            names = ", ".join(drained[:5]) + ", ..." * (len(drained) > 5)
            progress += f". Drained nodes take no workers: {names}"
        if (step := self._state.distrusts_after) is not None:
            progress += f". After a verdict, the checkpoints beyond step {step} have been removed"
        if faulty := sorted(self._state.drained_nodes.intersection(self._state.offences)):
            progress += f". Node {faulty[0][:12]} has computed wrong numbers"
        if self._state.strikes > 1:
            progress += f". New workers keep failing. The last: {self._state.cause.rstrip('.')}"
        stuck = pending or self._state.strikes > 1
        # Such a worker has a limit of its own, for each sign of progress. A crash loop has none.
        if any(w.status and w.status.reading for w in self._roster.values()):
            progress += ". A worker is reading its way through the data"
            stuck = True
            if self._state.strikes <= 1:
                self._reading_at = self._context.now
        if min(waited, self._context.now - self._reading_at) > rules.startup_timeout_s:
            message = f"After {waited:.0f} s (faults.startup_timeout_s), {progress}."
            self._context.fail(End("ClusterError", message, starved=True))
        elif not self.is_explained and (at_once or (stuck and waited > PATIENCE_S)):
            self.is_explained = True
            self._context.commands.append(Notice("waiting", f"Waiting: {progress}."))
