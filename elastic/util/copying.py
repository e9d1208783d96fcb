"""Copying a Task for a worker in the same process."""

import io
import pickle
import types
from typing import Any

import cloudpickle


def copy_as_pickled(value: Any) -> Any:
    """What another process would unpickle, except that classes and plain functions are shared.

    Unpickling a script's class would overwrite the original's methods. Closures are copied, since
    they may hold `value` itself.
    """
    shared: list[object] = []

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, item: object) -> int | None:
            is_plain_function = isinstance(item, types.FunctionType) and not item.__closure__
            if not (isinstance(item, type | types.ModuleType) or is_plain_function):
                return None
            shared.append(item)
            return len(shared) - 1

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> object:
            return shared[index]

    stream = io.BytesIO()
    Pickler(stream).dump(value)
    stream.seek(0)
    return Unpickler(stream).load()
