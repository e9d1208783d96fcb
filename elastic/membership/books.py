"""The state that the coordinator's decisions share, and the commands that keep it true."""

from dataclasses import replace

from elastic.membership.messages import (
    Command,
    End,
    Kill,
    Order,
    Plan,
    Recall,
    Replica,
    Rules,
    Stage,
    Tell,
)
from elastic.membership.roster import Roster, Worker


class Books:
    def __init__(self, rules: Rules, recall: Recall, now: float) -> None:
        self.rules, self.now = rules, now
        self.memory = replace(recall.memory)
        self.roster = Roster({n: Worker(n, now, order) for n, order in recall.orders.items()})
        for number, status in recall.statuses.items():
            self.roster[number].hear(status, now)
        self.out: list[Command] = []
        self.cause = "a worker was lost"
        """Of the last failure."""
        self.excused = False
        """The last loss was of a drained worker, which counts as no failure."""
        self.failed_at = -float("inf")
        self.quarantine: dict[str, tuple[float, float]] = {}
        """By node: until when, and for how long, its workers may not join."""

    def kill(self, worker: Worker) -> None:
        del self.roster[worker.id]
        self.memory.leaving -= {worker.id}
        self.out.append(Kill(worker.id))

    def count_failure(self) -> None:
        excused, self.excused = self.excused, False
        if excused:
            return
        self.memory.failures += 1
        self.failed_at = self.now
        if self.memory.failures > self.rules.max_failures:
            message = (
                f"Giving up after {self.memory.failures} failures without getting past step "
                f"{self.memory.highest_step} (faults.max_failures is {self.rules.max_failures}). "
                "If workers are killed for lack of memory, lower train.micro_batch_size. "
                f"The last failure: {self.cause}"
            )
            self.out.append(End("ClusterError", message))

    def order(
        self,
        worker: Worker,
        replica: Replica | None,
        plan: Plan | None = None,
        stage: Stage = Stage.RUN,
    ) -> None:
        worker.order = Order(worker.order.number + 1, replica, plan, stage)
        self.send(worker)

    def send(self, worker: Worker) -> None:
        worker.told = self.now
        self.out.append(Tell(worker.id, worker.order))
