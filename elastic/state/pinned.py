"""Pinned host memory, for fast copies to and from a GPU, in just the size asked for.

torch's own pinned allocator rounds each tensor up to a power of two, and pins as it allocates.
"""

import mmap
from collections.abc import Sequence

import torch

_ALIGN = 64


class _Mapping(mmap.mmap):
    """Anonymous memory that lives as long as any tensor in it, and is unpinned when freed."""

    pinned_at: int | None = None

    def __del__(self) -> None:
        if self.pinned_at is not None:
            torch.cuda.cudart().cudaHostUnregister(self.pinned_at)


class HostBlock:
    """CPU `tensors` with the shapes, strides and dtypes of the dense tensors `likes`.

    They share one block of memory, which can be pinned later.
    """

    def __init__(self, likes: Sequence[torch.Tensor]) -> None:
        sizes = [max(1, -(-like.nbytes // _ALIGN)) * _ALIGN for like in likes]
        self.nbytes = max(_ALIGN, sum(sizes))
        self._mapping = _Mapping(-1, self.nbytes, flags=mmap.MAP_PRIVATE)
        self.tensors: list[torch.Tensor] = []
        start = 0
        for like, size in zip(likes, sizes, strict=True):
            # Each tensor gets its own storage: safetensors refuses tensors that share one.
            flat = torch.frombuffer(self._mapping, dtype=torch.uint8, count=size, offset=start)
            storage = flat.untyped_storage()
            tensor = flat.new_empty(0, dtype=like.dtype)
            self.tensors.append(tensor.set_(storage, 0, like.shape, like.stride()))
            start += size

    def pin(self) -> None:
        """Pin the block. That takes seconds for gigabytes, and raises if the system refuses."""
        if self.tensors and self._mapping.pinned_at is None:
            address = self.tensors[0].untyped_storage().data_ptr()
            torch.cuda.check_error(
                int(torch.cuda.cudart().cudaHostRegister(address, self.nbytes, 0))
            )
            self._mapping.pinned_at = address
