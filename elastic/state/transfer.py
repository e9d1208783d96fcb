"""Sending a snapshot, device to device, from replicas that have it (donors) to others (takers)."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any

import torch

from elastic.comm.gather import gather
from elastic.comm.generation import GenerationGroups
from elastic.comm.group import Group
from elastic.comm.shards import as_bytes
from elastic.state.snapshot import Snapshot

_CHUNK = 8 << 20
"""Bytes in a message. The donors take turns by chunk, so that all their links carry a part."""
BATCH = 64
"""Messages that a rank posts at once, unless it has more takers. NCCL's timeout is per batch."""
_Spec = tuple[torch.dtype, tuple[int, ...], bool]
"""A tensor's dtype, its shape, and whether it is on the CPU."""


def transfer(
    groups: GenerationGroups,
    device: torch.device,
    donors: Sequence[int],
    takers: Sequence[int],
    snapshot: Snapshot | None,
    note: Any,
    room: Mapping[str, torch.Tensor],
) -> tuple[dict[str, Any], dict[str, torch.Tensor], Any] | None:
    """Send the donors' `snapshot` to the takers. Both are given as ranks in `groups`.

    A collective: every worker of the generation must call it, on the thread that has the groups.
    Takers get (tree, tensors, the first donor's `note`), and the others None. An abort can leave
    garbage in the tensors, so vote before using them.

    A taker receives into the tensors of `room` that fit, so that it never holds a model twice.
    """
    header: Any = None
    if groups.rank == donors[0]:
        assert snapshot is not None
        header = (snapshot.tree, _specs(snapshot), note)
    tree, specs, note = gather(groups.control, header)[donors[0]]
    taking = groups.rank in takers
    if not taking and groups.rank not in donors:
        return None
    parts: dict[str, torch.Tensor] = {}
    tensors: dict[bool, list[torch.Tensor]] = {True: [], False: []}
    for keys, (dtype, shape, on_cpu) in specs:
        if taking:
            tensor = room.get(keys[0])
            if (
                tensor is None
                or not tensor.is_contiguous()
                or _spec(tensor) != (dtype, shape, on_cpu)
            ):
                tensor = torch.empty(shape, dtype=dtype, device="cpu" if on_cpu else device)
            parts |= dict.fromkeys(keys, tensor)
        else:
            assert snapshot is not None
            tensor = snapshot.pieces[keys[0]].tensor
        if tensor.numel():
            tensors[on_cpu].append(tensor)
    for group, on_cpu in ((groups.control, True), (groups.data, False)):
        _move(group, tensors[on_cpu], donors, takers)
    return (tree, parts, note) if taking else None


def _move(
    group: Group, tensors: list[torch.Tensor], donors: Sequence[int], takers: Sequence[int]
) -> None:
    """Send `tensors` in chunks. All ranks cut them into the same rounds, of one batch each."""
    donors = donors[: sum(-(-tensor.nbytes // _CHUNK) for tensor in tensors)]
    taking = group.rank in takers
    giving = group.rank in donors
    if not (donors and (taking or giving)):
        return
    group.link(takers if giving else (), donors if taking else ())
    turns = zip(cycle(donors), (c for tensor in tensors for c in as_bytes(tensor).split(_CHUNK)))
    round_size = min(BATCH, max(1, BATCH // len(takers)) * len(donors))
    while batch := list(islice(turns, round_size)):
        own = [chunk for donor, chunk in batch if donor == group.rank]
        sends = [(taker, chunk) for chunk in own for taker in takers]
        group.exchange(sends, batch if taking else [])
    group.confirm()


def _specs(snapshot: Snapshot) -> list[tuple[list[str], _Spec]]:
    """The keys and the spec of each distinct tensor. A tied weight has several keys."""
    return [(keys, _spec(piece.tensor)) for keys, piece in snapshot.distinct()]


def _spec(tensor: torch.Tensor) -> _Spec:
    return tensor.dtype, tuple(tensor.shape), tensor.is_cpu
