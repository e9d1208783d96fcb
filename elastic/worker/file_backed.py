"""Loading a pretrained model that is about to be sharded, without holding it in memory.

Each parameter, as it is loaded, goes to a file in the node's cache and is mapped from there. The
model is then a real one for `model()` to adapt, and FSDP2 copies only this worker's part of it.
Files are named by their content, so a node's workers share them.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from functools import partial
from pathlib import Path

import torch
import xxhash
from filelock import lock_descriptor
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from elastic.comm.shards import host_bytes
from elastic.errors import TaskError
from elastic.tables.cache import cache_root
from elastic.util.environment import environment

_SMALLEST_BYTES = 1 << 16
_files: ContextVar[set[Path] | None] = ContextVar("file_backed", default=None)


@contextlib.contextmanager
def before_sharding() -> Iterator[None]:
    """A worker calls `model()` in this block. Afterwards the files last only while mapped."""
    files: set[Path] = set()
    token = _files.set(files)
    try:
        yield
    finally:
        _files.reset(token)
        for file in files:
            file.unlink(missing_ok=True)


@contextlib.contextmanager
def mapped_if_sharded() -> Iterator[None]:
    """For `model()` to put around `from_pretrained`. Without `mesh.shard` it does nothing."""
    if (files := _files.get()) is None:
        yield
        return
    mapped: set[int] = set()

    def move(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        is_large = parameter.nbytes >= _SMALLEST_BYTES
        if parameter.is_cpu and is_large and parameter.data_ptr() not in mapped:
            parameter.data = _mapped(parameter.data, files)
            mapped.add(parameter.data_ptr())

    # transformers' threads would otherwise read all weights ahead.
    in_turn = environment({"HF_DEACTIVATE_ASYNC_LOAD": "1"})
    with in_turn, register_module_parameter_registration_hook(move):  # type: ignore[arg-type]
        yield


def _mapped(tensor: torch.Tensor, files: set[Path]) -> torch.Tensor:
    data = host_bytes(tensor)
    digest = xxhash.xxh3_128_hexdigest(data)
    path = cache_root("weights") / digest
    files.add(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            lock_descriptor(file.fileno())
            file.seek(0)
            found = xxhash.xxh3_128()
            for block in iter(partial(file.read, 1 << 20), b""):
                found.update(block)
            if found.hexdigest() != digest:  # it is new, or its writer was killed
                file.truncate(0)
                file.write(data)
                file.flush()
            # By descriptor, since another worker may have removed the name. Writes stay private.
            name = f"/dev/fd/{file.fileno()}"
            flat = torch.from_file(name, shared=False, size=tensor.numel(), dtype=tensor.dtype)
    except OSError as error:
        raise TaskError(
            f"Cannot keep the model's weights in {path.parent} while it is sharded: "
            f"{error.strerror}. Set ELASTIC_CACHE_DIR to a local folder with room for the model."
        ) from None
    return flat.view(tensor.shape)
