"""An NCCL group that can be aborted and rebuilt inside the living process."""

import contextlib
import os
import threading
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from elastic.comm.group import Group, GroupBroken, Messages
from elastic.comm.store import Meeting
from elastic.comm.waiter import Waiter, brief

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
            self._waiter.run(self._form)
        self.check()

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
        if not (sends or receives):
            return
        with self._calling() as backend:
            # As one batch: a lone send would wait for a receive that is queued behind it.
            backend._start_coalescing()
            try:
                for peer, tensor in receives:
                    backend.recv([_as_bytes(tensor)], peer, 0)
                for peer, tensor in sends:
                    backend.send([_as_bytes(tensor)], peer, 0)
            finally:
                work = backend._end_coalescing()
            work.wait()

    def allreduce(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            with self._calling() as backend:
                backend.allreduce(
                    [torch.view_as_real(tensor) if tensor.is_complex() else tensor]
                ).wait()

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

    @contextlib.contextmanager
    def _calling(self) -> Iterator[Any]:
        backend = self._backend
        self.check()
        try:
            yield backend
        except RuntimeError as error:
            if self.aborted or isinstance(error, dist.DistError):
                raise GroupBroken(brief(error)) from None
            raise


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """NCCL lacks some dtypes, and moving data needs none."""
    return tensor.reshape(-1).view(torch.uint8)
