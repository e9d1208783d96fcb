"""Adapters that run another library's training code as an `ElasticTrainer`.

Each imports its library when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from elastic.adapters.lightning import from_lightning
    from elastic.adapters.transformers import from_transformers

__all__ = ["from_lightning", "from_transformers"]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module(f"elastic.adapters.{name.removeprefix('from_')}"), name)
    raise AttributeError(f"module 'elastic.adapters' has no attribute {name!r}")
