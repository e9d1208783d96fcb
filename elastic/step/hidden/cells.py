"""A cell is one place that holds state, with the means to read it and to write it back."""

import io
import pickle
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from elastic.comm.shards import as_bytes, is_sharded, local

ABSENT: Any = object()
"""The value of an attribute that is not set."""
_SAMPLED = 1024
_PLAIN = (bool, int, float, complex, str, bytes, np.generic)


def same(one: Any, other: Any) -> bool:
    """Whether these are one object, or equal plain values. It never calls a user's `__eq__`."""
    if one is other:
        return True
    if type(one) is not type(other):
        return False
    if type(one) is tuple:
        return len(one) == len(other) and all(map(same, one, other))
    return isinstance(one, _PLAIN) and bool(one == other)


class Place(NamedTuple):
    """How a walk came to an object."""

    path: str
    owner: str = ""
    """The class of the object that has this attribute."""
    home: str = ""
    """The data, a module, the Task or an optimizer. Its cells are put back all or none."""
    depth: int = 0

    def then(self, suffix: str, owner: str | None = None) -> "Place":
        owner = self.owner if owner is None else owner
        return Place(self.path + suffix, owner, self.home, self.depth + 1)


@dataclass(eq=False)
class Cell:
    place: Place
    read: Callable[[], Any]
    write: Callable[[Any], object] | None
    """None where the value is too large to keep a copy of."""
    noted: Any
    """The value when the inventory was taken."""
    holds: Callable[[Any], bool] | None = None
    """Compares with the live value, where `same` will not do."""
    address: int = 0
    """Of a tensor's memory."""

    @property
    def path(self) -> str:
        return self.place.path

    @property
    def home(self) -> str:
        return self.place.home

    def has_changed(self) -> bool:
        return not (self.holds(self.noted) if self.holds else same(self.read(), self.noted))

    def __str__(self) -> str:
        return f"{self.path} (in {self.place.owner})" if self.place.owner else self.path


Access = tuple[Callable[[], Any], Callable[[Any], object] | None]


def stored_items(mapping: dict[Any, Any]) -> Iterable[tuple[Any, Any]]:
    """Not through a subclass's `items`, which may load what it does not hold yet."""
    return OrderedDict.items(mapping) if isinstance(mapping, OrderedDict) else dict.items(mapping)


def contents(container: Any) -> Access:
    """The items of a dict, list, set, deque or bytearray, as a tuple."""

    def write(items: tuple[Any, ...]) -> None:
        container.clear()
        if isinstance(container, dict):
            for key, value in items:  # a Counter's update() would count the pairs
                container[key] = value
        elif isinstance(container, set):
            container.update(items)
        else:
            container.extend(items)

    is_dict = isinstance(container, dict)
    return lambda: tuple(stored_items(container) if is_dict else container), write


CONTAINERS = (dict, list, set, deque, bytearray)


def generator_state(value: Any) -> Access | None:
    if isinstance(value, torch.Generator):
        return (
            lambda: value.get_state().numpy().tobytes(),
            lambda state: value.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        )
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return _pickled(lambda: bits.state, partial(setattr, bits, "state"))
    if isinstance(value, np.random.RandomState):
        return _pickled(partial(value.get_state, legacy=False), value.set_state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _pickled(value.getstate, value.setstate)
    return None


def read_position(value: Any) -> Access | None:
    if not isinstance(value, io.IOBase) or _offset(value) is None or value.writable():
        return None
    return partial(_offset, value), lambda at: at is None or value.closed or value.seek(at)


def _pickled(read: Callable[[], Any], write: Callable[[Any], object]) -> Access:
    return lambda: pickle.dumps(read()), lambda state: write(pickle.loads(state))


def _offset(file: io.IOBase) -> int | None:
    try:
        return file.tell()
    except (OSError, ValueError):  # a pipe, a closed file, or a text file in a `for` loop
        return None


class TensorCopy(NamedTuple):
    memory: torch.Tensor
    """The tensor's own memory and shape, in case its `.data` is replaced."""
    values: torch.Tensor
    """On the CPU. One value stands for all of a constant tensor."""
    requires_grad: bool


def tensor_cell(place: Place, tensor: torch.Tensor, copied: bool) -> Cell:
    """Unless `copied` or constant, the cell only notices a change, by version and by a sample."""

    def read() -> TensorCopy:
        memory = local(tensor)
        return TensorCopy(memory, memory.to("cpu", copy=True), tensor.requires_grad)

    def write(copy: TensorCopy) -> None:
        if not is_sharded(tensor) and not local(tensor).is_set_to(copy.memory):
            tensor.data = copy.memory
        with torch.inference_mode(tensor.is_inference()):
            _unexpanded(copy.memory, copy.memory).copy_(_unexpanded(copy.values, copy.memory))
        if tensor.requires_grad != copy.requires_grad:
            tensor.requires_grad_(copy.requires_grad)

    def holds(copy: TensorCopy) -> bool:
        live = local(tensor)
        if (live.shape, live.dtype) != (copy.memory.shape, copy.memory.dtype):
            return False
        if tensor.requires_grad != copy.requires_grad:
            return False
        if live.shape != copy.values.shape:
            return bool(live.eq(copy.values).all())
        return torch.equal(as_bytes(live.cpu()), as_bytes(copy.values))

    def signature() -> tuple[int, bytes]:
        version = 0 if tensor.is_inference() else tensor._version
        return version, as_bytes(_sample(local(tensor)).cpu()).numpy().tobytes()

    memory = local(tensor)
    if copied:
        noted = read()
    elif len(sample := _sample(memory)) and all(t.eq(sample[0]).all() for t in (sample, memory)):
        noted = TensorCopy(memory, sample[0].to("cpu", copy=True), tensor.requires_grad)
    else:
        return Cell(place, signature, None, signature())
    return Cell(place, read, write, noted, holds, memory.untyped_storage().data_ptr())


def has_values(tensor: torch.Tensor) -> bool:
    """False for the kinds that have no plain memory, and for a weight that FSDP2 has freed."""
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
        return False
    if torch.nn.parameter.is_lazy(tensor):
        return False
    part = local(tensor)
    plain = type(part) is torch.Tensor and not (part.is_conj() or part.is_neg())
    return plain and (not part.numel() or part.untyped_storage().nbytes() > 0)


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_contiguous():
        return tensor.new_empty(0)
    return tensor.view(-1)[:: tensor.numel() // _SAMPLED | 1].clone()


def _unexpanded(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """`tensor` without the repeats that `expand` made in `like`, which cannot be written to."""
    if tensor.dim() != like.dim() or 0 not in like.stride():
        return tensor
    return tensor[tuple(slice(None if stride else 1) for stride in like.stride())]
