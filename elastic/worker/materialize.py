"""Giving memory and values to a model that was built on the meta device.

Each layer in turn is initialised whole, and the worker keeps its own part. So the
model is never whole anywhere, and the initial weights are the same on every mesh.
"""

import copy
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import chain

import torch
from torch import nn

from elastic.comm.shards import local, region
from elastic.errors import TaskError
from elastic.util.private_names import warn_of_move
from elastic.util.seeds import seed_all


def ties(model: nn.Module) -> list[list[str]]:
    """The names of each parameter that has several."""
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return [group for group in names.values() if len(group) > 1]


def _tensors(module: nn.Module, prefix: str = "", recurse: bool = True) -> dict[str, torch.Tensor]:
    parameters = module.named_parameters(prefix, recurse, remove_duplicate=False)
    return dict(chain(parameters, module.named_buffers(prefix, recurse, remove_duplicate=False)))


class Blueprint:
    """An unsharded copy of the model, without memory."""

    def __init__(self, model: nn.Module) -> None:
        self._model = copy.deepcopy(model)
        self._blank = {name for name, tensor in _tensors(model).items() if tensor.is_meta}
        from_transformers = any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)
        if from_transformers and not hasattr(model, "_init_weights"):
            loss = "A Hugging Face model on the meta device starts from torch's default weights."
            warn_of_move("transformers", loss, cause="_init_weights is gone")

    @staticmethod
    def of(model: nn.Module) -> "Blueprint | None":
        return Blueprint(model) if any(t.is_meta for t in _tensors(model).values()) else None

    @torch.no_grad()
    def materialize(self, model: nn.Module, device: torch.device, seed: int) -> None:
        kept = {name: local(t) for name, t in _tensors(model).items() if not t.is_meta}
        tied = ties(model)
        model.to_empty(device=device)
        for first, *others in tied:
            for name in others:
                home, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(home), attribute, model.get_parameter(first))
        targets = _tensors(model)
        for name, values in kept.items():
            local(targets[name]).copy_(values)
        done: set[int] = set()
        for name, whole in self._initialized(self._model, "", seed):
            target = targets.get(name)
            if name in self._blank and target is not None:
                if id(target) not in done:
                    local(target).copy_(whole[region(target)])
                done.add(id(target))
        self._blank = {name for name in self._blank if id(targets.get(name)) not in done}

    def check(self, loaded: Collection[str]) -> None:
        if blank := sorted(self._blank.difference(loaded)):
            raise TaskError(
                f"{blank[0]} was built on the meta device, and nothing gives it values. Add a "
                "reset_parameters() to its module, or load it with run.init_from."
            )

    def _initialized(
        self, module: nn.Module, prefix: str, seed: int
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Initialise one layer at a time, and yield each tensor that got values."""
        # A layer's initialiser may reach into its children (attention's does). The root's cannot.
        with_children = module is not self._model and bool(_own_initializer(module))
        if not with_children:
            for name, child in module.named_children():
                yield from self._initialized(child, f"{prefix}.{name}".lstrip("."), seed)
        module.to_empty(device="cpu", recurse=with_children)
        tensors = _tensors(module, prefix, with_children)
        versions = {id(t): t.fill_(_filler(t))._version for t in tensors.values()}
        seed_all(seed, "reset_parameters", prefix)
        if with_children:
            module.apply(self._initialize)
        elif tensors:
            self._initialize(module)
        for name, tensor in _tensors(module, prefix, with_children).items():
            if not _untouched(tensor, written=tensor._version != versions.get(id(tensor))):
                yield name, tensor
        module.to_empty(device="meta", recurse=with_children)

    def _initialize(self, module: nn.Module) -> None:
        # Hugging Face models keep one initialiser for all their layers.
        shared = getattr(self._model, "_init_weights", None)
        for initializer in (_own_initializer(module), shared and partial(shared, module)):
            if initializer:
                initializer()


def _own_initializer(module: nn.Module) -> Callable[[], object] | None:
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def _filler(tensor: torch.Tensor) -> float:
    return torch.nan if tensor.is_floating_point() or tensor.is_complex() else 1


def _untouched(tensor: torch.Tensor, written: bool) -> bool:
    """Whether the filler is still there. `written` alone would miss a write through `.data`."""
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return not written and bool(tensor.eq(_filler(tensor)).all())
