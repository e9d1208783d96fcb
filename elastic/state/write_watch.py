"""Telling whether a tensor may have been written, without reading it.

A version counter misses writes through `.data`, through numpy and by BatchNorm's kernels. So the
tensor's memory is marked as copy-on-write, with nobody to share it. The first request for a
writable pointer then lifts the mark, and neither copies nor moves anything. Only a write through
a pointer that was taken before the mark goes unseen.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from elastic.errors import TaskError
from elastic.util.private_names import if_still_there


class WriteWatch:
    """Watches a detached tensor, from now on."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._version = _mark(tensor)
        self._storage = None if self._version is None else tensor.untyped_storage()
        self._view = _view(tensor)

    def is_untouched(self, tensor: torch.Tensor) -> bool:
        """Whether `tensor` is the watched one, and nothing has asked to write to it."""
        if _view(tensor) != self._view:
            with explaining_broken_marks():
                tensor.data_ptr()  # fails here, and not in some later write, if it has been grown
            return False
        return (
            self._version is not None
            and tensor.untyped_storage() is self._storage
            and _is_marked(tensor, self._version)
        )


@contextmanager
def explaining_broken_marks() -> Iterator[None]:
    """Raises a `TaskError` for an error from one of the few operations that a mark breaks."""
    try:
        yield
    except RuntimeError as error:
        if "c10/core/impl/COW.cpp" not in str(error):
            raise
        raise TaskError(
            "A large buffer that earlier steps had not changed was grown in place, or given to a "
            "custom operator that asks for its address on several threads. Such a buffer is "
            "watched for writes, and torch can do neither while it is. Call the buffer's "
            "data_ptr() first, which ends the watch, or assign a new tensor to it."
        ) from error


def _view(tensor: torch.Tensor) -> tuple[object, ...]:
    return type(tensor), tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def _mark(tensor: torch.Tensor) -> int | None:
    """Returns the tensor's version, or None if it cannot be watched."""
    if type(tensor) is not torch.Tensor or tensor.is_inference():
        return None
    if not tensor.untyped_storage().resizable():  # a numpy array shares its memory
        return None
    with if_still_there("torch", "Large buffers are copied in every step."):
        try:
            torch._lazy_clone(tensor)
        except RuntimeError:  # not torch's own memory, such as a mapped file
            return None
        return tensor._version if _is_marked(tensor, tensor._version) else None
    return None


def _is_marked(tensor: torch.Tensor, version: int) -> bool:
    is_cow = torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]
    return is_cow and tensor._version == version
