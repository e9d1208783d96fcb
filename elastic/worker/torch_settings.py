"""torch's process-wide settings that can change a result, and their values in a new process."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]
    default: Any


def _attribute(path: str, default: Any) -> _Setting:
    owner, _, name = path.rpartition(".")
    return _Setting(
        partial(attrgetter(path), torch), partial(setattr, attrgetter(owner)(torch), name), default
    )


def _attention_kernel(name: str) -> _Setting:
    cuda = torch.backends.cuda
    return _Setting(getattr(cuda, f"{name}_sdp_enabled"), getattr(cuda, f"enable_{name}_sdp"), True)


def _flushes_denormals() -> bool:
    """torch has no getter for it."""
    return (torch.tensor(1e-30, dtype=torch.float32, device="cpu") * 1e-10).item() == 0


_ATTRIBUTES = {
    "backends.cudnn.allow_tf32": True,
    "backends.fp32_precision": "none",
    "backends.cuda.matmul.fp32_precision": "none",
    "backends.cudnn.conv.fp32_precision": "tf32",
    "backends.cudnn.rnn.fp32_precision": "tf32",
    "backends.mkldnn.matmul.fp32_precision": "none",
    "backends.mkldnn.conv.fp32_precision": "none",
    "backends.mkldnn.rnn.fp32_precision": "none",
    "backends.cuda.matmul.allow_bf16_reduced_precision_reduction": True,
    "backends.cuda.matmul.allow_fp16_reduced_precision_reduction": True,
    "backends.cuda.matmul.allow_fp16_accumulation": False,
    "backends.cudnn.enabled": True,
    "backends.cudnn.benchmark": False,
    "backends.cudnn.deterministic": False,
    "backends.mkldnn.enabled": True,
    "backends.mkldnn.deterministic": False,
    "utils.deterministic.fill_uninitialized_memory": True,
}
# A setting that also writes others comes before them.
_SETTINGS = {
    "default dtype": _Setting(torch.get_default_dtype, torch.set_default_dtype, torch.float32),
    "default device": _Setting(
        lambda: str(torch.get_default_device()),
        lambda name: torch.set_default_device(None if name == "cpu" else name),
        "cpu",
    ),
    "deterministic algorithms": _Setting(
        torch.get_deterministic_debug_mode,
        # Unlike set_deterministic_debug_mode, this also tells the compiler.
        lambda mode: torch.use_deterministic_algorithms(mode > 0, warn_only=mode == 1),
        0,
    ),
    "flush_denormal": _Setting(_flushes_denormals, torch.set_flush_denormal, False),
    "float32 matmul precision": _Setting(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"
    ),
    **{path: _attribute(path, default) for path, default in _ATTRIBUTES.items()},
    **{
        f"{name} attention": _attention_kernel(name)
        for name in ("flash", "mem_efficient", "math", "cudnn")
    },
}
DEFAULTS = {name: setting.default for name, setting in _SETTINGS.items()}


def read_settings() -> dict[str, Any]:
    return {name: _read(setting) for name, setting in _SETTINGS.items()}


def write_settings(values: Mapping[str, Any]) -> None:
    for name, setting in _SETTINGS.items():
        if values[name] not in (None, _read(setting)):
            setting.write(values[name])


@contextmanager
def unchanged_settings() -> Iterator[None]:
    """After the block these settings, the thread count and the gradient mode are as before."""
    settings = read_settings()
    threads = torch.get_num_threads()
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        write_settings(settings)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


def _read(setting: _Setting) -> Any:
    try:
        return setting.read()
    except RuntimeError:  # the older getters for TF32 raise once `fp32_precision` is in use
        return None
