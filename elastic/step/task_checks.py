"""Checking what a Task builds, so that a mistake is named before it can spoil a run."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from elastic.comm.mesh import Mesh
from elastic.comm.shards import is_sharded
from elastic.config import Config
from elastic.errors import ConfigError, TaskError
from elastic.state.exclusion import is_excluded
from elastic.state.optimizers import Optimizers
from elastic.state.wrappers import is_optimizer, members
from elastic.task import JointTask, Task, overrides


def check_joint_methods(task: Task) -> None:
    if not isinstance(task, JointTask):
        return
    kind = type(task).__name__
    for name in ("embed", "joint_loss"):
        if not overrides(task, name, JointTask):
            raise TaskError(f"{kind} has no {name}() method. Every JointTask needs one.")
    if overrides(task, "loss", JointTask):
        raise TaskError(
            f"{kind} is a JointTask, so its loss() would never be called. Move that code into "
            "embed() and joint_loss(), or subclass elastic.Task."
        )


def checked_model(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TaskError(f"model() returned {type(model).__name__}. Return a torch.nn.Module.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise TaskError(
            f"model() returned a {type(model).__name__}. Return the bare module: "
            "the trainer reduces the gradients itself."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise TaskError(
            "model() returned a module with no trainable parameters. Layers in a plain list or "
            "dict do not count: use nn.ModuleList or nn.ModuleDict."
        )
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            raise TaskError(
                f"{name or 'The model'} has max_norm, so its forward pass changes its weights, "
                "differently on each worker. Drop max_norm, and renormalise in after_update()."
            )
        if isinstance(module, nn.SyncBatchNorm):
            raise TaskError(
                f"{name} is a SyncBatchNorm, whose result depends on the workers. Use BatchNorm."
            )
    for name, parameter in model.named_parameters():
        if isinstance(parameter, nn.parameter.UninitializedParameter):
            raise TaskError(
                f"{name} is lazy and has no shape yet. Run one forward pass in model()."
            )
        if parameter.requires_grad and parameter.element_size() == 1:
            raise TaskError(
                f"{name} is trained in {parameter.dtype}, in which torch cannot add gradients. "
                "Keep it in a wider dtype and cast it in forward(), or freeze it."
            )
    for key, value in model.state_dict().items():
        if isinstance(value, torch.Tensor) and value.layout != torch.strided:
            raise TaskError(
                f"{key} is sparse, and a model's saved state is dense. If it is constant, make it "
                "a buffer with register_buffer(..., persistent=False)."
            )
    return model


def checked_parallelized(
    task: Task, model: Any, tied: list[list[str]], config: Config
) -> nn.Module:
    """`model` is what `parallelize()` returned, and `tied` the names that shared a weight."""
    if config.mesh.tensor > 1 and not overrides(task, "parallelize"):
        raise ConfigError(
            f"mesh.tensor is {config.mesh.tensor}, but the Task has no parallelize(model, mesh) "
            "to say which layers to split. Add one, or use mesh.shard."
        )
    if not isinstance(model, nn.Module):
        raise TaskError(f"parallelize() returned {type(model).__name__}. Return the model.")
    now = dict(model.named_parameters(remove_duplicate=False))
    for names in tied:
        if len({id(now[name]) for name in names if name in now}) > 1:
            raise TaskError(
                f"parallelize() untied {' and '.join(names)}. Leave both out of the plan, "
                "or tie them again before it returns."
            )
    return model


def checked_optimizers(made: Any, model: nn.Module, mesh: Mesh) -> list[Optimizer]:
    optimizers = list(made) if isinstance(made, list | tuple) else [made]
    if not optimizers or not all(map(is_optimizer, optimizers)):
        kinds = ", ".join(type(each).__name__ for each in optimizers) or "an empty list"
        raise TaskError(
            f"optimizer() returned {kinds}. Return a torch Optimizer, or a list of them. "
            "A scheduler belongs in scheduler()."
        )
    known = set(map(id, model.parameters()))
    for optimizer in optimizers:
        kind = type(optimizer).__name__
        if _needs_closure(optimizer):
            raise TaskError(
                f"{kind}.step() needs a closure that runs the model again, and a step has one "
                "gradient. Use an optimizer such as AdamW or SGD."
            )
        if mesh.size > 1 and kind in ("Adafactor", "Muon"):
            raise TaskError(
                f"{kind} needs whole matrices, so it cannot run on a mesh. Use AdamW or SGD."
            )
        if kind == "SparseAdam" and any(map(is_sharded, members(optimizer))):
            raise TaskError(
                "SparseAdam needs sparse gradients, and a sharded table gets dense ones. Use Adam."
            )
        for parameter in members(optimizer):
            if id(parameter) not in known:
                raise TaskError(
                    f"{kind} holds a tensor of shape {tuple(parameter.shape)} that is not in the "
                    "model, so it would be neither reduced nor saved. Make it a parameter of the "
                    "model that optimizer() is given."
                )
    if not any(parameter.requires_grad for each in optimizers for parameter in members(each)):
        raise TaskError("optimizer() holds only frozen parameters, so nothing would be trained.")
    return optimizers


def _needs_closure(optimizer: Optimizer) -> bool:
    # A scheduler replaces the instance's `step` by a function with a wrong signature.
    steps = (optimizer.step, partial(type(optimizer).step, optimizer))
    return all(map(needs_argument, steps)) or isinstance(optimizer, torch.optim.LBFGS)


def needs_argument(method: Any) -> bool:
    try:
        inspect.signature(method).bind()
    except TypeError:
        return True
    return False


def check_exclusions(model: nn.Module, patterns: Sequence[str]) -> None:
    state = model.state_dict(keep_vars=True)
    for pattern in patterns:
        matches = [key for key in state if is_excluded(key, [pattern])]
        if not matches:
            raise ConfigError(
                f"checkpoint.exclude: {pattern!r} matches no key of the model. "
                f"They look like {next(iter(state))!r}."
            )
        if trained := [key for key in matches if getattr(state[key], "requires_grad", False)]:
            raise ConfigError(
                f"checkpoint.exclude: {pattern!r} matches {trained[0]}, which is trained and would "
                "be lost. Narrow the pattern, or freeze that weight."
            )


class StructureCheck:
    """A joiner or a resume builds the model and optimizers anew, so their parts must not change."""

    def __init__(self, model: nn.Module, optimizers: Optimizers) -> None:
        self._model = model
        self._optimizers = optimizers
        self._keys = set(model.state_dict())
        self._sizes = self._optimizer_sizes()
        self._modules = list(model.modules())
        self._names = self._own_names()

    def check(self, step: int) -> None:
        if self._optimizer_sizes() != self._sizes:
            raise TaskError(
                f"In step {step} an optimizer's parameters changed, which a new worker could not "
                "follow. Give it the frozen ones too in optimizer(), and thaw them in "
                "after_update()."
            )
        if self._own_names() == self._names:
            return
        keys = set(self._model.state_dict())
        if changed := sorted(keys - self._keys) or sorted(self._keys - keys):
            raise TaskError(
                f"In step {step} the model {'gained' if changed[0] in keys else 'lost'} "
                f"{changed[0]}, which a new worker or a resume could not follow. Make every "
                "parameter and buffer in model(); a buffer may change its shape later."
            )
        self._modules = list(self._model.modules())
        self._names = self._own_names()

    def _optimizer_sizes(self) -> list[int]:
        return [len(members(optimizer)) for optimizer in self._optimizers.all]

    def _own_names(self) -> list[str]:
        """These change whenever the state dict's keys do, and are far cheaper to list."""
        return [
            name
            for module in self._modules
            for parts in (module._parameters, module._buffers, module._modules)
            if parts
            for name, part in parts.items()
            if part is not None
        ]
