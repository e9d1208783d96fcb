"""Nested values as an outline and one tensor, in which form they travel and are saved."""

import math
from typing import Any

import numpy as np
import torch

_WORD = 8


def pack(value: Any, device: torch.device) -> tuple[Any, torch.Tensor]:
    """The tensors' bytes are int64 words, which `Loss.sums` leaves as they are."""
    parts: list[torch.Tensor] = []
    size = 0

    def outline(value: Any) -> list[Any]:
        nonlocal size
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            return ["numpy", outline(torch.from_numpy(np.array(value)))]
        if isinstance(value, torch.Tensor):
            flat = value.detach().to_dense().flatten().clone(memory_format=torch.contiguous_format)
            parts.append(flat.to(device).view(torch.uint8))
            start, size = size, size + len(parts[-1])
            dtype = str(value.dtype).removeprefix("torch.")
            return ["tensor", start, dtype, list(value.shape), value.is_cpu]
        if type(value) is dict:
            return ["dict", [[outline(key), outline(item)] for key, item in value.items()]]
        if type(value) in (list, tuple):
            return [type(value).__name__, [outline(item) for item in value]]
        return ["plain", value]

    outlined = outline(value)
    parts.append(torch.zeros(_WORD - size % _WORD, dtype=torch.uint8, device=device))
    return outlined, torch.cat(parts).view(torch.int64)


def unpack(outline: Any, words: torch.Tensor, device: torch.device) -> Any:
    """A tensor that was on the CPU is there again, and the others are on `device`."""
    kind, content, *more = outline
    if kind == "tensor":
        name, shape, is_cpu = more
        dtype = getattr(torch, name)
        own = words.view(torch.uint8)[content : content + math.prod(shape) * dtype.itemsize]
        return own.to("cpu" if is_cpu else device, copy=True).view(dtype).view(shape)
    if kind == "numpy":
        return unpack(content, words, device).numpy()[()]
    if kind == "dict":
        return {unpack(key, words, device): unpack(item, words, device) for key, item in content}
    if kind == "plain":
        return content
    items = [unpack(item, words, device) for item in content]
    return tuple(items) if kind == "tuple" else items
