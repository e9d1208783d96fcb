"""A worker's training thread: boot once, build for each replica, take part in each generation.

The three are nested loops, and `elastic.protocol.states` names where a worker stands in them.
The coordinator ends a replica or a generation by a new assignment. That aborts the groups that
this thread may be waiting in, and the resulting error unwinds to the loop that owns them.
"""

import contextlib
import gc
import pickle
import time
import traceback
from collections.abc import Callable
from functools import partial

import torch

from elastic.comm import nccl
from elastic.comm.generation import GenerationGroups, ReplicaBroken
from elastic.comm.group import GroupBroken
from elastic.comm.mesh import Mesh
from elastic.comm.waiter import brief
from elastic.data.loader import Loader
from elastic.data.source import Source
from elastic.errors import CheckpointError, TaskError
from elastic.protocol.membership import Plan, Replica
from elastic.protocol.worker import MustLeave, StorageUnusable, WorkerEvent, WorkerSpec
from elastic.rundir.lease import PROBES, is_of_launch, require_launch
from elastic.rundir.storage import Folder
from elastic.state.saving import Saver
from elastic.step.context import StepContext
from elastic.step.hidden.search import start_search
from elastic.task import Task, set_progress
from elastic.util import descriptors
from elastic.util.credentials import without_credentials
from elastic.util.interrupts import is_forced
from elastic.util.torch_versions import untested_version
from elastic.worker import hooks
from elastic.worker.build import build
from elastic.worker.checkpointer import Checkpointer
from elastic.worker.connections import Connections
from elastic.worker.copy_store import CopyStore
from elastic.worker.data_access import Follower, explain_unknown_length, set_up
from elastic.worker.error_classification import asserted_on_device, lost_sibling, report_failure
from elastic.worker.evaluation_loop import EvaluationLoop
from elastic.worker.evaluation_setup import load_for_evaluation
from elastic.worker.kernels import DeterministicKernels
from elastic.worker.logs import show_task_logs
from elastic.worker.mailbox import Mailbox
from elastic.worker.memory_copies import MemoryCopies
from elastic.worker.process import hardware, wants_deterministic_kernels, warm_heap
from elastic.worker.profile_loop import ProfileLoop
from elastic.worker.recovery import parting_copy
from elastic.worker.salvage import rewind, salvage
from elastic.worker.summary import summarize
from elastic.worker.train_loop import TrainLoop
from elastic.worker.verification import Verifier

_NO_SHARDS = (
    "checkpoint.memory_every_steps does nothing without a mesh: each worker has the whole state, "
    "so a second worker is its copy"
)


