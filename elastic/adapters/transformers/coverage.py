"""Naming each argument, overridden method and callback hook of a Trainer that has no effect."""

import inspect
import os
from dataclasses import fields
from typing import Any

from transformers import Trainer, TrainerCallback

from elastic import Config, ConfigError, TaskError

_HONOURED = """
    output_dir run_name seed per_device_train_batch_size gradient_accumulation_steps
    num_train_epochs max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs warmup_steps
    optim optim_args optim_target_modules weight_decay adam_beta1 adam_beta2 adam_epsilon
    max_grad_norm label_smoothing_factor label_names remove_unused_columns bf16 fp16 tf32 use_cpu
    activation_checkpointing activation_checkpointing_kwargs gradient_checkpointing
    gradient_checkpointing_kwargs torch_compile use_liger_kernel liger_kernel_config use_cache
    neftune_noise_alpha full_determinism debug train_sampling_strategy length_column_name
    dataloader_drop_last dataloader_num_workers logging_strategy logging_steps logging_first_step
    logging_nan_inf_filter log_level disable_tqdm report_to project trackio_space_id
    trackio_bucket_id trackio_static_space_id eval_strategy eval_steps prediction_loss_only
    eval_do_concat_batches eval_accumulation_steps eval_use_gather_object include_for_metrics
    batch_eval_metrics metric_for_best_model greater_is_better save_strategy save_steps
    save_total_limit enable_jit_checkpoint do_train do_eval do_predict
"""
_REASONS = {
    "push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push "
    "hub_revision": "Nothing is uploaded: upload what result.export() writes",
    "resume_from_checkpoint ignore_data_skip restore_callback_states_from_checkpoint": (
        "The same run_name resumes, exactly. For other weights, load them in your function"
    ),
    "auto_find_batch_size": "After running out of memory, lower train.micro_batch_size and resume",
    "data_seed": "The order of samples follows from `seed`",
    "eval_on_start eval_delay": "The first evaluation comes after one interval",
    "bf16_full_eval fp16_full_eval": "An evaluation has the precision of training",
    "save_only_model": "A checkpoint holds all that a resume needs",
    "torch_compile_backend torch_compile_mode": "The model is compiled with torch's defaults",
    "average_tokens_across_devices": "The loss is always a mean over the global batch's tokens",
    "activation_offloading": "Activations stay on the device",
}

_CALLED = """
    __init__ compute_loss compute_loss_context_manager autocast_smart_context_manager
    prediction_step create_optimizer create_scheduler get_optimizer_cls_and_kwargs
    get_decay_parameter_names get_train_dataloader get_eval_dataloader _get_dataloader
    _get_train_sampler _get_eval_sampler _remove_unused_columns _set_signature_columns_if_needed
    _get_collator_with_removed_columns _prepare_input _prepare_inputs _get_num_items_in_batch
    log _determine_best_metric save_model _save call_model_init _move_model_to_device
    add_callback pop_callback remove_callback
"""
_UNRELATED = """
    predict get_test_dataloader push_to_hub create_model_card hyperparameter_search
"""
"""Training does not call these in the stock Trainer either."""
_THE_LOOP = ("training_step", "get_batch_samples", "_run_epoch", "_inner_training_loop")
_KNOWN_TRAINERS = (
    "transformers.trainer",
    "transformers.trainer_seq2seq",
    "trl.trainer.base_trainer",
    "trl.trainer.sft_trainer",
    "trl.trainer.dpo_trainer",
    "sentence_transformers.base.trainer",
    "sentence_transformers.sentence_transformer.trainer",
)
"""Modules whose overrides the adapter does the work of."""

_CALLED_HOOKS = """
    on_init_end on_train_begin on_train_end on_epoch_begin on_epoch_end on_step_begin on_step_end
    on_log on_evaluate on_predict
"""
_KNOWN_CALLBACKS = ("transformers.", "sentence_transformers.")
_UPLOADS = """
    WANDB_LOG_MODEL HF_MLFLOW_LOG_ARTIFACTS COMET_LOG_ASSETS HF_DAGSHUB_LOG_ARTIFACTS
    CLEARML_LOG_MODEL HF_DVCLIVE_LOG_MODEL
"""
"""Variables that make the callbacks of `report_to` upload the Trainer's checkpoints."""


def refuse_unsupported(trainer: Any) -> None:
    for owner, name in _overrides(trainer):
        if name in _THE_LOOP:
            raise TaskError(
                f"{owner} overrides {name}(), and elastic runs its own loop and backward pass. "
                "Move what it does to the loss into compute_loss(), or write an elastic.Task."
            )
    optimizer = trainer.args.optim.value
    if "lomo" in optimizer or "layerwise" in optimizer:
        raise ConfigError(
            f"optim={optimizer!r} updates weights during the backward pass, before the workers "
            "have added their gradients. Choose another optimizer."
        )
    if len(set(getattr(trainer.model, "hf_device_map", {}).values())) > 1:
        raise ConfigError(
            "The model was loaded onto several devices, and each worker has one. Remove "
            "device_map, and give config={'mesh': {'shard': N}}."
        )


