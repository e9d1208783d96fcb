"""The process groups within one replica, for FSDP2 and tensor parallel.

They outlive generations, and last until one of the replica's workers is lost.
"""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from elastic.comm import nccl
from elastic.comm.generation import ReplicaBroken
from elastic.comm.gloo import GlooGroup, close_connections, descriptors_for
from elastic.comm.group import GroupBroken, abort_together
from elastic.comm.store import Rendezvous
from elastic.comm.waiter import Waiter, brief
from elastic.util import descriptors
from elastic.util.private_names import if_still_there
from elastic.util.torch_versions import all_gather, set_timeout

_WARM_UP_ELEMENTS = (1, 1 << 21)
"""NCCL uses different links for small and large messages, so both are sent."""


class Mesh:
    """One worker's view of its replica of `shard` x `tensor` workers.

    A mesh of several workers owns torch's default process group. A mesh of one leaves it alone.
    """

    def __init__(
        self, rendezvous: Rendezvous, position: int, shard: int, tensor: int, device: torch.device
    ) -> None:
        self.position = position
        self.size = shard * tensor
        self.shard = shard
        self.tensor = tensor
        self.shard_rank, self.tensor_rank = divmod(position, tensor)
        self.device = device
        self.siblings = GlooGroup(rendezvous, "siblings", position, self.size)
        self.device_mesh: Any = None
        self.half_formed = False
        """True if an abort left a thread in NCCL's set-up: this process can form no other mesh."""
        self._rendezvous = rendezvous
        # Apart from `siblings`, so that no message of a pass can be taken for one of a vote.
        self._shard_ranks = GlooGroup(
            rendezvous, f"shard-ranks-{self.tensor_rank}", self.shard_rank, shard
        )
        self._shard_exchanges = 0
        self._own_collectives = 0
        self._backends: list[Any] = []
        self._waiter = Waiter()
        self._aborting = threading.Lock()
        self._aborted: list[Any] = []

    def connect(self) -> None:
        """Form the replica's groups. Every sibling must call it, on its training thread."""
        try:
            with descriptors.blamed():
                # `siblings` first: an abort can interrupt it, and it shows that all are there.
                self.siblings.connect()
                self._shard_ranks.connect()
                if self.size > 1 and self.device.type == "cuda":
                    self._waiter.run(self._connect_nccl)
                elif self.size > 1:
                    descriptors.require(self._default_group_descriptors())
                    self._connect_default_group()
            self.siblings.check()
        except (GroupBroken, RuntimeError) as error:
            raise ReplicaBroken(brief(error)) from None

    def _default_group_descriptors(self) -> int:
        """Its two subgroups share its connection to the store."""
        subgroups = sum(descriptors_for(n, hosts_store=False) for n in (self.shard, self.tensor))
        return descriptors_for(self.size, hosts_store=self.position == 0) + subgroups

    def _connect_nccl(self) -> None:
        """Make all NCCL connections, on the waiter's thread.

        A blocking communicator cannot be aborted while it connects, so none may be left to connect
        lazily in the middle of a step.
        """
        self.half_formed = True
        try:
            self.siblings.check()
            torch.cuda.set_device(self.device)
            torch.cuda.empty_cache()  # NCCL allocates outside torch's cache
            self._connect_default_group()
            for name in ("shard", "tensor"):
                _warm_up(self.device_mesh.get_group(name), self.device)
            torch.cuda.synchronize(self.device)
        finally:
            self.half_formed = False

    def _connect_default_group(self) -> None:
        from torch.distributed.device_mesh import DeviceMesh

        rendezvous = self._rendezvous
        cuda = self.device.type == "cuda"
        timeout = timedelta(seconds=rendezvous.connect_s)

        def options() -> Any:
            # Blocking: torch's all-to-all would poll a non-blocking one, racing its own watchdog.
            return nccl.options(rendezvous.connect_s, blocking=True) if cuda else None

        dist.init_process_group(
            "nccl" if cuda else "gloo",
            store=rendezvous.store("default"),
            rank=self.position,
            world_size=self.size,
            timeout=timeout,
            pg_options=options(),
            device_id=self.device if cuda else None,
        )
        ranks = torch.arange(self.size).view(self.shard, self.tensor)
        dims = [
            dist.new_subgroups_by_enumeration(rows.tolist(), timeout, pg_options=options())[0]
            for rows in (ranks.T, ranks)
        ]
        self._backends = [_backend_of(group, self.device) for group in (dist.group.WORLD, *dims)]
        for backend in self._backends:
            set_timeout(backend, rendezvous.wait_s)
        self.device_mesh = DeviceMesh.from_group(
            dims, self.device.type, ranks, mesh_dim_names=("shard", "tensor")
        )
        if cuda:
            _keep_own_seeds(self.device_mesh, self.device)

    def run(self, collective: Callable[[], object]) -> None:
        """Call one of torch's collectives so that `abort` is sure to end it."""
        before = self._across_shards()
        try:
            collective() if self.device.type == "cuda" else self._waiter.run(collective)
        except GroupBroken as error:
            raise ReplicaBroken(str(error)) from None
        self._own_collectives += self._across_shards() - before

    def extremes(self, own: Sequence[int]) -> tuple[list[int], list[int]]:
        """The least and the greatest of the shard ranks' sequences, which have one length.

        All shard ranks must call it. It takes log2(shard) rounds, and never waits for the device.
        """
        self._shard_exchanges += 1
        group = self._shard_ranks
        least = greatest = list(own)
        try:
            for distance in (1 << n for n in range((group.size - 1).bit_length())):
                sent = np.array([least, greatest], dtype=np.int64)
                received = np.empty_like(sent)
                group.exchange(
                    [((group.rank + distance) % group.size, torch.from_numpy(sent))],
                    [((group.rank - distance) % group.size, torch.from_numpy(received))],
                )
                low, high = received.tolist()
                least = min(least, low)
                greatest = max(greatest, high)
        except GroupBroken as error:
            raise ReplicaBroken(str(error)) from None
        return least, greatest

    def from_first_shard(self, tensors: Sequence[torch.Tensor]) -> None:
        """Fill these CPU tensors with shard rank 0's. All shard ranks must call it."""
        self._shard_exchanges += 1
        group = self._shard_ranks
        try:
            if group.rank:
                group.exchange([], [(0, each) for each in tensors])
            else:
                group.exchange([(to, each) for to in range(1, group.size) for each in tensors], [])
        except GroupBroken as error:
            raise ReplicaBroken(str(error)) from None

    def owns(self, split_dims: set[str]) -> bool:
        """Whether this worker owns its part of a tensor that is split along `split_dims`.

        Of the workers that hold the same part, exactly one does. Norms and checkpoints count only
        that copy.
        """
        ranks = {"shard": self.shard_rank, "tensor": self.tensor_rank}
        return all(rank == 0 or name in split_dims for name, rank in ranks.items())

    def collectives(self) -> int:
        """How many collectives this worker has entered, for the failure detector.

        A worker that holds its siblings up has entered the fewest. Safe from any thread.
        """
        return _entered(self._backends) + self._shard_exchanges

    def tasks_collectives(self) -> int:
        """How many collectives across the shard ranks did not go through `run`."""
        return self._across_shards() - self._own_collectives

    def _across_shards(self) -> int:
        return _entered(self._backends[:2]) if self.shard > 1 else 0

    def abort(self) -> None:
        """Abort all of the replica's groups, from any thread."""
        self.siblings.abort()
        self._shard_ranks.abort()
        if self.device.type == "cuda":
            with self._aborting:  # two aborts at once would free a communicator twice
                remaining = [backend for backend in self._backends if backend not in self._aborted]
                self._aborted += remaining
                abort_together(
                    [partial(nccl.abort_backend, each, self.device) for each in remaining]
                )
        else:
            for backend in self._backends:
                close_connections(backend)
        self._waiter.abandon()

    def close(self) -> None:
        self.abort()
        self.siblings.close()
        self._shard_ranks.close()
        self._backends = []
        self._aborted = []
        self.device_mesh = None
        if self.size > 1:
            _forget_default_group()


