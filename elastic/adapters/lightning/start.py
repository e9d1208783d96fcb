"""In the driver: looking at the module and its data, and saying what will not be honoured."""

import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader

from elastic import Callback, Config, ConfigError, ElasticTrainer, Progress, TaskError
from elastic.adapters.lightning.attached import Attached
from elastic.adapters.lightning.data import TRAINING, VALIDATION, Data, Preparation
from elastic.adapters.lightning.hooks import uncalled
from elastic.adapters.lightning.hparams import settings_of
from elastic.adapters.lightning.library import overrides, own_generators, package_of
from elastic.adapters.lightning.loaders import TrainingLoader, validation_loaders
from elastic.adapters.lightning.settings import completed, provisional
from elastic.adapters.lightning.stand_in import Position
from elastic.adapters.lightning.task import LightningTask
from elastic.config import ConfigSource


def make_trainer(
    make_module: Callable[[], Any],
    make_data: Callable[[], Any] | None,
    source: ConfigSource,
    callbacks: Sequence[Callback],
) -> ElasticTrainer:
    _check_arguments(make_module, make_data, callbacks)
    config = provisional(source)
    preparation = Preparation()
    with own_generators(config.run.seed):
        module = make_module()
        data = Data(make_data)
        attached = Attached(module, data, config, torch.device("cpu"), Position(_no_progress))
        attached.open_data(preparation)
        training = TrainingLoader.of(data.loaders(TRAINING, module))
        validates = overrides(module, "validation_step")
        validation = validation_loaders(data.loaders(VALIDATION, module))
        config = completed(source, training, validates and bool(validation))
    for message in _warnings(attached, config, training, validation):
        warnings.warn(message, stacklevel=3)
    attached.detach()
    settings = settings_of("hparams", module.hparams)
    if data.datamodule is not None:
        settings |= settings_of("data", data.datamodule.hparams)
    on_workers = replace(preparation, in_driver=False)
    task = LightningTask(make_module, make_data, config, on_workers, **settings)
    weakref.finalize(task, preparation.remove_files)
    return ElasticTrainer(task, config, callbacks)


def _no_progress() -> Progress:
    raise TaskError("The driver trains nothing.")


def _check_arguments(make_module: Any, make_data: Any, callbacks: Sequence[Any]) -> None:
    makers = {"make_module": make_module} | ({} if make_data is None else {"make_data": make_data})
    for name, given in makers.items():
        if isinstance(given, torch.nn.Module) or not callable(given):
            raise TaskError(
                f"{name} is a {type(given).__name__}. Every worker builds its own, so pass a "
                f"class or a function, such as lambda: {type(given).__name__}(...)."
            )
    for callback in callbacks or ():
        if package_of(callback, "Callback"):
            raise ConfigError(
                f"callbacks holds Lightning's {type(callback).__name__}, which needs Lightning's "
                "Trainer. Use elastic.EarlyStopping, elastic.KeepBest or an elastic.Callback of "
                "your own. Checkpoints and a progress bar need no callback."
            )


def _trained_in_eval_mode(module: torch.nn.Module) -> str | None:
    """The first such network. A frozen one, or a single layer, is taken to be meant."""
    for name, each in module.named_modules(prefix="self"):
        is_network = next(each.children(), None) is not None
        if is_network and not each.training and any(p.requires_grad for p in each.parameters()):
            return name
    return None


def _warnings(
    attached: Attached, config: Config, training: TrainingLoader, validation: list[DataLoader]
) -> Iterator[str]:
    module, data = attached.module, attached.data
    kind = type(module).__name__
    givers = [(data.giver(hook, module), hook) for hook in (TRAINING, VALIDATION)]
    if hooks := uncalled(module, data.datamodule, givers):
        yield f"from_lightning does not call these hooks: {'; '.join(hooks)}."
    if config.train.compile and not overrides(module, "forward"):
        yield (
            f"train.compile compiles forward(), and {kind} has none. Add one, and call self(...) "
            "in its steps."
        )
    if resting := _trained_in_eval_mode(module):
        yield (
            f"{resting} is in eval mode, as from_pretrained leaves a network. As in Lightning, it "
            f"trains that way, with no dropout. If that is not meant, call {resting}.train()."
        )
    validates = overrides(module, "validation_step")
    if validates and not validation:
        yield f"{kind}.validation_step is never called, since there is no validation loader."
    if validation and not validates:
        yield f"The validation loader is not used, since {kind} has no validation_step."
    if validates and validation and training.length() is None and not config.train.eval_every_steps:
        yield (
            "The training data is an iterable, so validation runs at the end and not after each "
            "epoch. Set train.eval_every_steps."
        )
    for option in ("worker_init_fn", "generator"):
        if any(getattr(loader, option) is not None for loader in (training.loader, *validation)):
            yield f"A loader's {option} is not used: run.seed decides the order and every draw."
