"""safetensors files with tensors of every dtype.

A dtype that the format lacks is stored as another, with one more dimension: a complex number as
its two parts, and anything else as its bytes. The file's metadata names it under `dtypes`.
"""

import json
from collections.abc import Iterator, Mapping
from functools import cache

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save, save_file

from elastic.comm.shards import as_bytes
from elastic.util.file_modes import give_default_mode


def write_file(tensors: Mapping[str, torch.Tensor], path: str, metadata: dict[str, str]) -> None:
    """The tensors must be contiguous, and share no memory."""
    lacking = {key: tensor for key, tensor in tensors.items() if not _is_supported(tensor.dtype)}
    if lacking:
        dtypes = {key: str(tensor.dtype).removeprefix("torch.") for key, tensor in lacking.items()}
        metadata = metadata | {"dtypes": json.dumps(dtypes)}
    stored = {key: _disguised(tensor) for key, tensor in lacking.items()}
    save_file({**tensors, **stored}, path, {"format": "pt"} | metadata)
    give_default_mode(path)


def mapped_tensors(file: safe_open) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors of an open file, in their own dtypes. They are mapped, and not yet read."""
    dtypes = json.loads((file.metadata() or {}).get("dtypes", "{}"))
    for key in file.keys():  # noqa: SIM118
        tensor = file.get_tensor(key)
        if key in dtypes:
            # The copy is aligned for the wider dtype, as the place in the file need not be.
            data = as_bytes(tensor).clone()
            tensor = data.view(vars(torch)[dtypes[key]]).view(tensor.shape[:-1])
        yield key, tensor


def _disguised(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    return as_bytes(tensor).view(*tensor.shape, tensor.element_size())


@cache
def _is_supported(dtype: torch.dtype) -> bool:
    try:
        probe = torch.zeros(2 * dtype.itemsize, dtype=torch.uint8).view(dtype)
        loaded = load(save({"probe": probe}))["probe"]
    except (KeyError, ValueError, TypeError, RuntimeError, SafetensorError):
        return False
    return (loaded.dtype, loaded.shape) == (dtype, probe.shape)
