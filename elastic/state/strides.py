"""How a tensor lies in memory. Kernels choose their order of sums by it, so it decides bits."""

from collections.abc import Sequence

import torch

_ALIGNMENT = 64
"""Bytes. Kernels treat addresses alike that agree modulo this."""


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for dim in reversed(range(len(shape) - 1)):
        strides[dim] = strides[dim + 1] * max(shape[dim + 1], 1)
    return tuple(strides)


def misalignment(tensor: torch.Tensor) -> int:
    """By how many elements a view starts past a boundary of its storage."""
    return int(tensor.storage_offset()) % (_ALIGNMENT // tensor.element_size())


def strided_copy(
    tensor: torch.Tensor, strides: Sequence[int], start: int = 0, device: torch.device | None = None
) -> torch.Tensor:
    """A copy with just these strides, which may leave gaps or repeat elements.

    It begins `start` elements into memory of its own.
    """
    dims = list(zip(tensor.shape, strides, strict=True))
    span = 1 + sum((length - 1) * stride for length, stride in dims) if tensor.numel() else 0
    memory = torch.empty(start + span, dtype=tensor.dtype, device=device or tensor.device)
    # `set_`, since a view would not do where a module resizes or detaches its buffer in place.
    copy = memory.set_(memory.untyped_storage(), start, tensor.shape, tuple(strides))
    distinct = tuple(slice(0, 1 if stride == 0 else length) for length, stride in dims)
    copy[distinct].copy_(tensor[distinct])
    return copy


def clone(tensor: torch.Tensor) -> torch.Tensor:
    """Unlike `Tensor.clone`, it also keeps the strides of a tensor with gaps."""
    copy = tensor.clone()
    return copy if copy.stride() == tensor.stride() else strided_copy(tensor, tensor.stride())
