"""Standing in for a library's attribute during one block."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """`owner` is a class or an instance. An attribute that it only inherits is so again after."""
    own = {name: vars(owner)[name]} if name in vars(owner) else {}
    setattr(owner, name, value)
    try:
        yield
    finally:
        if own:
            setattr(owner, name, own[name])
        else:
            delattr(owner, name)


def do_nothing(*args: Any, **kwargs: Any) -> None:
    return None
