"""Checking what a Task's methods return, so that a mistake is named before the first step."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import xxhash
from torch import nn
from torch.optim import Optimizer

from elastic.comm.mesh import Mesh
from elastic.comm.shards import is_sharded
from elastic.config import Config
from elastic.errors import ConfigError, TaskError
from elastic.protocol.worker import BuildSummary
from elastic.state.exclusion import is_excluded
from elastic.state.optimizers import members
from elastic.step.context import StepContext
from elastic.task import Task, overrides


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
    for key, value in model.state_dict().items():
        if isinstance(value, torch.Tensor) and value.layout != torch.strided:
            raise TaskError(
                f"{key} is sparse, and a model's saved state is dense. If it is constant, make it "
                "a buffer with register_buffer(..., persistent=False)."
            )
    return model


def checked_plan(task: Task, model: Any, tied: list[list[str]], config: Config) -> nn.Module:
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
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        kinds = ", ".join(type(each).__name__ for each in optimizers) or "an empty list"
        raise TaskError(
            f"optimizer() returned {kinds}. Return a torch Optimizer, or a list of them. "
            "A scheduler belongs in scheduler()."
        )
    known = set(map(id, model.parameters()))
    for optimizer in optimizers:
        kind = type(optimizer).__name__
        if _needs_argument(optimizer.step) or isinstance(optimizer, torch.optim.LBFGS):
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


def checked_scheduler(scheduler: Any) -> Any:
    kind = type(scheduler).__name__
    if not all(hasattr(scheduler, name) for name in ("step", "state_dict", "load_state_dict")):
        raise TaskError(f"scheduler() returned {kind}. Return a torch LRScheduler, or None.")
    if _needs_argument(scheduler.step):
        raise TaskError(
            f"{kind}.step() needs a metric, and a scheduler here steps once an update, without "
            "one. Use a schedule over self.progress.total_steps, such as CosineAnnealingLR."
        )
    return scheduler


def _needs_argument(method: Any) -> bool:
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


def describe(context: StepContext, hardware: str) -> BuildSummary:
    source, optimizers = context.source, context.optimizers
    shape: dict[str, str] = {}
    for name, dataset in (("dataset", source.dataset), ("eval_dataset", source.eval_dataset)):
        content = getattr(dataset, "elastic_fingerprint", "")
        size = "none" if dataset is None else f"{len(dataset)} samples"
        shape[f"{name}()"] = f"{size}, content {content}" if content else size
    for index, (name, parameter) in enumerate(context.parameters.items()):
        dtype = str(parameter.dtype).removeprefix("torch.")
        shape[f"parameter {name}"] = f"{dtype}{list(parameter.shape)} at position {index}"
    for key in context.model.state_dict().keys() - context.parameters.keys():
        shape[f"state {key}"] = "present"
    hyperparameters: dict[str, float] = {}
    for index, optimizer in enumerate(optimizers.all):
        groups = [sorted(optimizers.names[p] for p in g["params"]) for g in optimizer.param_groups]
        members_digest = xxhash.xxh3_64_hexdigest(repr(groups).encode())[:8]
        sizes = [len(group) for group in groups]
        shape[f"optimizer {index}"] = (
            f"{type(optimizer).__name__} over {sizes} parameters ({members_digest})"
        )
        for number, group in enumerate(optimizer.param_groups):
            where = f" (optimizer {index}, group {number})" if index or number else ""
            given = {**group, "lr": group.get("initial_lr", group.get("lr"))}
            hyperparameters |= {
                key + where: value
                for key, value in given.items()
                if isinstance(value, float) and key != "initial_lr"
            }
    for index, scheduler in enumerate(optimizers.schedulers):
        hyperparameters |= dict(_settings(scheduler.state_dict(), str(index)))
    shape["schedulers"] = ", ".join(type(s).__name__ for s in optimizers.schedulers) or "none"
    return BuildSummary(shape, hyperparameters, source.total_steps, hardware)


def _settings(state: Any, number: str) -> Iterator[tuple[str, float]]:
    """The numbers in a new scheduler's state, such as its length, and in those that it holds."""
    for key, value in state.items() if isinstance(state, dict) else ():
        if isinstance(value, int | float) and not str(key).startswith("_"):
            yield f"{key} (scheduler {number})", value
        elif key == "_schedulers":
            for index, inner in enumerate(value):
                yield from _settings(inner, f"{number}.{index}")