class Lifecycle:
    """Making one boots the worker: it sets up the Task and opens its data.

    The methods under "The host" are those in which a local run's worker differs.
    """

    def __init__(self, spec: WorkerSpec, mailbox: Mailbox, device: torch.device) -> None:
        config = spec.config
        began = time.time()
        self._spec = spec
        self._mailbox = mailbox
        self._device = device
        self._kernels = DeterministicKernels() if wants_deterministic_kernels(config) else None
        self._saver = Saver(
            self._device,
            before_copy=lambda: hooks.current().before_checkpoint_copy(),
            before_write=lambda: require_launch(Folder.at(spec.folder), spec.fit_id, began),
        )
        self._connections = Connections(spec, device)
        self._store = CopyStore(spec, mailbox, device)
        self._keeps_shards = config.mesh.size > 1 and not spec.is_thrown_away
        self._copies: MemoryCopies | None = None
        self._mesh: Mesh | None = None
        self._groups: GenerationGroups | None = None
        self._context: StepContext | None = None
        self._checkpointer: Checkpointer | None = None
        self._pristine = False
        """Whether the model is still as the Task built it."""
        self._is_spoilt = False
        """Whether the state cannot be trusted, should the replica end or the run fail now."""
        self._was_aborted_in_update = False
        self._had_hidden_state = False
        self._warm_block: object = None
        self._task = self._load_task()
        set_progress(self._task, None)  # a unit test may have left one
        if warning := untested_version():
            mailbox.note(WorkerEvent("warning", warning))
        if config.checkpoint.memory_every_steps and config.mesh.size == 1 and not spec.evaluation:
            mailbox.note(WorkerEvent("warning", _NO_SHARDS))
        self._loader = self._open_loader(set_up(self._task, spec, mailbox, device))

    def collectives(self) -> int:
        """How many collectives this worker has entered on its mesh. Safe from any thread."""
        mesh = self._mesh
        return mesh.collectives() if mesh else 0

    def run(self) -> None:
        mailbox = self._mailbox
        try:
            folder = _open_run_folder(self._spec, mailbox.status.worker)
        except (OSError, CheckpointError) as error:
            if descriptors.ran_out(error):
                raise
            reason = (
                f"The node at {mailbox.status.address} cannot use {self._spec.folder}: {error}. "
                "Set run.storage_path to a path that all nodes share, or to a URI."
            )
            mailbox.note(StorageUnusable(without_credentials(reason)))
            return
        port = self._listen(self._connections)
        if self._keeps_shards:
            self._store.serve(self._connections.to_taker)
        mailbox.phases.enter("idle")
        mailbox.update(port=port)
        while not mailbox.status.fatal:
            mailbox.wait_until(lambda: mailbox.assignment.replica)
            if replica := mailbox.assignment.replica:
                self._serve(replica, folder)

    # The host

    def _load_task(self) -> Task:
        task = _unpickled(self._spec.task)
        show_task_logs(task, self._mailbox.status.worker, self._spec.log_levels)
        return task

    def _open_loader(self, source: Source) -> Loader:
        def leave() -> None:
            self._mailbox.note(MustLeave("one of its loader processes died"))

        return Loader(source, self._spec.config.train.loader_workers, on_loss=leave)

    def _listen(self, connections: Connections) -> int:
        return connections.listen(self._mailbox.status.address)

    def _train_loop(self) -> Callable[..., TrainLoop]:
        return TrainLoop

    def _fail(self, error: BaseException) -> None:
        explain_unknown_length(error, self._loader.source)
        report_failure(self._mailbox, self._spec, error)

    def _forget(self, error: BaseException) -> None:
        traceback.clear_frames(error.__traceback__)

    def _settle_heap(self) -> None:
        assert self._context
        state = self._context.state
        if self._device.type == "cpu" and state.mesh.size == 1:
            self._warm_block = warm_heap(sum(p.nbytes for p in state.parameters.values()))
        # Else each full collection walks all of torch's objects, and every member waits for it.
        gc.freeze()

    def _release_heap(self) -> None:
        gc.unfreeze()
        gc.collect()

    # A replica

    def _serve(self, replica: Replica, folder: Folder) -> None:
        """Be part of this replica, in one plan after another, until the coordinator ends it."""
        mailbox = self._mailbox
        connections = self._connections

        def ended() -> bool:
            return not mailbox.assignment.is_in(replica.id)

        def interrupted() -> bool:
            return ended() or mailbox.assignment.ending

        def abort() -> None:
            self._was_aborted_in_update = bool(self._context and not self._context.is_sound)
            copies.abort()
            mesh.abort()

        mesh = self._mesh = connections.mesh(replica, mailbox.status.worker)
        copies = self._copies = self._memory_copies(replica)
        self._is_spoilt = self._was_aborted_in_update = False
        with mailbox.aborting_when(interrupted, abort):
            try:
                mailbox.phases.enter("build")
                mesh.connect()
                copies.connect()
                mailbox.note(summarize(self._build(mesh, folder), hardware(self._device)))
                follower = Follower(mailbox, self._loader.source)
                follower.close_in(interrupted)
                mailbox.phases.enter("idle")
                mailbox.update(built=replica.id)
                while plan := self._next_plan(replica, follower):
                    # Closed any sooner, a group could cut off a peer that is still in its vote.
                    self._close_groups()
                    if replica.id not in plan.holders:
                        mailbox.update(holds=None)
                    groups = hooks.current().wrap_groups(connections.groups(plan, replica, mesh))
                    self._groups = groups
                    broken = self._take_part(plan, groups, mesh, folder)
                    mailbox.sends_records = True
                    mailbox.phases.enter("idle")
                    mailbox.update(left=plan.generation, broken=broken, share=0.0)
            except (Exception, SystemExit, KeyboardInterrupt) as error:
                if is_forced(error):
                    raise
                lost = isinstance(error, ReplicaBroken) or (mesh.size > 1 and lost_sibling(error))
                if self._context and mailbox.phases.read()[0] == "check":  # a rehearsal was cut off
                    self._is_spoilt = not (lost and self._context.rehearsal_is_harmless)
                if lost and not asserted_on_device(error):
                    mailbox.phases.enter("idle")
                    mailbox.update(orphaned=replica.id, orphaned_by=brief(error))
                elif not interrupted():
                    self._fail(error)
                mailbox.wait_until(interrupted)
                # The report goes first: freeing a tensor in a broken CUDA context can be fatal.
                self._forget(error)
        if mailbox.assignment.ending:
            mesh.abort()
            salvage(mailbox, self._trusted_context(), self._checkpointer, self._close_groups)
            mailbox.wait_until(lambda: False)  # for the kill
        mailbox.sends_records = True
        mailbox.update(error=None)
        self._leave_replica(replica, mesh, copies)

    def _memory_copies(self, replica: Replica) -> MemoryCopies:
        group = None
        if self._keeps_shards and self._spec.config.checkpoint.memory_every_steps:
            group = self._connections.for_copies(replica, self._mailbox.status.worker)
        nodes = [member.node for member in replica.members]
        return MemoryCopies(self._store, self._mailbox, group, nodes)

    def _trusted_context(self) -> StepContext | None:
        """None if the worker has no state, or if that may be no step's."""
        context = self._context
        if not context or self._is_spoilt or self._spec.is_thrown_away:
            return None
        # On a GPU, an aborted collective ends quietly, and an update would go on with garbage.
        return None if self._was_aborted_in_update and context.update_was_collective else context

    def _keep_shard(self, replica: Replica) -> None:
        """Without a whole replica, the run goes on from what the survivors have kept."""
        context = self._trusted_context()
        if not (self._keeps_shards and context and self._mailbox.status.holds is not None):
            return
        # The device may have finished such an update after a sibling's abort, on stale bytes.
        in_doubt = context.update_was_collective and self._device.type == "cuda"
        if in_doubt and not (context.held or self._mailbox.outbox.final == context.state.step):
            return
        if rewind(context, self._close_groups):
            with contextlib.suppress(RuntimeError, MemoryError):  # then the host has no room
                self._store.add(parting_copy(context, self._mailbox, replica.id))

    def _build(self, mesh: Mesh, folder: Folder) -> StepContext:
        self._drop_model()
        context = self._context = build(self._task, self._spec, self._loader, mesh, self._mailbox)
        if self._spec.evaluation:
            load_for_evaluation(context, self._spec)
        else:
            start_search(context)
            self._checkpointer = Checkpointer(context, self._saver, self._mailbox, folder)
        self._pristine = True
        self._settle_heap()
        return context

    def _drop_model(self) -> None:
        if self._context:
            if self._context.search:
                self._had_hidden_state |= self._context.search.findings.name_state
            self._context.close()
            self._context = None
            self._checkpointer = None
            self._release_heap()

    def _leave_replica(self, replica: Replica, mesh: Mesh, copies: MemoryCopies) -> None:
        """An error here is no fault of the Task's: an abort feeds garbage to its kernels."""
        if mesh.half_formed:
            self._mailbox.update(fatal="NCCL was still connecting it to a sibling that is gone")
            return
        try:
            mesh.abort()  # first, since closing the groups waits for the device
            copies.close()
            self._keep_shard(replica)
            self._mailbox.phases.enter("idle")
            self._close_groups()
            self._drop_model()
            mesh.close()
        except Exception as error:
            self._mailbox.update(fatal=f"it could not leave its replica: {brief(error)}")
        else:
            self._mailbox.update(built=None, holds=None)

    # A generation

    def _next_plan(self, replica: Replica, follower: Follower) -> Plan | None:
        """Wait for a plan that this worker has not yet left. None once the replica has ended.

        Even an aborted plan is returned, since the siblings may be waiting in its first vote.
        """
        mailbox = self._mailbox

        def new_plan() -> Plan | None:
            plan = mailbox.assignment.plan
            return plan if plan and plan.generation > mailbox.status.left else None

        def goes_on() -> bool:
            return mailbox.assignment.is_in(replica.id) and not mailbox.assignment.ending

        while goes_on() and not new_plan():
            follower.catch_up()
            mailbox.wait_until(lambda: not goes_on() or new_plan() or follower.is_behind())
        plan = new_plan()
        return plan if goes_on() else None

    def _take_part(self, plan: Plan, groups: GenerationGroups, mesh: Mesh, folder: Folder) -> str:
        """Train or evaluate in this plan's generation. Returns why it broke, if it did."""
        mailbox = self._mailbox
        with mailbox.aborting_when(lambda: mailbox.assignment.aborts, groups.abort):
            try:
                self._connect(groups)
                if self._spec.evaluation:
                    assert self._context
                    loop = EvaluationLoop(mailbox, self._context, plan, groups, self._new_warnings)
                    loop.run(folder)
                else:
                    self._train(plan, groups, mesh, folder)
            except GroupBroken as error:
                if isinstance(error, nccl.NcclFailed):
                    message = f"NCCL failed on {mailbox.status.address}: {error}"
                    mailbox.note(WorkerEvent("warning", message))
                mailbox.phases.enter("reduce")
                groups.close()
                assert self._context
                self._context.abandon_step()
                mailbox.phases.enter("vote")
                groups.withdraw()
                return str(error)
        return ""

    def _train(self, plan: Plan, groups: GenerationGroups, mesh: Mesh, folder: Folder) -> None:
        if not (plan.holders or plan.recovery):
            self._start_afresh(groups, mesh, folder)
        assert self._context and self._checkpointer
        self._pristine = False
        taker = plan.replicas[0].members[mesh.position]
        loop = ProfileLoop if self._spec.profile else self._train_loop()
        loop(
            self._spec,
            self._mailbox,
            self._context,
            self._checkpointer,
            plan,
            groups,
            new_warnings=self._new_warnings,
            verifier=Verifier(
                self._mailbox, self._context, plan, self._lacks_kernel, self._had_hidden_state
            ),
            copies=self._copies,
        ).run(group_to_lender=partial(self._connections.to_lender, plan.generation, taker))

    def _lacks_kernel(self) -> bool:
        return bool(self._kernels and self._kernels.lacks_one)

    def _new_warnings(self) -> list[str]:
        return self._kernels.new_warnings() if self._kernels else []

    def _connect(self, groups: GenerationGroups) -> None:
        mailbox = self._mailbox
        deadline = time.monotonic() + 2 * self._spec.rules.silence_timeout_s
        mailbox.phases.enter("form")
        try:
            groups.connect()
        except GroupBroken:
            # Stay until the cause is known. A new plan of the same members would only fail again.
            mailbox.wait_until(lambda: mailbox.assignment.aborts, deadline - time.monotonic())
            raise

    def _start_afresh(self, groups: GenerationGroups, mesh: Mesh, folder: Folder) -> None:
        """With no holder of the state, the first replica needs a model that has never trained.

        It rebuilds after connecting, because in a vote its peers wait for a slow model() as long
        as it takes. The vote here makes all its workers rebuild together, or none.
        """
        first_is_pristine = all(groups.vote(self._pristine)[0])
        if groups.rank == 0 and not first_is_pristine:
            self._mailbox.phases.enter("restore")
            self._mailbox.update()
            self._build(mesh, folder)
        elif groups.rank == 0:
            self._loader.source.sampler.follow(0, None)  # as a spare, it has followed the members

    def _close_groups(self) -> None:
        if self._groups:
            if self._mailbox.assignment.ending:
                self._groups.abort()
            self._groups.close()
            self._groups = None


def _unpickled(task: bytes) -> Task:
    try:
        return pickle.loads(task)
    except Exception as error:
        raise TaskError(
            f"A worker cannot unpickle the Task: {error!r}. Every node needs the modules that "
            "it uses: install them there, or ship them with `elastic submit`."
        ) from None


def _open_run_folder(spec: WorkerSpec, worker: int) -> Folder:
    """Raises unless this node sees the driver's own folder, and can write to it."""
    folder = Folder.at(spec.folder)
    probes = folder / PROBES
    # A lost probe is written again in the background, and this worker may be faster.
    if not (probes.exists(spec.fit_id) or is_of_launch(folder, spec.fit_id)):
        raise CheckpointError("it does not see what the driver wrote there")
    probes.write(f"{spec.fit_id}-{worker}", b"")
    return folder
