"""What has state that cannot be put back: open files, connections, iterators and threads."""

import contextlib
import threading
from typing import Any

from torch import nn

from elastic.step.hidden.cells import CONTAINERS
from elastic.step.hidden.reach import Reach

_METHODS = ("close", "release", "shutdown", "is_alive", "__next__")
_ITEMS = 256


def is_resource(value: Any) -> bool:
    kind = type(value)
    is_image = hasattr(kind, "__array_interface__")
    return not is_image and any(hasattr(kind, name) for name in _METHODS)


def holds_resource(value: Any, reach: Reach, depth: int = 4) -> bool:
    items: Any
    if issubclass(type(value), (*CONTAINERS, tuple)):
        items = value.values() if isinstance(value, dict) else value
    elif reach.opens(value) and not isinstance(value, nn.Module):
        items = getattr(value, "__dict__", {}).values()
    else:
        return is_resource(value)
    items = list(items)
    if len(items) > _ITEMS:  # one of each kind stands for the others
        items = list({type(item): item for item in items}.values())
    return depth > 0 and any(holds_resource(item, reach, depth - 1) for item in items)


def used_by_threads() -> set[int]:
    """The ids of the objects that another thread's function is bound to, takes or encloses."""
    used: list[object] = []
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        target = getattr(thread, "_target", None)
        used += [thread, getattr(target, "__self__", None), *getattr(thread, "_args", ())]
        with contextlib.suppress(ValueError):  # a variable has no value yet
            used += [cell.cell_contents for cell in getattr(target, "__closure__", None) or ()]
    return set(map(id, used))
