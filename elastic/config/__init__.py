"""The settings of a run."""

from elastic.config.dump import dump_config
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
from elastic.config.secrets import is_secret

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
    "dump_config",
    "is_secret",
    "load_config",
]
