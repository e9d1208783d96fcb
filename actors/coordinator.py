"""The coordinator's actor. It takes no part in a step, and never imports torch."""

import os

from elastic.membership.machine import Machine
from elastic.membership.messages import Input, Recall, Rules
from elastic.run.cluster import Decision


class ElasticCoordinator:
    def __init__(self, incarnation: int, rules: Rules, recall: Recall, now: float) -> None:
        self._incarnation = incarnation
        self._machine = Machine(rules, recall, now)

    def pid(self) -> int:
        return os.getpid()

    def decide(self, now: float, inputs: list[Input]) -> Decision:
        commands = self._machine.decide(now, inputs)
        return Decision(self._incarnation, commands, self._machine.memory)
