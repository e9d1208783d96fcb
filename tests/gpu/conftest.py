"""The three parts of `make test-gpu`, and the report that each writes to TEST_REPORT."""

import os
import platform
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support.devices import CUDA, shares_gpu

BEGAN = time.monotonic()


@pytest.fixture(scope="session", autouse=True)
def _device():
    if CUDA and not (torch.cuda.is_available() and dist.is_nccl_available()):
        pytest.exit("torch finds no GPU with NCCL. `make test-gpu DEVICE=cpu` rehearses.", 1)


@pytest.fixture
def scaling():
    """`scaling(workers)`: a GPU for each where there are enough, and else a part of one."""
    return lambda workers: {
        "use_gpu": CUDA,
        "gpus_per_worker": 0.25 if shares_gpu(workers) else 1,
    }


@pytest.fixture
def fit(fit, scaling):
    """The usual `fit`, on the device."""

    def on_device(task, workers=1, script=None, **sections):
        most = workers if isinstance(workers, int) else workers[1]
        cluster = {"gpus": torch.cuda.device_count() if CUDA else 0, "capacity": most}
        return fit(task, workers, script, cluster, scaling=scaling(most), **sections)

    return on_device


@pytest.fixture
def text(tmp_path):
    from elastic.commands.demo_runs import write_text

    return write_text(tmp_path)


def pytest_terminal_summary(terminalreporter):
    if not (path := os.environ.get("TEST_REPORT")):
        return
    device = "the CPU, as a rehearsal: the figures mean nothing"
    if CUDA and torch.cuda.is_available():
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        device = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, NCCL {nccl}"
    lines = [
        f"Python {platform.python_version()}, torch {torch.__version__}, on {device}.",
        f"It took {time.monotonic() - BEGAN:.0f} s.\n",
    ]
    for outcome in ("failed", "error", "skipped", "passed"):
        for report in terminalreporter.stats.get(outcome, ()):
            name, seconds = report.nodeid.rpartition("::")[2], getattr(report, "duration", 0)
            lines.append(f"- {outcome}: `{name}` ({seconds:.0f} s)")
            lines += [
                f"  - {key}: {value}" for key, value in getattr(report, "user_properties", ())
            ]
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join(lines) + "\n")
    terminalreporter.write_line("\n".join([*lines, f"\nWritten to {path}"]))
