"""A small byte-level GPT, trained from scratch on any text."""

from __future__ import annotations

import os
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

import torch
from torch.nn import functional as F
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from elastic import ConfigError, DataError, Loss, Task
from elastic.recipes import arguments, language
from elastic.recipes.gpt import GPT
from elastic.recipes.text_files import Bytes, ByteWindows, text_files

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass
class TextGPT(Task):
    """Trains a byte-level GPT from scratch on the text at `path`."""

    path: str | os.PathLike[str]
    """A text file, or a folder of them, that every worker can read."""
    _: KW_ONLY
    layers: int = 2
    width: int = 64
    heads: int = 4
    context: int = 64
    """Bytes in one sample."""
    dropout: float = 0.1
    lr: float = 3e-3
    weight_decay: float = 0.1
    warmup: float = 0.05
    """The part of the run over which the learning rate rises."""
    eval_fraction: float = 0.05
    """The part of the text, at its end, that is held out. 0 for no evaluation."""
    max_eval_samples: int = 2048

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise ConfigError(f"TextGPT: path is {self.path!r}. Give a text file or a folder.")
        # Workers need not share this process's current folder.
        self.path = os.path.abspath(os.path.expanduser(self.path))
        arguments.check_counts(self, "layers", "width", "heads", "context", "max_eval_samples")
        arguments.check_numbers(self, "lr", "weight_decay")
        arguments.check_numbers(self, "dropout", "warmup", "eval_fraction", below=1)
        if self.width % self.heads:
            raise ConfigError(
                f"TextGPT: {self.heads} heads do not divide a width of {self.width}. "
                "Make width a multiple of heads."
            )

    def model(self) -> GPT:
        return GPT(self.layers, self.width, self.heads, self.context, self.dropout)

    def optimizer(self, model: GPT) -> Optimizer:
        return language.adamw(model, self.lr, self.weight_decay)

    def scheduler(self, optimizer: Optimizer) -> LRScheduler:
        return language.warmup_cosine(optimizer, self.progress.total_steps, self.warmup)

    def dataset(self) -> ByteWindows:
        return self._datasets()[0]

    def eval_dataset(self) -> ByteWindows | None:
        return self._datasets()[1] if self.eval_fraction else None

    def loss(self, model: GPT, batch: torch.Tensor) -> Loss:
        logits = model(batch[:, :-1]).flatten(0, 1)
        targets = batch[:, 1:].flatten()
        return Loss(F.cross_entropy(logits, targets), weight=len(targets))

    def parallelize(self, model: GPT, mesh: DeviceMesh) -> GPT:
        """Splits each block's attention by heads, and its MLP by hidden units."""
        from torch.distributed.tensor.parallel import (
            ColwiseParallel,
            ParallelStyle,
            RowwiseParallel,
            parallelize_module,
        )

        ranks = mesh["tensor"].size()
        if ranks == 1:
            return model
        if self.heads % ranks:
            raise ConfigError(
                f"TextGPT: mesh.tensor is {ranks}, which does not divide {self.heads} heads. "
                "Make heads a multiple of mesh.tensor."
            )
        plan: dict[str, ParallelStyle] = {
            **{name: ColwiseParallel() for name in ("query", "key", "value", "up")},
            **{name: RowwiseParallel() for name in ("mix", "down")},
        }
        for block in model.blocks:
            # Every rank built the same weights from the same seed, so none need be sent.
            parallelize_module(block, mesh["tensor"], plan, src_data_rank=None)
        return model

    def _datasets(self) -> tuple[ByteWindows, ByteWindows]:
        text = Bytes(text_files(os.fspath(self.path)))
        windows = (len(text) - 1) // self.context
        needed = 2 if self.eval_fraction else 1
        if windows < needed:
            raise DataError(
                f"{self.path} holds {len(text)} bytes of text, and a context of {self.context} "
                f"needs at least {needed * self.context + 1}. Add text, or lower `context`."
            )
        train, held_out = language.split(windows, self.eval_fraction, self.max_eval_samples)
        return ByteWindows(text, self.context, train), ByteWindows(text, self.context, held_out)
