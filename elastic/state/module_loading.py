"""`Module.load_state_dict`, in linear time.

torch scans all of a module's keys once for each of its children, which takes minutes for a
`ModuleList` of thousands. This walk sorts them in one pass, and calls the same methods and hooks.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

_PRIVATE_NAMES = ("_load_from_state_dict", "_load_state_dict_post_hooks", "_modules")


def load_state_dict(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """As with `strict=False`. A model that has its own `load_state_dict` gets that called."""
    is_torchs = getattr(model.load_state_dict, "__func__", None) is nn.Module.load_state_dict
    if not (is_torchs and _knows_torchs_walk(model)):
        model.load_state_dict(weights, strict=False)
        return
    metadata = getattr(weights, "_metadata", None)
    missing: list[str] = []
    unexpected: list[str] = []
    errors: list[str] = []

    def load(module: nn.Module, own: dict[str, Any], prefix: str) -> None:
        versions = (metadata or {}).get(prefix[:-1], {})
        module._load_from_state_dict(own, prefix, versions, True, missing, unexpected, errors)
        by_child: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, value in own.items():  # only now, since a hook may have renamed keys
            name, dot, _ = key[len(prefix) :].partition(".")
            if dot and key.startswith(prefix):
                by_child[name][key] = value
        for name, child in module._modules.items():
            if child is not None:
                inner = f"{prefix}{name}."
                near = by_child[name.partition(".")[0]]
                load(child, {k: v for k, v in near.items() if k.startswith(inner)}, inner)
        for hook in module._load_state_dict_post_hooks.values():
            hook(module, torch_module._IncompatibleKeys(missing, unexpected))

    copy: Any = OrderedDict(weights)
    if metadata is not None:
        copy._metadata = metadata
    load(model, copy, "")
    if errors:
        causes = "\n\t".join(errors)
        raise RuntimeError(
            f"Error(s) in loading state_dict for {type(model).__name__}:\n\t{causes}"
        )


def _knows_torchs_walk(model: nn.Module) -> bool:
    has_names = all(hasattr(model, name) for name in _PRIVATE_NAMES)
    return has_names and hasattr(torch_module, "_IncompatibleKeys")
