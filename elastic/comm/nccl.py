"""An NCCL group that can be aborted and rebuilt inside the living process.

A kernel that waits for a silent peer ends only with an abort, so nothing may block the abort. Work
that piles up behind such a kernel fills the CUDA driver's queue, and then even a call that only
enqueues blocks. So few batches are in flight, every wait is a poll that an abort ends, and the
abort gives a call in progress only a moment to finish.
"""

import contextlib
import ctypes
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Collection
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from elastic.comm.group import Group, GroupBroken, Messages
from elastic.comm.store import Rendezvous
from elastic.comm.waiter import Waiter
from elastic.util.torch_versions import set_timeout

# With their defaults, torch's watchdog threads kill the survivors of a failure.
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
# Ranks on one GPU pose as separate hosts. They talk through sockets, and leave the GPU room.
SHARED_GPU_SETTINGS = {
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_RAS_ENABLE": "0",
    "NCCL_MAX_CTAS": "2",
}
IN_FLIGHT = 8
"""Batches that may be on the device at once."""
_POLL_S = 1e-4
_GRACE_S = 1.0
"""How long an abort waits for a call in progress, whose communicator it is about to free."""


class NcclFailed(GroupBroken):
    """NCCL reported an error of its own, on a group that was not aborted."""


def configure(connect_s: float, shares_gpu: bool = False, allreduces: bool = False) -> None:
    """Set the variables that torch and NCCL read once. Call it before the first group."""
    os.environ.update(SETTINGS)
    os.environ["TORCH_NCCL_NONBLOCKING_TIMEOUT"] = str(max(1, round(connect_s)))
    dist.set_debug_level(dist.DebugLevel.OFF)
    if shares_gpu:
        # NCCL refuses two ranks on one GPU, which it detects by host id and bus id.
        os.environ["NCCL_HOSTID"] = f"elastic-{secrets.token_hex(8)}"
        for name, value in SHARED_GPU_SETTINGS.items():
            os.environ.setdefault(name, value)
    if allreduces:
        # NCCL then connects its rings and trees at once, not in mid-step when a peer may be late.
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")


def options(timeout_s: float, blocking: bool) -> Any:
    chosen = dist.ProcessGroupNCCL.Options()
    chosen.config.blocking = int(blocking)
    chosen._timeout = timedelta(seconds=timeout_s)
    return chosen


def abort_backend(backend: Any, device: torch.device) -> None:
    torch.cuda.set_device(device)  # a new thread is on device 0, and NCCL would open a context
    # abort() raises the communicator's earlier error. Our watchdog notices a kernel left stuck.
    with contextlib.suppress(RuntimeError):
        backend.abort()


def last_error() -> str:
    """NCCL's last error message. For an asynchronous error, torch gives only a code."""
    try:
        read = ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD).ncclGetLastError
    except OSError:  # NCCL is linked into torch statically
        return "set NCCL_DEBUG=WARN to see its cause"
    read.restype = ctypes.c_char_p
    return str(read(None).decode(errors="replace")).strip()


class NcclGroup(Group):
    def __init__(self, rendezvous: Rendezvous, rank: int, size: int, device: torch.device) -> None:
        super().__init__(rank, size)
        self._rendezvous = rendezvous
        self._device = device
        self._waiter = Waiter()
        self._backend: Any = None
        self._in_flight: deque[torch.cuda.Event] = deque()
        self._calling = threading.Lock()
        self._aborting = threading.Lock()

    def connect(self) -> None:
        if self.size > 1:
            torch.cuda.empty_cache()  # NCCL allocates outside torch's cache
            self._on_side_thread(self._form)
        self.confirm()

    def _form(self) -> None:
        torch.cuda.set_device(self._device)
        rendezvous = self._rendezvous
        # The short timeout, because an abandoned half-formed group spins until its timeout.
        chosen = options(rendezvous.connect_s, blocking=False)
        backend: Any = dist.ProcessGroupNCCL(rendezvous.store("nccl"), self.rank, self.size, chosen)
        try:
            backend.eager_connect_single_device(self._device)
            # The call above may return before the communicator is ready. A collective does not,
            # and an empty one connects no links.
            backend.allreduce([torch.zeros(0, device=self._device)])
            set_timeout(backend, rendezvous.wait_s)
            with self._aborting:
                self.check()
                self._backend = backend
        except Exception:
            abort_backend(backend, self._device)
            raise

    def link(self, send_to: Collection[int], receive_from: Collection[int]) -> None:
        def probes(peers: Collection[int]) -> Messages:
            return [(peer, torch.zeros(1, device=self._device)) for peer in sorted(peers)]

        self.exchange(probes(send_to), probes(receive_from))
        self.confirm()

    def exchange(self, sends: Messages, receives: Messages) -> None:
        def post(backend: Any) -> Any:
            # As one batch: a lone send would wait for a receive that is queued behind it.
            backend._start_coalescing()
            for call, messages in ((backend.recv, receives), (backend.send, sends)):
                for peer, tensor in messages:
                    call([_as_bytes(tensor)], peer, 0)
                    self.check()  # an abort may have freed what the open batch refers to
            return backend._end_coalescing()

        if sends or receives:
            self._enqueue(post)

    def allreduce(self, tensor: torch.Tensor) -> None:
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        if self.size > 1:
            self._enqueue(lambda backend: backend.allreduce([real]))

    def _enqueue(self, post: Callable[[Any], Any]) -> None:
        stream = torch.cuda.current_stream(self._device)

        def run() -> None:
            with torch.cuda.stream(stream), self._calling:
                backend = self._backend
                self.check()
                post(backend).wait()  # orders the streams, and does not block the CPU
                self._in_flight.append(stream.record_event())

        if len(self._in_flight) >= IN_FLIGHT:
            self._poll(self._in_flight.popleft().query)
        self._on_side_thread(run)

    def _on_side_thread(self, call: Callable[[], None]) -> None:
        """Run `call` on the waiter's thread, which an abort can leave behind.

        An abort may not end the call, and leaves that thread's batch open.
        """
        try:
            self._waiter.run(call)
        except GroupBroken as error:
            self.check()
            raise NcclFailed(str(error)) from None

    def confirm(self) -> None:
        stream = torch.cuda.current_stream(self._device)
        if self.size == 1:
            stream.synchronize()
        self._poll(stream.query)
        self._in_flight.clear()

    def _poll(self, has_finished: Callable[[], bool]) -> None:
        while True:
            # An abort lets the stream run on over garbage. The flag is set before the abort, so
            # it must be read after the stream has been seen to finish.
            finished = has_finished()
            backend = self._backend
            failed = backend is not None and backend.get_error().name != "SUCCESS"
            self.check()
            if failed:
                raise NcclFailed(f"NCCL reported an error: {last_error()}")
            if finished:
                return
            time.sleep(_POLL_S)

    def abort(self) -> None:
        super().abort()
        self._waiter.abandon()
        with self._aborting:  # a second abort waits here until the kernels have ended
            backend, self._backend = self._backend, None
            if backend is not None:
                if self._calling.acquire(timeout=_GRACE_S):
                    self._calling.release()  # later calls fail on `aborted`
                abort_backend(backend, self._device)

    def close(self) -> None:
        super().close()
        torch.cuda.synchronize(self._device)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A byte view for sending: NCCL lacks some dtypes, and a copy needs none."""
    return tensor.reshape(-1).view(torch.uint8)
