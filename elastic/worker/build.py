"""From a Task to a Learner at step 0."""

import functools
from typing import Any

import torch
from torch import nn

from elastic.comm.mesh import Mesh
from elastic.comm.team import meet
from elastic.data.loader import Loader
from elastic.pulse import Pulse
from elastic.seeds import seed_all
from elastic.state.loading import initialize
from elastic.state.snapshot import capture
from elastic.step.compute import forward_passes, places, run_backward
from elastic.step.learner import Learner
from elastic.step.optimizers import Optimizers
from elastic.task import Task, method_of
from elastic.worker import contract
from elastic.worker.desk import Desk
from elastic.worker.materialize import Blueprint, ties
from elastic.worker.messages import Job, Remark


def build(task: Task, job: Job, loader: Loader, mesh: Mesh, desk: Desk) -> Learner:
    config, seed = job.config, job.config.run.seed
    loader.feed.announce(0)
    seed_all(seed, "model")
    model = contract.checked_model(method_of(task, "model")())
    blueprint = Blueprint.of(model)
    sharding = None
    if mesh.size > 1:
        from elastic.step.sharding import Sharding, apply_fsdp  # slow to import

        tied = ties(model)
        meet(mesh.siblings, desk.pulse)  # here, not under a backend's limit for connecting
        seed_all(seed, "parallelize")
        model = contract.checked_plan(task, task.parallelize(model, mesh.device_mesh), tied, config)
        if mesh.shard > 1:
            apply_fsdp(model, mesh)
    if blueprint:
        blueprint.materialize(model, mesh.device, seed)
    model.to(mesh.device).train()
    if mesh.size > 1:
        sharding = Sharding(model, mesh, config.train.precision)
    if config.run.init_from:
        _initialize(model, config.run.init_from, blueprint, desk)
    elif blueprint:
        blueprint.check(model.state_dict() if job.resumes else ())
    contract.check_exclusions(model, config.checkpoint.exclude)

    seed_all(seed, "optimizer")
    made = contract.checked_optimizers(method_of(task, "optimizer")(model), model, mesh)
    optimizers = Optimizers(model, made, config.train.offload_optimizer)
    for optimizer in made:
        seed_all(seed, "scheduler")
        if (scheduler := method_of(task, "scheduler")(optimizer)) is not None:
            optimizers.schedulers.append(contract.checked_scheduler(scheduler))
    learner = Learner(task, config, loader, mesh, model, optimizers, sharding, desk.pulse)
    capture(learner)  # state that cannot be saved should show now, not at the first checkpoint
    if config.train.compile:
        _compile(learner)
    return learner


def _initialize(model: nn.Module, source: str, blueprint: Blueprint | None, desk: Desk) -> None:
    loaded = initialize(model, source)
    if blueprint:
        blueprint.check(loaded)
    if missing := [key for key in model.state_dict() if key not in loaded]:
        message = (
            f"run.init_from lacks {len(missing)} of the model's keys, such as {missing[0]}. "
            "They stay as model() made them"
        )
        desk.note(Remark("warning", message))


def _compile(learner: Learner) -> None:
    """One throw-away pass compiles before the worker joins."""
    _compile_forward(learner.model)
    pulse, learner.pulse = learner.pulse, Pulse()  # compiling counts as starting, not as a hang
    learner.feed.announce(1)
    wanted = places(learner, 1, range(1), learner.feed.order.micro_batches(1), training=True)
    for _, _, outcome in forward_passes(learner, range(1), wanted):
        if outcome.loss.requires_grad:
            run_backward(learner, outcome, 1.0)
    learner.clear_gradients()
    learner.pulse = pulse


def _compile_forward(module: nn.Module) -> None:
    """In place, so that key names stay. `Module.compile` would skip torch's own containers."""
    if type(module).forward is nn.Module.forward:  # loss() calls its children
        for child in module.children():
            _compile_forward(child)
        return
    eager = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        return eager(*args, **kwargs)

    # Static shapes: when a kernel turns dynamic depends on what a worker has seen before.
    module.forward = functools.wraps(eager)(torch.compile(forward, dynamic=False))
