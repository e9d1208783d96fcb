"""`Loss.sums`, added along the tree of the gradients, so that the bits are the same anywhere."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch

from elastic.comm.shards import whole
from elastic.errors import TaskError
from elastic.step.reduce.tree import Subtree, push

Sums = dict[str, torch.Tensor]
SumsBySubtree = dict[Subtree, Sums]


def checked_sums(given: Mapping[str, Any]) -> Sums:
    """Copies, since a value may be a buffer that is about to be put back."""
    sums = {}
    for name, value in given.items():
        try:
            is_tensor = isinstance(value, torch.Tensor)
            tensor = whole(value.detach()) if is_tensor else torch.tensor(np.asarray(value))
        except (TypeError, ValueError, RuntimeError):
            raise TaskError(
                f"Loss.sums[{name!r}] is a {type(value).__name__}. Give a tensor or a number."
            ) from None
        # Narrow types would round, or wrap around, long before the step's end.
        inexact = tensor.is_floating_point() or tensor.is_complex()
        dtype = torch.promote_types(tensor.dtype, torch.float32) if inexact else torch.int64
        sums[name] = tensor.to_dense().to(dtype, copy=True, memory_format=torch.contiguous_format)
    return sums


class PartialSums:
    """The sums of the subtrees that a worker's leaves complete."""

    def __init__(self) -> None:
        self._subtrees: list[Subtree] = []
        self._sums: list[Sums] = []

    def __bool__(self) -> bool:
        return any(self._sums)

    def add(self, leaf: int, leaves: int, sums: Sums) -> None:
        """Give each subtree's leaves in order. One without sums may be left out."""
        for _ in range(push(self._subtrees, (leaf, leaf + 1), leaves)):
            sums = _plus(self._sums.pop(), sums)
        self._sums.append(sums)

    def by_subtree(self) -> SumsBySubtree:
        pairs = zip(self._subtrees, self._sums, strict=True)
        return {subtree: sums for subtree, sums in pairs if sums}


def total_sums(replicas: Sequence[Sequence[SumsBySubtree]]) -> Sums:
    """Of all workers, by replica and position. On a mesh, each position has a tree of its own."""
    trees = [{k: v for own in each for k, v in own.items()} for each in zip(*replicas, strict=True)]
    total = reduce(_plus, (_finished(sorted(tree.items())) for tree in trees))
    return {name: total[name] for name in sorted(total, key=str)}


def _finished(parts: list[tuple[Subtree, Sums]]) -> Sums:
    """The sum of these subtrees, in order. Those without sums may be missing."""
    if len(parts) < 2:
        return parts[0][1] if parts else {}
    # The highest bit in which the first and the last leaf differ parts their subtree's halves.
    half = 1 << (parts[0][0][0] ^ parts[-1][0][0]).bit_length() - 1
    left = [part for part in parts if not part[0][0] & half]
    return _plus(_finished(left), _finished(parts[len(left) :]))


def _plus(left: Sums, right: Sums) -> Sums:
    for name in left.keys() & right.keys():
        if left[name].shape != right[name].shape:
            raise TaskError(
                f"Loss.sums[{name!r}] has the shape {tuple(left[name].shape)} in one micro-batch, "
                f"and {tuple(right[name].shape)} in another. Sum it over the samples first, and "
                "give torch.bincount a minlength."
            )
    return left | right | {name: left[name] + right[name] for name in left if name in right}
