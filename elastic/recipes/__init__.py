"""Ready-made Tasks, which use the trainer only through its public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from elastic.recipes.causal_lm import CausalLM
    from elastic.recipes.tabular import Tabular
    from elastic.recipes.text_gpt import TextGPT

__all__ = [
    "CausalLM",
    "Tabular",
    "TextGPT",
]

# A recipe's module is imported on first use, so that each pays only for its own imports.
_HOMES = {
    "CausalLM": "causal_lm",
    "Tabular": "tabular",
    "TextGPT": "text_gpt",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'elastic.recipes' has no attribute {name!r}")
    return getattr(import_module(f"elastic.recipes.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
