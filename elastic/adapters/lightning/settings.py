"""Completing a config with what the DataLoader says."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from elastic import Config, ConfigError
from elastic.adapters.lightning.loaders import TrainingLoader
from elastic.config import ConfigSource, TrainConfig, load_config


def provisional(source: ConfigSource) -> Config:
    """Enough to open the data with. A mistake in the config so shows before any download."""
    ones = ("train.global_batch_size", "train.micro_batch_size", "mesh.shard")
    return load_config(source, [f"{key}=1" for key in ones])


def completed(source: ConfigSource, loader: TrainingLoader, validates: bool) -> Config:
    given = _given_keys(source)

    def load(**defaults: Any) -> Config:
        missing = {key: value for key, value in defaults.items() if key not in given}
        return load_config(source, [f"train.{key}={value}" for key, value in missing.items()])

    size = loader.batch_size or 1
    defaults = {
        "global_batch_size": size,
        "shuffle": loader.shuffle,
        "drop_last": loader.drop_last,
        "loader_workers": min(loader.loader.num_workers, 256),
    }
    if "global_batch_size" in given:
        size = min(size, load(**defaults, micro_batch_size=1).train.global_batch_size)
    defaults["micro_batch_size"] = size
    train = load(**defaults).train
    if loader.batch_size is None and train.micro_batch_size != 1:
        raise ConfigError(
            "The training loader has batch_size=None, so each of its samples is a batch. Leave "
            "train.micro_batch_size out, and count those batches in train.global_batch_size."
        )
    steps, rest = divmod(loader.length() or 0, train.global_batch_size)
    if validates and (steps := steps + bool(rest and not train.drop_last)):
        defaults["eval_every_steps"] = steps
    return load(**defaults)


def _given_keys(source: Any) -> set[str]:
    """The keys of `train` that the user has set. In a `Config`, those that are not the default."""
    if isinstance(source, str | os.PathLike):
        try:
            source = yaml.safe_load(Path(source).expanduser().read_bytes())
        except (OSError, ValueError, yaml.YAMLError):
            source = load_config(source)  # which says what is wrong, and where
    if isinstance(source, Config):
        defaults = asdict(TrainConfig())
        return {key for key in defaults if getattr(source.train, key) != defaults[key]}
    train = source.get("train") if isinstance(source, Mapping) else None
    if isinstance(train, TrainConfig):
        return _given_keys(Config(train=train))
    # A DictConfig leaves its missing values out of `in`.
    return {key for key in train if key in train} if isinstance(train, Mapping) else set()
