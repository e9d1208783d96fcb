"""Elastic PyTorch training on Ray: the cluster can change, the training run does not."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from elastic.callbacks import Callback, EarlyStopping, KeepBest, MLflow, Tune, WandB
    from elastic.config import Config
    from elastic.debug.replaying import replay
    from elastic.errors import (
        CheckpointError,
        ClusterError,
        ConfigError,
        DataError,
        ElasticError,
        TaskError,
    )
    from elastic.events import Event
    from elastic.result import Evaluation, Result
    from elastic.state.loading import load_weights
    from elastic.step.clip import clip_grad_norm_
    from elastic.task import JointTask, Loss, Progress, Schedule, Task
    from elastic.trainer import ElasticTrainer

__all__ = [
    "Callback",
    "CheckpointError",
    "ClusterError",
    "Config",
    "ConfigError",
    "DataError",
    "EarlyStopping",
    "ElasticError",
    "ElasticTrainer",
    "Evaluation",
    "Event",
    "JointTask",
    "KeepBest",
    "Loss",
    "MLflow",
    "Progress",
    "Result",
    "Schedule",
    "Task",
    "TaskError",
    "Tune",
    "WandB",
    "clip_grad_norm_",
    "load_weights",
    "replay",
]

# Names load on first use, so that `elastic --help` and the coordinator never import torch.
_HOMES = {
    "callbacks": ["Callback", "EarlyStopping", "KeepBest", "MLflow", "Tune", "WandB"],
    "config": ["Config"],
    "debug.replaying": ["replay"],
    "errors": [
        "CheckpointError",
        "ClusterError",
        "ConfigError",
        "DataError",
        "ElasticError",
        "TaskError",
    ],
    "events": ["Event"],
    "result": ["Evaluation", "Result"],
    "state.loading": ["load_weights"],
    "step.clip": ["clip_grad_norm_"],
    "task": ["JointTask", "Loss", "Progress", "Schedule", "Task"],
    "trainer": ["ElasticTrainer"],
}


def __getattr__(name: str) -> Any:
    if name in ("adapters", "callbacks", "data", "recipes", "testing"):
        return import_module(f"elastic.{name}")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"elastic.{module}"), name)
    raise AttributeError(f"module 'elastic' has no attribute {name!r}")
