"""A worker's side: the Task that takes each of its parts from a Trainer."""

import math
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from transformers import optimization

from elastic import ConfigError, Loss, Schedule, Task
from elastic.adapters.transformers import accumulation, evaluation, loaders, sentence_losses
from elastic.adapters.transformers.building import build_on_worker
from elastic.adapters.transformers.logged import Logged
from elastic.adapters.transformers.precision import narrow_forward
from elastic.data import Planned

REFERENCE_SYNC = "SyncRefModelCallback"
"""TRL's one callback that changes weights. It runs on the workers."""
_BY_METRIC = (ReduceLROnPlateau, getattr(optimization, "GreedyLR", ReduceLROnPlateau))


class TrainerTask(Task):
    """`make_trainer` is the user's function, or its path as `module:name`."""

    _trainer: Any = None

    def __init__(
        self,
        make_trainer: Callable[[], Any] | str,
        seed: int,
        global_batch_size: int,
        micro_batch_size: int,
        precision: str,
    ) -> None:
        is_path = isinstance(make_trainer, str)
        self._make_trainer: Any = pkgutil.resolve_name(make_trainer) if is_path else make_trainer  # type: ignore[arg-type]
        self._seed = seed
        self._global_batch_size = global_batch_size
        self._micro_batch_size = micro_batch_size
        self._precision = precision

    @property
    def _sizes(self) -> tuple[int, int, bool]:
        return self._global_batch_size, self._micro_batch_size, hasattr(self, "joint_loss")

    def setup(self, device: torch.device) -> None:
        self._device = device
        self._build()

    def _build(self) -> None:
        self._trainer = None  # the old model goes before the new one comes
        forced: dict[str, Any] = {name: name == self._precision for name in ("bf16", "fp16")}
        forced |= sizes_as_arguments(*self._sizes)
        trainer = self._trainer = build_on_worker(
            self._make_trainer, self._device, self._seed, forced
        )
        sentence_losses.remove_gradient_cache(trainer)
        self._logged = Logged(trainer)
        self._train_loader = loaders.train_loader(trainer)
        self._eval_loaders = loaders.eval_loaders(trainer)
        self._plan = plan_of(self._train_loader, self._seed, *self._sizes)
        self._is_untouched = True

    def model(self) -> nn.Module:
        if not self._is_untouched:
            del self._logged, self._train_loader, self._eval_loaders
            self._build()
        self._is_untouched = False
        self._trainer.model.train()
        narrow_forward(self._trainer.model, self._device, self._precision)
        return model_of(self._trainer)

    def optimizer(self, model: Any) -> Any:
        self._follow_progress()
        self._trainer.create_optimizer()
        return self._trainer.optimizer

    def scheduler(self, optimizer: Any) -> Schedule:
        trainer = self._trainer
        trainer.create_scheduler(num_training_steps=self.progress.total_steps)
        if isinstance(trainer.lr_scheduler, _BY_METRIC):
            return Schedule(trainer.lr_scheduler, "eval", judged_column(trainer.args))
        return Schedule(trainer.lr_scheduler, "step")

    def dataset(self) -> Any:
        data = self._train_loader.dataset
        if hasattr(data, "set_epoch") and loaders.is_stream(self._train_loader):
            return self._epoch_of_stream
        return Planned(data, self._plan) if self._plan else data

    def _epoch_of_stream(self) -> Any:
        """A shuffled Hugging Face stream takes a new order from its epoch."""
        data: Any = self._train_loader.dataset
        data.set_epoch(self.progress.epoch)
        return iter(data)

    def eval_dataset(self) -> Any:
        sets = {name: loaders.eval_data(loader) for name, loader in self._eval_loaders.items()}
        if not sets:
            # An evaluator has its own data, and one empty sample makes the run call it.
            return [0] if evaluation.evaluator_of(self._trainer) else None
        return sets.get(None, sets)

    def collate(self, samples: list[Any]) -> Any:
        if self.progress.training:
            return self._train_loader.collate_fn(samples)
        loader = self._eval_loaders.get(self.progress.dataset)
        return {} if loader is None else loader.collate_fn(samples)

    def loss(self, model: Any, batch: Any) -> Loss:
        trainer = self._trainer
        self._follow_progress()
        with torch.autocast(self._device.type, enabled=False):  # the model's forward has its own
            if self.progress.training:
                batches = self._batches_in_step()
                value, weight = accumulation.loss_and_weight(trainer, batch, batches)
                return Loss(value, weight, self._logged.take())
            trainer.current_gradient_accumulation_steps = 1
            # compute_loss may take the labels out of the batch.
            labels = batch.get("labels") if isinstance(batch, Mapping) else None
            loss, outputs = evaluation.predict(trainer, batch) if batch else (None, None)
            eval_weight = 0 if evaluation.is_mean_of_nothing(loss, labels) else None
            return Loss(loss, eval_weight, self._logged.take(), outputs)

    def _batches_in_step(self) -> int:
        """An epoch's last step may have fewer."""
        most = self._trainer.args.gradient_accumulation_steps
        loader = self._train_loader
        if not (epoch := self._steps_per_epoch()) or self.progress.step % epoch:
            return most
        if self._plan:
            return (len(loader) - 1) % most + 1
        rest = len(loader.dataset) - (epoch - 1) * self._global_batch_size  # type: ignore[arg-type]
        return min(most, math.ceil(rest / self._micro_batch_size))

    def _steps_per_epoch(self) -> int | None:
        if self._plan:
            return self._plan.steps_per_epoch
        return None if loaders.is_stream(self._train_loader) else self.progress.steps_per_epoch

    def after_update(self, model: Any) -> None:
        trainer = self._trainer
        trainer.state.global_step = self.progress.step
        for callback in trainer.callback_handler.callbacks:
            if type(callback).__name__ == REFERENCE_SYNC:
                callback.on_step_end(
                    trainer.args, trainer.state, trainer.control, model=trainer.model
                )

    def eval_metrics(self, outputs: dict[str, Any]) -> Mapping[str, Any]:
        self._follow_progress()
        metrics = evaluation.computed_metrics(self._trainer, outputs)
        is_first_set = self.progress.dataset == next(iter(self._eval_loaders), None)
        if is_first_set and not self.progress.rehearsal:
            metrics |= evaluation.evaluators_metrics(self._trainer)
        return metrics

    def export_model(self, model: Any, folder: Any) -> None:
        """As `Trainer.save_model`, with the tokenizer. `model` may be merged."""
        self._trainer.model = model.model if isinstance(model, Parts) else model
        self._trainer.save_model(str(folder), _internal_call=True)

    def _follow_progress(self) -> None:
        """For a subclass that reads `self.state`. It counts finished steps."""
        progress = self.progress
        state = self._trainer.state
        total = progress.total_steps or 0
        epoch = self._steps_per_epoch() or progress.steps_per_epoch or total or 1
        state.global_step = max(0, progress.step - progress.training)
        state.epoch = state.global_step / epoch
        state.max_steps = total
        state.num_train_epochs = math.ceil(total / epoch)


