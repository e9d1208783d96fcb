import io
import os
from dataclasses import replace

import pytest

from elastic import ElasticError, Event
from elastic.protocol.records import as_evaluation
from elastic.report.progress import ProgressDisplay
from elastic.status import RunStatus, WorkerInfo

WORKERS = tuple(
    WorkerInfo(id, state, "node", "127.0.0.1", 100 + id, 0.5)
    for id, state in enumerate(["training", "training", "starting"])
)
TRAINING = RunStatus("training", "", 20, 100, 1.25, 640.0, 1, 3, 0.0, 1.0, WORKERS)


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Trainer:
    now = TRAINING

    def status(self):
        if self.now is None:
            raise ElasticError("no fit is live")
        return self.now


@pytest.fixture(autouse=True)
def terminal_settings(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")


def display_on(stream):
    display = ProgressDisplay(stream, interval_s=3600)
    display.trainer = Trainer()
    return display


def record(step, **more):
    return {"step": step, "loss": 1.25, "workers": 2, "time": 2.0 * step, **more}


def test_a_log_gets_few_plain_lines_and_always_the_last_step():
    with display_on(stream := io.StringIO()) as display:
        for step in range(1, 101):
            display.on_step(record(step, eval_loss=2.5 if step in (40, 100) else None))
            if step == 50:
                display.on_event(Event("death", 50, 0.0, "worker 1 died"))
    assert stream.getvalue().splitlines() == [
        "step 1/100  loss 1.2500  640 samples/s  2 workers",
        "step 40/100  loss 1.2500  640 samples/s  2 workers  2 min 00 s left  eval_loss 2.5",
        "step 50  worker 1 died",
        "step 100/100  loss 1.2500  640 samples/s  2 workers  eval_loss 2.5",
    ]


def test_the_bar_follows_the_status_without_any_step():
    display = display_on(stream := Terminal())

    def shown(status):
        display.trainer.now, before = status, stream.tell()
        display._live.refresh()
        return stream.getvalue()[before:]

    display.trainer.now = None
    with display:
        assert "starting" in shown(None)
        assert "step 20/100  loss 1.2500  640 samples/s  2 workers" in shown(TRAINING)
        waiting = replace(TRAINING, state="waiting", waiting_for="[b]2 GPUs\x1b[2J")
        assert "waiting: [b]2 GPUs\\x1b[2J" in shown(waiting)
    assert stream.getvalue().rindex("\x1b[?25h") > stream.getvalue().rindex("\x1b[?25l")


@pytest.mark.parametrize("kind", [io.StringIO, Terminal])
def test_users_text_stays_text(kind):
    with display_on(stream := kind()) as display:
        display.on_event(Event("warning", 1, 0.0, "[/red] :smile: \x1b]0;title\x07\rover\x9b"))
        display.on_step(record(1, **{"eval_loss": 1.0, "eval_\x1b[2J": 2.0}))
    assert "[/red] :smile: \\x1b]0;title\\x07\\rover\\x9b" in stream.getvalue()
    assert "eval_\\x1b[2J 2" in stream.getvalue()


@pytest.mark.parametrize("kind", [io.StringIO, Terminal])
def test_an_evaluation_shows_each_sets_loss_and_the_start_of_its_text(kind):
    scores = {"eval_a_loss": 1.0, "eval_a_say": "\x1b[2J\n\x00" + "b" * 999, "eval_\x9b_loss": 2.0}
    with display_on(stream := kind()) as display:
        display.on_step(record(1))
        display.on_step(record(2, **as_evaluation(scores)))
        line = rf'eval_a_loss 1  eval_\x9b_loss 2  eval_a_say "\x1b[2J\n\x00{"b" * 34}"...'
        assert line in stream.getvalue()


def test_a_closed_pipe_does_not_end_the_run():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb", buffering=0) as pipe:
        stream = io.TextIOWrapper(pipe, encoding="ascii", write_through=True)
        with display_on(stream) as display:
            display.on_event(Event("warning", 1, 0.0, "é"))
        with pytest.raises(BrokenPipeError):
            pipe.write(b"the pipe was closed all along")
