"""A Trainer's evaluation in two halves: each micro-batch's predictions, and the metrics of all."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import EvalPrediction
from transformers.trainer_pt_utils import EvalLoopContainer, find_batch_size

from elastic.adapters.transformers.logged import flattened


def predict(trainer: Any, batch: Any) -> tuple[Any, dict[str, Any] | None]:
    """The loss, and the `Loss.outputs`. Those are lists, as micro-batches are padded unequally."""
    args = trainer.args
    if getattr(args, "predict_with_generate", False):
        _set_generation_options(trainer)
    only_loss = trainer.compute_metrics is None or args.prediction_loss_only
    loss, logits, labels = trainer.prediction_step(trainer.model, batch, only_loss, None)
    if logits is None:
        return loss, None
    if trainer.preprocess_logits_for_metrics is not None:
        logits = trainer.preprocess_logits_for_metrics(logits, labels)
    parts = {"predictions": logits, "label_ids": labels}
    if "inputs" in args.include_for_metrics:
        main = getattr(trainer.model, "main_input_name", "input_ids")
        parts["inputs"] = dict(batch) if args.batch_eval_metrics else batch[main]
    if "loss" in args.include_for_metrics and loss is not None:
        parts["losses"] = loss.repeat(find_batch_size(batch))
    return loss, {name: [part] for name, part in parts.items() if part is not None}


def is_mean_of_nothing(loss: Any, labels: Any) -> bool:
    """Whether the loss is NaN because every label is -100, as after truncation."""
    if loss is None or not (isinstance(labels, torch.Tensor) and loss.isnan().any()):
        return False
    predicted = labels[..., 1:] if labels.ndim > 1 else labels  # a causal loss skips the first
    return not predicted.ne(-100).any()


def _set_generation_options(trainer: Any) -> None:
    """As `Seq2SeqTrainer.evaluate` does."""
    args = trainer.args
    options = {"max_length": args.generation_max_length, "num_beams": args.generation_num_beams}
    trainer._gen_kwargs = options


def computed_metrics(trainer: Any, outputs: Mapping[str, list[Any]]) -> dict[str, Any]:
    if "label_ids" not in outputs:
        return {}
    if trainer.args.batch_eval_metrics:
        batches = list(zip(*outputs.values(), strict=True))
        for number, parts in enumerate(batches, 1):
            prediction = EvalPrediction(**dict(zip(outputs, parts, strict=True)))
            metrics = trainer.compute_metrics(prediction, compute_result=number == len(batches))
    else:
        joins = trainer.args.eval_do_concat_batches
        arrays = {name: _arrays(parts, joins) for name, parts in outputs.items()}
        metrics = trainer.compute_metrics(EvalPrediction(**arrays))
    return _columns(metrics)


def _arrays(parts: list[Any], joins: bool) -> Any:
    container = EvalLoopContainer(joins, padding_index=-100)
    for part in parts:
        container.add(part)
    return container.get_arrays()


def evaluator_of(trainer: Any) -> Any:
    """That of sentence-transformers, which has its own data."""
    return getattr(trainer, "evaluator", None) if hasattr(trainer, "prepare_loss") else None


def evaluators_metrics(trainer: Any) -> dict[str, Any]:
    if (evaluator := evaluator_of(trainer)) is None:
        return {}
    modes = {module: module.training for module in trainer.model.modules()}
    try:
        state = trainer.state
        metrics = evaluator(trainer.model, None, epoch=state.epoch, steps=state.global_step)
    finally:
        for module, training in modes.items():  # `encode` leaves the model in eval mode
            module.training = training
    return _columns(metrics if isinstance(metrics, dict) else {"evaluator": metrics})


def _columns(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """The history adds the prefix."""
    return flattened({str(name).removeprefix("eval_"): value for name, value in metrics.items()})
