"""In the driver: from the user's function to a Task, a config and callbacks."""

import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

from elastic import Callback, ElasticTrainer, KeepBest
from elastic.adapters.transformers import coverage, sentence_losses, settings
from elastic.adapters.transformers.building import build_in_driver
from elastic.adapters.transformers.callbacks import TrainerCallbacks
from elastic.adapters.transformers.sentences import JointSentenceTask
from elastic.adapters.transformers.task import TrainerTask, judged_column
from elastic.config import ConfigSource


def adapt(
    make_trainer: Callable[[], Any], source: ConfigSource, callbacks: Sequence[Callback]
) -> tuple[ElasticTrainer, list[str]]:
    """Also returns the warnings: what the Trainer asks for and will not get."""
    trainer, default_args = build_in_driver(make_trainer)
    args = trainer.args
    coverage.refuse_unsupported(trainer)
    mini_batch = sentence_losses.remove_gradient_cache(trainer)
    is_joint = sentence_losses.is_joint(trainer)
    config, length = settings.configured(trainer, source, is_joint, mini_batch)
    notes = [
        *coverage.unused_arguments(args, default_args, config, is_joint),
        *coverage.uncalled_methods(trainer),
        *coverage.uncalled_hooks(trainer),
        *coverage.missing_uploads(args),
        *sentence_losses.notes(trainer),
    ]
    train = config.train
    task = (JointSentenceTask if is_joint else TrainerTask)(
        make_trainer,
        seed=config.run.seed,
        global_batch_size=train.global_batch_size,
        micro_batch_size=train.micro_batch_size,
        precision=train.precision,
    )
    # A resume names the Task's plain attributes that have changed.
    vars(task).update(settings.recorded(trainer))
    if path := _import_path(make_trainer):
        config.task["make_trainer"] = path
    own: list[Callback] = [TrainerCallbacks(trainer, length)]
    keeps_best = any(isinstance(each, KeepBest) for each in callbacks or ())
    if (args.load_best_model_at_end or args.save_strategy == "best") and not keeps_best:
        own.append(KeepBest(judged_column(args), "max" if args.greater_is_better else "min"))
    return ElasticTrainer(task, config, [*own, *(callbacks or ())]), notes


def _import_path(function: Callable[[], Any]) -> str | None:
    """By which `elastic export` and `elastic replay` find the function again."""
    module = getattr(function, "__module__", "__main__")
    path = f"{module}:{getattr(function, '__qualname__', '')}"
    try:
        return path if module != "__main__" and pkgutil.resolve_name(path) is function else None
    except (ImportError, AttributeError, ValueError):
        return None
