"""Where each gradient lies in flat buffers. The layout follows from the model alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from elastic.comm.mesh import Mesh
from elastic.comm.shards import local, split_dims

ALIGN = 16
"""Gradients start at multiples of this many elements: alignment changes some kernels' results."""
ROW = 256
"""A bucket is a whole number of rows, over which its norm is taken."""
BUCKET_BYTES = {"cpu": 2 << 20, "cuda": 25 << 20}


@dataclass(frozen=True, eq=False)
class Slot:
    """One parameter's place in a bucket."""

    parameter: torch.Tensor
    bit: int
    """Stands for the parameter in a bit set, such as that of those with a gradient."""
    bucket: "Bucket"
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]

    def view(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.as_strided(self.shape, self.stride, flat.storage_offset() + self.offset)


@dataclass(eq=False)
class Bucket:
    """Gradients that share a flat buffer, and are reduced together."""

    dtype: torch.dtype
    counted: bool
    """False where a sibling holds the same elements and counts them in the norm."""
    slots: list[Slot] = field(default_factory=list)
    filled: int = 0

    @property
    def length(self) -> int:
        return max(ROW, -(-self.filled // ROW) * ROW)


def sum_dtype(parameter: torch.Tensor) -> torch.dtype:
    """At least float32: sums weighted by token counts would overflow half precision."""
    return torch.promote_types(parameter.dtype, torch.float32)


def lay_out(parameters: Sequence[tuple[int, torch.Tensor]], mesh: Mesh) -> list[Bucket]:
    """Buckets for (bit, parameter) pairs, last parameter first: backward mostly runs that way."""
    limit = BUCKET_BYTES["cpu" if mesh.device.type == "cpu" else "cuda"]
    buckets: list[Bucket] = []
    filling: dict[tuple[torch.dtype, bool], Bucket] = {}
    for bit, parameter in reversed(parameters):
        kind = (sum_dtype(parameter), mesh.owns(split_dims(parameter)))
        bucket = filling.setdefault(kind, Bucket(*kind))
        like = torch.empty_like(local(parameter), device="meta")
        bucket.slots.append(Slot(parameter, bit, bucket, bucket.filled, like.shape, like.stride()))
        bucket.filled += -(-like.numel() // ALIGN) * ALIGN
        if bucket.filled * bucket.dtype.itemsize >= limit:
            buckets.append(filling.pop(kind))
    return buckets + list(filling.values())
