"""Where the tests marked `gpu` run: on CUDA, or with TEST_DEVICE=cpu as a rehearsal."""

import os

import torch

from elastic.comm import nccl
from elastic.comm.generation import GenerationGroups
from elastic.comm.store import Rendezvous
from elastic.state import transfer
from tests.support import stub_nccl
from tests.support.faults import mailbox, wrap_groups

CUDA = os.environ.get("TEST_DEVICE", "cuda") != "cpu"


def shares_gpu(workers):
    return torch.cuda.device_count() < workers


def nccl_group(rendezvous, rank, size, stub=False):
    """An unconnected `NcclGroup` and its device. Call it in a rank's own process."""
    if stub or not CUDA:
        stub_nccl.install(stub_nccl.OverGloo)
        device = torch.device("cpu")
    else:
        nccl.configure(30, shares_gpu(size))
        torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    return nccl.NcclGroup(rendezvous, rank, size, device), device


def as_on_a_gpu(make_group):
    """In `Task.setup`: gradients and state travel on `make_group(rendezvous, rank, size)`, and
    only the votes on the control group."""

    def with_data_group(groups):
        host = mailbox().assignment.plan.members[0]
        prefix = f"data-{groups.generation}"
        rendezvous = Rendezvous(host.address, host.port, prefix, connect_s=120, wait_s=1200)
        data = make_group(rendezvous, groups.rank, groups.size)
        return GenerationGroups(
            groups.generation, groups.control, data, groups.siblings, groups.nodes
        )

    spec = transfer._spec
    transfer._spec = lambda tensor: (*spec(tensor)[:2], False)  # no tensor is on the CPU
    wrap_groups(with_data_group)
