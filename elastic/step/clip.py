"""Norms that count each element once, and clipping by them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.linalg import vector_norm

from elastic.comm.shards import is_sharded, local, splits
from elastic.step.reduce.buckets import ROW

_EPSILON = 1e-6  # as in torch's clip_grad_norm_


def chunk_norm(chunk: torch.Tensor, order: float) -> torch.Tensor:
    """The norm in float64, by way of rows: a float32 sum of millions of elements loses digits."""
    if chunk.numel() == 0:
        return torch.zeros((), dtype=torch.float64, device=chunk.device)
    if _has_rows(chunk):
        chunk = vector_norm(chunk.view(-1, ROW), order, dim=1)
    return vector_norm(chunk.abs().double(), order)


def chunk_norms(chunks: Sequence[torch.Tensor], order: float) -> list[torch.Tensor]:
    """`chunk_norm` of each, to the bit, in two launches for a chunk instead of four."""
    rows = {
        index: vector_norm(chunk.view(-1, ROW), order, dim=1)
        for index, chunk in enumerate(chunks)
        if chunk.numel() and _has_rows(chunk)
    }
    # Each in memory of its own: the order of a sum can depend on its alignment.
    wide = {index: torch.empty_like(each, dtype=torch.float64) for index, each in rows.items()}
    if rows:
        torch._foreach_copy_(list(wide.values()), list(rows.values()))
    return [
        vector_norm(wide[index], order) if index in wide else chunk_norm(chunk, order)
        for index, chunk in enumerate(chunks)
    ]


def _has_rows(chunk: torch.Tensor) -> bool:
    return chunk.numel() % ROW == 0 and chunk.is_contiguous() and chunk.element_size() >= 4


def read_norm(norm: torch.Tensor, chunk: torch.Tensor, order: float) -> float:
    """`norm` as a float that is finite exactly if all of the chunk is."""
    value = norm.item()
    if math.isinf(value):  # perhaps just the powers overflowed
        largest = chunk.abs().max().item()
        if math.isfinite(largest):
            return largest * chunk_norm(chunk / largest, order).item()
    return value


def total_norm(parts: Sequence[float], order: float) -> float:
    """The norm over chunks with these norms, in whatever order they come."""
    if any(map(math.isnan, parts)):
        return math.nan
    largest = max(parts, default=0.0)
    if math.isinf(order) or largest in (0.0, math.inf):
        return largest
    return largest * math.fsum((part / largest) ** order for part in parts) ** (1 / order)


def clip_factor(norm: float, max_norm: float | None) -> float:
    return 1.0 if max_norm is None else min(1.0, max_norm / (norm + _EPSILON))


def scale_and_clamp(chunks: list[torch.Tensor], factor: float, limit: float | None) -> None:
    if not chunks:
        return
    torch._foreach_mul_(chunks, factor)
    if limit is not None:
        torch._foreach_clamp_min_(chunks, -limit)
        torch._foreach_clamp_max_(chunks, limit)


@torch.no_grad()
def clip_grad_norm_(
    parameters: torch.Tensor | Iterable[torch.Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> torch.Tensor:
    """`torch.nn.utils.clip_grad_norm_` for plain tensors and DTensors on any mix of meshes.

    Every rank must call it with the same parameters in the same order, also those without a
    gradient there. Plain gradients must be equal on all ranks. Returns the norm before clipping
    as a plain tensor, the same on every rank. `foreach` is accepted and changes nothing.
    """
    given = [parameters] if isinstance(parameters, torch.Tensor) else parameters
    tensors: list[Any] = list({id(tensor): tensor for tensor in given}.values())
    order = float(norm_type)
    if not order > 0:
        raise ValueError(f"norm_type must be positive, not {norm_type}.")
    meshes: dict[Any, list[Any]] = {}
    norms = []
    for tensor in tensors:
        if is_sharded(tensor):
            meshes.setdefault(tensor.device_mesh, []).append(tensor)
        elif tensor.grad is not None:
            values = tensor.grad.coalesce().values() if tensor.grad.is_sparse else tensor.grad
            norms.append(chunk_norm(values, order))
    norms += [_mesh_norm(mesh, members, order) for mesh, members in meshes.items()]
    if not norms:
        return torch.tensor(0.0)
    total = vector_norm(torch.stack([norm.to(norms[0].device) for norm in norms]), order)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"The gradients' norm of order {order} is non-finite: {total.item()}.")
    factor = (max_norm / (total + _EPSILON)).clamp(max=1.0)
    for tensor in tensors:
        if tensor.grad is not None:
            gradient = tensor.grad if tensor.grad.is_sparse else local(tensor.grad)
            gradient.mul_(factor.to(gradient.device))
    return total if any(t.dtype == torch.float64 for t in tensors) else total.float()


def _mesh_norm(mesh: Any, tensors: list[Any], order: float) -> torch.Tensor:
    coordinate = mesh.get_coordinate()
    zero = torch.zeros((), dtype=torch.float64, device=mesh.device_type)
    if coordinate is None:
        return zero
    # A rank without a gradient must still join the others in summing a partial one.
    shared: dict[int, Any] = {
        i: t.grad.placements for i, t in enumerate(tensors) if t.grad is not None
    }
    for dim in range(mesh.ndim):
        heard: list[Any] = [None] * mesh.size(dim)
        dist.all_gather_object(heard, shared, mesh.get_group(dim))
        shared = {index: layout for layouts in heard for index, layout in layouts.items()}
    norms = [zero]
    for index, placements in sorted(shared.items()):
        part = _summed_part(tensors[index], placements)
        if all(rank == 0 or splits(p) for rank, p in zip(coordinate, placements, strict=True)):
            norms.append(chunk_norm(part, order).to(zero.device))
    norm = vector_norm(torch.stack(norms), order).reshape(1)
    for dim in range(mesh.ndim):
        # With a gather, unlike an allreduce, every rank adds the same numbers in the same order.
        gathered = [torch.empty_like(norm) for _ in range(mesh.size(dim))]
        dist.all_gather(gathered, norm, mesh.get_group(dim))
        norm = vector_norm(torch.cat(gathered), order).reshape(1)
    return norm[0]


def _summed_part(tensor: Any, placements: Sequence[Any]) -> torch.Tensor:
    from torch.distributed.tensor import Replicate, zeros

    gradient = tensor.grad
    if gradient is None:
        gradient = zeros(
            tensor.shape, dtype=tensor.dtype, device_mesh=tensor.device_mesh, placements=placements
        )
    if any(placement.is_partial() for placement in placements):
        whole = [Replicate() if placement.is_partial() else placement for placement in placements]
        gradient = gradient.redistribute(placements=whole)
    return local(gradient)
