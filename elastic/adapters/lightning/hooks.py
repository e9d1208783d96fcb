"""Which hooks are called, and what to tell the user about the others."""

import inspect
from typing import Any

from elastic import TaskError
from elastic.adapters.lightning.library import base_of, overrides, package_of

TRANSFER = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_CALLED = {
    *TRANSFER,
    "prepare_data",
    "setup",
    "configure_model",
    "configure_optimizers",
    "lr_scheduler_step",
    "on_fit_start",
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_end",
    "on_train_epoch_end",
    "on_validation_epoch_start",
    "on_validation_batch_start",
    "on_validation_batch_end",
    "on_validation_epoch_end",
}
_OUTSIDE_THE_HOOK_CLASSES = {
    "LightningModule": (
        "backward",
        "clip_gradients",
        "configure_callbacks",
        "configure_gradient_clipping",
        "log",
        "optimizer_step",
        "optimizer_zero_grad",
        "predict_step",
        "test_step",
        *("training_epoch_end", "training_step_end"),  # these and the next are of Lightning 1
        *("validation_epoch_end", "validation_step_end"),
    ),
    "LightningDataModule": ("load_state_dict", "on_exception", "state_dict"),
}
_ADVICE = {
    "configure_callbacks": "pass elastic's callbacks, such as EarlyStopping and KeepBest",
    "configure_gradient_clipping": "set train.clip_norm or train.clip_value",
    "configure_sharded_model": "use configure_model",
    "on_before_optimizer_step": "the history has grad_norm",
    "on_before_zero_grad": "update an average of the weights in on_train_batch_end",
    "on_save_checkpoint": "checkpoints hold the module's state_dict()",
    "on_train_batch_start": "move its code into training_step",
    "on_validation_end": "use on_validation_epoch_end",
    "on_validation_start": "use on_validation_epoch_start",
    "optimizer_step": "return a warm-up from configure_optimizers, as a scheduler",
    "training_epoch_end": "use on_train_epoch_end",
    "validation_epoch_end": "use on_validation_epoch_end",
}


def checked_module(module: Any) -> Any:
    if hasattr(module, "_orig_mod"):
        raise TaskError(
            "make_module() returned the result of torch.compile. Return the LightningModule "
            "itself, and set train.compile."
        )
    if not package_of(module, "LightningModule"):
        raise TaskError(f"make_module() returned {type(module).__name__}, not a LightningModule.")
    kind = type(module).__name__
    if not module.automatic_optimization:
        raise TaskError(
            f"{kind} uses manual optimisation: its training_step runs backward and steps the "
            "optimizers, and here an update must wait for the gradients of all workers. Write an "
            "elastic.Task, whose loss() may return one loss for each optimizer."
        )
    for hook in ("training_step", "configure_optimizers"):
        if not overrides(module, hook):
            raise TaskError(f"{kind} has no {hook}() method. It needs one to train.")
    for hook in ("training_step", "validation_step"):
        if "dataloader_iter" in inspect.signature(getattr(module, hook)).parameters:
            raise TaskError(
                f"{kind}.{hook} takes dataloader_iter, and here the trainer gives each worker its "
                "batches. Take (batch, batch_idx)."
            )
    return module


def uncalled(module: Any, datamodule: Any, loader_hooks: list[tuple[Any, str]]) -> list[str]:
    """Each hook that is overridden and never called. `loader_hooks` are those that gave data."""
    names = []
    for owner in filter(base_of, (module, datamodule)):
        called = _CALLED | {hook for giver, hook in loader_hooks if giver is owner}
        if owner is module:
            called -= {hook for hook in TRANSFER if overrides(datamodule, hook)}
            if type(module).log is base_of(module).log:
                called.add("log")  # its attribute of that name is our stand-in
        for hook in _hooks_of(base_of(owner)):
            if hook not in called and overrides(owner, hook):
                advice = f" ({_ADVICE[hook]})" if hook in _ADVICE else ""
                names.append(f"{type(owner).__name__}.{hook}{advice}")
    return names


def _hooks_of(base: type) -> list[str]:
    """Read from Lightning's classes, so that a hook of a later version is named too."""
    mixins = [each for each in base.__mro__ if each.__name__.endswith("Hooks")]
    names = {name for each in mixins for name in vars(each) if not name.startswith("_")}
    return sorted(names.union(_OUTSIDE_THE_HOOK_CLASSES[base.__name__]))
