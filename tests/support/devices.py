"""Where the tests marked `gpu` run: on CUDA, or with TEST_DEVICE=cpu as a rehearsal."""

import os

import torch

from elastic.comm import nccl
from tests.support import stub_nccl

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
