"""Which objects an inventory looks into. Setting a library's client or lock back could break it."""

import argparse
import dataclasses
import dis
import functools
import site
import sys
import sysconfig
import types
from collections import UserDict, UserList
from pathlib import Path
from typing import Any

import omegaconf
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import Dataset

from elastic.state.codec import Codec
from elastic.task import Task

_SETTINGS = (types.SimpleNamespace, argparse.Namespace, omegaconf.Node, UserDict, UserList)
_OPEN = (nn.Module, Optimizer, Dataset, Task, *_SETTINGS)
_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    f"{Path(__file__).parents[2]}/",
)


class Reach:
    """The user's own code is what is not installed, and the packages of the `own` objects.

    `codec` is the optimizers', which knows the classes of which their state may be made.
    """

    def __init__(self, *own: object, codec: Codec | None = None) -> None:
        self._codec = codec or Codec()
        packages = {type(each).__module__.partition(".")[0] for each in own}
        self._packages = packages - {"elastic", "torch", "datasets", *sys.stdlib_module_names}

    def opens(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, _OPEN) or hasattr(kind, "state_dict") or self.is_own(kind):
            return True
        return dataclasses.is_dataclass(kind) and not kind.__module__.startswith(
            ("elastic", "torch")
        )

    def is_optimizer_state(self, value: Any, home: str) -> bool:
        return home.startswith("optimizer") and self._codec.holds_objects_of(type(value))

    def is_own(self, code: type | types.FunctionType) -> bool:
        return self.is_own_module(str(code.__module__))

    def is_own_module(self, module: str) -> bool:
        return module.partition(".")[0] in self._packages or not _is_installed(module)


@functools.cache
def _is_installed(module: str) -> bool:
    if module == "__main__":  # on a worker, that module is Ray's and not the user's script
        return False
    if module.partition(".")[0] in sys.stdlib_module_names:
        return True
    # A class that came by value has no module here, and an extension's submodule has no file.
    home = sys.modules.get(module) or sys.modules.get(module.partition(".")[0])
    return home is not None and (vars(home).get("__file__") or _LIBRARIES[0]).startswith(_LIBRARIES)


@functools.cache
def used_names(code: types.CodeType, *kinds: str) -> frozenset[str]:
    """What this code reads or writes, by instructions whose names end in one of `kinds`."""
    names = {each.argval for each in dis.get_instructions(code) if each.opname.endswith(kinds)}
    inner = [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return frozenset(names).union(*(used_names(each, *kinds) for each in inner))
