"""Completing a config with what the DataLoader says."""

from typing import Any

from elastic import Config, ConfigError
from elastic.adapters.lightning.loaders import TrainingLoader
from elastic.config import ConfigSource, load_config

_ANY_SPLIT = ("train.micro_batch_size=1", "mesh.shard=1")


def provisional(source: ConfigSource) -> Config:
    """Enough to open the data with. A mistake in the config so shows before any download."""
    return load_config(source, ["train.global_batch_size=1", *_ANY_SPLIT])


def completed(source: ConfigSource, loader: TrainingLoader, validates: bool) -> Config:
    def load(overrides: tuple[str, ...] = (), **defaults: Any) -> Config:
        keys = {f"train.{key}": value for key, value in defaults.items()}
        return load_config(source, overrides, keys)

    size = loader.batch_size or 1
    defaults: dict[str, Any] = {
        "global_batch_size": size,
        "shuffle": loader.shuffle,
        "drop_last": loader.drop_last,
        "loader_workers": min(loader.loader.num_workers, 256),
    }
    whole = load(_ANY_SPLIT, **defaults).train.global_batch_size
    defaults["micro_batch_size"] = min(size, whole)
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
