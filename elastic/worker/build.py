"""From a Task to its training state at step 0."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from elastic.comm.generation import meet
from elastic.comm.mesh import Mesh
from elastic.data.loader import Loader
from elastic.data.source import Source
from elastic.protocol.phases import PhaseTracker
from elastic.protocol.worker import WorkerEvent, WorkerSpec
from elastic.state.codec import encode
from elastic.state.exclusion import excluded_by
from elastic.state.loading import initialize
from elastic.state.model_state import InitialModes
from elastic.state.optimizers import Optimizers
from elastic.state.snapshot import capture
from elastic.state.train_state import TrainState
from elastic.step import task_checks
from elastic.step.backward import take_gradient
from elastic.step.compute import forward
from elastic.step.context import StepContext
from elastic.step.joint import embed_ahead
from elastic.step.passes import deal, loaded
from elastic.step.precision import initial_loss_scale
from elastic.step.schedule_checks import check_can_step, checked_schedule
from elastic.task import JointTask, Task, method_of
from elastic.util.seeds import seed_all
from elastic.worker.file_backed import before_sharding
from elastic.worker.mailbox import Mailbox
from elastic.worker.materialize import Blueprint, ties


def build(
    task: Task, spec: WorkerSpec, loader: Loader, mesh: Mesh, mailbox: Mailbox
) -> StepContext:
    """Siblings call it together. Each of the Task's methods runs under a seed of its own."""
    config = spec.config
    seed = spec.build_seed
    task_checks.check_joint_methods(task)
    loader.source.sampler.follow(0, None)
    _check_cursor(loader.source)
    loader.source.announce(0)
    seed_all(seed, "model")
    with before_sharding() if mesh.shard > 1 else contextlib.nullcontext():
        model = task_checks.checked_model(method_of(task, "model")())
        blueprint = Blueprint.of(model)
        if mesh.size > 1:
            from elastic.step.sharding import Sharding, apply_fsdp  # slow to import

            # A slow sibling is awaited here, where no backend's limit for connecting applies.
            meet(mesh.siblings, mailbox.phases)
    sharding = None
    if mesh.size > 1:
        tied = ties(model)
        seed_all(seed, "parallelize")
        model = task_checks.checked_parallelized(
            task, task.parallelize(model, mesh.device_mesh), tied, config
        )
        if mesh.shard > 1:
            apply_fsdp(model, mesh)
    if blueprint:
        blueprint.materialize(model, mesh.device, seed)
    modes = InitialModes(model.to(mesh.device))
    if mesh.size > 1:
        sharding = Sharding(model, mesh, config.train.precision)
    if config.run.init_from:
        _initialize(model, config.run.init_from, blueprint, mailbox)
    elif blueprint:
        blueprint.check(model.state_dict() if spec.resumes else ())
    task_checks.check_exclusions(model, config.checkpoint.exclude)

    seed_all(seed, "optimizer")
    made = task_checks.checked_optimizers(method_of(task, "optimizer")(model), model, mesh)
    optimizers = Optimizers(model, made, config.train.offload_optimizer, config.train.lr_scale)
    modes.keep_untrained([p for p in optimizers.parameters.values() if p.requires_grad])
    for index, optimizer in enumerate(made):
        seed_all(seed, "scheduler")
        returned = method_of(task, "scheduler")(optimizer)
        listed = returned if isinstance(returned, list | tuple) else [returned]
        for scheduler in (each for each in listed if each is not None):
            schedule = checked_schedule(scheduler)
            if not spec.evaluation:
                check_can_step(schedule, loader.source, config.train)
            optimizers.schedules.add(schedule, index, optimizer, is_bare=schedule is not scheduler)
    optimizers.task_schedulers += _own_schedulers(task, optimizers)
    state = TrainState(model, optimizers, initial_loss_scale(config.train.precision), mesh)
    with _without_gradients(model) if spec.evaluation else contextlib.nullcontext():
        context = StepContext(state, task, config, loader, sharding, mailbox.phases)
    context.awaits_weights = bool(blueprint and blueprint.has_blanks and not config.run.init_from)
    capture(state)  # state that cannot be saved should show now, not at the first checkpoint
    if config.train.compile and spec.evaluation:
        _compile_forward(model)
    elif config.train.compile:
        _compile(context)
    return context


@contextlib.contextmanager
def _without_gradients(model: nn.Module) -> Iterator[None]:
    """A `StepContext` made in this block has no buffers for gradients, which outweigh the model."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    yield
    for parameter in trainable:
        parameter.requires_grad_(True)


def _check_cursor(source: Source) -> None:
    """A source's `state_dict()` that cannot be saved should show now, not at a checkpoint."""
    encode(source.sampler.end(1).cursor, "dataset()", lambda key, tensor: None)


def _own_schedulers(task: Task, optimizers: Optimizers) -> list[Any]:
    """Those that `optimizer()` has left on the Task, for `after_update()` to step."""
    found: list[Any] = []
    for value in vars(task).values():
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, LRScheduler) and item not in optimizers.schedulers + found:
                found.append(item)
    return found


def _initialize(
    model: nn.Module, source: str, blueprint: Blueprint | None, mailbox: Mailbox
) -> None:
    found = initialize(model, source)
    if blueprint:
        blueprint.check(found)
    expected = found | excluded_by(model)
    if missing := [key for key in model.state_dict() if key not in expected]:
        message = (
            f"run.init_from lacks {len(missing)} of the model's keys, such as {missing[0]}. "
            "They stay as model() made them"
        )
        mailbox.note(WorkerEvent("warning", message))


def _compile(context: StepContext) -> None:
    """Run one throw-away pass, so that compiling is over before the worker joins."""
    _compile_forward(context.state.model)
    phases = context.phases
    context.phases = PhaseTracker()  # the worker stays in "build", with its longer time limit
    context.source.announce(1, rehearsal=True)
    turns = deal(context, context.source.micro_batches(1), range(1))
    for turn, batch, _ in loaded(context, turns if isinstance(context.task, JointTask) else []):
        embed_ahead(context, turn.batch_id, batch)
    for turn, batch, samples in loaded(context, turns):
        loss = forward(context, turn.batch_id, batch, samples)
        if all(term is None or term.requires_grad for term in loss.terms):
            take_gradient(context, loss._replace(weight=1.0))
    context.state.clear_gradients()
    context.phases = phases


def _compile_forward(module: nn.Module) -> None:
    """Compile in place, so that key names stay. `Module.compile` would skip torch's containers."""
    if type(module).forward is nn.Module.forward:  # loss() calls its children
        for child in module.children():
            _compile_forward(child)
        return
    eager = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        return eager(*args, **kwargs)

    # Static shapes: when a kernel turns dynamic depends on what a worker has seen before.
    module.forward = functools.wraps(eager)(torch.compile(forward, dynamic=False))
