"""Moving a batch to the device, whatever it is made of."""

import copy
import dataclasses
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch


def to_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor):
        if device.type == "cuda" and batch.is_cpu and not batch.is_sparse:
            # From pinned memory the copy is queued behind the device's work; the CPU goes on.
            pinned = torch.empty_like(batch, pin_memory=True).copy_(batch)
            return pinned.to(device, non_blocking=True)
        return batch.to(device)
    if isinstance(batch, MutableMapping):
        moved = copy.copy(batch)
        moved.update({key: to_device(value, device) for key, value in batch.items()})
        return moved
    if callable(getattr(batch, "to", None)):
        result = batch.to(device)
        return batch if result is None else result
    if isinstance(batch, Mapping):
        return {key: to_device(value, device) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        items = [to_device(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        clone = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(clone, field.name, to_device(getattr(batch, field.name), device))
        return clone
    return batch
