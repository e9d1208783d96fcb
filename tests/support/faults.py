"""Faults at a given worker, step and phase, and scripts that act between two given steps."""

import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from elastic import Callback
from elastic.worker import hooks


def mailbox():
    """Inside a worker: its mailbox, which knows its id and its step."""
    return hooks.current().mailbox


def me():
    return mailbox().status.worker


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


@dataclass
class Fault:
    """`action` runs when the worker enters `phase` for the `nth` time, `after` that many steps."""

    worker: int | None
    after: int | None
    phase: str
    action: Callable = die
    nth: int = 1


def arm(faults):
    """Call it in `Task.setup`."""
    counts = [0] * len(faults)

    def strike(phase):
        for index, fault in enumerate(faults):
            here = fault.worker in (None, me()) and fault.after in (None, mailbox().step)
            if here and fault.phase == phase:
                counts[index] += 1
                if counts[index] == fault.nth:
                    fault.action()

    hooks.current().on_phase(strike)


def until(condition, what="a condition", timeout_s=120, every_s=0.01):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {timeout_s} s for {what}"
        time.sleep(every_s)
    return result


def members(trainer):
    return [worker for worker in trainer.status().workers if worker.state == "training"]


def settled(workers):
    """An action: wait until just so many workers train."""
    return lambda trainer: until(lambda: len(members(trainer)) == workers, f"{workers} members")


def saved(step):
    """An action: wait until that step's checkpoint is whole."""
    pattern = f"checkpoints/step-{step:08d}-*/manifest.json"
    return lambda trainer: until(lambda: list(Path(trainer.path).glob(pattern)), "a checkpoint")


def resize(workers):
    def action(trainer):
        trainer.scale(workers)
        until(lambda: trainer.status().target_workers == workers, "the new target")
        settled(workers)(trainer)

    return action


def kill(*ranks):
    """An action: SIGKILL the members at these places, and wait until the run knows."""

    def action(trainer):
        victims = [members(trainer)[rank] for rank in ranks]
        for victim in victims:
            os.kill(victim.pid, signal.SIGKILL)
        gone = {victim.id for victim in victims}
        until(lambda: not gone & {w.id for w in trainer.status().workers}, "the deaths")

    return action


class Script(Callback):
    """Runs `actions[step]`, once. Training waits for it if that step has an evaluation.

    A key may also be a kind of event. Its actions run at the first such event.
    """

    def __init__(self, actions=None):
        self.actions = dict(actions or {})
        self.steps, self.events = [], []

    def on_step(self, record):
        self.steps.append(record["step"])
        self._act(record["step"])

    def on_event(self, event):
        self.events.append(event)
        self._act(event.kind)

    def _act(self, key):
        actions = self.actions.pop(key, [])
        for action in actions if isinstance(actions, list) else [actions]:
            action(self.trainer)


def events(result, kind):
    return [event for event in result.events if event.kind == kind]
