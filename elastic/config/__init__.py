"""The settings of a run."""

from elastic.config.load import ConfigSource, load_config
from elastic.config.schema import (
    CheckpointConfig,
    Config,
    ControlConfig,
    FaultsConfig,
    MeshConfig,
    RunConfig,
    ScalingConfig,
    TrainConfig,
)

__all__ = [
    "CheckpointConfig",
    "Config",
    "ConfigSource",
    "ControlConfig",
    "FaultsConfig",
    "MeshConfig",
    "RunConfig",
    "ScalingConfig",
    "TrainConfig",
    "load_config",
]
