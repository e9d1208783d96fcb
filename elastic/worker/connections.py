"""Choosing the backends and time limits with which a worker connects to the others."""

import torch

from elastic.comm import nccl, shared
from elastic.comm.generation import GenerationGroups
from elastic.comm.gloo import GlooGroup
from elastic.comm.group import Group
from elastic.comm.mesh import Mesh
from elastic.comm.store import Rendezvous, bind_backends, host_store
from elastic.protocol.copies import Loan
from elastic.protocol.membership import Member, Plan, Replica
from elastic.protocol.worker import WorkerSpec


class Connections:
    """Hosts this worker's store, and makes its meshes and groups. Those come unconnected."""

    def __init__(self, spec: WorkerSpec, device: torch.device) -> None:
        self._config = spec.config
        self._device = device
        rules = spec.rules
        # NCCL takes far longer than Gloo to set up a large group.
        self._connect_s = rules.silence_timeout_s * (8 if device.type == "cuda" else 2)
        self._wait_s = 2 * max(
            rules.hang_timeout_s, rules.startup_timeout_s, rules.silence_timeout_s
        )

    def listen(self, address: str) -> int:
        """Get ready for peers. Returns the port of this worker's store."""
        bind_backends(address)
        if self._device.type == "cuda":
            nccl.configure(
                self._connect_s,
                shares_gpu=self._config.scaling.gpus_per_worker < 1,
                allreduces=not self._config.train.deterministic,
            )
        self._store = host_store(address)
        return self._store.port

    def mesh(self, replica: Replica, worker: int) -> Mesh:
        """The mesh that joins `worker` to its siblings."""
        rendezvous = self._rendezvous(replica.members[0], f"replica-{replica.id}")
        shape = self._config.mesh
        return Mesh(rendezvous, replica.position(worker), shape.shard, shape.tensor, self._device)

    def groups(self, plan: Plan, replica: Replica, mesh: Mesh) -> GenerationGroups:
        """The groups that join this worker to those at its position in the other replicas."""
        rank = [each.id for each in plan.replicas].index(replica.id)
        peers = [each.members[mesh.position] for each in plan.replicas]
        rendezvous = self._rendezvous(peers[0], f"generation-{plan.generation}")
        nodes = [peer.node for peer in peers]
        control = GlooGroup(rendezvous, "control", rank, len(peers))
        if self._config.scaling.shared_memory and shared.AVAILABLE and len(set(nodes)) < len(nodes):
            neighbours = [other for other, node in enumerate(nodes) if node == nodes[rank]]
            control = shared.SharedGroup(rendezvous, "control", rank, len(peers), neighbours)
        data: Group = control
        if self._device.type == "cuda":
            data = nccl.NcclGroup(rendezvous, rank, len(peers), self._device)
        return GenerationGroups(plan.generation, control, data, mesh.siblings, nodes)

    def for_copies(self, replica: Replica, worker: int) -> Group:
        """The siblings again, in a group that a side thread may use during a step."""
        rendezvous = self._rendezvous(replica.members[0], f"replica-{replica.id}")
        return GlooGroup(rendezvous, "copies", replica.position(worker), len(replica.members))

    def to_lender(self, generation: int, taker: Member) -> Group:
        return GlooGroup(self._rendezvous(taker, f"generation-{generation}"), "loan", 0, 2)

    def to_taker(self, loan: Loan) -> Group:
        return GlooGroup(self._rendezvous(loan, f"generation-{loan.generation}"), "loan", 1, 2)

    def _rendezvous(self, host: Member | Loan, prefix: str) -> Rendezvous:
        return Rendezvous(host.address, host.port, prefix, self._connect_s, self._wait_s)
