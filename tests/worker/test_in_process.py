"""`as_a_worker` gives the caller a worker's settings, and leaves none of them behind."""

import contextlib
import os
import random
import warnings

import numpy as np
import pytest
import torch
import torch._dynamo  # it sets a variable for good, so not in the middle of a test

from elastic.config import load_config
from elastic.util.seeds import seed_all
from elastic.worker.in_process import as_a_worker
from elastic.worker.kernels import STRICT_OPERATORS
from elastic.worker.torch_settings import read_settings, write_settings

CONFIG = load_config(
    {
        "train": {"steps": 1, "global_batch_size": 4, "micro_batch_size": 4},
        "scaling": {"cpus_per_worker": 3, "use_gpu": False},
    }
)


def process_state():
    return {
        **read_settings(),
        "threads": torch.get_num_threads(),
        "modes": (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")),
        "variables": {k: v for k, v in os.environ.items() if k != "PYTEST_CURRENT_TEST"},
        "directory": os.getcwd(),
        "warnings": warnings.showwarning,
        "generators": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()),
        "random": random.getstate(),
        "attention": "BackendSelect" in torch._C._dispatch_dump(f"aten::{STRICT_OPERATORS[-1]}"),
    }


def gradient():
    seed_all(0, "model")
    layer = torch.nn.Linear(64, 64)
    layer(torch.randn(64, 64)).square().mean().backward()
    return layer.weight.grad


@contextlib.contextmanager
def having_called(change):
    before = read_settings()
    change()
    try:
        yield
    finally:
        write_settings(before)


CALLERS = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "device block": lambda: torch.device("meta"),
    "device": lambda: having_called(lambda: torch.set_default_device("meta")),
    "dtype": lambda: having_called(lambda: torch.set_default_dtype(torch.float64)),
    "denormals": lambda: having_called(lambda: torch.set_flush_denormal(True)),
    "matmul": lambda: having_called(lambda: torch.set_float32_matmul_precision("medium")),
    "fp32_precision": lambda: having_called(
        lambda: setattr(torch.backends, "fp32_precision", "tf32")
    ),
}


@pytest.mark.parametrize("caller", CALLERS)
def test_the_callers_modes_do_not_reach_the_block_and_come_back(caller):
    with as_a_worker(CONFIG):
        expected = gradient()
        settings = read_settings()
    with CALLERS[caller]():
        before = process_state()
        with as_a_worker(CONFIG) as device:
            assert read_settings() == settings
            got = gradient()
        assert process_state() == before
    assert device.type == "cpu"
    assert got.dtype == torch.float32
    assert torch.equal(got, expected)


def test_what_a_task_changes_is_undone_after_an_error_and_blocks_nest(tmp_path):
    before = process_state()
    with pytest.raises(KeyError), as_a_worker(CONFIG):
        with as_a_worker(CONFIG):
            pass
        assert torch.get_num_threads() == 3
        assert torch.are_deterministic_algorithms_enabled()
        assert process_state()["attention"]
        assert "CUBLAS_WORKSPACE_CONFIG" in os.environ
        os.environ["SET_BY_THE_TASK"] = "1"
        os.chdir(tmp_path)
        torch.set_default_dtype(torch.float64)
        torch.set_float32_matmul_precision("high")
        torch.set_grad_enabled(False)
        raise KeyError
    assert process_state() == before
