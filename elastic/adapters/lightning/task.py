"""The Task that a LightningModule and its data become."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from elastic import Config, Loss, Schedule, Task
from elastic.adapters.lightning import validation
from elastic.adapters.lightning.attached import Attached, Unmoved
from elastic.adapters.lightning.data import TRAINING, VALIDATION, Data, Preparation
from elastic.adapters.lightning.epochs import EpochState
from elastic.adapters.lightning.hooks import TRANSFER
from elastic.adapters.lightning.library import overrides, own_generators
from elastic.adapters.lightning.loaders import (
    Slot,
    TrainingLoader,
    validation_loaders,
    validation_set,
)
from elastic.adapters.lightning.logs import Entry, column
from elastic.adapters.lightning.optimizers import Paced, paced, read_optimizers
from elastic.adapters.lightning.stand_in import Position
from elastic.adapters.lightning.training import step_records, training_loss


class LightningTask(Task):
    def __init__(
        self,
        make_module: Callable[[], Any],
        make_data: Callable[[], Any] | None,
        config: Config,
        preparation: Preparation,
        **settings: Any,
    ) -> None:
        vars(self).update(settings)  # a run records a Task's plain attributes
        self._make_module = make_module
        self._make_data = make_data
        self._config = config
        self._preparation = preparation
        self._validation: tuple[tuple[int, bool], list[Entry]] | None = None
        """The validation that this worker has started, and what its start hook has logged."""

    def setup(self, device: torch.device) -> None:
        self._device = device
        self._seed = torch.initial_seed() ^ 1  # follows from the run's, and is not the data's
        self._data = Data(self._make_data)
        # The trainer asks for the data before the model, and a module may have a part in that.
        opener = self._attach()
        opener.open_data(self._preparation)
        self._giver = opener.module if opener.gives_loaders() else None
        self._unused: Attached | None = opener
        self._validates = overrides(opener.module, "validation_step")
        owners = opener.module, self._data.datamodule
        self._moves = any(overrides(owner, hook) for owner in owners for hook in TRANSFER[:2])

    def _attach(self) -> Attached:
        position = Position(lambda: self.progress)
        with own_generators(self._seed):
            module = self._make_module()
        return Attached(module, self._data, self._config, self._device, position)

    def dataset(self) -> Any:
        self._loader = TrainingLoader.of(self._data.loaders(TRAINING, self._giver))
        return self._loader.dataset

    def eval_dataset(self) -> Any:
        given = self._data.loaders(VALIDATION, self._giver) if self._validates else None
        loaders = validation_loaders(given)
        self._collators = [loader.collate_fn for loader in loaders]
        return validation_set(loaders) if loaders else None

    def collate(self, samples: list[Any]) -> Any:
        wrapped = Unmoved if self._moves else lambda batch: batch
        if not isinstance(samples[0], Slot):
            return wrapped(self._loader.collate(samples)), len(samples)
        return [
            slot._replace(samples=wrapped(self._collators[slot.loader](slot.samples)))
            for slot in samples
            if slot.size
        ]

    def model(self) -> Any:
        self._validation = None
        self._attached = self._unused or self._attach()
        self._unused = None
        self._attached.set_up_module(self._preparation)
        self._modes = [(each, each.training) for each in self._attached.module.modules()]
        return self._attached.module

    def optimizer(self, model: Any) -> Any:
        while self._modes:  # the trainer has switched to train mode, and Lightning does not
            each, training = self._modes.pop()
            each.training = training
        trainer = self._attached.trainer
        size = self._config.train.global_batch_size
        self._attached.position.is_regrouped = size != (self._loader.batch_size or 1)
        optimizer, configs = read_optimizers(model.configure_optimizers())
        trainer.optimizers.append(optimizer)
        trainer.lr_scheduler_configs.extend(configs)
        return optimizer

    def scheduler(self, optimizer: Any) -> list[Any]:
        attached = self._attached
        epochs = self._epochs = EpochState(attached)
        attached.position.logged = lambda: epochs.latest
        every = (self._config.train.eval_every_steps or 0) if self._collators else None
        self._schedulers: list[Paced] = [
            paced(config, attached, epochs, every)
            for config in attached.trainer.lr_scheduler_configs
        ]
        epochs.start()
        return [*(each.schedule() for each in self._schedulers), Schedule(epochs, "epoch")]

    def loss(self, model: Any, batch: Any) -> Loss:
        if self.progress.training:
            self._validation = None
            return training_loss(self._attached, self._epochs, *batch)
        self._start_validation()
        score = partial(validation.validation_loss, self._attached, batch, len(self._collators))
        return self._attached.as_forward(score)

    def after_update(self, model: Any) -> Loss:
        position = self._attached.position
        position.updated = True
        try:
            row = self._epochs.after_update(*step_records(self.progress.sums, self._device))
            for scheduler in self._schedulers:
                scheduler.follow_training()
        finally:
            position.updated = False
        return Loss(None, metrics={column(name): value for name, value in row.items()})

    def eval_metrics(self, outputs: dict[str, Any]) -> Mapping[str, Any]:
        started = self._start_validation()
        self._validation = None
        values = validation.end(self._attached, self._epochs, started, outputs[validation.RECORDS])
        for each in self._schedulers:
            if each.reads_validation:
                strict = each.config.strict and each.awaits_validation()
                values[each.monitor] = validation.monitored(
                    each.monitor, strict, values, self._epochs.latest
                )
        return {column(name): value for name, value in values.items()}

    def _start_validation(self) -> list[Entry]:
        key = self.progress.step, self.progress.rehearsal
        if self._validation is None or self._validation[0] != key:
            self._validation = key, validation.start(self._attached, self._seed)
        return self._validation[1]
