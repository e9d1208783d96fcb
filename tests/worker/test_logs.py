"""What a run writes to Python's logging, and to torch's profiler."""

import json
import logging
import os
import re
import site

import pytest
import torch
import yaml

from elastic import Loss, TaskError
from tests.support.tasks import Regression

TRAIN = {"steps": 3, "global_batch_size": 4, "micro_batch_size": 2}


class Logging(Regression):
    """Its worker's stderr goes to the file `stderr`."""

    def setup(self, device):
        os.dup2(os.open(self.stderr, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        logging.getLogger("mine").info("setting up")

    def model(self):
        self.configure()
        return super().model()

    def configure(self):
        logging.info("building")

    def after_update(self, model):
        logging.info("step %d from s3://me:hunter2@bucket", self.progress.step)
        logging.getLogger("mine").debug("details")
        for name, level in [("quiet", logging.INFO), ("loud", logging.WARNING)]:
            library = logging.getLogger("library")
            if library.isEnabledFor(level):
                library.handle(
                    library.makeRecord("library", level, yaml.__file__, 1, name, (), None)
                )


@pytest.fixture
def stderr_of(fit, tmp_path):
    def stderr_of(kind):
        fit(kind(stderr=tmp_path / "stderr"), train=TRAIN)
        return (tmp_path / "stderr").read_text()

    return stderr_of


def test_a_tasks_info_shows_once_without_secrets_or_the_libraries_chatter(stderr_of):
    lines = [line.split(" ", 2)[2] for line in stderr_of(Logging).splitlines()]
    expected = ["INFO worker 0 mine: setting up", "INFO worker 0 root: building"]
    for step in (1, 2, 3):
        expected += [f"INFO worker 0 root: step {step} from s3://bucket"]
        expected += ["WARNING worker 0 library: loud"]
    assert lines == expected


def test_a_library_shows_once_its_own_level_is_set(stderr_of):
    class Curious(Logging):
        def configure(self):
            logging.getLogger("library").setLevel(logging.INFO)

    assert stderr_of(Curious).count("library: quiet") == 3


def test_a_task_that_configures_logging_keeps_its_own_way(stderr_of):
    class OwnWay(Logging):
        def configure(self):
            logging.basicConfig(level=logging.WARNING, format="own %(message)s")

    assert stderr_of(OwnWay).splitlines()[1:] == ["own loud"] * 3


def test_a_logger_with_a_handler_of_its_own_shows_once(stderr_of):
    class OwnHandler(Regression):
        def setup(self, device):
            Logging.setup(self, device)
            logging.getLogger("mine").addHandler(logging.StreamHandler())
            logging.getLogger("mine").info("handled")

    assert stderr_of(OwnHandler).splitlines()[1:] == ["handled"]


def test_a_library_stays_quiet_whatever_its_folders_are_named(stderr_of):
    class Elsewhere(Regression):
        def setup(self, device):
            Logging.setup(self, device)
            for package in ("tests", "library/elastic"):
                path = f"{site.getsitepackages()[0]}/{package}/module.py"
                logging.root.handle(
                    logging.LogRecord("x", logging.INFO, path, 1, package, (), None)
                )

    assert [line.split()[-1] for line in stderr_of(Elsewhere).splitlines()[1:]] == ["tests"]


def test_the_drivers_root_level_holds_on_the_workers(stderr_of, caplog):
    caplog.set_level(logging.ERROR)
    assert stderr_of(Logging) == ""


def test_each_change_of_phase_is_a_debug_line(stderr_of, caplog):
    caplog.set_level(logging.DEBUG, "elastic")
    text = stderr_of(Logging)
    changes = re.findall(r"DEBUG worker 0 elastic.worker: (\w+) -> (\w+), after step (\d)", text)
    second_step = [new for _, new, step in changes if step == "1"]
    assert second_step == ["load", "compute", "load", "compute", "reduce", "vote", "update"]
    assert [old for old, _, _ in changes] == ["boot", *(new for _, new, _ in changes[:-1])]
    assert "details" not in text


def test_the_driver_logs_every_event_on_one_line(fit, caplog):
    class Failing(Regression):
        def loss(self, model, batch):
            raise ValueError("\x1b[2J")

    caplog.set_level(logging.INFO, "elastic")
    result = fit(Regression(), train=TRAIN)
    assert [text.split()[0] for text in caplog.messages] == [event.kind for event in result.events]
    with pytest.raises(TaskError):
        fit(Failing())
    last = caplog.records[-1]
    assert (last.name, last.levelname) == ("elastic.driver", "ERROR")
    assert last.getMessage().isprintable()
    assert "ValueError" in last.getMessage()


def test_each_phase_is_a_range_in_a_profile(fit, tmp_path):
    class Profiled(Regression):
        """Its profiler stops and starts again at every step."""

        def setup(self, device):
            self.profiler = torch.profiler.profile()
            self.profiler.start()

        def after_update(self, model):
            self.profiler.stop()
            self.profiler.export_chrome_trace(str(tmp_path / f"{self.progress.step}.json"))
            self.setup(None)

    fit(Profiled(), train=TRAIN)
    events = json.loads((tmp_path / "2.json").read_text())["traceEvents"]
    spans = sorted((e["ts"], e["ts"] + e["dur"], e["name"]) for e in events if e["ph"] == "X")
    ranges = [span for span in spans if span[2].startswith("elastic.")]
    phases = ["load", "compute", "load", "compute", "reduce", "vote", "update"]
    assert [name for _, _, name in ranges] == [f"elastic.{phase}" for phase in phases]
    ((began, ended, _),) = (span for span in spans if span[2].startswith("Optimizer.step"))
    assert ranges[-1][0] <= began <= ended <= ranges[-1][1]
    assert not [e for e in events if e.get("args", {}).get("finished") is False]


def test_a_profiler_may_start_again_in_the_middle_of_any_phase(fit):
    class Restarting(Regression):
        def setup(self, device):
            self.profiler = torch.profiler.profile()
            self.profiler.start()

        def loss(self, model, batch):
            self.profiler.stop()
            ranges = [e for e in self.profiler.events() if e.name == "elastic.compute"]
            self.setup(None)
            return Loss(super().loss(model, batch), metrics={"ranges": len(ranges)})

    result = fit(Restarting(), train=TRAIN, faults={"max_failures": 0})
    assert result.history["ranges"].to_pylist() == [1, 1, 1]


def test_no_range_is_opened_without_a_profiler(fit):
    class Counting(Regression):
        def setup(self, device):
            self.opened = opened = []

            class Noted(torch.autograd.profiler.record_function):
                def __enter__(self):
                    opened.append(self.name)
                    return super().__enter__()

            torch.autograd.profiler.record_function = Noted

        def loss(self, model, batch):
            ours = sum(name.startswith("elastic.") for name in self.opened)
            return Loss(super().loss(model, batch), metrics={"ranges": ours})

    assert fit(Counting(), train=TRAIN).history["ranges"].to_pylist() == [0, 0, 0]
