"""The coordinator's actor. It takes no part in a step, and never imports torch."""

import os

from elastic.membership.coordinator import Coordinator
from elastic.protocol.membership import CoordinatorSnapshot, Decision, Input, Rules


class ElasticCoordinator:
    def __init__(
        self, incarnation: int, rules: Rules, snapshot: CoordinatorSnapshot, now: float
    ) -> None:
        self._incarnation = incarnation
        self._coordinator = Coordinator(rules, snapshot, now)

    def pid(self) -> int:
        return os.getpid()

    def decide(self, now: float, inputs: list[Input]) -> Decision:
        commands = self._coordinator.decide(now, inputs)
        return Decision(self._incarnation, commands, self._coordinator.state)
