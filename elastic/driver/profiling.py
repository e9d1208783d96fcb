"""One `profile()`: a launch of a few steps, in a folder that is thrown away."""

import json
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NoReturn

from elastic.config import Config
from elastic.driver import preflight
from elastic.driver.launching import Launching
from elastic.driver.session import OpenHost
from elastic.driver.throw_away_session import Stopped, ThrowAwaySession
from elastic.errors import ClusterError, ConfigError, ElasticError
from elastic.protocol.profile import WorkerProfile
from elastic.protocol.worker import ProfileSpec
from elastic.report.profile import Profile
from elastic.report.trace import write_trace
from elastic.rundir import throw_away
from elastic.task import Task
from elastic.util.credentials import without_credentials
from elastic.util.printable import printable
from elastic.util.writable import require_writable

_ADVICE = "Choose another file for the trace."
_NEEDS_ALL = "A profile needs all of scaling.max_workers. Lower that to profile on fewer."


def check_request(config: Config, output: str, steps: int, warmup: int) -> None:
    """The workers check the steps again, once they know the data's length."""
    for name, value, least in [("steps", steps, 1), ("warmup", warmup, 0)]:
        if not isinstance(value, int) or value < least:
            raise ConfigError(f"The profile's {name} is {value!r}. Give a count from {least} up.")
    if (length := config.train.steps) and length < warmup + steps:
        raise ConfigError(
            f"train.steps is {length}, and the profile needs {warmup} to warm up and {steps} to "
            "record. Lower its warmup or steps, or raise train.steps."
        )
    if "://" in output or not output.lower().endswith((".json", ".json.gz")):
        raise ConfigError(
            f"Cannot write a trace to {printable(without_credentials(output))}. Give a local file "
            "whose name ends in .json or .json.gz."
        )
    require_writable(output, _ADVICE)


class ProfileSession(ThrowAwaySession):
    def __init__(self, config: Config, output: str, steps: int, warmup: int) -> None:
        check_request(config, output, steps, warmup)
        # A run may start with fewer workers, but these steps would be over before the rest came.
        scaling = replace(config.scaling, min_workers=config.max_workers, spares=0, policy="max")
        faults = replace(config.faults, verify_every_steps=None)
        super().__init__(replace(config, scaling=scaling, faults=faults), "profile")
        self._output = output
        self._spec = ProfileSpec(warmup=warmup, steps=steps)

    def profile(self, task: Task, open_host: OpenHost) -> Profile:
        try:
            workers, traces = self._in_own_folder(partial(self._record_steps, task, open_host))
        except ClusterError as error:
            if "scaling.min_workers" in str(error):
                error.add_note(_NEEDS_ALL)
            raise
        try:
            write_trace(self._output, workers, traces)
        except OSError as error:
            reason = f"Cannot write {printable(self._output)}: {error.strerror}. {_ADVICE}"
            raise ElasticError(reason) from None
        return Profile(workers, self._output)

    def _record_steps(
        self, task: Task, open_host: OpenHost
    ) -> tuple[list[WorkerProfile], list[bytes]]:
        """Also returns each worker's gzipped trace."""
        pickled = preflight.pickled(task, self._config.run.local)
        self._call(self.folder.parent, partial(throw_away.create, self.folder))

        def start(stack: ExitStack) -> None:
            launching = Launching(task, self._config, self._location, profile=self._spec)
            self._launch(stack, launching, task, pickled, open_host)

        if (index := self._run(start).scores) is None:
            raise Stopped(self._kind)
        entries = json.loads(self._call(self.folder, partial(self._read, index)))
        workers = [WorkerProfile(**entry) for entry in entries]
        reads = [partial(self.folder.read, each.trace) for each in workers]
        return workers, [self._call(self.folder, read) for read in reads]

    def _save(self, timeout_s: float | None) -> NoReturn:
        raise ConfigError("A profile's steps are thrown away, so it has no checkpoint to write.")
