"""The embedded Ray, seen from a user's script: what it binds and sends, and what it leaves."""

import ipaddress
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from elastic import ClusterError, ElasticTrainer
from tests.support.faults import until
from tests.support.tasks import Regression


@pytest.fixture
def script(tmp_path):
    shutil.copy(Path(__file__).with_name("driver.py"), tmp_path)
    # The user's own values differ from ours, yet would let no call go out either.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    users = {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "1",
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "false",
    }

    def run(*signals, under_uv=False):
        with open(tmp_path / "out", "w+") as out, open(tmp_path / "err", "w+") as err:
            command = [sys.executable, "driver.py", *signals]
            if under_uv:  # Ray knows it by its parent's command line
                (tmp_path / "run").write_text(f"{shlex.join(command)}\nexit $?\n")
                command = ["uv", "run", "driver.py"]
            code = subprocess.call(
                command,
                executable=shutil.which("bash") if under_uv else None,
                cwd=tmp_path,
                env=os.environ | users | {"PYTHONHASHSEED": "random"},
                stdout=out,
                stderr=err,
                timeout=280,
                start_new_session=True,  # it signals its own process group
            )
        lines = (tmp_path / "out").read_text().splitlines()
        return (
            code,
            [json.loads(x) for x in lines if x.startswith("{")],
            (tmp_path / "err").read_text(),
        )

    run.users = users
    return run


def assert_end(pids):
    def running(pid):
        try:
            return psutil.Process(pid).status() != "zombie"
        except psutil.NoSuchProcess:
            return False

    assert pids, "the driver listed no children"
    until(lambda: not any(map(running, pids)), "the driver's children to end")


def test_ctrl_c_twice_over_then_sigterm_save_and_leave_nothing(script, tmp_path):
    code, facts, errors = script("start", "SIGINT", "SIGTERM")
    assert code == 128 + signal.SIGTERM, errors
    at_start, first, in_training, second = facts
    assert (at_start["left"], in_training["left"]) == ([], [])
    assert first["first_step"] == 1 < second["first_step"]
    assert_end(second["pids"])
    assert len(list(tmp_path.glob("runs/run/checkpoints/*/manifest.json"))) == 2
    assert json.loads((tmp_path / "runs/run/run.json").read_text())["state"] == "stopped"

    assert first["own"] == script.users
    assert first["head"].pop("HOME") != str(tmp_path)
    assert first["head_skips_probes"]
    assert list(first["head"].values()) == ["0", "off", "0"]
    addresses = [ipaddress.ip_address(text.removeprefix("::ffff:")) for text in first["listening"]]
    assert addresses
    assert all(address.is_loopback for address in addresses), addresses


def test_a_driver_under_uv_uses_its_own_interpreter_and_a_kill_leaves_nothing(script):
    code, (facts,), _ = script("SIGKILL", under_uv=True)
    assert code == 128 + signal.SIGKILL
    assert facts["runtime_env"] == {}
    assert_end(facts["pids"])


def test_a_users_own_actors_module_is_named(script, tmp_path):
    (tmp_path / "actors.py").write_text("")
    code, _, errors = script("SIGINT")
    assert code == 1
    assert f"{tmp_path / 'actors.py'} hides the package 'actors'" in errors


def test_a_jobs_address_in_ray_address_is_explained(configure, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:1")
    with pytest.raises(ClusterError, match="Use `elastic submit`"):
        ElasticTrainer(Regression(), configure()).fit()
