"""Sending and storing an evaluation's outputs without copying them, as pickling would twice."""

import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from elastic.comm.group import Group
from elastic.ray_backend import pickling

_LENGTH = 8


class Parcel(NamedTuple):
    outline: bytes
    """The pickled value, with a placeholder for each tensor or array that is among `blocks`."""
    blocks: list[torch.Tensor]
    """The memory of those, as bytes."""

    @property
    def size(self) -> int:
        return len(self.outline) + sum(len(block) for block in self.blocks)


class _TensorPlace(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


class _ArrayPlace(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def pack(value: Any) -> Parcel:
    """What lies outside dicts, lists and tuples, or is not plain memory, is simply pickled."""
    blocks = []

    def placeholder(leaf: Any) -> Any:
        if type(leaf) is torch.Tensor and _fills_its_memory(leaf):
            blocks.append(_bytes_of(leaf))
            return _TensorPlace(tuple(leaf.shape), leaf.stride(), leaf.dtype)
        if type(leaf) is np.ndarray and _is_plain(leaf):
            blocks.append(_bytes_of(leaf))
            return _ArrayPlace(leaf.shape, leaf.dtype)
        return leaf

    return Parcel(pickling.dumps(_mapped(value, placeholder)), blocks)


def unpack(outline: bytes | bytearray | memoryview) -> tuple[Any, list[torch.Tensor]]:
    """The value, and its memory that the caller must yet fill with the parcel's blocks."""
    blocks = []

    def allocated(leaf: Any) -> Any:
        if isinstance(leaf, _TensorPlace):
            leaf = torch.empty_strided(leaf.shape, leaf.strides, dtype=leaf.dtype, device="cpu")
            blocks.append(_bytes_of(leaf))
        elif isinstance(leaf, _ArrayPlace):
            leaf = np.empty(leaf.shape, leaf.dtype)
            blocks.append(_bytes_of(leaf))
        return leaf

    return _mapped(pickle.loads(outline), allocated), blocks


def send(group: Group, peer: int, value: Any) -> None:
    """`peer` must call `receive`."""
    outline, blocks = pack(value)
    head = [bytearray(len(outline).to_bytes(_LENGTH, "little")), bytearray(outline)]
    for part in head:
        group.exchange([(peer, torch.frombuffer(part, dtype=torch.uint8))], [])
    group.exchange([(peer, block) for block in blocks], [])
    group.confirm()


def receive(group: Group, peer: int) -> Any:
    def read(count: int) -> bytearray:
        data = bytearray(count)
        group.exchange([], [(peer, torch.frombuffer(data, dtype=torch.uint8))])
        group.confirm()
        return data

    value, blocks = unpack(read(int.from_bytes(read(_LENGTH), "little")))
    group.exchange([], [(peer, block) for block in blocks])
    group.confirm()
    return value


def file_pieces(value: Any) -> Iterator[bytes | memoryview]:
    """One after the other, they make the file that `from_file` reads."""
    outline, blocks = pack(value)
    yield len(outline).to_bytes(_LENGTH, "little")
    yield outline
    for block in blocks:
        yield block.numpy().data


def from_file(content: bytes) -> Any:
    data = memoryview(content)
    at = _LENGTH + int.from_bytes(data[:_LENGTH], "little")
    value, blocks = unpack(data[_LENGTH:at])
    for block in blocks:
        block.numpy().data[:] = data[at : at + len(block)]
        at += len(block)
    return value


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_mapped(each, change) for each in value)
    if type(value) is dict:
        return {key: _mapped(each, change) for key, each in value.items()}
    return change(value)


def _is_plain(array: np.ndarray[Any, Any]) -> bool:
    return array.flags.carray and array.nbytes > 0 and not array.dtype.hasobject


def _fills_its_memory(tensor: torch.Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    if not tensor.is_cpu or tensor.requires_grad or tensor.is_conj() or tensor.is_neg():
        return False
    by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    is_dense = tensor.permute(by_stride).is_contiguous()
    return is_dense and 0 < tensor.nbytes == tensor.untyped_storage().nbytes()


def _bytes_of(value: torch.Tensor | np.ndarray[Any, Any]) -> torch.Tensor:
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value.reshape(-1).view(np.uint8))
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(value.untyped_storage())
