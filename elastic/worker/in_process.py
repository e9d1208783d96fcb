"""Lending the caller's own process a worker's settings, and taking them back."""

import contextlib
import importlib
import os
import sys
import threading
import warnings
from collections.abc import Iterator

import torch

from elastic.config import Config
from elastic.errors import ConfigError
from elastic.util.collector import collector_paused
from elastic.util.seeds import unchanged_generators
from elastic.worker.kernels import DeterministicKernels
from elastic.worker.process import set_kernel_variables, thread_count, wants_deterministic_kernels
from elastic.worker.torch_settings import DEFAULTS, unchanged_settings, write_settings

_ONE_THREAD = threading.RLock()


@contextlib.contextmanager
def as_a_worker(config: Config) -> Iterator[torch.device]:
    """Within the block, this thread computes a worker's bits. Yields the device to use.

    Afterwards torch's settings, the global generators, the variables and the working directory are
    as before, whatever a Task has done to them. Blocks may nest. The hash seed stays the caller's.
    """
    if "torch._dynamo" not in sys.modules:  # making any optimizer imports it
        with collector_paused():
            importlib.import_module("torch._dynamo")
    if not _ONE_THREAD.acquire(blocking=False):
        raise ConfigError(
            "Another thread of this process is in a local run, a replay or a check, and the two "
            "would draw from the same generators. Use processes, or run one after the other."
        )
    with contextlib.ExitStack() as stack:
        stack.callback(_ONE_THREAD.release)
        stack.callback(_restore_variables, dict(os.environ))
        stack.callback(os.chdir, os.getcwd())
        if os.environ.get("PYTHONBREAKPOINT", "").startswith("ray."):
            del os.environ["PYTHONBREAKPOINT"]  # an earlier ray.init() sends it to Ray's debugger
        set_kernel_variables(config)
        device = _device(config)
        stack.enter_context(unchanged_generators())
        if device.type == "cuda" or torch.cuda.is_initialized():
            stack.enter_context(torch.random.fork_rng([torch.cuda.current_device()]))
        stack.enter_context(unchanged_settings())
        torch.set_num_threads(thread_count(config))
        write_settings(DEFAULTS)
        if torch.get_default_device().type != "cpu":  # the caller is in a `with torch.device(...)`
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in ("cpu", "cuda"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        stack.enter_context(warnings.catch_warnings())
        if wants_deterministic_kernels(config):
            stack.callback(DeterministicKernels().close)
        yield device


def _device(config: Config) -> torch.device:
    if config.scaling.use_gpu and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _restore_variables(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before.items() - os.environ.items())
