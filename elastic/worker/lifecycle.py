"""A worker's training thread: boot once, build for each replica, take part in each plan."""

import gc
import pickle
import time
import traceback
from collections.abc import Callable

from elastic.comm import nccl, shared
from elastic.comm.generation import GenerationGroups, ReplicaBroken
from elastic.comm.gloo import GlooGroup
from elastic.comm.group import Group, GroupBroken
from elastic.comm.mesh import Mesh
from elastic.comm.store import Rendezvous, bind_backends, host_store
from elastic.comm.waiter import brief
from elastic.data.loader import Loader
from elastic.data.source import IndexedSource
from elastic.errors import CheckpointError, TaskError
from elastic.protocol.membership import Assignment, Directive, Member, Plan, Replica
from elastic.protocol.worker import StorageUnusable, WorkerEvent, WorkerSpec
from elastic.rundir.storage import Folder
from elastic.state.exclusion import Exclusions
from elastic.state.saving import Saver
from elastic.step.context import StepContext
from elastic.step.task_checks import describe
from elastic.util.credentials import without_credentials
from elastic.util.seeds import seed_all
from elastic.util.torch_versions import untested_version
from elastic.worker import hooks
from elastic.worker.build import build
from elastic.worker.error_classification import asserted_on_device, lost_sibling, report_failure
from elastic.worker.kernels import DeterministicKernels
from elastic.worker.mailbox import Mailbox
from elastic.worker.process import hardware, prepare_torch, wants_deterministic_kernels, warm_heap
from elastic.worker.train_loop import TrainLoop


