"""How long each phase of some steps takes, by the clock of the device."""

import time
from collections import defaultdict
from itertools import pairwise
from typing import Any

import torch

from elastic.protocol.phases import PhaseTracker
from elastic.protocol.states import Phase


class PhaseTimer:
    """Only the training thread uses it.

    On a GPU the host runs ahead, and would charge backward to whichever phase next waits for the
    device. So there each change of phase is an event in the stream of kernels. A phase then lasts
    from the end of the earlier phases' kernels to that of its own, and the timer waits for none.
    """

    def __init__(self, phases: PhaseTracker, device: torch.device) -> None:
        self._phases = phases
        self._on_gpu = device.type == "cuda"
        self._steps: list[list[tuple[str, Any]]] = []
        self._in_step = False
        phases.listen(self._mark)

    def begin_step(self) -> None:
        self._steps.append([])
        self._in_step = True
        self._phases.enter("load")

    def end_step(self) -> None:
        self._mark(self._phases.read()[0])
        self._in_step = False

    def seconds(self) -> list[dict[str, float]]:
        """For each step, by phase. It waits for the device."""
        steps = []
        for marks in self._steps:
            totals: dict[str, float] = defaultdict(float)
            for (phase, began), (_, ended) in pairwise(marks):
                totals[phase] += self._between(began, ended)
            steps.append(dict(totals))
        return steps

    def _mark(self, phase: Phase) -> None:
        if not self._in_step:
            return
        now: Any = time.perf_counter()
        if self._on_gpu:
            now = torch.cuda.Event(enable_timing=True)
            now.record()
        self._steps[-1].append((phase, now))

    def _between(self, began: Any, ended: Any) -> float:
        if not self._on_gpu:
            return ended - began
        ended.synchronize()
        return began.elapsed_time(ended) / 1000
