"""Digests of a state that are taken on a thread of their own, while the worker goes on."""

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait

import torch

from elastic.state.snapshot import Snapshot, digest


class BackgroundDigest:
    """Starts at once. The snapshot's tensors must stay as they are until `result` or `cancel`.

    `then` is given the digest, on that thread.
    """

    def __init__(
        self, snapshot: Snapshot, device: torch.device, then: Callable[[str], None] = lambda _: None
    ) -> None:
        self._is_cancelled = False
        self._result: Future[str] = Future()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(device))
        threading.Thread(
            target=self._run, args=(snapshot, then), name="elastic-digest", daemon=True
        ).start()

    def _run(self, snapshot: Snapshot, then: Callable[[str], None]) -> None:
        try:
            if self._stream:
                torch.cuda.set_device(self._stream.device)  # a new thread is on device 0
                torch.cuda.set_stream(self._stream)
            found = digest(snapshot, before_each=self._check)
            then(found)
        except BaseException as error:
            self._result.set_exception(error)
        else:
            self._result.set_result(found)

    def _check(self) -> None:
        if self._is_cancelled:
            raise CancelledError

    def result(self) -> str:
        return self._result.result()

    def cancel(self) -> None:
        """Once this returns, the thread reads no more tensors."""
        self._is_cancelled = True
        wait([self._result])
