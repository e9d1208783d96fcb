"""One view of plain tensors and DTensors: the local part, and where it lies in the whole."""

import sys
from typing import Any

import numpy as np
import torch
import xxhash


def is_sharded(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is a DTensor, without that module's slow import in runs with no mesh."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def whole(tensor: Any) -> Any:
    """A sharded tensor gathered, which its siblings must do too; any other as it is."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def local(tensor: Any) -> torch.Tensor:
    """The part of `tensor` that this worker holds, detached and sharing its memory."""
    tensor = tensor.detach()
    return tensor.to_local() if is_sharded(tensor) else tensor


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The elements in row-major order. For a contiguous tensor it is a view."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # Not `view(-1)`, which keeps the odd stride that a tensor of one element may have.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def host_bytes(tensor: torch.Tensor) -> memoryview:
    """`as_bytes` on the CPU. `Tensor.numpy` would forbid, for good, to resize the tensor."""
    return np.from_dlpack(as_bytes(tensor).cpu()).data


def digest_of(tensor: torch.Tensor) -> bytes:
    data = as_bytes(tensor)
    return xxhash.xxh3_128_digest(host_bytes(data if data.is_cpu else fold(data)))


def fold(data: torch.Tensor) -> torch.Tensor:
    """Shrink bytes 4096-fold, so that little leaves the device. Any single change still shows."""
    body = len(data) // 32768 * 32768
    rows = data[:body] if data.storage_offset() % 8 == 0 else data[:body].clone()
    return torch.cat([as_bytes(rows.view(torch.int64).view(-1, 4096).sum(dim=1)), data[body:]])


def splits(placement: Any) -> bool:
    # Not `is_shard()`, which is false for the strided shards of FSDP2 over tensor parallel.
    return not (placement.is_replicate() or placement.is_partial())


def split_dims(tensor: Any) -> set[str]:
    """The names of the mesh dims along which workers hold different elements."""
    if not is_sharded(tensor):
        return set()
    dims = zip(tensor.device_mesh.mesh_dim_names, tensor.placements, strict=True)
    return {name for name, placement in dims if splits(placement)}


def offset(tensor: Any) -> tuple[int, ...]:
    """The index, in the whole tensor, of the local part's first element."""
    if not is_sharded(tensor):
        return (0,) * tensor.dim()
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    _, start = compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh, tensor.placements
    )
    return tuple(start)


def region(tensor: torch.Tensor) -> tuple[slice, ...]:
    """The slices of the whole tensor that the local part covers."""
    corner = zip(offset(tensor), local(tensor).shape, strict=True)
    return tuple(slice(start, start + length) for start, length in corner)


def shard_like(part: torch.Tensor, like: Any) -> torch.Tensor:
    """Wrap `part` as the local part of a tensor sharded as `like` is, without communication."""
    if not is_sharded(like):
        return part
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    # Not `from_local`, which would move an offloaded part to the mesh's device.
    meta = TensorMeta(like.shape, like.stride(), part.dtype)
    spec = DTensorSpec(like.device_mesh, like.placements, tensor_meta=meta)
    return DTensor(part, spec, requires_grad=False)
