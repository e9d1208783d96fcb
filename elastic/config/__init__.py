"""The settings of a run: their schema, and how they are loaded and written down."""

from elastic.config.load import ConfigSource, load_config
from elastic.config.schema import (
    CheckpointConfig,
    Config,
    ControlConfig,
    FaultsConfig,
    MeshConfig,
    RunConfig,
    ScalingConfig,
    TrackConfig,
    TrainConfig,
)
from elastic.config.secrets import dump_config, is_secret

__all__ = [
    "CheckpointConfig",
    "Config",
    "ConfigSource",
    "ControlConfig",
    "FaultsConfig",
    "MeshConfig",
    "RunConfig",
    "ScalingConfig",
    "TrackConfig",
    "TrainConfig",
    "dump_config",
    "is_secret",
    "load_config",
]
