"""From a dict, file, DictConfig or Config to a checked Config."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf

from elastic.config.schema import Config

ConfigSource = Config | DictConfig | Mapping[str, Any] | str | os.PathLike[str]


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    given: Any = (
        OmegaConf.load(os.fspath(source)) if isinstance(source, str | os.PathLike) else source
    )
    merged = OmegaConf.merge(Config, given, OmegaConf.from_dotlist(list(overrides)))
    config = OmegaConf.to_object(merged)
    assert isinstance(config, Config)
    return config
