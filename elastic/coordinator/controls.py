"""Checking and sending what users ask of a live run, for the trainer and the control service."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral

from elastic.config import Config
from elastic.errors import CheckpointError, ConfigError
from elastic.protocol.driver import Steering
from elastic.protocol.membership import Drain, Scale, Stop
from elastic.protocol.records import CheckpointId
from elastic.rundir.storage import Folder
from elastic.status import RunStatus


@dataclass(frozen=True)
class RunControls:
    """Implements `elastic.status.Controls`."""

    config: Config
    folder: Folder
    status: Callable[[], RunStatus]
    steer: Callable[[Steering], None]
    save: Callable[[float | None], CheckpointId | None]
    """Returns None if the checkpoint takes longer than so many seconds."""
    is_embedded: Callable[[], bool]

    def scale(self, workers: int) -> None:
        self._require_a_cluster("scale")
        low = self.config.min_workers
        high = self.config.max_workers
        unit = self.config.mesh.size
        whole = isinstance(workers, Integral) and not isinstance(workers, bool)
        if not whole or workers not in range(low, high + 1, unit):
            steps = f", in whole replicas of {unit}" if unit > 1 else ""
            raise ConfigError(
                f"Cannot scale to {workers!r} workers: scaling.min_workers and max_workers allow "
                f"{low} to {high}{steps}."
            )
        self.steer(Scale(int(workers)))

    def drain(self, target: int | str) -> list[int]:
        self._require_a_cluster("drain")
        workers = self.status().workers
        text = str(target)
        if chosen := [worker.id for worker in workers if str(worker.id) == text]:
            self.steer(Drain(workers=frozenset(chosen)))
            return chosen
        # A short number is a worker that is gone, not the start of a node's id.
        by_prefix = isinstance(target, str) and len(text) >= (6 if text.isdigit() else 1)
        nodes = {
            w.node
            for w in workers
            if w.node and (w.address == text or (by_prefix and w.node.startswith(text)))
        }
        if len(nodes) != 1:
            known = ", ".join(f"{w.id} on {w.node[:12] or 'no node yet'}" for w in workers[:20])
            problem = "fits several nodes" if nodes else "is no worker or node of this run"
            raise ConfigError(f"{text[:80]!r} {problem}. Its workers: {known or 'none yet'}.")
        if self.is_embedded():
            raise ConfigError(
                f"{text!r} is the only node of this run's embedded Ray, so its workers have "
                "nowhere to go. Drain one worker by its number, or stop the run."
            )
        self.steer(Drain(nodes=frozenset(nodes)))
        return [worker.id for worker in workers if worker.node in nodes]

    def checkpoint(self, timeout_s: float | None = None) -> str:
        if (name := self.save(timeout_s)) is None:
            raise CheckpointError(f"No checkpoint after {timeout_s:g} s. The request still stands.")
        return str(self.folder / "checkpoints" / str(name))

    def stop(self) -> None:
        self.steer(Stop())

    def _require_a_cluster(self, action: str) -> None:
        if self.config.run.local:
            raise ConfigError(
                f"Cannot {action}: with run.local, one worker trains in this process and `scaling` "
                "is ignored. Stop the run, and resume it without run.local."
            )
