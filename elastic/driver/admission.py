"""Whether a new worker may join, and what follows when it may not."""

from collections.abc import Mapping

from elastic.driver.compatibility import Compatibility
from elastic.driver.publisher import Publisher
from elastic.errors import CheckpointError, ElasticError, TaskError
from elastic.protocol.driver import Message, SaveAndFail
from elastic.protocol.membership import CoordinatorState, Drain, Refuse, WorkerStatus
from elastic.protocol.worker import BuildSummary, StorageUnusable
from elastic.rundir.writer import RunWriter


class Admission:
    def __init__(
        self,
        compatibility: Compatibility,
        writer: RunWriter,
        publisher: Publisher,
        max_refusals: int,
    ) -> None:
        self._compatibility = compatibility
        self._writer = writer
        self._publisher = publisher
        self._max_refusals = max_refusals
        self._refusals = 0
        """How many there were since a worker last joined."""
        self._refused_nodes: set[str] = set()
        self._first: dict[str, dict[str, str]] = {}
        """The first `BuildSummary.digests` from each kind of hardware."""

    def review(
        self, sender: WorkerStatus, note: BuildSummary | StorageUnusable, state: CoordinatorState
    ) -> list[Message]:
        """What the supervisor must do about this worker: nothing, if it may join."""
        if isinstance(note, StorageUnusable):
            return self._refuse(sender, note.reason, CheckpointError, state)
        compatibility = self._compatibility
        if compatibility.summary is None:
            for warning in compatibility.accept_first(note):
                self._publisher.warn_once(warning)
            self._writer.accept_config()
        if difference := compatibility.differs(note):
            reason = f"{difference}. A Task must build the same model and data on every worker."
            return self._refuse(sender, reason, TaskError, state)
        if warning := compatibility.brings_second_hardware(note):
            self._publisher.warn_once(warning)
        first = self._first.setdefault(note.hardware, {})
        if warning := content_differs(note.digests, first):
            self._publisher.warn_once(warning)
        first |= note.digests | first
        return []

    def note_join(self) -> None:
        self._refusals = 0

    def _refuse(
        self, sender: WorkerStatus, reason: str, kind: type[ElasticError], state: CoordinatorState
    ) -> list[Message]:
        """Before the first plan the set-up is to blame. Later it may be just the sender's node."""
        error = kind(f"Worker {sender.worker} was refused: {reason}")
        if not state.began:
            raise error
        messages: list[Message] = [Refuse(sender.worker, reason)]
        if sender.node in self._refused_nodes:
            return messages  # a node counts once, however many workers it has
        if state.plan and all(member.node != sender.node for member in state.plan.members):
            self._refused_nodes.add(sender.node)
            messages.append(Drain(nodes=frozenset([sender.node])))
        self._refusals += 1
        if self._refusals > self._max_refusals:
            messages.append(SaveAndFail(error))
        return messages


def content_differs(own: Mapping[str, str], first: Mapping[str, str]) -> str:
    """A warning if two workers have other samples, or get another loss from the same weights."""
    differing = [key for key in own if first.get(key, own[key]) != own[key]]
    causes = (
        "the order of a folder's files, a generator without a seed, the time, or a file that "
        "differs between nodes"
    )
    if data := [key for key in differing if key.endswith("dataset()")]:
        return (
            f"{data[0]} gives other samples on one worker than on another, so the result depends "
            f"on the cluster. Look for {causes}"
        )
    if {"loss", "gradient"}.isdisjoint(differing):
        return ""
    if "weights" in differing:  # a joiner gets the members' weights
        return ""
    what = "value" if "loss" in differing else "gradient"
    tensors = [key.removeprefix("tensor ") for key in differing if key.startswith("tensor ")]
    named = (
        f" They differ in {tensors[0]}, which is not part of the training state." if tensors else ""
    )
    return (
        f"loss() gives another {what} on one worker than on another, from the same weights and "
        f"samples, so the result depends on the cluster.{named} Look for {causes}"
    )
