import json
import subprocess
import sys
import time

import pytest

from elastic.cli import main
from elastic.config import ControlConfig
from elastic.control.server import serve
from elastic.rundir.history import History
from elastic.rundir.lease import LAPSE_S, Lease
from elastic.rundir.storage import Folder
from tests.support.ports import free_port


@pytest.fixture
def elastic(capsys, run):
    def call(command, *more):
        code = main([command, str(run), *more])
        return code, "".join(capsys.readouterr())

    return call


def test_status_of_a_live_run(live, elastic):
    code, text = elastic("status")
    assert code == 0
    assert text.splitlines() == [
        f"{live}: training",
        "step 120 of 500, loss 2.25, 1,234.5 samples/s",
        "2 of 3 workers, generation 3, stalled 0.4 s, goodput 97%",
        "WORKER  STATE     NODE      ADDRESS   PID  SHARE",
        "0       training  12345678  10.0.0.1  71   62%",
        "2       training  bbbbbbbb  10.0.0.2  72   38%",
        "3       pending   -         -         -    0%",
    ]


def test_status_says_what_is_awaited(live, controls, elastic):
    controls.change(state="waiting", waiting_for="2 more workers with 1 GPU")
    assert "2 more workers with 1 GPU" in elastic("status")[1]


def test_json_stays_valid_when_the_loss_is_not_a_number(live, controls, elastic):
    controls.change(loss=float("nan"))
    status = json.loads(elastic("status", "--json")[1])
    assert (status["live"], status["step"], status["loss"]) == (True, 120, None)
    assert status["workers"][1]["share"] == 0.375


def test_watch_ends_with_the_run(live, lease, elastic, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: lease.release("finished"))
    lines = elastic("status", "--watch", "--json")[1].splitlines()
    assert [json.loads(line)["state"] for line in lines] == ["training", "finished"]


def test_scale_drain_and_checkpoint(live, controls, elastic):
    assert elastic("scale", "2") == (0, "The run now aims at 2 workers.\n")
    leaving = "Leaving at the next step boundary: worker 0, worker 2.\n"
    assert elastic("drain", "2") == elastic("drain", "12345678") == (0, leaving)
    assert elastic("checkpoint") == (0, "/runs/a/checkpoints/120\n")
    assert controls.calls == [("scale", 2), ("drain", 2), ("drain", "12345678")]


@pytest.mark.parametrize(("ending", "code"), [("stopped", 0), ("failed", 1)])
def test_stop_waits_for_the_end(live, lease, elastic, monkeypatch, ending, code):
    monkeypatch.setattr(time, "sleep", lambda _: lease.release(ending))
    given, text = elastic("stop")
    assert given == code
    assert text.startswith(f"{live}: {ending}")


def test_stop_does_not_wait_for_ever(live, elastic):
    code, text = elastic("stop", "--timeout", "0.3")
    assert code == 1
    assert "has not ended" in text
    assert elastic("stop", "--no-wait")[0] == 0


@pytest.mark.parametrize("state", ["finished", "stopped", "failed"])
def test_an_ended_run_is_read_from_its_folder(run, elastic, state):
    history = History(run)
    history.add([{"step": 1, "loss": 3.0}, {"step": 2, "loss": 2.5}])
    history.flush()
    Lease(run).release(state, "the disk is full" if state == "failed" else "")
    code, text = elastic("status")
    assert code == 0
    assert text.startswith(f"{run}: {state}\nstep 2, loss 2.5, ended ")
    assert ("the disk is full" in text) == (state == "failed")
    code, text = elastic("scale", "2")
    assert code == 1
    assert f"it has {state}" in text


def test_a_killed_driver_is_a_crash_at_once(run, elastic, controls, tmp_path):
    script = """
import os, sys
from elastic.config import ControlConfig
from elastic.control.server import serve
from elastic.rundir.lease import Lease
from elastic.rundir.storage import Folder
run = Folder.at(sys.argv[1])
lease = Lease(run)
with serve(None, run, ControlConfig(port=int(sys.argv[2]))):
    os.kill(os.getpid(), 9)
"""
    port = free_port()
    subprocess.run([sys.executable, "-c", script, str(run), str(port)], timeout=60)
    assert run.exists("control.json")
    assert json.loads(elastic("status", "--json")[1])["state"] == "crashed"

    with serve(controls, Folder.at(tmp_path / "next"), ControlConfig(port=port)):
        assert elastic("status")[1].startswith(f"{run}: crashed\n")
        # Without a lock to tell of the crash, it seems to run until its heartbeat lapses.
        info = json.loads(run.read("run.json")) | {"heartbeat": time.time() + 600}
        run.write("run.json", json.dumps(info).encode())
        run.delete(".lock")
        assert "Another run" in elastic("status")[1]


@pytest.mark.parametrize(("age", "state"), [(-600, "running"), (LAPSE_S + 1, "crashed")])
def test_a_run_on_another_machine_is_judged_by_its_heartbeat(run, elastic, age, state):
    info = {"format": 1, "host": "head", "state": "running", "heartbeat": time.time() - age}
    run.write("run.json", json.dumps(info).encode())
    assert elastic("status")[1].startswith(f"{run}: {state}\n")


def test_a_folder_without_a_run(elastic):
    code, text = elastic("status")
    assert code == 2
    assert "holds no run" in text


def test_help_and_control_import_nothing_heavy():
    script = """
import sys
import elastic.commands.control, elastic.commands.submit
assert not {"grpc", "pyarrow", "omegaconf"} & set(sys.modules)
import elastic.control.server, elastic.control.view
assert not {"torch", "ray"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0
