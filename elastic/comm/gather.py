"""Everybody learns everybody's value, in log2(size) rounds of one message each (Bruck)."""

import pickle
from typing import TypeVar

import torch

from elastic.comm.group import Group
from elastic.ray_backend import pickling

T = TypeVar("T")

_LENGTH = 8
FRAME = 1024
"""A round's first message has this size, which the receiver must know. The rest follows."""


def gather(group: Group, value: T) -> list[T]:
    """All ranks' values, in rank order. It ends on one rank only if all have entered it."""
    group.check()
    if group.size == 1:
        return [value]
    known = [pickling.dumps(value)]
    while (distance := len(known)) < group.size:
        known += _pass_on(group, known[: group.size - distance], distance)
    return [pickle.loads(known[(rank - group.rank) % group.size]) for rank in range(group.size)]


def _pass_on(group: Group, values: list[bytes], distance: int) -> list[bytes]:
    target, source = (group.rank - distance) % group.size, (group.rank + distance) % group.size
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
