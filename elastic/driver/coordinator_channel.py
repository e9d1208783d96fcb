"""The driver's connection to the coordinator, which may die at any moment."""

from elastic.driver.backend import Backend
from elastic.driver.publisher import Publisher
from elastic.errors import ClusterError
from elastic.protocol.membership import (
    Assignment,
    Command,
    CoordinatorLost,
    CoordinatorSnapshot,
    CoordinatorState,
    Decision,
    Input,
    Rules,
    Spawn,
    WorkerStatus,
)


class CoordinatorChannel:
    """Sends the coordinator one batch of inputs at a time.

    If the answer never comes, a new coordinator starts from the snapshot that the last answer
    left, and gets the same batch again.
    """

    def __init__(self, backend: Backend, rules: Rules, target: int, publisher: Publisher) -> None:
        self.snapshot = CoordinatorSnapshot(CoordinatorState(target))
        self._backend = backend
        self._rules = rules
        self._publisher = publisher
        self._incarnation = 0
        self._has_answered = False
        """Whether this incarnation has. Until then it gets the time limit for starting."""
        self._losses = 0
        """How many coordinators were lost in a row, with no answer in between."""
        self._statuses: dict[int, WorkerStatus] = {}
        """For the next batch. Only each worker's newest status counts."""
        self._inputs: list[Input] = []
        self._urgent = True
        self._unanswered: list[Input] | None = None
        self._sent_at = 0.0

    @property
    def state(self) -> CoordinatorState:
        """The coordinator's state, as of its last answer."""
        return self.snapshot.state

    def first_workers(self, last_generation: int, step: int) -> Spawn:
        """Before `start`: enter where the run stands, and the workers that it begins with."""
        workers = tuple(range(self.state.target + self._rules.spares))
        self.state.generation = last_generation
        self.state.highest_step = step
        self.state.next_worker = len(workers)
        self.snapshot.assignments = dict.fromkeys(workers, Assignment())
        return Spawn(workers, avoid_nodes=frozenset())

    def start(self) -> None:
        self._backend.new_coordinator(self._incarnation, self.snapshot, 0.0)

    def add(self, item: Input, urgent: bool = True) -> None:
        """Queue an input. One that is not `urgent` may wait for half a beat."""
        if isinstance(item, WorkerStatus):
            self._statuses[item.worker] = item
        else:
            self._inputs.append(item)
        self._urgent |= urgent

    def tick(self, now: float) -> None:
        """Send the next batch if one is due, or replace a coordinator that does not answer."""
        rules = self._rules
        if self._unanswered is not None:
            limit_s = rules.silence_timeout_s if self._has_answered else rules.startup_timeout_s
            if now - self._sent_at > limit_s:
                self.lost(CoordinatorLost(self._incarnation, "it did not answer"), now)
        elif self._urgent or now - self._sent_at >= rules.beat_s / 2:
            self._unanswered = [*self._statuses.values(), *self._inputs]
            self._statuses = {}
            self._inputs = []
            self._urgent = False
            self._sent_at = now
            self._backend.decide(now, self._unanswered)

    def answered(self, decision: Decision) -> list[Command]:
        """The commands to carry out: none, if they come from a replaced coordinator."""
        if decision.incarnation != self._incarnation or self._unanswered is None:
            return []
        self.snapshot.note(self._unanswered, decision.commands, decision.state)
        self._unanswered = None
        self._has_answered = True
        self._losses = 0
        return decision.commands

    def lost(self, loss: CoordinatorLost, now: float) -> None:
        if loss.incarnation != self._incarnation:
            return
        self._losses += 1
        if self._losses > self._rules.max_failures + 1:
            raise ClusterError(
                f"The coordinator was lost {self._losses} times in a row: {loss.reason}"
            )
        message = f"The coordinator was lost, and a new one takes over: {loss.reason}"
        self._publisher.emit("coordinator", message)
        self._incarnation += 1
        self._has_answered = False
        self._backend.new_coordinator(self._incarnation, self.snapshot, now)
        again = [*(self._unanswered or ()), *self._statuses.values(), *self._inputs]
        self._unanswered = None
        self._statuses = {}
        self._inputs = []
        self._urgent = True
        for item in again:
            self.add(item)
