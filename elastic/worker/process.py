"""Preparing a worker's process: its environment, device, allocator and kernels."""

import ctypes
import gc
import importlib
import os
import platform
import sys
from typing import TYPE_CHECKING

from elastic.config import Config
from elastic.errors import ClusterError
from elastic.protocol.worker import WorkerSpec

if TYPE_CHECKING:
    import torch

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_BLOCK = 1 << 20
_WARM_FACTOR = 8
_WARM_MOST = 128 << 20


def enter_users_world(spec: WorkerSpec) -> None:
    """Give the Task the variables, modules and relative paths that it would have in the driver."""
    for name, value in spec.environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    sys.path += [path for path in spec.import_path if path not in sys.path and os.path.exists(path)]
    if os.path.isdir(spec.directory):
        os.chdir(spec.directory)
    # torch reads this as it loads. It would log a stack trace for each connection that drops.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")
    set_kernel_variables(spec.config)


def set_kernel_variables(config: Config) -> None:
    if wants_deterministic_kernels(config):
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        os.environ.setdefault("FLASH_ATTENTION_DETERMINISTIC", "1")  # transformers reads it


def import_torch() -> None:
    """Import with the collector off: it would spend a quarter of the time on lasting objects."""
    gc.disable()
    try:
        importlib.import_module("torch._dynamo")  # making any optimizer imports it
        gc.freeze()
    finally:
        gc.enable()


def wants_deterministic_kernels(config: Config) -> bool:
    chosen = config.train.deterministic_kernels
    return config.train.deterministic if chosen is None else chosen


def thread_count(config: Config) -> int:
    return max(1, int(config.scaling.cpus_per_worker))


def tune_allocator(sharded: bool) -> None:
    """Stop glibc from returning a step's activations, which the next step would fault in again.

    On a mesh, large blocks are still returned: gathered parameters would fragment the heap.
    """
    tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, (1 if sharded else 32) << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)


def warm_heap(weight_bytes: int) -> object:
    """Fault in memory for the optimizer's state and the first pass, while nobody waits for it.

    Keep what it returns: without that last block, glibc gives a thread's empty heap back.
    """
    count = min(_WARM_FACTOR * weight_bytes, _WARM_MOST) // _BLOCK
    return [b"\1" * _BLOCK for _ in range(count)][-1:]


def prepare_torch(config: Config, gpu: int | None) -> "torch.device":
    import torch

    torch.set_num_threads(thread_count(config))
    if gpu is None:
        tune_allocator(config.mesh.shard > 1)
        return torch.device("cpu")
    if not torch.cuda.is_available():
        build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        raise ClusterError(
            f"Ray gave a worker on {platform.node()} a GPU, but torch {torch.__version__} (built "
            f"{build}) cannot use one there. Install a torch that fits the node's driver, or set "
            "scaling.use_gpu to false."
        )
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)


def hardware(device: "torch.device") -> str:
    """Names the chip and the libraries. Workers that differ in them may round differently."""
    import torch

    chip = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    if device.type == "cuda":
        chip = (
            f"{torch.cuda.get_device_name(device)}, cuDNN {torch.backends.cudnn.version()}, {chip}"
        )
    return f"{chip}, torch {torch.__version__}"
