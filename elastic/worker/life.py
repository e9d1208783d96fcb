"""A worker's training thread: boot once, build for each replica, take part in each plan."""

import gc
import pickle
import time
import traceback
from collections.abc import Callable

from elastic.comm import nccl, shared
from elastic.comm.gloo import GlooGroup
from elastic.comm.group import Group, GroupBroken
from elastic.comm.mesh import Mesh
from elastic.comm.store import Meeting, bind_backends, host_store
from elastic.comm.team import ReplicaBroken, Team
from elastic.comm.waiter import brief
from elastic.credentials import without_credentials
from elastic.data.feed import Feed
from elastic.data.loader import Loader
from elastic.errors import CheckpointError, TaskError
from elastic.membership.messages import Member, Order, Plan, Replica, Stage
from elastic.seeds import seed_all
from elastic.state.exclusion import Exclusions
from elastic.state.saving import Saver
from elastic.step.learner import Learner
from elastic.storage import Folder
from elastic.torch_versions import untested_version
from elastic.worker.build import build
from elastic.worker.contract import describe
from elastic.worker.desk import Desk
from elastic.worker.generation import Generation
from elastic.worker.kernels import DeterministicKernels
from elastic.worker.messages import Job, Remark, Unfit
from elastic.worker.process import hardware, prepare_torch, wants_deterministic_kernels, warm_heap
from elastic.worker.triage import asserted_on_device, lost_sibling, report_failure


