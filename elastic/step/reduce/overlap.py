"""A side thread that reduces buckets, in the order given, while backward still runs."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial

import torch


class OverlapThread:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        # A new thread is on device 0, and would open a context on another worker's GPU.
        bind = partial(torch.cuda.set_device, device) if self._stream else None
        self._thread = ThreadPoolExecutor(1, "elastic-reduce", bind)
        self._jobs: list[Future[None]] = []

    def submit(self, job: Callable[[], None]) -> None:
        """Run the job after the earlier ones, and after the caller's work on the device so far."""
        ready = torch.cuda.current_stream(self._device).record_event() if self._stream else None
        previous = self._jobs[-1] if self._jobs else None
        self._jobs.append(self._thread.submit(self._run, job, ready, previous))

    def _run(
        self,
        job: Callable[[], None],
        ready: torch.cuda.Event | None,
        previous: Future[None] | None,
    ) -> None:
        if previous:
            previous.result()  # after a failure, a later bucket would meet the wrong messages
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            if ready:
                ready.wait()
            job()

    def finish(self) -> None:
        """Order the caller's later work behind the jobs. Raises the first one's failure."""
        if self._jobs:
            self._jobs[-1].result()
            self.discard()

    def discard(self) -> None:
        """Wait for the jobs to end, however they do."""
        wait(self._jobs)
        self._jobs = []
        if self._stream:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def close(self) -> None:
        self._thread.shutdown()
