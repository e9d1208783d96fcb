"""`Callback`, the base class."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from elastic.events import Event

if TYPE_CHECKING:
    from elastic.trainer import ElasticTrainer


class Callback:
    """Base class for code that watches or steers a run from the driver.

    Callbacks run in the thread of `fit()`, in order, once for each step and event. Steps repeat
    only after a `rollback` event, and with other values only if a `verdict` has caused it. Training
    waits for callbacks only after an evaluation, so `trainer.stop()` on such a record ends the run
    at exactly that step.
    """

    trainer: ElasticTrainer
    """Set by `fit()` before the first call."""

    def on_step(self, record: dict[str, Any]) -> None:
        """`record` is a row of `result.history`, without the metrics that the step lacks."""

    def on_event(self, event: Event) -> None:
        """`event` is an item of `result.events`."""
