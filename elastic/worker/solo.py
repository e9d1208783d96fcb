"""A Task opened in the caller's process as a lone worker: no driver, no folder and no sockets."""

import contextlib
import copy
import os
import pickle
import uuid
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from elastic.comm.generation import GenerationGroups
from elastic.comm.gloo import GlooGroup
from elastic.comm.mesh import Mesh
from elastic.comm.store import Rendezvous
from elastic.config import Config, MeshConfig
from elastic.data.loader import Loader
from elastic.errors import TaskError
from elastic.protocol.membership import Rules, WorkerStatus
from elastic.protocol.worker import Receipt, WorkerEvent, WorkerSpec
from elastic.ray_backend.pickling import dumps_by_value
from elastic.rundir.storage import Folder
from elastic.state.loading import restore
from elastic.step.load_balance import LoadBalancer
from elastic.step.step import FinishedStep, train_step
from elastic.step.vote import BoundaryRequest
from elastic.task import Task
from elastic.worker.build import build
from elastic.worker.data_access import set_up
from elastic.worker.in_process import as_a_worker
from elastic.worker.mailbox import Mailbox

_NOWHERE = Rendezvous(host="", port=0, prefix="solo", connect_s=0.0, wait_s=0.0)
"""A group of one member never goes to its store."""


@contextlib.contextmanager
def open_solo(task: Task, config: Config, resumes: bool = False) -> Iterator["Solo"]:
    """Set up and build a copy of `task`, unsharded whatever `config.mesh` says.

    `resumes` promises that a saved state will replace the built one. Whatever the Task raises comes
    through as it is. Afterwards the process has its own settings back, and no loader children.
    """
    config = replace(config, mesh=MeshConfig())
    with contextlib.ExitStack() as stack:
        device = stack.enter_context(as_a_worker(config))
        yield Solo(_copy_of(task), _spec(config, device, resumes), device, stack)


class Solo:
    """A worker's parts, as `open_solo` gives them. What must be closed goes onto `stack`."""

    def __init__(
        self, task: Task, spec: WorkerSpec, device: torch.device, stack: contextlib.ExitStack
    ) -> None:
        config = spec.config
        self.task = task
        self.spec = spec
        self.mailbox = Mailbox(WorkerStatus(0, pid=os.getpid()), beat_s=0.0, diagnostics=dict)
        loader = Loader(set_up(task, spec, self.mailbox, device), config.train.loader_workers)
        stack.callback(loader.close)
        mesh = Mesh(_NOWHERE, position=0, shard=1, tensor=1, device=device)
        alone = GlooGroup(_NOWHERE, "control", rank=0, size=1)
        self.groups = GenerationGroups(1, alone, alone, mesh.siblings, nodes=[""])
        self.mailbox.phases.enter("build")
        self.context = build(task, spec, loader, mesh, self.mailbox)
        stack.callback(self.context.close)

    def restore(self, checkpoint: Folder) -> None:
        """Install a verified checkpoint, before the first step."""
        restore(self.context.state, checkpoint, self.mailbox.phases)
        self.context.reset()

    def step(self, before_commit: Callable[[], None] = lambda: None) -> FinishedStep:
        """Take the next step. `before_commit` runs after its vote, with the state unchanged."""
        return train_step(
            self.context,
            self.groups,
            LoadBalancer(1),
            boundary_request=BoundaryRequest,
            before_commit=before_commit,
        )

    def warnings(self) -> list[str]:
        """The warnings that this worker would have sent to a driver so far."""
        notes = self.mailbox.poll(Receipt()).notes
        return [n.message for n in notes if isinstance(n, WorkerEvent) and n.kind == "warning"]


def _spec(config: Config, device: torch.device, resumes: bool) -> WorkerSpec:
    faults = config.faults
    rules = Rules(
        replica_size=1,
        min_workers=1,
        spares=0,
        silence_timeout_s=faults.silence_timeout_s,
        hang_timeout_s=faults.hang_timeout_s,
        startup_timeout_s=faults.startup_timeout_s,
        max_failures=0,
    )
    return WorkerSpec(
        task=b"",
        config=config,
        rules=rules,
        folder="",
        fit_id=uuid.uuid4().hex,
        use_gpu=device.type == "cuda",
        wait_for_callbacks=False,
        resumes=resumes,
        directory=os.getcwd(),
        import_path=(),
        environment={},
        log_levels={},
    )


def _copy_of(task: Task) -> Task:
    # Pickling comes second: it imports Ray, and gives a script's classes copies of their methods.
    with contextlib.suppress(Exception):
        return copy.deepcopy(task)
    try:
        return pickle.loads(dumps_by_value(task))
    except Exception as error:
        raise TaskError(
            f"The Task can be neither copied nor pickled: {error}. Open files, locks and "
            "connections in setup() or dataset(), which run on each worker."
        ) from None
