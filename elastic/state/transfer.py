"""A snapshot from the replicas that have it to those that need it, device to device."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from elastic.comm.gather import gather
from elastic.comm.shards import as_bytes
from elastic.comm.team import Team
from elastic.state.snapshot import Snapshot

_CHUNK = 8 << 20
"""Bytes. The donors take turns by chunk, so that all their links carry a part."""
_Spec = tuple[torch.dtype, tuple[int, ...], bool]
"""Dtype, shape, and whether it is on the CPU."""


def transfer(
    team: Team,
    device: torch.device,
    donors: Sequence[int],
    takers: Sequence[int],
    snapshot: Snapshot | None,
    note: Any,
    room: Mapping[str, torch.Tensor],
) -> tuple[dict[str, Any], dict[str, torch.Tensor], Any] | None:
    """Every member calls it. Takers get (tree, tensors, the first donor's `note`), all whole.

    A taker overwrites the tensors in `room` that fit, so that it never holds a model twice.
    """
    header: Any = None
    if team.rank == donors[0]:
        assert snapshot is not None
        header = (snapshot.tree, _specs(snapshot), note)
    tree, specs, note = gather(team.control, header)[donors[0]]
    taking = team.rank in takers
    if not taking and team.rank not in donors:
        return None
    parts: dict[str, torch.Tensor] = {}
    messages: dict[bool, list[tuple[int, torch.Tensor]]] = {True: [], False: []}
    turn = 0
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
        for chunk in as_bytes(tensor).split(_CHUNK) if tensor.numel() else ():
            turn += 1
            donor = donors[turn % len(donors)]
            peers = [donor] if taking else takers if donor == team.rank else []
            messages[on_cpu] += [(peer, chunk) for peer in peers]
    for group, on_cpu in ((team.control, True), (team.data, False)):
        group.exchange(*(([], messages[on_cpu]) if taking else (messages[on_cpu], [])))
        group.confirm()
    return (tree, parts, note) if taking else None


def _specs(snapshot: Snapshot) -> list[tuple[list[str], _Spec]]:
    specs: dict[int, tuple[list[str], _Spec]] = {}
    for key, piece in snapshot.pieces.items():
        specs.setdefault(id(piece), ([], _spec(piece.tensor)))[0].append(key)
    return list(specs.values())


def _spec(tensor: torch.Tensor) -> _Spec:
    return tensor.dtype, tuple(tensor.shape), tensor.is_cpu
