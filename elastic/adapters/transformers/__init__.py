"""`from_transformers`: a `transformers.Trainer` as an `ElasticTrainer`.

The user's function builds the Trainer in the driver and on every worker. The driver's gives the
config and runs the callbacks. A worker's gives the model, the optimizer, the data and the loss.
No Trainer runs its own loop.
"""

import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import Any

from elastic import Callback, ConfigError, ElasticTrainer, TaskError
from elastic.config import ConfigSource

__all__ = ["from_transformers"]


def from_transformers(
    make_trainer: Callable[[], Any],
    config: ConfigSource | None = None,
    callbacks: Sequence[Callback] = (),
) -> ElasticTrainer:
    """`make_trainer` takes no arguments, and builds the model, the data and the Trainer.

    The config follows from its `TrainingArguments`, and `config` overrides that. Whatever is not
    honoured is named here, in a warning or an error.
    """
    if missing := [name for name in ("transformers", "accelerate") if find_spec(name) is None]:
        raise ConfigError(
            f"from_transformers needs {' and '.join(missing)}. Install elastic-trainer with its "
            "`hf` extra."
        )
    if not callable(make_trainer):
        raise TaskError(
            f"from_transformers got a {type(make_trainer).__name__}. Give a function that builds "
            "the model, the data and the Trainer, and returns the Trainer: each worker calls it."
        )
    from elastic.adapters.transformers.adapt import adapt

    trainer, notes = adapt(make_trainer, {} if config is None else config, callbacks)
    for note in notes:
        warnings.warn(f"from_transformers: {note}", stacklevel=2)
    return trainer
