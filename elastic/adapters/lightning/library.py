"""Lightning comes as two packages with the same contents. Objects of both are taken."""

import contextlib
import random
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import numpy as np
import torch


def package_of(value: object, kind: str) -> ModuleType | None:
    """The package of whose class `kind` the value is an instance, if there is one."""
    for name in ("lightning.pytorch", "pytorch_lightning"):
        # A package that nobody has imported cannot have made the value.
        if (package := sys.modules.get(name)) and isinstance(value, getattr(package, kind)):
            return package
    return None


def base_of(value: object) -> Any:
    """Lightning's class of a module or a DataModule. None for anything else."""
    for kind in ("LightningModule", "LightningDataModule"):
        if package := package_of(value, kind):
            return getattr(package, kind)
    return None


def overrides(value: object, hook: str) -> bool:
    """Whether a module or a DataModule has its own `hook`, in its class or as an attribute."""
    if (base := base_of(value)) is None:
        return False
    own = getattr(value, hook, None)
    return own is not None and getattr(own, "__func__", own) is not getattr(base, hook, None)


def checksums(tensors: Iterable[Any]) -> list[str]:
    """Of the values, since a write through `.data` leaves a tensor's version as it was."""
    own = (each.to_local() if hasattr(each, "to_local") else each for each in tensors)
    sums = [each.detach().sum(dtype=torch.promote_types(each.dtype, torch.float32)) for each in own]
    return [repr(each.item()) for each in sums]


@contextlib.contextmanager
def own_generators(seed: int) -> Iterator[None]:
    """For a hook that not every worker runs at this point: no other code sees what it draws."""
    states = np.random.get_state(), random.getstate()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        np.random.seed(seed % 2**32)
        random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(states[0])
            random.setstate(states[1])
