"""Rehearses the Slurm script with stand-ins for its commands. No Slurm and no Ray take part."""

import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from elastic.config import load_config

CONF = Path(__file__).parents[2] / "conf"
SCRIPT = CONF / "cluster/slurm.sbatch"
# Each says on stdout what it is asked. They wait in short spells, so that a trap can run.
STUBS = {
    "srun": """
        for word; do
            [[ $word == --* ]] || break
            [[ $word != --nodelist=* ]] || export NODE=${word#*=}
            shift
        done
        exec "$@"
    """,
    "scontrol": """
        case "$*" in
            "show hostnames n[1-3]") printf 'n1\\nn2\\nn3\\n' ;;
            "show job 77") echo "JobId=77 JobState=$STATE Reason=None" ;;
            *) echo "scontrol $*" ;;
        esac
    """,
    "ray": """
        [[ $1 != status ]] || exec test -e "$HOME/head-is-up"
        [[ $HEAD != fails ]] || exit 1
        trap 'echo "ray ended on $NODE"; exit' TERM
        echo "ray on $NODE: $* [$RAY_AUTH_MODE $RAY_AUTH_TOKEN]"
        [[ $HEAD == hangs ]] || touch "$HOME/head-is-up"
        while :; do read -rt 0.02 <>"$HOME/never"; done
    """,
    "elastic": """
        trap 'echo "driver got TERM"' TERM
        echo "driver: $* [$RAY_ADDRESS] [$RAY_AUTH_MODE $RAY_AUTH_TOKEN]"
        until read -r code <"$HOME/exit-code"; do sleep; done
        echo "driver exits"
        exit "$code"
    """,
    "sleep": 'read -rt 0.02 <>"$HOME/never"',
}


class Job:
    def __init__(self, process, home):
        self.process = process
        self.lines = []
        self._home = home

    def await_lines(self, start, count=1):
        while len(found := [line for line in self.lines if line.startswith(start)]) < count:
            line = self.process.stdout.readline()
            assert line, self.lines
            self.lines.append(line.rstrip())
        return found

    def end(self, driver_code=None):
        """The script's exit code, once all that it started has ended."""
        if driver_code is not None:
            (self._home / "exit-code").write_text(f"{driver_code}\n")
        self.lines += self.process.stdout.read().splitlines()
        return self.process.wait()


@pytest.fixture
def sbatch(tmp_path):
    for name, body in STUBS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}")
        (tmp_path / name).chmod(0o755)
    os.mkfifo(tmp_path / "never")
    (tmp_path / "exit-code").touch()
    started = []

    def sbatch(nodes, state="RUNNING", head="starts"):
        variables = {
            "PATH": f"{tmp_path}:/usr/bin:/bin",
            "HOME": str(tmp_path),
            "STATE": state,
            "HEAD": head,
            "RAY_ADDRESS": "left-over",
            "SLURMD_NODENAME": "n1",
            "SLURM_CPUS_PER_TASK": "16",
            "SLURM_JOB_ID": "77",
            "SLURM_JOB_NAME": "gpt",
            "SLURM_JOB_NODELIST": "n[1-3]",
            "SLURM_JOB_NUM_NODES": str(nodes),
        }
        process = subprocess.Popen(
            ["bash", SCRIPT, "my run.yaml", "train.steps=5"],
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        started.append(process)
        return Job(process, tmp_path)

    yield sbatch
    for process in started:
        with process, contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def test_the_script_parses_and_slurm_would_read_its_options():
    subprocess.run(["bash", "-n", SCRIPT], check=True)
    text = SCRIPT.read_text()
    comments = re.match(r"(#.*\n)+", text)[0]  # sbatch stops reading at the first command
    options = re.findall(r"(?m)^#SBATCH (\S+)$", comments)
    assert len(options) == text.count("#SBATCH")
    assert {"--requeue", "--signal=B:TERM@120", "--open-mode=append"} <= set(options)


def test_a_name_among_the_overrides_beats_the_jobs():
    overrides = ["run.name=gpt", "task.path=text", "run.name=mine"]
    assert load_config(CONF / "gpu.yaml", overrides).run.name == "mine"


def test_at_the_time_limit_the_driver_saves_while_ray_is_up_and_the_job_is_requeued(sbatch):
    job = sbatch(3)
    [driver] = job.await_lines("driver:")
    [token] = re.findall(r"\[token [0-9a-f]{64}\]", driver)
    assert driver == f"driver: train my run.yaml run.name=gpt train.steps=5 [n1:6379] {token}"
    start = "start --block --num-cpus=16"
    assert sorted(job.await_lines("ray on", 3)) == [
        f"ray on n1: {start} --head --port=6379 --include-dashboard=false {token}",
        f"ray on n2: {start} --address=n1:6379 {token}",
        f"ray on n3: {start} --address=n1:6379 {token}",
    ]
    job.process.terminate()
    job.await_lines("driver got TERM")
    job.process.terminate()
    assert job.end(143) == 143
    assert job.lines[4:7] == ["driver got TERM", "driver exits", "scontrol requeue 77"]
    assert sorted(job.lines[7:]) == [f"ray ended on n{n}" for n in (1, 2, 3)]


@pytest.mark.parametrize(
    ("state", "signalled", "code", "requeued"),
    [
        pytest.param("RUNNING", True, 143, True, id="time limit"),
        pytest.param("RUNNING", False, 0, False, id="finished"),
        pytest.param("RUNNING", False, 1, False, id="failed"),
        pytest.param("RUNNING", True, 1, False, id="the last save failed"),
        pytest.param("COMPLETING", True, 143, False, id="scancel"),
    ],
)
def test_one_node_starts_no_ray_and_only_a_warning_requeues(
    sbatch, state, signalled, code, requeued
):
    job = sbatch(1, state)
    job.await_lines("driver:")
    if signalled:
        job.process.terminate()
        job.await_lines("driver got TERM")
    assert job.end(code) == code
    assert job.lines == [
        "driver: train my run.yaml run.name=gpt train.steps=5 [] [ ]",
        *["driver got TERM"] * signalled,
        "driver exits",
        *["scontrol requeue 77"] * requeued,
    ]


def test_a_warning_while_ray_starts_requeues_without_a_driver(sbatch):
    job = sbatch(3, head="hangs")
    job.await_lines("ray on n1")
    job.process.terminate()
    assert job.end() == 143
    assert job.lines[1:] == ["scontrol requeue 77", "ray ended on n1"]


def test_a_head_that_fails_ends_the_job(sbatch):
    job = sbatch(3, head="fails")
    assert job.end() == 1
    assert job.lines == ["Ray's head did not start on n1. Its own messages are above."]
