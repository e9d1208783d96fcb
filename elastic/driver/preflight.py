"""What can be checked before a cluster starts."""

import logging
import os
import sys
import time
import uuid
from dataclasses import replace
from typing import Any

import cloudpickle

from elastic.config import Config, ScalingConfig
from elastic.errors import ConfigError, TaskError
from elastic.protocol.membership import Rules
from elastic.ray_backend.pickling import dumps_by_value
from elastic.rundir.storage import is_uri
from elastic.task import Task, is_function, overrides

MAX_TASK_BYTES = 64 << 20
_NEVER_S = 1e9


def checked_task(task: Any) -> Task:
    if isinstance(task, type) and issubclass(task, Task):
        raise TaskError(f"ElasticTrainer needs an instance: pass {task.__name__}(), not the class.")
    if not isinstance(task, Task):
        raise TaskError(f"{type(task).__name__} is no Task. Subclass elastic.Task.")
    for name in ("model", "optimizer", "dataset", "loss"):
        if not overrides(task, name):
            is_joint = name == "loss" and hasattr(task, "joint_loss")
            raise TaskError(
                f"{type(task).__name__} has no {name}() method. Every Task needs one."
                + (" For embed() and joint_loss(), subclass elastic.JointTask." if is_joint else "")
            )
    for name in vars(task):
        if callable(getattr(Task, name, None)) and not is_function(getattr(task, name)):
            raise TaskError(
                f"The attribute self.{name} hides the Task's {name}() method. Give it another name."
            )
    return task


def pickled(task: Task, local: bool = False) -> bytes:
    """A local run pickles too, so that it refuses the Tasks that a cluster would."""
    dumps = cloudpickle.dumps if local and "ray" not in sys.modules else dumps_by_value
    dumps(None)  # imports Ray here, so that a failure of that is not blamed on the Task
    try:
        data = dumps(task)
    except Exception as error:
        culprit = "something that its methods use"
        for name, value in vars(task).items():
            try:
                dumps(value)
            except Exception:
                culprit = f"self.{name}"
                break
        raise TaskError(
            f"The Task cannot be pickled to the workers, because of {culprit}: {error}. "
            "Open files, locks and connections in setup() or dataset(), which run on each worker."
        ) from None
    if len(data) > MAX_TASK_BYTES:
        raise TaskError(
            f"The Task pickles to {len(data) >> 20} MiB, over the limit of {MAX_TASK_BYTES >> 20}. "
            "Keep a path on it, and open the data in dataset() and the weights in model()."
        )
    return data


def run_location(config: Config) -> str:
    """The run's folder, absolute and with any credentials."""
    name = config.run.name or f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
    root = config.run.storage_path
    if is_uri(root):
        base, mark, query = root.partition("?")
        return f"{base.rstrip('/')}/{name}{mark}{query}"
    path = os.path.abspath(os.path.expanduser(root))
    if f"{os.sep}runtime_resources{os.sep}" in os.path.realpath(path):
        raise ConfigError(
            f"run.storage_path ({root}) lies in this Ray job's working folder, which is a "
            "temporary copy that Ray deletes. Give an absolute path that all nodes share, or a URI."
        )
    return os.path.join(path, name)


def with_one_worker(config: Config) -> Config:
    """For a local run. Of `scaling`, only what decides bits stays: the device and the threads."""
    given = config.scaling
    scaling = ScalingConfig(use_gpu=given.use_gpu, cpus_per_worker=given.cpus_per_worker)
    return replace(config, scaling=scaling)


def rules(config: Config) -> Rules:
    faults = config.faults
    if config.run.local:  # its worker may sit at a breakpoint for as long as it likes
        faults = replace(
            faults, silence_timeout_s=_NEVER_S, hang_timeout_s=_NEVER_S, startup_timeout_s=_NEVER_S
        )
    return Rules(
        replica_size=config.mesh.size,
        min_workers=config.min_workers,
        spares=config.scaling.spares,
        silence_timeout_s=faults.silence_timeout_s,
        hang_timeout_s=faults.hang_timeout_s,
        startup_timeout_s=faults.startup_timeout_s,
        max_failures=faults.max_failures,
        copies_to_memory=config.mesh.size > 1 and bool(config.checkpoint.memory_every_steps),
        verify_every_steps=faults.verify_every_steps or 0,
        node_timeout_s=faults.node_timeout_s or max(1.0, faults.silence_timeout_s / 15),
    )


def log_levels() -> dict[str, int]:
    """The levels that the user has set for the root logger and for ours, for workers to adopt."""
    ours = [
        name for name in list(logging.root.manager.loggerDict) if name.split(".")[0] == "elastic"
    ]
    levels = {name: level for name in ours if (level := logging.getLogger(name).level)}
    if logging.root.level != logging.WARNING:  # Python's default
        levels[logging.root.name] = logging.root.level
    return levels


def import_path() -> tuple[str, ...]:
    return tuple(os.path.abspath(path) for path in sys.path)
