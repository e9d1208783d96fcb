"""An NCCL group that can be aborted and rebuilt inside the living process."""

import os
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from elastic.comm.group import Group, GroupBroken, Messages
from elastic.comm.store import Meeting
from elastic.comm.waiter import Waiter

# Left as they are, torch's watchdog threads kill the survivors of a failure.
SETTINGS = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100",
    "TORCH_DISTRIBUTED_DEBUG": "OFF",
}


def configure(connect_s: float) -> None:
    """Call before the first group: torch reads these once."""
    os.environ.update(SETTINGS)
    # An abort has to wait for a non-blocking call that is still in progress.
    os.environ["TORCH_NCCL_NONBLOCKING_TIMEOUT"] = str(max(1, round(connect_s)))
    dist.set_debug_level(dist.DebugLevel.OFF)


def options(timeout_s: float) -> Any:
    chosen = dist.ProcessGroupNCCL.Options()
    chosen.config.blocking = 0
    chosen._timeout = timedelta(seconds=timeout_s)
    return chosen


class NcclGroup(Group):
    def __init__(self, meeting: Meeting, rank: int, size: int, device: torch.device) -> None:
        super().__init__(rank, size)
        self._meeting = meeting
        self._device = device
        self._waiter = Waiter()
        self._backend: Any = None
        self._aborting = threading.Lock()

    def connect(self) -> None:
        if self.size > 1:
            torch.cuda.empty_cache()  # NCCL allocates outside torch's cache
            self._waiter.run(self._form)
            # Links are made at first use, under a short limit. Now nobody is late.
            peers = [peer for peer in range(self.size) if peer != self.rank]
            out, into = torch.zeros(2, len(peers), 1, device=self._device)
            self.exchange(list(zip(peers, out, strict=True)), list(zip(peers, into, strict=True)))
            self.allreduce(out)
        self.confirm()

    def _form(self) -> None:
        torch.cuda.set_device(self._device)
        meeting = self._meeting
        backend: Any = dist.ProcessGroupNCCL(
            meeting.store("nccl"), self.rank, self.size, options(meeting.wait_s)
        )
        try:
            backend.eager_connect_single_device(self._device)
            # The call above may return before the communicator is ready; a collective does not.
            backend.allreduce([torch.zeros(1, device=self._device)])
            with self._aborting:
                self.check()
                self._backend = backend
        except Exception:
            backend.abort()
            raise

    def exchange(self, sends: Messages, receives: Messages) -> None:
        def post(backend: Any) -> Any:
            # As one batch: a lone send would wait for a receive that is queued behind it.
            with self._aborting:  # an abort would free what the open batch refers to
                self.check()
                backend._start_coalescing()
                for peer, tensor in receives:
                    backend.recv([_as_bytes(tensor)], peer, 0)
                for peer, tensor in sends:
                    backend.send([_as_bytes(tensor)], peer, 0)
            return backend._end_coalescing()

        if sends or receives:
            self._enqueue(post)

    def allreduce(self, tensor: torch.Tensor) -> None:
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        if self.size > 1:
            self._enqueue(lambda backend: backend.allreduce([real]))

    def _enqueue(self, post: Callable[[Any], Any]) -> None:
        """On the side thread: an abort does not end torch's polling, and spoils that thread's
        count of open batches."""
        stream, backend = torch.cuda.current_stream(self._device), self._backend
        self.check()

        def run() -> None:
            with torch.cuda.stream(stream):
                post(backend).wait()

        self._waiter.run(run)

    def confirm(self) -> None:
        # `wait` only orders streams, and an abort lets the stream run on over garbage. The flag
        # is set before the abort, so it must be read after the stream has finished.
        torch.cuda.current_stream(self._device).synchronize()
        self.check()
        if self._backend is not None and self._backend.get_error().name != "SUCCESS":
            raise GroupBroken("NCCL reported an error")

    def abort(self) -> None:
        super().abort()
        self._waiter.abandon()
        with self._aborting:
            backend, self._backend = self._backend, None
            if backend is not None:
                backend.abort()

    def close(self) -> None:
        super().close()
        torch.cuda.synchronize(self._device)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """NCCL lacks some dtypes, and moving data needs none."""
    return tensor.reshape(-1).view(torch.uint8)
