"""The inventories of a worker: what it would lose, and what a rehearsal must put back."""

import math
from collections.abc import Collection, Iterable
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from elastic.step.context import StepContext
from elastic.step.hidden.cells import Cell
from elastic.step.hidden.inventory import Inventory
from elastic.step.hidden.reach import Reach

UPDATE_ROOTS = ("optimizer", "scheduler")
_KEPT_BYTES = 32 << 20
"""For copies of tensors outside the training state, which a worker keeps for good."""
_REHEARSAL_BYTES = 256 << 20
"""For copies that last one rehearsal."""
_OPTIMIZER_STATE = ("state", "param_groups", "defaults", "_opt_called")


def as_built(context: StepContext) -> Inventory:
    """All but what a snapshot is sure to carry. Take it before the first micro-batch."""
    state = context.state
    carried: dict[int, Collection[str]] = {id(context.task): ("_elastic_progress",)}
    skipped = _state_tensors(context)
    for module in state.model.modules():
        carried[id(module)] = ("training",)
        carried[id(module._parameters)] = module._parameters.keys()
        carried[id(module._buffers)] = module._buffers.keys() - module._non_persistent_buffers_set
    for optimizer in state.optimizers.family:
        carried[id(optimizer)] = _OPTIMIZER_STATE
        skipped |= {id(optimizer.state), id(optimizer.param_groups)}
    schedulers = state.optimizers.schedulers + state.optimizers.task_schedulers
    for scheduler in schedulers:
        if isinstance(scheduler, LRScheduler) and is_torchs(type(scheduler).state_dict):
            carried[id(scheduler)] = vars(scheduler).keys()
            schedulers += getattr(scheduler, "_schedulers", ())
    return Inventory(*_roots(context), _KEPT_BYTES, carried, skipped)


def as_it_is(
    context: StepContext, with_training_state: bool, changed: Iterable[Cell] = ()
) -> Inventory:
    """`with_training_state` costs a copy of that state in host memory."""
    homes = {cell.home for cell in changed}
    if with_training_state:
        return Inventory(*_roots(context), math.inf, thorough=homes)
    states = (id(each) for o in context.state.optimizers.family for each in o.state.values())
    skipped = {*_state_tensors(context), *states}
    return Inventory(*_roots(context), _REHEARSAL_BYTES, skipped=skipped, thorough=homes)


def weights_of(context: StepContext) -> Inventory:
    return Inventory(context.state.parameters, Reach(), _REHEARSAL_BYTES)


def weights_that_modes_may_change(context: StepContext) -> Inventory:
    """Those below a `train()` that is overridden, as by loralib, which merges weights there."""
    modules = [
        module
        for module in context.state.model.modules()
        if not type(module).train.__module__.startswith(("torch.", "transformers."))
    ]
    weights = {str(id(each)): each for module in modules for each in module.parameters()}
    return Inventory(weights, Reach(), _REHEARSAL_BYTES)


def is_torchs(code: Any) -> bool:
    return code.__module__.startswith("torch.")


def _roots(context: StepContext) -> tuple[dict[str, Any], Reach]:
    state = context.state
    source = context.source
    roots = {"model": state.model, "dataset()": source.dataset}
    if source.eval_dataset is not None and source.eval_dataset is not source.dataset:
        roots["eval_dataset()"] = source.eval_dataset
    parts = {"optimizer": state.optimizers.all, "scheduler": state.optimizers.schedulers}
    for name, each in parts.items():
        roots |= {f"{name} {i}" if i else name: part for i, part in enumerate(each)}
    reach = Reach(context.task, source.dataset, codec=state.optimizers.codec)
    return roots | {"self": context.task}, reach


def _state_tensors(context: StepContext) -> set[int]:
    ids = set(map(id, context.state.parameters.values()))
    for module in context.state.model.modules():
        buffers = module._buffers.items()
        ids |= {
            id(each) for name, each in buffers if name not in module._non_persistent_buffers_set
        }
    return ids
