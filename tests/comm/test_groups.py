"""One contract for all backends."""

import os
import signal
import socket
import threading
from dataclasses import replace

import psutil
import pytest
import torch

from elastic.comm.gather import FRAME, gather
from elastic.comm.gloo import GlooGroup
from elastic.comm.group import GroupBroken
from elastic.comm.shared import SharedGroup
from elastic.comm.store import host_store
from tests.support.devices import nccl_group
from tests.support.ranks import on_ranks

on_gpu = [pytest.mark.gpu, pytest.mark.timeout(90)]
backends = pytest.mark.parametrize(
    "backend", ["gloo", "shared", "stub", pytest.param("nccl", marks=on_gpu)]
)


def make(backend, rendezvous, rank, size=2, connect=True):
    if backend == "gloo":
        group, device = GlooGroup(rendezvous, "group", rank, size), torch.device("cpu")
    elif backend == "shared":
        group, device = (
            SharedGroup(rendezvous, "group", rank, size, range(size)),
            torch.device("cpu"),
        )
    else:
        group, device = nccl_group(rendezvous, rank, size, stub=backend == "stub")
    if connect:
        group.connect()
    return group, device


@backends
def test_messages_arrive_in_order_in_any_dtype_and_allreduce_sums(backend):
    def work(rank, rendezvous):
        group, device = make(backend, rendezvous, rank)
        dtypes = (torch.float32, torch.int16, torch.bfloat16, torch.bool)
        out = [torch.full((3,), rank + i, device=device).to(d) for i, d in enumerate(dtypes)]
        into = [torch.empty_like(tensor) for tensor in out]
        group.link([1 - rank], [1 - rank])
        group.exchange([(1 - rank, t) for t in out], [(1 - rank, t) for t in into])
        total = torch.full((5,), rank + 1.0, device=device)
        group.allreduce(total)
        group.confirm()
        return [tensor[0].item() for tensor in into], total.tolist()

    assert on_ranks(2, work) == [([1, 2, 3, True], [3] * 5), ([0, 1, 2, True], [3] * 5)]


@backends
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_an_abort_frees_a_transfer_that_is_half_way_and_a_new_group_works(backend, fate):
    def work(rank, rendezvous):
        group, device = make(backend, rendezvous, rank)
        out, into = torch.ones(8 << 20, device=device), torch.ones(8 << 20, device=device)
        group.exchange([(1 - rank, out)], [(1 - rank, into)])
        group.confirm()
        strike = group.abort if rank == 0 else lambda: os.kill(os.getpid(), fate)
        threading.Timer(0.3 if rank == 0 else 0.05, strike).start()
        with pytest.raises(GroupBroken):
            while True:
                group.exchange([(1 - rank, out)], [(1 - rank, into)])
                group.confirm()
        group.close()
        with pytest.raises(GroupBroken):
            group.confirm()
        alone, _ = make(backend, replace(rendezvous, prefix="next"), 0, size=1)
        alone.allreduce(out)
        alone.confirm()
        return out[0].item()

    assert on_ranks(2, work, absent=[1]) == [1.0]


@backends
def test_an_abort_ends_the_wait_for_a_peer_that_never_comes(backend):
    def work(rank, rendezvous):
        group, _ = make(backend, rendezvous, rank, connect=False)
        threading.Timer(0.1, group.abort).start()
        with pytest.raises(GroupBroken, match="aborted"):
            group.connect()
        return group.aborted

    assert on_ranks(1, work) == [True]


@backends
def test_groups_are_rebuilt_in_living_processes(backend):
    def work(rank, rendezvous):
        sums, earlier = [], None
        for generation in range(5):
            group, device = make(backend, replace(rendezvous, prefix=str(generation)), rank)
            if earlier:
                earlier.close()
            group.allreduce(total := torch.tensor([float(generation)], device=device))
            group.confirm()
            sums.append(total.item())
            earlier = group
        return sums

    assert on_ranks(2, work) == [[0, 2, 4, 6, 8]] * 2


def test_gather_takes_values_of_any_size_in_logarithmic_depth():
    def work(rank, rendezvous):
        group, _ = make("gloo", rendezvous, rank, size=5)
        exchange, rounds = group.exchange, []
        group.exchange = lambda out, into: (rounds.extend(out), exchange(out, into))
        small, depth = gather(group, rank), len(rounds)
        return small, depth, [len(text) for text in gather(group, "x" * FRAME * rank)]

    assert on_ranks(5, work) == [([0, 1, 2, 3, 4], 3, [FRAME * r for r in range(5)])] * 5


def test_a_store_listens_on_its_address_alone():
    store = host_store("127.0.0.1")
    listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert [address.ip for address in listening if address.port == store.port] == ["127.0.0.1"]
    socket.create_connection(("127.0.0.1", store.port)).close()
