"""Bringing the changes in large buffers to every worker, from those that ran micro-batch 0."""

from collections.abc import Sequence

import torch

from elastic.comm.generation import GenerationGroups
from elastic.comm.group import Group
from elastic.comm.mesh import Mesh
from elastic.step.vote import Verdict

_BATCH = 16
"""Patches that a rank posts at once."""


def share_patches(
    mesh: Mesh, groups: GenerationGroups, verdict: Verdict, own: Sequence[torch.Tensor]
) -> list[torch.Tensor]:
    """The bytes of the verdict's patches for this tensor rank. Each worker receives them once.

    All members call it together, right after the vote. `own` are those that this worker has
    made. An abort can leave garbage in the result, so vote again before using it.
    """
    patches = verdict.patches[mesh.tensor_rank]
    if not patches:
        return []
    is_source = groups.rank == verdict.buffers_from
    device = torch.device("cpu") if is_source and mesh.shard > 1 else mesh.device
    data = [each.to(device) for each in own] or [
        torch.empty(patch.nbytes, dtype=torch.uint8, device=device) for patch in patches
    ]
    if is_source and mesh.shard > 1:
        mesh.from_first_shard(data)
        data = [each.to(mesh.device) for each in own or data]
    if groups.size > 1:
        _broadcast(groups.data, data, verdict.buffers_from)
    return data


def _broadcast(group: Group, tensors: Sequence[torch.Tensor], source: int) -> None:
    """Along a binomial tree, so that no link carries them more than log2(size) times."""
    place = (group.rank - source) % group.size
    span = 1 << place.bit_length()
    parents = [(group.rank - span // 2) % group.size] if place else []
    distances = (span << doubling for doubling in range(group.size.bit_length()))
    children = [(group.rank + each) % group.size for each in distances if place + each < group.size]
    group.link(children, parents)
    for start in range(0, len(tensors), _BATCH):
        batch = tensors[start : start + _BATCH]
        group.exchange([], [(parent, tensor) for parent in parents for tensor in batch])
        group.exchange([(child, tensor) for child in children for tensor in batch], [])
    group.confirm()
