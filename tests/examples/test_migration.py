"""The migration scripts learn, and as much after the move to a Task as before it."""

import os
import re
import runpy
import secrets
import subprocess
import sys
from pathlib import Path

import pytest
import ray
import torch

from elastic.ray_backend.connect import embedded_ray
from elastic.util.environment import environment
from examples.digits import make_model
from tests.support.local import LocalTrainer
from tests.support.ports import free_port

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def ray_address():
    """A cluster that other processes can join: they inherit its token."""
    with environment({"RAY_AUTH_TOKEN": secrets.token_hex(32)}), embedded_ray(4):
        yield ray.get_runtime_context().gcs_address


def printed_accuracy(output):
    return float(re.search(r"^accuracy (\S+)", output, re.M)[1])


@pytest.fixture
def accuracy_of(ray_address, tmp_path):
    """Runs a script as its reader would: in a process of its own, on Ray."""

    def run(script, *launcher):
        done = subprocess.run(
            [sys.executable, *launcher, EXAMPLES / script],
            cwd=tmp_path,
            env=os.environ | {"RAY_ADDRESS": ray_address},
            capture_output=True,
            text=True,
            timeout=250,
        )
        assert done.returncode == 0, done.stderr
        return printed_accuracy(done.stdout)

    return run


@pytest.mark.usefixtures("warm_libraries")
def test_the_moved_scripts_learn(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("elastic.ElasticTrainer", LocalTrainer)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    for script in ("ddp_after.py", "ray_train_after.py"):
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        assert printed_accuracy(capsys.readouterr().out) > 0.85
    make_model().load_state_dict(torch.load(tmp_path / "model.pt"))


@pytest.mark.slow
def test_from_ddp(accuracy_of, tmp_path):
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1"
    before = accuracy_of("ddp_before.py", *torchrun.split(), f"--master-port={free_port()}")
    (tmp_path / "model.pt").unlink()
    assert accuracy_of("ddp_after.py") == pytest.approx(before, abs=0.04)
    assert before > 0.85
    make_model().load_state_dict(torch.load(tmp_path / "model.pt"))


@pytest.mark.slow
def test_from_ray_train(accuracy_of):
    before = accuracy_of("ray_train_before.py")
    assert accuracy_of("ray_train_after.py") == pytest.approx(before, abs=0.04)
    assert before > 0.85