class Parts(nn.Module):
    """The Trainer's model, with other modules whose weights change as it trains."""

    def __init__(self, model: nn.Module, others: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.model = model
        for name, module in others.items():
            self.add_module(name, module)


def model_of(trainer: Any) -> nn.Module:
    """All that is training state."""
    others = sentence_losses.own_weights(trainer)
    if any(type(each).__name__ == REFERENCE_SYNC for each in trainer.callback_handler.callbacks):
        others["ref_model"] = trainer.ref_model.requires_grad_(False)
    return Parts(trainer.model, others) if others else trainer.model


def sizes_as_arguments(global_batch: int, micro_batch: int, is_joint: bool) -> dict[str, int]:
    """A joint loss's sampler makes whole steps, so that what it promises holds for a step."""
    batch = global_batch if is_joint else micro_batch
    return {
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": math.ceil(global_batch / batch),
    }


def plan_of(
    loader: Any, seed: int, global_batch: int, micro_batch: int, is_joint: bool
) -> loaders.SamplerPlan | None:
    """None if the run's own order will do."""
    batch = loaders.batch_size(loader) or (global_batch if is_joint else micro_batch)
    # A DataLoader drops a short micro-batch, where train.drop_last would drop the whole step.
    ends_short = (
        loaders.drops_last(loader)
        and not loaders.is_stream(loader)
        and len(loader) * batch % global_batch
    )
    if loaders.shuffles(loader) is not None and not ends_short:
        return None
    if global_batch % batch:
        raise ConfigError(
            f"The Trainer's sampler makes batches of {batch}, and train.global_batch_size is "
            f"{global_batch}. Make it a multiple of that."
        )
    most = micro_batch if batch > micro_batch else None
    return loaders.SamplerPlan(loader, global_batch // batch, seed, most)


def judged_column(args: Any) -> str:
    return "eval_" + (args.metric_for_best_model or "loss").removeprefix("eval_")