class Lifecycle:
    def __init__(self, spec: WorkerSpec, mailbox: Mailbox, gpu: int | None) -> None:
        self._spec, self._mailbox, self._config = spec, mailbox, spec.config
        self._device = prepare_torch(spec.config, gpu)
        self._kernels = DeterministicKernels() if wants_deterministic_kernels(spec.config) else None
        self._mesh: Mesh | None = None
        self._groups: GenerationGroups | None = None
        self._context: StepContext | None = None
        self._pristine = False
        self._saver = Saver(self._device, lambda: hooks.current().before_checkpoint_copy())
        try:
            self._task = pickle.loads(spec.task)
        except Exception as error:
            raise TaskError(
                f"A worker cannot unpickle the Task: {error!r}. Every node needs the modules that "
                "it uses: install them there, or ship them with `elastic submit`."
            ) from None
        if warning := untested_version():
            mailbox.note(WorkerEvent("warning", warning))
        seed_all(spec.config.run.seed, "setup")
        self._task.setup(self._device)
        self._loader = Loader(
            IndexedSource(self._task, spec.config, spec.probe), spec.config.train.loader_workers
        )

    def collectives(self) -> int:
        mesh = self._mesh
        return mesh.collectives() if mesh else 0

    def run(self) -> None:
        mailbox = self._mailbox
        if problem := self._try_storage():
            mailbox.note(StorageUnusable(problem))
            return
        bind_backends(mailbox.status.address)
        if self._device.type == "cuda":
            nccl.configure(
                self._connect_s,
                shares_gpu=self._config.scaling.gpus_per_worker < 1,
                allreduces=not self._config.train.deterministic,
            )
        store = host_store(mailbox.status.address)
        mailbox.phases.enter("idle")
        mailbox.update(port=store.port)
        while not mailbox.status.fatal:
            mailbox.wait_until(lambda: mailbox.assignment.replica)
            if replica := mailbox.assignment.replica:
                self._serve(replica)

    def _try_storage(self) -> str:
        try:
            self._folder = Folder.at(self._spec.folder)
            probes = self._folder / ".probes"
            if probes.exists(self._spec.probe):
                probes.write(f"{self._spec.probe}-{self._mailbox.status.worker}", b"")
                return ""
            problem = "it does not see what the driver wrote there"
        except (OSError, CheckpointError) as error:
            problem = str(error)
        return without_credentials(
            f"The node at {self._mailbox.status.address} cannot use {self._spec.folder}: "
            f"{problem}. Set run.storage_path to a path that all nodes share, or to a URI."
        )

    def _serve(self, replica: Replica) -> None:
        """Be part of this replica until the coordinator ends it."""
        mailbox, shape = self._mailbox, self._config.mesh

        def ended(assignment: Assignment) -> bool:
            return assignment.replica is None or assignment.replica.id != replica.id

        position = [member.id for member in replica.members].index(mailbox.status.worker)
        rendezvous = self._rendezvous(replica.members[0], f"replica-{replica.id}")
        mesh = self._mesh = Mesh(rendezvous, position, shape.shard, shape.tensor, self._device)
        with mailbox.tripwire(ended, mesh.abort):
            try:
                mailbox.phases.enter("build")
                mesh.connect()
                mailbox.note(describe(self._build(mesh), hardware(self._device)))
                mailbox.phases.enter("idle")
                mailbox.update(built=replica.id)
                self._follow_plans(replica, mesh, ended)
            except Exception as error:
                lost = isinstance(error, ReplicaBroken) or (mesh.size > 1 and lost_sibling(error))
                if lost and not asserted_on_device(error):
                    mailbox.phases.enter("idle")
                    mailbox.update(orphaned=replica.id, orphaned_by=brief(error))
                elif not ended(mailbox.assignment):
                    report_failure(mailbox, self._spec, error)
                mailbox.wait_until(lambda: ended(mailbox.assignment))
                # Only now: freeing a tensor in a broken CUDA context can end the process.
                traceback.clear_frames(error.__traceback__)
        mailbox.sends_records = True
        mailbox.update(holds=None, error=None)
        self._leave(mesh)

    def _leave(self, mesh: Mesh) -> None:
        """What fails here is no fault of the Task's: an abort feeds garbage to its kernels."""
        if mesh.half_formed:
            self._mailbox.update(fatal="NCCL was still connecting it to a sibling that is gone")
            return
        try:
            mesh.abort()  # first: closing the team waits for the device
            self._close_groups()
            self._drop_context()
            mesh.close()
        except Exception as error:
            self._mailbox.update(fatal=f"it could not leave its replica: {brief(error)}")
        else:
            self._mailbox.update(built=None)

    def _follow_plans(
        self, replica: Replica, mesh: Mesh, ended: Callable[[Assignment], bool]
    ) -> None:
        mailbox = self._mailbox

        def new_plan() -> Plan | None:
            plan = mailbox.assignment.plan
            return plan if plan and plan.generation > mailbox.status.left else None

        while True:
            mailbox.wait_until(lambda: ended(mailbox.assignment) or new_plan())
            plan = new_plan()
            if ended(mailbox.assignment) or plan is None:
                return
            # Even a plan that is already aborted: the siblings may be waiting in its first vote.
            broken = self._take_part(plan, replica, mesh)
            mailbox.sends_records = True
            mailbox.phases.enter("idle")
            mailbox.update(left=plan.generation, broken=broken, share=0.0)

    def _take_part(self, plan: Plan, replica: Replica, mesh: Mesh) -> str:
        """Returns why the generation broke, if it did."""
        mailbox = self._mailbox
        # Only now: closing a group could cut off a peer that had yet to read the last vote.
        self._close_groups()
        rank = [each.id for each in plan.replicas].index(replica.id)
        if replica.id not in plan.holders:
            mailbox.update(holds=None)
        groups = self._groups = self._new_groups(plan, rank, mesh)

        def aborted(assignment: Assignment) -> bool:
            return assignment.plan is None or assignment.directive == Directive.ABORT

        with mailbox.tripwire(aborted, groups.abort):
            try:
                self._connect(groups)
                if not plan.holders:
                    self._start_afresh(groups, mesh)
                assert self._context is not None
                self._pristine = False
                TrainLoop(
                    self._spec,
                    mailbox,
                    self._context,
                    groups,
                    plan,
                    self._saver,
                    self._folder,
                    self._kernels,
                ).run()
            except GroupBroken as error:
                if isinstance(error, nccl.NcclFailed):
                    mailbox.note(
                        WorkerEvent("warning", f"NCCL failed on {mailbox.status.address}: {error}")
                    )
                mailbox.phases.enter("reduce")
                groups.close()
                assert self._context is not None
                self._context.abandon_step()
                mailbox.phases.enter("vote")
                groups.withdraw()
                return str(error)
        return ""

    def _start_afresh(self, groups: GenerationGroups, mesh: Mesh) -> None:
        """Only once connected: in a vote, peers wait for a slow model() as long as it takes."""
        # By a vote, so that all siblings rebuild together or none does.
        first_is_pristine = all(groups.vote(self._pristine)[0])
        if groups.rank == 0 and not first_is_pristine:
            self._mailbox.phases.enter("restore")
            self._mailbox.update()
            self._build(mesh)

    def _connect(self, groups: GenerationGroups) -> None:
        mailbox, began = self._mailbox, time.monotonic()
        mailbox.phases.enter("form")
        try:
            groups.connect()
        except GroupBroken:
            # Stay until the cause is known. A new plan of the same members would only fail again.
            left_s = began + 2 * self._spec.rules.silence_timeout_s - time.monotonic()
            mailbox.wait_until(
                lambda: (
                    mailbox.assignment.plan is None
                    or mailbox.assignment.directive == Directive.ABORT
                ),
                left_s,
            )
            raise

    def _new_groups(self, plan: Plan, rank: int, mesh: Mesh) -> GenerationGroups:
        peers = [replica.members[mesh.position] for replica in plan.replicas]
        rendezvous = self._rendezvous(peers[0], f"generation-{plan.generation}")
        nodes = [peer.node for peer in peers]
        control = GlooGroup(rendezvous, "control", rank, len(peers))
        if self._config.scaling.shared_memory and shared.AVAILABLE and len(set(nodes)) < len(nodes):
            neighbours = [other for other, node in enumerate(nodes) if node == nodes[rank]]
            control = shared.SharedGroup(rendezvous, "control", rank, len(peers), neighbours)
        data: Group = control
        if self._device.type == "cuda":
            data = nccl.NcclGroup(rendezvous, rank, len(peers), self._device)
        groups = GenerationGroups(plan.generation, control, data, mesh.siblings, nodes)
        return hooks.current().wrap_groups(groups)

    @property
    def _connect_s(self) -> float:
        """NCCL takes far longer than Gloo to set up a large group."""
        return self._spec.rules.silence_timeout_s * (8 if self._device.type == "cuda" else 2)

    def _rendezvous(self, host: Member, prefix: str) -> Rendezvous:
        rules = self._spec.rules
        wait_s = 2 * max(rules.hang_timeout_s, rules.startup_timeout_s, rules.silence_timeout_s)
        return Rendezvous(host.address, host.port, prefix, self._connect_s, wait_s)

    def _build(self, mesh: Mesh) -> StepContext:
        self._drop_context()
        self._context = build(self._task, self._spec, self._loader, mesh, self._mailbox)
        self._saver.exclusions = Exclusions(self._context)
        self._pristine = True
        if self._device.type == "cpu" and mesh.size == 1:
            self._heap = warm_heap(sum(p.nbytes for p in self._context.parameters.values()))
        # Else each full collection walks all of torch's objects, and every member waits for it.
        gc.freeze()
        return self._context

    def _drop_context(self) -> None:
        if self._context:
            self._context.gradients.close()
            self._context = None
            gc.unfreeze()
            gc.collect()

    def _close_groups(self) -> None:
        if self._groups:
            self._groups.close()
            self._groups = None
