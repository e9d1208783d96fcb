"""From a Task and a config to a `Launch`: all that is checked before a coordinator starts."""

import os
import time
from dataclasses import replace
from functools import partial

from elastic.config import Config
from elastic.coordinator.compatibility import Compatibility
from elastic.coordinator.launch import Launch
from elastic.driver import preflight
from elastic.driver.host import Host, Link
from elastic.driver.task_section import with_task_section
from elastic.events import Event, Kind
from elastic.protocol.driver import Driver
from elastic.protocol.worker import EvaluationSpec, ProfileSpec, WorkerSpec
from elastic.report.html import write_report
from elastic.rundir import checkpoints
from elastic.rundir.lease import State
from elastic.rundir.pinning import pin_init_from
from elastic.rundir.preparation import Preparation
from elastic.rundir.storage import Folder, unsupported_store
from elastic.task import Task
from elastic.util.credentials import without_credentials
from elastic.util.hash_seed import VARIABLE, wanted_hash_seed


class Launching:
    """Making one takes the run's folder. Then call `prepare` and `launch`, or `give_up`."""

    def __init__(
        self,
        task: Task,
        config: Config,
        location: str,
        evaluation: EvaluationSpec | None = None,
        profile: ProfileSpec | None = None,
    ) -> None:
        self.hash_seed: int | None = None
        """The one that the checkpoint or the user asks for, known before the cluster starts."""
        self.is_handed_over = False
        self._config = config
        self._location = location
        self._evaluation = evaluation
        self._profile = profile
        self._folder = Folder.at(location)
        self._recorded = with_task_section(config, task)
        self._compatibility = Compatibility(task, config)
        self._preparation = Preparation(self._folder, self._recorded)
        self.fit_id = self._preparation.claim.fit

    def prepare(self) -> None:
        preparation = self._preparation
        config = self._config
        resumed = preparation.resume_point()
        if resumed:
            self._compatibility.resume_from(resumed[1], str(self._folder))
            newest = self._folder / "checkpoints" / str(resumed[0])
            lacks_some = preparation.read(lambda: checkpoints.left_out(newest))
            if not (lacks_some or config.checkpoint.exclude):
                # The checkpoint has every weight, so the first ones may have been deleted since.
                config = replace(config, run=replace(config.run, init_from=None))
        if source := config.run.init_from:
            config = preparation.read(partial(pin_init_from, config), Folder.at(source))
        self._config = preflight.with_one_worker(config) if config.run.local else config
        self._generation = preparation.open()
        manifest = resumed[1] if resumed else None
        if self._evaluation:
            manifest = self._evaluation.manifest
            self._compatibility.evaluate(manifest)
        self.hash_seed = wanted_hash_seed(manifest.get("hash_seed") if manifest else None)

    def launch(self, host: Host, task: bytes, driver: Driver) -> tuple[Launch, Link]:
        config = self._config
        keeper = self._preparation.keeper
        self._compatibility.hash_seed = host.hash_seed
        spec = WorkerSpec(
            task=task,
            config=config,
            rules=replace(
                preflight.rules(config),
                only_evaluates=bool(self._evaluation or self._profile),
                profiles=bool(self._profile),
            ),
            folder=self._location,
            fit_id=self.fit_id,
            use_gpu=host.use_gpu,
            wait_for_callbacks=driver.has_callbacks or config.run.detached,
            directory=os.getcwd(),
            import_path=preflight.import_path(),
            environment=host.environment | {VARIABLE: str(host.hash_seed or 0)},
            resumes=bool(keeper.newest or self._evaluation),
            log_levels=preflight.log_levels(),
            evaluation=self._evaluation,
            profile=self._profile,
        )
        launch = Launch(
            spec=spec,
            recorded=self._recorded,
            compatibility=self._compatibility,
            driver=driver,
            resumed=keeper.newest,
            damaged=frozenset(keeper.damaged),
            last_generation=self._generation,
            events=self._first_events(),
        )
        self._preparation.hand_over(launch.claim(0, host.embedded))
        self.is_handed_over = True
        return launch, host.launch(launch)

    def give_up(self, state: State, event: Event, limit_s: float) -> None:
        self._preparation.give_up(state, [event], limit_s, write_report)

    def _first_events(self) -> list[Event]:
        preparation = self._preparation
        newest = preparation.keeper.newest
        step = newest.step if newest else 0
        said: list[tuple[Kind, str]] = []
        if (origin := preparation.files.fork.origin) and origin.draft:
            said.append(("fork", origin.describe()))
        if self._evaluation:
            said.append(("start", f"Evaluating {self._evaluation.origin}"))
        elif newest:
            said.append(("resume", f"Resuming {self._folder} from step {step}"))
        else:
            said.append(("start", f"Starting {self._folder}"))
        warnings = [*preparation.warnings(), unsupported_store(self._folder)]
        said += [("warning", warning) for warning in warnings if warning]
        return [Event(kind, step, time.time(), without_credentials(text)) for kind, text in said]
