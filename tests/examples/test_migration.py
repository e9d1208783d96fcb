"""The scripts run as their readers would run them, and before and after learn as much."""

import os
import re
import secrets
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import ray
import torch

from elastic.ray_backend.connect import embedded_ray
from elastic.util.environment import environment
from examples.digits import make_model

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def ray_address():
    """A cluster that other processes can join: they inherit its token."""
    with environment({"RAY_AUTH_TOKEN": secrets.token_hex(32)}), embedded_ray(4):
        yield ray.get_runtime_context().gcs_address


@pytest.fixture
def accuracy_of(ray_address, tmp_path):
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
        return float(re.search(r"^accuracy (\S+)", done.stdout, re.M)[1])

    return run


def test_the_moved_scripts_learn(accuracy_of, tmp_path):
    assert accuracy_of("ddp_after.py") > 0.85
    make_model().load_state_dict(torch.load(tmp_path / "model.pt"))
    assert accuracy_of("ray_train_after.py") > 0.85


@pytest.mark.slow
def test_from_ddp(accuracy_of, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1"
    before = accuracy_of("ddp_before.py", *torchrun.split(), f"--master-port={port}")
    (tmp_path / "model.pt").unlink()
    assert accuracy_of("ddp_after.py") == pytest.approx(before, abs=0.04)
    assert before > 0.85
    make_model().load_state_dict(torch.load(tmp_path / "model.pt"))


@pytest.mark.slow
def test_from_ray_train(accuracy_of):
    before = accuracy_of("ray_train_before.py")
    assert accuracy_of("ray_train_after.py") == pytest.approx(before, abs=0.04)
    assert before > 0.85