def _entered(backends: list[Any]) -> int:
    if not backends:
        return 0
    with if_still_there("torch", "A hang on a mesh may cost the waiting workers too."):
        return sum(backend._get_sequence_number_for_group() for backend in backends)
    return 0


def _backend_of(group: Any, device: torch.device) -> Any:
    return group._get_backend(device)


def _warm_up(group: Any, device: torch.device) -> None:
    """Run each kind of collective that FSDP2 and tensor parallel use, so that its links exist."""
    for elements in _WARM_UP_ELEMENTS if group.size() > 1 else ():
        part = torch.zeros(elements, device=device)
        whole = part.repeat(group.size())
        all_gather(whole, part, group)
        dist.all_to_all_single(torch.empty_like(whole), whole, group=group)
        dist.all_reduce(part, group=group)


def _keep_own_seeds(device_mesh: Any, device: torch.device) -> None:
    """Stop DTensor from replacing this worker's random state.

    By default, the first random op on a DTensor broadcasts rank 0's state, from a guessed device.
    """
    with if_still_there("torch", "Dropout on tensor-parallel activations may give other bits."):
        from torch.distributed.tensor import _random

        tracker = _random.OffsetBasedRNGTracker(device_mesh, run_state_sync=False)
        tracker._device = device
        _random._rng_tracker = tracker


def _forget_default_group() -> None:
    """Reset torch's global state, so that this process can form another default group.

    If one of these private names has moved, this raises, and the worker is replaced.
    """
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    if dist.is_initialized():
        dist.distributed_c10d._abort_process_group()
    # A group that failed to form still counts, and the count is part of the next one's name.
    dist.distributed_c10d._world.group_count = 0
    # Meshes compare equal whatever their groups, so a cached result could name a dead one.
    _clear_sharding_prop_cache()
