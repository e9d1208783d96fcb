"""One worker's part in one generation of `elastic profile`."""

import gzip
import hashlib
import json
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile, record_function

from elastic.comm.group import Group
from elastic.errors import ConfigError
from elastic.protocol.profile import STEP_BEGINS, STEP_ENDS, WorkerProfile
from elastic.protocol.worker import ScoresFile
from elastic.rundir.files import storage_errors, storage_limit_s
from elastic.rundir.storage import Folder
from elastic.step.vote import BoundaryRequest, Verdict
from elastic.util.serial import within
from elastic.worker.phase_timer import PhaseTimer
from elastic.worker.profiling import as_only_profiler
from elastic.worker.train_loop import TrainLoop


class ProfileLoop(TrainLoop):
    """Takes a run's own steps, but neither evaluates nor saves between them.

    Each generation warms up anew, so all recorded steps are those of the same workers.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        assert self._spec.profile
        self._wanted = self._spec.profile
        self._device = self._context.mesh.device
        activities = [ProfilerActivity.CPU]
        if self._device.type == "cuda":
            activities.append(ProfilerActivity.CUDA)
        self._profiler = profile(activities=activities)
        self._recording = ExitStack()
        self._timer: PhaseTimer | None = None
        self._began_after: int | None = None
        """The last step before this generation's."""

    def run(self, group_to_lender: Callable[[], Group]) -> None:
        source = self._context.source
        eval_sets = source.eval_sets
        source.eval_sets = {}  # so that no step awaits an evaluation
        try:
            with as_only_profiler(self._profiler), self._recording:
                super().run(group_to_lender)
        finally:
            source.eval_sets = eval_sets

    def _is_free(self, holds: bool) -> bool:
        return False  # a step beside a hand-over would come before the first boundary, uncounted

    def _step(self, *args: Any, **kwargs: Any) -> Verdict:
        if not self._timer:
            return super()._step(*args, **kwargs)
        step = self._state.step + 1
        _mark(f"{STEP_BEGINS}{step}")
        self._timer.begin_step()
        try:
            verdict = super()._step(*args, **kwargs)
        finally:
            self._timer.end_step()
        self._mailbox.phases.enter("check")  # else the search for hidden state passes for "update"
        _mark(f"{STEP_ENDS}{step}")
        return verdict

    def _cross_boundary(self, request: BoundaryRequest, owes_evaluation: bool) -> bool:
        self._mailbox.wait_until(lambda: True)  # a local run's worker ends here, if it is to
        self._pass_on_warnings()
        if self._began_after is None:
            self._began_after = self._state.step
        taken = self._state.step - self._began_after
        total = self._wanted.warmup + self._wanted.steps
        if taken == total:
            self._finish()
            return False
        if request.pause or not self._plan.train:
            self._settle()
            return False
        self._require_steps(self._began_after, total)
        if taken == self._wanted.warmup:
            self._start()
        elif taken < self._wanted.warmup:
            self._mailbox.update(scored=(taken, total))
        return True

    def _require_steps(self, after: int, count: int) -> None:
        source = self._context.source
        last = self._state.step if source.ends_after(self._state.step) else source.total_steps
        if last and last < after + count:
            raise ConfigError(
                f"The run ends after step {last}, and the profile needs steps {after + 1} to "
                f"{after + count}. Warm up or record fewer, or raise train.steps or train.epochs."
            )

    def _start(self) -> None:
        phases = self._mailbox.phases
        phases.enter("check")
        self._recording.enter_context(self._profiler)
        phases.enter("vote")
        self._groups.vote(None)  # a profiler may take seconds to start, which no step should show
        self._timer = PhaseTimer(phases, self._device)

    def _finish(self) -> None:
        """Every worker stores its trace. The first then lists them, which ends the launch."""
        assert self._timer
        mailbox = self._mailbox
        self._settle()
        mailbox.phases.enter("save")
        # An evicted worker may live on, and must not write over its successor's files.
        generation = self._plan.generation
        own = WorkerProfile(
            worker=mailbox.status.worker,
            address=mailbox.status.address,
            device=str(self._device),
            first_step=self._state.step - self._wanted.steps + 1,
            steps=self._timer.seconds(),
            trace=f"trace-{generation}-{mailbox.status.worker}.json.gz",
        )
        self._recording.close()
        self._write(own.trace, self._trace())
        mailbox.phases.enter("vote")
        entries = [asdict(each) for replica in self._groups.vote(own) for each in replica]
        if self._is_first:
            mailbox.phases.enter("save")
            name = f"profile-{generation}.json"
            data = json.dumps(entries).encode()
            self._write(name, data)
            mailbox.note(ScoresFile(name, hashlib.sha256(data).hexdigest()))

    def _trace(self) -> bytes:
        with tempfile.TemporaryDirectory(prefix="elastic-") as scratch:
            path = Path(scratch, "trace.json")
            self._profiler.export_chrome_trace(str(path))
            return gzip.compress(path.read_bytes(), compresslevel=1)

    def _write(self, name: str, data: bytes) -> None:
        folder = Folder.at(self._spec.folder)
        limit_s = storage_limit_s(self._spec.config)
        with storage_errors(folder):
            within(limit_s, lambda: folder.write(name, data), "faults.hang_timeout_s")


def _mark(name: str) -> None:
    """A range around the step would cross those of its first and last phases."""
    with record_function(name):
        pass
