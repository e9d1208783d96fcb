"""Faults at a given worker, step and phase, and scripts that act between two given steps."""

import contextlib
import functools
import os
import signal
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from elastic import Callback
from elastic.comm.group import Group
from elastic.rundir.storage import Folder
from elastic.worker import hooks

STRIKES = "TEST_STRIKES"
"""A worker's variable: the folder in which each fault that strikes leaves its index."""
_groups = None
"""Inside a worker: a weak reference to the groups of its current generation."""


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
    """Call it in `Task.setup`. `LocalTrainer` fails a run in which one of `task.faults` is left."""
    counts = [0] * len(faults)

    def strike(phase):
        for index, fault in enumerate(faults):
            here = fault.worker in (None, me()) and fault.after in (None, mailbox().step)
            if here and fault.phase == phase:
                counts[index] += 1
                if counts[index] == fault.nth:
                    if folder := os.environ.get(STRIKES):
                        Path(folder, str(index)).touch()
                    fault.action()

    def remember(groups):
        global _groups
        _groups = weakref.ref(groups)
        return groups

    hooks.current().on_phase(strike)
    wrap_groups(remember)


def wrap_groups(wrap):
    """In `Task.setup`: pass each generation's groups through `wrap`, before earlier wrappers."""
    outer = hooks.current().wrap_groups
    hooks.current().wrap_groups = lambda groups: outer(wrap(groups))


def _await_abort(group):
    until(lambda: group.aborted, "the abort")
    group.check()


# The next three are actions of a `Fault`. Each changes the groups of the current generation only.


def die_half_way():
    """At the next exchange of many messages: send and receive some of them, then die."""
    group = _groups().data
    exchange = group.exchange

    def interrupted(sends, receives):
        if len(sends) + len(receives) > 4:
            exchange(sends[:2], receives[:2])
            die()
        exchange(sends, receives)

    _replace_exchange(group, interrupted)


def _replace_exchange(group, exchange):
    group.exchange = exchange
    group.start = functools.partial(Group.start, group)


def miss_the_end(then):
    """The next vote ends for the others, but not for this worker, which calls `then` and waits."""
    groups = _groups()
    vote = groups.vote

    def missed(ballot):
        vote(ballot)
        then()
        _await_abort(groups.control)

    groups.vote = missed


def lose_messages_to(worker):
    """As behind a cut link: the next exchange neither ends nor fails, and probes go unanswered."""
    group = _groups().data
    hooks.current().is_cut_off_from = lambda peer: peer.id == worker
    _replace_exchange(group, lambda sends, receives: _await_abort(group))


def death_after_the_vote(folder):
    """Two actions: workers 1 and 2 run the first, and the second dies once both have."""

    def voted():
        (folder / f"voted-{me()}").touch()

    def die_then():
        until(lambda: all((folder / f"voted-{worker}").exists() for worker in (1, 2)))
        die()

    return voted, die_then


def around_checkpoint_files(before=lambda: None, after=lambda: None):
    """In `Task.setup`: storage that calls these before and after each file of a checkpoint.

    When `after` runs, the file is written but not yet in its place.
    """
    writing = Folder.writing

    @contextlib.contextmanager
    def watched(folder, name):
        ours = folder.name.startswith("step-")
        if ours:
            before()
        with writing(folder, name) as path:
            yield path
            if ours:
                after()

    Folder.writing = watched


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


def between_writes(change):
    """An action: `change(run_folder)`, while the run neither reads nor writes its own files.

    The run checks a file and then replaces it. A change in between would be overwritten unseen.
    """

    def action(trainer):
        writer = trainer.cluster.link.owner._writer

        def without_heartbeats():
            with writer._held()._renewing:
                change(Path(trainer.path))

        writer._thread.submit(without_heartbeats).result(timeout=120)

    return action


def resize(workers):
    def action(trainer):
        trainer.scale(workers)
        until(lambda: trainer.status().target_workers == workers, "the new target")
        settled(workers)(trainer)

    return action


def kill(*ranks):
    """An action: SIGKILL the members of these ranks, and wait until the run knows."""

    def action(trainer):
        victims = [members(trainer)[rank] for rank in ranks]
        for victim in victims:
            os.kill(victim.pid, signal.SIGKILL)
        gone = {victim.id for victim in victims}
        until(lambda: not gone & {w.id for w in trainer.status().workers}, "the deaths")

    return action


def skip_time(seconds):
    """An action: the coordinator's clock jumps, and it decides at the new time.

    Every worker then looks silent, so use it where the only one is frozen or may be silent.
    """

    def await_two_decisions(cluster):
        made = cluster.decisions
        until(lambda: cluster.decisions >= made + 2, "the coordinator")

    def action(trainer):
        await_two_decisions(trainer.cluster)  # they take in the heartbeats that are under way
        trainer.cluster.skipped_s += seconds
        await_two_decisions(trainer.cluster)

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
