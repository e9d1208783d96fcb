"""Whether a new worker may join, and what follows when it may not."""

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
