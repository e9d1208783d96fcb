"""Giving memory and values to a model that was built on the meta device.

Initialisers run on whole tensors, a few at a time, and the worker keeps its own part. So the
model is never whole anywhere, and the initial weights are the same on every mesh.
"""

import copy
from collections.abc import Collection

import torch
from torch import nn

from elastic.comm.shards import local, region
from elastic.errors import TaskError
from elastic.util.private_names import warn_of_move
from elastic.worker.hugging_face import constructed_values, from_transformers, named_tensors
from elastic.worker.initializers import Initialization


def ties(model: nn.Module) -> list[list[str]]:
    """The names of each parameter that has several."""
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return [group for group in names.values() if len(group) > 1]


class Blueprint:
    """An unsharded copy of the model, without memory."""

    def __init__(self, model: nn.Module) -> None:
        self._model = copy.deepcopy(model)
        self._blank = {name for name, tensor in named_tensors(model).items() if tensor.is_meta}
        if from_transformers(model) and not hasattr(model, "_init_weights"):
            loss = "A Hugging Face model on the meta device starts from torch's default weights."
            warn_of_move("transformers", loss, cause="_init_weights is gone")

    @staticmethod
    def of(model: nn.Module) -> "Blueprint | None":
        return Blueprint(model) if any(t.is_meta for t in named_tensors(model).values()) else None

    @torch.no_grad()
    def materialize(self, model: nn.Module, device: torch.device, seed: int) -> None:
        kept = {name: local(t) for name, t in named_tensors(model).items() if not t.is_meta}
        tied = ties(model)
        model.to_empty(device=device)
        for first, *others in tied:
            for name in others:
                home, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(home), attribute, model.get_parameter(first))
        targets = named_tensors(model)
        for name, values in kept.items():
            local(targets[name]).copy_(values)
        done = Initialization(self._model, targets, kept.keys(), seed).run()
        self._blank = {name for name in self._blank if id(targets.get(name)) not in done}
        for name, whole in constructed_values(self._model, self._blank & targets.keys(), seed):
            local(targets[name]).copy_(whole[region(targets[name])])
            self._blank.remove(name)

    @property
    def has_blanks(self) -> bool:
        """Whether `materialize` has left a tensor without values."""
        return bool(self._blank)

    def check(self, loaded: Collection[str]) -> None:
        if blank := sorted(self._blank.difference(loaded)):
            raise TaskError(
                f"{blank[0]} was built on the meta device, and nothing gives it values. Add a "
                "reset_parameters() to its module, or load it with run.init_from."
            )
