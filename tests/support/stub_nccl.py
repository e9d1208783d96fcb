"""Stand-ins for CUDA and torch's NCCL backend, on which the real `NcclGroup` runs on the CPU."""

import contextlib
from types import SimpleNamespace

import torch
import torch.distributed as dist

from elastic.comm.gloo import close_connections

DONE = SimpleNamespace(wait=lambda: None, query=lambda: True)


class IdleStream:
    def query(self):
        return True

    def synchronize(self):
        pass

    def record_event(self):
        return DONE


class Backend:
    """What all stubs share. Like the newer backend, it has `set_timeout` alone."""

    error = "SUCCESS"

    @staticmethod
    def Options():
        return SimpleNamespace(config=SimpleNamespace())

    def __init__(self, store, rank, size, options):
        self.batch = []

    def eager_connect_single_device(self, device):
        pass

    def set_timeout(self, timeout):
        pass

    def get_error(self):
        return SimpleNamespace(name=self.error)

    def allreduce(self, tensors):
        return DONE

    def _start_coalescing(self):
        self.batch = []

    def send(self, tensors, peer, tag):
        self.batch.append(("send", tensors, peer))

    def recv(self, tensors, peer, tag):
        self.batch.append(("recv", tensors, peer))

    def _end_coalescing(self):
        return DONE

    def abort(self):
        pass


class OverGloo(Backend):
    """Really moves the data. A batch blocks until it is through."""

    def __init__(self, store, rank, size, options):
        self.gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)

    def allreduce(self, tensors):
        return self.gloo.allreduce(tensors)

    def _end_coalescing(self):
        works = [getattr(self.gloo, call)(tensors, peer, 0) for call, tensors, peer in self.batch]
        for work in works:
            work.wait()
        return DONE

    def abort(self):
        close_connections(self.gloo)


def install(backend, stream=None, patch=setattr):
    """For the rest of this process, unless `patch` undoes it."""
    stream = stream or IdleStream()
    patch(dist, "ProcessGroupNCCL", backend)
    patch(torch.cuda, "current_stream", lambda device=None: stream)
    patch(torch.cuda, "stream", contextlib.nullcontext)
    for name in ("set_device", "synchronize", "empty_cache"):
        patch(torch.cuda, name, lambda device=None: None)
