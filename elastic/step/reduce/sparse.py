"""Gradients of sparse embeddings. They stay sparse, so their cost follows the rows in use."""

from collections.abc import Sequence

import torch
from torch import nn

from elastic.comm.gather import gather
from elastic.comm.group import Group
from elastic.step.loss_weight import Number, weighted
from elastic.step.reduce.buckets import sum_dtype
from elastic.step.reduce.tree import Subtree, push

Rows = tuple[torch.Tensor, torch.Tensor]
"""Distinct row numbers in order, and a value for each."""


def sparse_parameters(model: nn.Module, optimizers: Sequence[torch.optim.Optimizer]) -> set[int]:
    """The ids of sparse tables. A table that another layer shares gets a dense gradient."""
    sparse: set[int] = set()
    dense: set[int] = set()
    for module in model.modules():
        declared = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
        for parameter in module.parameters(recurse=False):
            (sparse if declared else dense).add(id(parameter))
    sparse -= dense
    for optimizer in optimizers:
        if isinstance(optimizer, torch.optim.SparseAdam):
            sparse |= {id(p) for group in optimizer.param_groups for p in group["params"]}
    return sparse


class SparseSum:
    """One parameter's gradient, summed along the same tree as the dense ones."""

    def __init__(self, bit: int, parameter: torch.Tensor) -> None:
        self.bit = bit
        self.parameter = parameter
        self.begin(0)

    def begin(self, leaves: int) -> None:
        self._leaves = leaves
        self.subtrees: list[Subtree] = []
        self.sums: list[Rows | None] = []

    def take(self, leaf: int, power: Number) -> bool:
        """Move the parameter's gradient into the sum. False if it has none."""
        gradient = self.parameter.grad
        self.parameter.grad = None
        rows = None
        if gradient is not None and float(power) > 0:
            gradient = (gradient if gradient.is_sparse else gradient.to_sparse(1)).coalesce()
            values = gradient.values().to(sum_dtype(self.parameter))
            rows = (gradient.indices()[0], weighted(values, power))
        self.add((leaf, leaf + 1), rows)
        return rows is not None

    def add(self, subtree: Subtree, rows: Rows | None) -> None:
        for _ in range(push(self.subtrees, subtree, self._leaves)):
            rows = _plus(self.sums.pop(), rows)
        self.sums.append(rows)

    @property
    def total(self) -> Rows | None:
        return self.sums[0]

    def gradient(self) -> torch.Tensor | None:
        if self.total is None:
            return None
        rows, values = self.total
        return torch.sparse_coo_tensor(
            rows[None],
            values.to(self.parameter.dtype),
            self.parameter.shape,
            is_coalesced=True,
            check_invariants=False,
        )


def reduce_sparse(group: Group, sums: Sequence[SparseSum], leaves: int) -> None:
    """Every replica gets every subtree and finishes the tree. Sizes vary, so this is a gather."""
    if not sums or group.size == 1:
        return
    own = [
        [
            (subtree, rows and tuple(part.cpu().numpy() for part in rows))
            for subtree, rows in zip(each.subtrees, each.sums, strict=True)
        ]
        for each in sums
    ]
    replicas = gather(group, own)
    for index, each in enumerate(sums):
        each.begin(leaves)
        found = dict(part for replica in replicas for part in replica[index])
        for subtree in sorted(found):
            parts = [torch.tensor(a, device=each.parameter.device) for a in found[subtree] or ()]
            each.add(subtree, (parts[0], parts[1]) if parts else None)


def _plus(left: Rows | None, right: Rows | None) -> Rows | None:
    if left is None or right is None:
        return left or right
    rows, places = torch.cat([left[0], right[0]]).unique(return_inverse=True)
    values = left[1].new_full((len(rows), *left[1].shape[1:]), -0.0)
    values[places[: len(left[0])]] = left[1]
    values[places[len(left[0]) :]] += right[1]
    return rows, values
