"""Trains a `LightningModule` with automatic optimisation. See docs/lightning.md.

Tested on lightning and pytorch-lightning 2.6, with torchmetrics 1.9.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from elastic import ConfigError

if TYPE_CHECKING:
    from elastic import Callback, ElasticTrainer
    from elastic.config import ConfigSource

__all__ = ["from_lightning"]


def from_lightning(
    make_module: Callable[[], Any],
    make_data: Callable[[], Any] | None,
    config: ConfigSource,
    callbacks: Sequence[Callback] = (),
) -> ElasticTrainer:
    """A trainer for the module that `make_module()` builds, here and on every worker.

    `make_data()` gives a `LightningDataModule`, a `DataLoader`, or a pair of the training loader
    and the validation loaders. With None, the module's own loaders are used. The training loader
    decides the batch sizes and the order, where `config` does not.
    """
    if not any(map(importlib.util.find_spec, ("lightning", "pytorch_lightning"))):
        raise ConfigError("from_lightning needs Lightning. Run: pip install lightning")
    from elastic.adapters.lightning.start import make_trainer

    return make_trainer(make_module, make_data, config, callbacks)
