"""The real Coordinator on a fake clock, with workers that a test moves by hand."""

from dataclasses import replace

from elastic.membership.coordinator import Coordinator
from elastic.protocol import membership as m

SILENCE_S, HANG_S, STARTUP_S = 15, 600, 900


class Run:
    """Workers that do as they are told at once, and send a heartbeat each second.

    They stay in the phase that `enter` last gave them. Replacements stay pending.
    """

    def __init__(self, workers, replica_size=1, least=None, phase="compute", spares=0, **rules):
        rules = m.Rules(
            replica_size=replica_size,
            min_workers=least or replica_size,
            spares=spares,
            silence_timeout_s=SILENCE_S,
            hang_timeout_s=HANG_S,
            startup_timeout_s=STARTUP_S,
            max_failures=5,
            **rules,
        )
        state = m.CoordinatorState(workers, next_worker=workers)
        snapshot = m.CoordinatorSnapshot(state, dict.fromkeys(range(workers), m.Assignment()))
        self.coordinator = Coordinator(rules, snapshot, 0)
        self.now, self.commands, self.frozen = 0, [], set()
        self.statuses = {n: m.WorkerStatus(n, f"node-{n}", port=1) for n in range(workers)}
        self.enter(phase, *self.statuses)
        for _ in range(3):  # boot, build, and take the state
            self.decide()

    def enter(self, phase, *workers, **fields):
        for worker in workers:
            self.set(worker, phase=phase, phase_s=0, **fields)

    def set(self, worker, **fields):
        self.statuses[worker] = replace(self.statuses[worker], **fields)

    def decide(self, *inputs):
        heartbeats = [status for n, status in self.statuses.items() if n not in self.frozen]
        commands = self.coordinator.decide(self.now, [*heartbeats, *inputs])
        self.commands += commands
        for command in commands:
            if isinstance(command, m.Kill):
                self.statuses.pop(command.worker, None)
            elif isinstance(command, m.Tell) and command.worker not in self.frozen:
                self.obey(command.worker, command.assignment)

    def obey(self, worker, assignment):
        replica, plan = assignment.replica, assignment.plan
        self.set(worker, assignment=assignment.number, built=replica and replica.id)
        if assignment.ending:
            self.set(worker, intact=True)
        elif plan and assignment.directive == m.Directive.RUN:
            self.set(worker, holds=plan.generation)
        elif plan:
            self.enter("idle", worker, left=plan.generation, unreachable=())
        elif not replica:
            self.enter("idle", worker, holds=None)

    def wait(self, seconds):
        """Returns who was evicted meanwhile."""
        before = len(self.evictions)
        for _ in range(seconds):
            self.now += 1
            for worker, status in self.statuses.items():
                self.set(worker, phase_s=status.phase_s + 1)
            self.decide()
        return [notice.worker for notice in self.evictions[before:]]

    @property
    def evictions(self):
        return [c for c in self.commands if isinstance(c, m.Notice) and c.kind == "eviction"]

    @property
    def plan(self):
        return self.coordinator.state.plan

    @property
    def members(self):
        return [member.id for member in self.plan.members] if self.plan else []
