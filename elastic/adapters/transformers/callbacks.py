"""Running a Trainer's callbacks in the driver, from the run's history."""

import math
import time
import warnings
from typing import Any

from transformers import EarlyStoppingCallback, TrainerState

from elastic import Callback, ConfigError, Event
from elastic.adapters.transformers.coverage import is_users
from elastic.adapters.transformers.guard import Rates, guarded
from elastic.adapters.transformers.loaders import train_loader
from elastic.adapters.transformers.settings import Length
from elastic.adapters.transformers.task import REFERENCE_SYNC, judged_column

_DONE_BY_THE_RUN = (
    "DefaultFlowCallback",
    "JITCheckpointCallback",
    "_OptimizerZeroGradCallback",
    REFERENCE_SYNC,
)
_NOT_METRICS = ("step", "epoch", "grad_norm", "lr", "skipped", "workers", "time", "has_evaluation")


class TrainerCallbacks(Callback):
    """They hear of a step again only if a verdict has undone it: others repeat to the same bits."""

    def __init__(self, source: Any, length: Length) -> None:
        """`source` is the driver's Trainer, which gives up its weights here."""
        self._source = source
        self._length = length
        self._named: set[str] = set()
        self._has_begun = False
        self._is_in_epoch = False
        self._follows_verdict = False
        """Whether no step has come since the last verdict."""
        for name in ("model", "ref_model"):
            if (model := getattr(source, name, None)) is not None:
                model.to("meta")
        handler = self._handler = source.callback_handler
        handler.callbacks[:] = [
            each for each in handler.callbacks if type(each).__name__ not in _DONE_BY_THE_RUN
        ]
        handler.train_dataloader = train_loader(source)
        handler.call_event = self._call_each
        self._set_rate(source.args.learning_rate)

    def on_event(self, event: Event) -> None:
        if event.kind in ("start", "resume"):
            self._begin(event.step)
        elif event.kind in ("finish", "stop") and self._has_begun:
            self._end()
        elif event.kind == "failure":
            self._has_begun = False
        elif event.kind == "verdict":
            self._follows_verdict = True
        elif event.kind == "rollback" and self._follows_verdict and self._has_begun:
            self._rewind(event.step)

    def on_step(self, record: dict[str, Any]) -> None:
        if not self._has_begun:  # this driver has attached to a run under way
            self._begin(record["step"] - 1)
        self._follows_verdict = False
        step = record["step"]
        args = self._source.args
        state = self._source.state
        if step <= state.global_step:
            return
        if not self._is_in_epoch:
            self._is_in_epoch = True
            self._call("on_epoch_begin")
        self._call("on_step_begin")
        self._advance(step)
        self._set_rate(record["lr"])
        self._unlogged.append(record)
        self._losses[step] = record["loss"]
        ends_epoch = step % self._length.epoch == 0 or step == self._length.total
        self._source.control.should_log = (
            (args.logging_first_step and step == 1)
            or (args.logging_strategy == "steps" and step % state.logging_steps == 0)
            or (args.logging_strategy == "epoch" and ends_epoch)
        )
        self._call("on_step_end")
        if ends_epoch and args.eval_strategy == "epoch":
            self._end_epoch()
        if self._source.control.should_log:
            self._log()
        if metrics := _evaluation(record):
            self._source.log(metrics)
            self._call("on_evaluate", metrics)
            self._judge(metrics)
            self._evaluations[step] = _evaluation(record)
        if ends_epoch:
            self._end_epoch()
        self._obey(bool(metrics))

    def _begin(self, step: int) -> None:
        source = self._source
        length = self._length
        state = source.state = TrainerState(
            max_steps=length.total,
            num_train_epochs=math.ceil(length.total / length.epoch),
            train_batch_size=self.trainer.config.train.micro_batch_size,
        )
        state.compute_steps(source.args, length.total)
        self._unlogged: list[dict[str, Any]] = []
        self._losses: dict[int, float] = {}
        self._evaluations: dict[int, dict[str, Any]] = {}
        self._is_in_epoch = False
        self._has_begun = True
        self._began = time.time()
        stops = self._recall(step)
        self._advance(step)
        self._call("on_train_begin")
        if stops or source.control.should_training_stop:
            self.trainer.stop()

    def _recall(self, step: int) -> bool:
        """Bring the best metric and early stopping up to `step`. Whether that has stopped."""
        if step and (every := self.trainer.config.train.eval_every_steps):
            history = self.trainer.history()
            wanted = [each <= step and each % every == 0 for each in history["step"].to_pylist()]
            for row in history.filter(wanted).to_pylist() if wanted else ():
                if metrics := _evaluation(row):
                    self._source.state.log_history.append(metrics | {"step": row["step"]})
                    self._evaluations[row["step"]] = metrics
        return self._judge_again()

    def _rewind(self, step: int) -> None:
        """Forget the steps after `step`, which will come again with other numbers."""
        state = self._source.state
        if step >= state.global_step:
            return
        state.log_history = [each for each in state.log_history if each["step"] <= step]
        self._unlogged = [row for row in self._unlogged if row["step"] <= step]
        self._losses = {each: loss for each, loss in self._losses.items() if each <= step}
        self._evaluations = {each: v for each, v in self._evaluations.items() if each <= step}
        self._is_in_epoch = step % self._length.epoch != 0
        self._judge_again()
        self._advance(step)

    def _judge_again(self) -> bool:
        """Take the best metric and the patience from the evaluations. Whether that has run out."""
        source = self._source
        stoppers = [c for c in self._handler.callbacks if isinstance(c, EarlyStoppingCallback)]
        for stopper in stoppers:
            stopper.early_stopping_patience_counter = 0
        source.state.best_metric = source.state.best_global_step = None
        source.control.should_training_stop = False
        for step, metrics in self._evaluations.items():
            self._advance(step)
            for stopper in stoppers:
                EarlyStoppingCallback.on_evaluate(
                    stopper, source.args, source.state, source.control, metrics
                )
            self._judge(metrics)
        return source.control.should_training_stop

    def _advance(self, step: int) -> None:
        self._source.state.global_step = step
        self._source.state.epoch = step / self._length.epoch

    def _set_rate(self, rate: float) -> None:
        self._handler.optimizer = self._handler.lr_scheduler = Rates(rate)

    def _judge(self, metrics: dict[str, Any]) -> None:
        args = self._source.args
        if args.metric_for_best_model and (column := judged_column(args)) not in metrics:
            raise ConfigError(
                f"metric_for_best_model asks for {column}, and the evaluation has only "
                f"{', '.join(metrics)}."
            )
        self._source._determine_best_metric(metrics, None)

    def _log(self) -> None:
        rows, self._unlogged = self._unlogged, []
        names = dict.fromkeys(name for row in rows for name in row if not name.startswith("eval_"))
        if self.trainer.config.faults.verify_every_steps:
            names.pop("verified", None)
        logs = {
            name: self._mean([row[name] for row in rows if row.get(name) is not None])
            for name in names
            if name not in _NOT_METRICS
        }
        logs |= {"grad_norm": rows[-1]["grad_norm"], "learning_rate": rows[-1]["lr"]}
        self._source.log(logs, self._began)

    def _mean(self, values: list[float]) -> float:
        if self._source.args.logging_nan_inf_filter:
            values = [each for each in values if math.isfinite(each)]
        return sum(values) / len(values) if values else math.nan

    def _end_epoch(self) -> None:
        if self._is_in_epoch:
            self._is_in_epoch = False
            self._call("on_epoch_end")

    def _end(self) -> None:
        self._has_begun = False
        self._end_epoch()
        if self._losses:
            seconds = round(time.time() - self._began, 4)
            loss = self._mean(list(self._losses.values()))
            self._source.log({"train_runtime": seconds, "train_loss": loss})
        self._call("on_train_end")

    def _obey(self, is_evaluated: bool) -> None:
        control = self._source.control
        is_last = self._source.state.global_step == self._length.total
        if control.should_training_stop and not is_last:
            self.trainer.stop()
        elif control.should_save and not is_last:
            self.trainer.checkpoint()
        for flag in ("should_epoch_stop", "should_evaluate"):
            if getattr(control, flag) and not (flag == "should_evaluate" and is_evaluated):
                warnings.warn(
                    f"from_transformers: a callback sets control.{flag}, which has no effect. The "
                    "run's epochs and evaluations follow from its config.",
                    stacklevel=1,
                )

    def _call(self, hook: str, *arguments: Any) -> None:
        source = self._source
        source.control = getattr(self._handler, hook)(
            source.args, source.state, source.control, *arguments
        )

    def _call_each(self, hook: str, args: Any, state: Any, control: Any, **extras: Any) -> Any:
        """In place of the handler's own dispatch, so that an error can name the callback."""
        names = "model processing_class optimizer lr_scheduler train_dataloader eval_dataloader"
        extras |= {name: getattr(self._handler, name) for name in names.split()}
        for callback in self._handler.callbacks:
            method = getattr(callback, hook)
            watches = is_users(callback) and not method.__module__.startswith("transformers.")
            with guarded(f"{type(callback).__name__}.{hook}()", self._source, watches, self._named):
                control = method(args, state, control, **extras) or control
        return control


def _evaluation(row: dict[str, Any]) -> dict[str, Any]:
    return {name: v for name, v in row.items() if name.startswith("eval_") and v is not None}