class Life:
    def __init__(self, job: Job, desk: Desk, gpu: int | None) -> None:
        self._job, self._desk, self._config = job, desk, job.config
        self._device = prepare_torch(job.config, gpu)
        self._kernels = DeterministicKernels() if wants_deterministic_kernels(job.config) else None
        self._mesh: Mesh | None = None
        self._team: Team | None = None
        self._learner: Learner | None = None
        self._pristine = False
        self._saver = Saver(self._device)
        try:
            self._task = pickle.loads(job.task)
        except Exception as error:
            raise TaskError(
                f"A worker cannot unpickle the Task: {error!r}. Every node needs the modules that "
                "it uses: install them there, or ship them with `elastic submit`."
            ) from None
        if warning := untested_version():
            desk.note(Remark("warning", warning))
        seed_all(job.config.run.seed, "setup")
        self._task.setup(self._device)
        self._loader = Loader(
            Feed(self._task, job.config, job.probe), job.config.train.loader_workers
        )

    def collectives(self) -> int:
        mesh = self._mesh
        return mesh.collectives() if mesh else 0

    def run(self) -> None:
        desk = self._desk
        if problem := self._try_storage():
            desk.note(Unfit(problem))
            return
        bind_backends(desk.status.address)
        if self._device.type == "cuda":
            nccl.configure(
                self._connect_s,
                shares_gpu=self._config.scaling.gpus_per_worker < 1,
                allreduces=not self._config.train.deterministic,
            )
        store = host_store(desk.status.address)
        desk.pulse.enter("idle")
        desk.update(port=store.port)
        while not desk.status.fatal:
            desk.wait_until(lambda: desk.order.replica)
            if replica := desk.order.replica:
                self._serve(replica)

    def _try_storage(self) -> str:
        try:
            self._folder = Folder.at(self._job.folder)
            probes = self._folder / ".probes"
            if probes.exists(self._job.probe):
                probes.write(f"{self._job.probe}-{self._desk.status.worker}", b"")
                return ""
            problem = "it does not see what the driver wrote there"
        except (OSError, CheckpointError) as error:
            problem = str(error)
        return without_credentials(
            f"The node at {self._desk.status.address} cannot use {self._job.folder}: {problem}. "
            "Set run.storage_path to a path that all nodes share, or to a URI."
        )

    def _serve(self, replica: Replica) -> None:
        """Be part of this replica until the coordinator ends it."""
        desk, shape = self._desk, self._config.mesh

        def ended(order: Order) -> bool:
            return order.replica is None or order.replica.id != replica.id

        position = [member.id for member in replica.members].index(desk.status.worker)
        meeting = self._meeting(replica.members[0], f"replica-{replica.id}")
        mesh = self._mesh = Mesh(meeting, position, shape.shard, shape.tensor, self._device)
        with desk.tripwire(ended, mesh.abort):
            try:
                desk.pulse.enter("build")
                mesh.connect()
                desk.note(describe(self._build(mesh), hardware(self._device)))
                desk.pulse.enter("idle")
                desk.update(built=replica.id)
                self._follow_plans(replica, mesh, ended)
            except Exception as error:
                lost = isinstance(error, ReplicaBroken) or (mesh.size > 1 and lost_sibling(error))
                if lost and not asserted_on_device(error):
                    desk.pulse.enter("idle")
                    desk.update(orphaned=replica.id, orphaned_by=brief(error))
                elif not ended(desk.order):
                    report_failure(desk, self._job, error)
                desk.wait_until(lambda: ended(desk.order))
                # Only now: freeing a tensor in a broken CUDA context can end the process.
                traceback.clear_frames(error.__traceback__)
        desk.sends_records = True
        desk.update(holds=None, error=None)
        self._leave(mesh)

    def _leave(self, mesh: Mesh) -> None:
        """What fails here is no fault of the Task's: an abort feeds garbage to its kernels."""
        if mesh.half_formed:
            self._desk.update(fatal="NCCL was still connecting it to a sibling that is gone")
            return
        try:
            mesh.abort()  # first: closing the team waits for the device
            self._close_team()
            self._drop_learner()
            mesh.close()
        except Exception as error:
            self._desk.update(fatal=f"it could not leave its replica: {brief(error)}")
        else:
            self._desk.update(built=None)

    def _follow_plans(self, replica: Replica, mesh: Mesh, ended: Callable[[Order], bool]) -> None:
        desk = self._desk

        def new_plan() -> Plan | None:
            plan = desk.order.plan
            return plan if plan and plan.generation > desk.status.left else None

        while True:
            desk.wait_until(lambda: ended(desk.order) or new_plan())
            plan = new_plan()
            if ended(desk.order) or plan is None:
                return
            # Even a plan that is already aborted: the siblings may be waiting in its first vote.
            broken = self._take_part(plan, replica, mesh)
            desk.sends_records = True
            desk.pulse.enter("idle")
            desk.update(left=plan.generation, broken=broken, share=0.0)

    def _take_part(self, plan: Plan, replica: Replica, mesh: Mesh) -> str:
        """Returns why the generation broke, if it did."""
        desk = self._desk
        # Only now: closing a group could cut off a peer that had yet to read the last vote.
        self._close_team()
        rank = [each.id for each in plan.replicas].index(replica.id)
        if replica.id not in plan.holders:
            desk.update(holds=None)
        team = self._team = self._new_team(plan, rank, mesh)

        def aborted(order: Order) -> bool:
            return order.plan is None or order.stage == Stage.ABORT

        with desk.tripwire(aborted, team.abort):
            try:
                self._connect(team)
                if not plan.holders:
                    self._start_afresh(team, mesh)
                assert self._learner is not None
                self._pristine = False
                Generation(
                    self._job,
                    desk,
                    self._learner,
                    team,
                    plan,
                    self._saver,
                    self._folder,
                    self._kernels,
                ).run()
            except GroupBroken as error:
                if isinstance(error, nccl.NcclFailed):
                    desk.note(Remark("warning", f"NCCL failed on {desk.status.address}: {error}"))
                desk.pulse.enter("reduce")
                team.close()
                assert self._learner is not None
                self._learner.abandon_step()
                desk.pulse.enter("vote")
                team.withdraw()
                return str(error)
        return ""

    def _start_afresh(self, team: Team, mesh: Mesh) -> None:
        """Only once connected: in a vote, peers wait for a slow model() as long as it takes."""
        # By a vote, so that all siblings rebuild together or none does.
        first_is_pristine = all(team.vote(self._pristine)[0])
        if team.rank == 0 and not first_is_pristine:
            self._desk.pulse.enter("restore")
            self._desk.update()
            self._build(mesh)

    def _connect(self, team: Team) -> None:
        desk, began = self._desk, time.monotonic()
        desk.pulse.enter("form")
        try:
            team.connect()
        except GroupBroken:
            # Stay until the cause is known. A new plan of the same members would only fail again.
            left_s = began + 2 * self._job.rules.silence_timeout_s - time.monotonic()
            desk.wait_until(
                lambda: desk.order.plan is None or desk.order.stage == Stage.ABORT, left_s
            )
            raise

    def _new_team(self, plan: Plan, rank: int, mesh: Mesh) -> Team:
        peers = [replica.members[mesh.position] for replica in plan.replicas]
        meeting = self._meeting(peers[0], f"generation-{plan.generation}")
        nodes = [peer.node for peer in peers]
        control = GlooGroup(meeting, "control", rank, len(peers))
        if self._config.scaling.shared_memory and shared.AVAILABLE and len(set(nodes)) < len(nodes):
            neighbours = [other for other, node in enumerate(nodes) if node == nodes[rank]]
            control = shared.SharedGroup(meeting, "control", rank, len(peers), neighbours)
        data: Group = control
        if self._device.type == "cuda":
            data = nccl.NcclGroup(meeting, rank, len(peers), self._device)
        return Team(plan.generation, control, data, mesh.siblings, nodes)

    @property
    def _connect_s(self) -> float:
        """NCCL takes far longer than Gloo to set up a large group."""
        return self._job.rules.silence_timeout_s * (8 if self._device.type == "cuda" else 2)

    def _meeting(self, host: Member, prefix: str) -> Meeting:
        rules = self._job.rules
        wait_s = 2 * max(rules.hang_timeout_s, rules.startup_timeout_s, rules.silence_timeout_s)
        return Meeting(host.address, host.port, prefix, self._connect_s, wait_s)

    def _build(self, mesh: Mesh) -> Learner:
        self._drop_learner()
        self._learner = build(self._task, self._job, self._loader, mesh, self._desk)
        self._saver.exclusions = Exclusions(self._learner)
        self._pristine = True
        if self._device.type == "cpu" and mesh.size == 1:
            self._heap = warm_heap(sum(p.nbytes for p in self._learner.parameters.values()))
        # Else each full collection walks all of torch's objects, and every member waits for it.
        gc.freeze()
        return self._learner

    def _drop_learner(self) -> None:
        if self._learner:
            self._learner.gradients.close()
            self._learner = None
            gc.unfreeze()
            gc.collect()

    def _close_team(self) -> None:
        if self._team:
            self._team.close()
            self._team = None