def unused_arguments(args: Any, default_args: Any, config: Config, is_joint: bool) -> list[str]:
    """Without their values, among which is a token. A subclass reads its own arguments."""
    reasons = {name: reason for names, reason in _REASONS.items() for name in names.split()}
    batch = config.train.global_batch_size if is_joint else config.train.micro_batch_size
    reasons["per_device_eval_batch_size"] = f"An evaluation has training's batches, of {batch}"
    honoured = {*_HONOURED.split(), "load_best_model_at_end"}
    if args.per_device_eval_batch_size == batch:
        honoured.add("per_device_eval_batch_size")
    if hasattr(args, "router_mapping"):  # sentence-transformers sets it unasked
        honoured.add("ddp_broadcast_buffers")
    if args.torch_compile_backend == "inductor":
        honoured.add("torch_compile_backend")
    given = [
        field.name
        for field in fields(default_args)
        if getattr(args, field.name) != getattr(default_args, field.name)
    ]
    # The default's 8 counts too, where the batch decides the negatives, and so the eval_loss.
    if is_joint and args.eval_strategy != "no" and "per_device_eval_batch_size" not in given:
        given.append("per_device_eval_batch_size")
    given += ["activation_offloading"] * bool(getattr(args, "activation_offloading", False))
    by_reason: dict[str, list[str]] = {}
    for name in given:
        if name not in honoured:
            reason = reasons.get(name, "elastic has its own workers, loaders and logs")
            by_reason.setdefault(reason, []).append(name)
    notes = [f"no effect comes of {', '.join(names)}. {why}." for why, names in by_reason.items()]
    if args.load_best_model_at_end:
        notes.append(
            "load_best_model_at_end keeps the best weights in the run's `best` folder, while the "
            "result has the last step's. Use result.export(folder, best=True)."
        )
    wants_saves = {"save_strategy", "save_steps"} & set(given) and config.checkpoint.every_steps
    keep = config.checkpoint.keep
    if wants_saves and not args.save_total_limit and keep == Config().checkpoint.keep:
        notes.append(f"without a save_total_limit, only the newest {keep} checkpoints stay.")
    return notes


def uncalled_methods(trainer: Any) -> list[str]:
    harmless = {*_CALLED.split(), *_UNRELATED.split()}
    names = [f"{owner}.{name}()" for owner, name in _overrides(trainer) if name not in harmless]
    notes = [f"these overrides are never called: {', '.join(names)}."] if names else []
    return notes + [
        f"{owner}.log() runs in the driver, and sees nothing that compute_loss() has collected on "
        "a worker. To log such numbers, pass them to self.log() in compute_loss()."
        for owner, name in _overrides(trainer)
        if name == "log"
    ]


def _overrides(trainer: Any) -> list[tuple[str, str]]:
    """Methods of `Trainer` that the user, or a library unknown to us, has replaced. With where."""
    kinds = [kind for kind in type(trainer).__mro__[:-1] if kind.__module__ not in _KNOWN_TRAINERS]
    owners = [("trainer", trainer), *((kind.__name__, kind) for kind in kinds)]
    return [
        (title, name)
        for title, owner in owners
        for name in vars(owner)
        if inspect.isroutine(getattr(Trainer, name, None)) and not name.endswith("__")
    ]


def missing_uploads(args: Any) -> list[str]:
    return [
        f"{name} is set, and the Trainer has no weights to upload. Unset it, and upload what "
        "result.export() writes."
        for name in _UPLOADS.split()
        if args.report_to and os.environ.get(name, "").lower() not in ("", "0", "false")
    ]


def is_users(callback: Any) -> bool:
    return not type(callback).__module__.startswith(_KNOWN_CALLBACKS)


def uncalled_hooks(trainer: Any) -> list[str]:
    hooks = {name for name in vars(TrainerCallback) if name.startswith("on_")}
    names = [
        f"{type(callback).__name__}.{name}()"
        for callback in filter(is_users, trainer.callback_handler.callbacks)
        for name in sorted(hooks.difference(_CALLED_HOOKS.split()))
        if not getattr(getattr(callback, name, None), "__module__", "transformers.").startswith(
            _KNOWN_CALLBACKS
        )
    ]
    if not names:
        return []
    return [f"callbacks run in the driver, which never calls {', '.join(names)}."]
