"""Attributes that `training_step` counts in, of which each worker has only its own share.

The trainer's search for hidden state never ends an epoch, so it cannot see who reads them then.
"""

import contextlib
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn

from elastic import TaskError

_NOT_THE_USERS = {*vars(nn.Module()), "_trainer", "log"}
_WATCHED_ITEMS = 256  # of each container, since this runs for every micro-batch
_USES = """getattr getitem setitem iter len contains call bool int float index format neg abs round
    add radd sub rsub mul rmul truediv rtruediv floordiv rfloordiv mod rmod pow rpow
    eq ne lt le gt ge"""


def withheld(message: str) -> Any:
    """Stands in for a value that no worker has. Any use of it raises `message`."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise TaskError(message)

    members: dict[str, Any] = {f"__{use}__": refuse for use in _USES.split()}
    return type("Withheld", (), members | {"__torch_function__": classmethod(refuse)})()


class Counters:
    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._names: set[str] = set()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Note what the block changes. What it only fills in is taken for a cache."""
        before = self._marks()
        yield
        for path, (mark, _) in self._marks().items():
            if path in before and before[path][0] != mark:
                self._names.add(path[0])

    @contextlib.contextmanager
    def withholding(self, hook: str) -> Iterator[None]:
        """`hook` may assign to them during the block, but not read them."""
        space = vars(self._module)
        own = {name: space[name] for name in self._names & space.keys()}
        stand_ins = {
            name: withheld(
                f"{hook} reads self.{name}, which training_step changes, and each worker has run "
                "only some of the batches. Use self.log(..., on_epoch=True) or a metric of "
                "torchmetrics, or append to a list of the module."
            )
            for name in own
        }
        space.update(stand_ins)
        try:
            yield
        finally:
            space.update({name: own[name] for name in own if space.get(name) is stand_ins[name]})

    def _marks(self) -> dict[tuple[Any, ...], tuple[Any, Any]]:
        """Each comes with its value, so that no other object can take that one's id."""
        marks = {}
        for name, value in vars(self._module).items():
            if name not in _NOT_THE_USERS:
                parts = [((name, key), part) for key, part in _parts(value)]
                for path, each in [((name,), value), *parts]:
                    if (mark := _mark(each)) is not None:
                        marks[path] = mark, each
        return marks


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, list | deque):
        return islice(enumerate(value), _WATCHED_ITEMS)
    holder = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return islice(holder.items(), _WATCHED_ITEMS)


def _mark(value: Any) -> Any:
    """What differs once `value` has changed. None for a kind that is not watched."""
    if isinstance(value, torch.Tensor):
        return id(value), 0 if value.is_inference() else value._version
    if isinstance(value, np.ndarray):
        return value.flat[:: 1 + value.size // _WATCHED_ITEMS**2].tobytes()
    if isinstance(value, int | float | np.number):
        return repr(value)  # under which NaN equals itself
    return len(value) if isinstance(value, list | deque | set) else None
