"""What a Hugging Face model's constructor does beside its `_init_weights`.

Such a model can be constructed again from its config, which shows what the meta device has lost.
"""

import copy
import logging
from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from elastic.util.seeds import seed_all

log = logging.getLogger(__name__)


def named_tensors(
    module: nn.Module, prefix: str = "", recurse: bool = True
) -> dict[str, torch.Tensor]:
    parameters = module.named_parameters(prefix, recurse, remove_duplicate=False)
    return dict(chain(parameters, module.named_buffers(prefix, recurse, remove_duplicate=False)))


def from_transformers(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def left_uninitialized(model: nn.Module, in_memory: Collection[str]) -> set[str]:
    """Of the tensors `in_memory`, those that only a constructor put there, and no user.

    `torch.FloatTensor(n)` ignores the meta device, and there Hugging Face runs no initialiser.
    """
    found: set[str] = set()
    for owner, names in _by_owner(model, in_memory):
        if any(parameter.is_meta for parameter in owner.parameters()):
            with torch.device("meta"):
                found |= _construct(owner, names).keys()
    return found


def constructed_values(
    model: nn.Module, blank: Collection[str], seed: int
) -> Iterator[tuple[str, torch.Tensor]]:
    """What the constructors give these tensors, such as CLIP's `logit_scale`."""
    for owner, names in _by_owner(model, blank):
        tensors = named_tensors(owner)
        shapes = {tensors[inner].shape for inner in names}
        room = 4 * max(tensor.numel() for tensor in tensors.values())

        def keep_few(_: Any, __: str, parameter: Any, shapes: Any = shapes) -> nn.Parameter | None:
            nonlocal room
            if parameter.is_meta:
                return None
            if parameter.shape in shapes and parameter.numel() <= room:
                room -= parameter.numel()
                return None
            return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

        seed_all(seed, "reset_parameters", min(names.values()))
        with register_module_parameter_registration_hook(keep_few):  # type: ignore[arg-type]
            values = _construct(owner, names)
        yield from values.items()


def _by_owner(model: nn.Module, names: Collection[str]) -> list[tuple[nn.Module, dict[str, str]]]:
    """The innermost Hugging Face models of these tensors, each with {name in it: full name}."""
    owners = {f"{n}.".lstrip("."): m for n, m in model.named_modules() if from_transformers(m)}
    groups: dict[str, dict[str, str]] = {}
    for name in sorted(names):
        if (prefix := max(filter(name.startswith, owners), key=len, default=None)) is not None:
            groups.setdefault(prefix, {})[name.removeprefix(prefix)] = name
    return [(owners[prefix], group) for prefix, group in groups.items()]


def _construct(owner: Any, names: dict[str, str]) -> dict[str, torch.Tensor]:
    """Those of the named tensors that are in memory in a new model like `owner`."""
    try:
        made = named_tensors(type(owner)(copy.deepcopy(owner.config)))
    except Exception as error:  # it may want more arguments; a blank tensor is reported later
        log.debug("%s cannot be constructed from its config: %r", type(owner).__name__, error)
        return {}
    own = named_tensors(owner)
    return {
        name: made[inner]
        for inner, name in names.items()
        if inner in made and not made[inner].is_meta and made[inner].shape == own[inner].shape
    }
