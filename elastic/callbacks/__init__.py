"""`Callback`, the callbacks that judge evaluations, and the trackers."""

from elastic.callbacks.base import Callback
from elastic.callbacks.judging import EarlyStopping, KeepBest, Mode
from elastic.callbacks.mlflow import MLflow
from elastic.callbacks.tune import Tune
from elastic.callbacks.wandb import WandB

__all__ = ["Callback", "EarlyStopping", "KeepBest", "MLflow", "Mode", "Tune", "WandB"]
