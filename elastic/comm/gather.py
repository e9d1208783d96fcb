"""An all-gather of Python values in log2(size) rounds of sends and receives (Bruck's algorithm)."""

import pickle
from typing import TypeVar

import torch

from elastic.comm.group import Group
from elastic.ray_backend import pickling

T = TypeVar("T")

_LENGTH = 8
FRAME = 1024
"""Bytes in a round's first message. It starts with the length, so a second can carry the rest."""


def gather(group: Group, value: T) -> list[T]:
    """Every rank's value, in rank order.

    A collective: all ranks of `group` must call it, and it returns on none until all have entered
    it.
    """
    group.check()
    if group.size == 1:
        return [value]
    known = [pickling.dumps(value)]
    while (distance := len(known)) < group.size:
        known += _pass_on(group, known[: group.size - distance], distance)
    return [pickle.loads(known[(rank - group.rank) % group.size]) for rank in range(group.size)]


def _pass_on(group: Group, values: list[bytes], distance: int) -> list[bytes]:
    """One round: send `values` to the rank `distance` below, and receive from the one above."""
    target = (group.rank - distance) % group.size
    source = (group.rank + distance) % group.size
    body = pickle.dumps(values)
    out = bytearray(len(body).to_bytes(_LENGTH, "little") + body).ljust(FRAME, b"\0")
    head = bytearray(FRAME)
    group.exchange([(target, _tensor(memoryview(out)[:FRAME]))], [(source, _tensor(head))])
    group.confirm()
    tail = bytearray(max(0, int.from_bytes(head[:_LENGTH], "little") + _LENGTH - FRAME))
    group.exchange(
        [(target, _tensor(memoryview(out)[FRAME:]))] if len(out) > FRAME else [],
        [(source, _tensor(tail))] if tail else [],
    )
    return pickle.loads(head[_LENGTH:] + tail)


def _tensor(buffer: bytearray | memoryview) -> torch.Tensor:
    return torch.frombuffer(buffer, dtype=torch.uint8)
