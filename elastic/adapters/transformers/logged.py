"""What a Trainer notes about a micro-batch, as metrics that the history can average."""

import logging
from collections.abc import Mapping
from typing import Any

logger = logging.getLogger("elastic.adapters")

_HISTORYS_OWN = {"step", "epoch", "loss", "grad_norm", "lr", "skipped", "workers", "time"}


class Logged:
    """Takes the place of `trainer.log`, since no callback runs on a worker."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._values: dict[str, Any] = {}
        trainer.log = self._log

    def _log(self, logs: Mapping[str, Any], start_time: float | None = None) -> None:
        for name, value in flattened(logs).items():
            if isinstance(value, str):
                logger.warning("%s: %r", name, value)  # a step's metrics are numbers
            else:
                self._values[name] = value

    def take(self) -> dict[str, Any]:
        """All since the last call."""
        values = flattened(_take_trls(self._trainer) | _take_loss_parts(self._trainer))
        values |= self._values
        self._values = {}
        return values


def _take_trls(trainer: Any) -> dict[str, float]:
    values: dict[str, float] = {}
    piles = getattr(trainer, "_metrics", None)
    for mode in ("train", "eval") if isinstance(piles, dict) else ():
        pile = piles.get(mode, {})  # type: ignore[union-attr]
        values |= {name: sum(each) / len(each) for name, each in pile.items() if each}
        pile.clear()
    values.pop("num_tokens", None)  # one worker's count since it started
    return values


def _take_loss_parts(trainer: Any) -> dict[str, Any]:
    """Of a sentence-transformers loss that returns a dict."""
    values: dict[str, Any] = {}
    for parts in getattr(trainer, "accum_loss_components", {}).values():
        values |= {name: part / parts["steps"] for name, part in parts.items() if name != "steps"}
        parts.clear()
    return values


def flattened(metrics: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dicts and arrays get a column for each item. A name that is taken gets a prefix."""
    flat: dict[str, Any] = {}
    for key, value in metrics.items():
        name = f"{prefix}{key}"
        if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0:
            value = dict(enumerate(value))
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{name}_")
        elif value is not None:
            flat[f"logged_{name}" if name in _HISTORYS_OWN else name] = value
    return flat
