"""Calling the user's function so that its Trainer is a lone process on the device that we choose.

Left alone, `TrainingArguments` take GPU 0 for every worker of a node, spread the model over all
the GPUs that they see, and refuse bf16 in a driver that has none.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from transformers import Trainer, TrainingArguments, set_seed
from transformers.trainer_callback import CallbackHandler

from elastic import ConfigError, TaskError
from elastic.adapters.patching import do_nothing, replaced

_OWN_PARALLELISM = ("deepspeed", "fsdp", "parallelism_config")
_OFF_IN_THE_DRIVER = {"push_to_hub": False, "tf32": None, "precompute_ref_log_probs": False}
"""The first would create a repository, the second needs a GPU, the third runs the model."""
_OFF_ON_WORKERS = {"push_to_hub": False, "report_to": []}


def build_in_driver(make_trainer: Callable[[], Any]) -> tuple[Any, Any]:
    """The Trainer, on the CPU, and default `TrainingArguments` to compare its own with."""
    earlier = {id(each): each for each in gc.get_objects() if issubclass(type(each), nn.Module)}
    with _placing(torch.device("cpu"), _OFF_IN_THE_DRIVER) as given:
        default_args = TrainingArguments()
        given.clear()
        trainer = _checked(make_trainer())
    vars(trainer.args).update(given)
    owners = (each for each in trainer.model.modules() if list(each.parameters(recurse=False)))
    if any(id(each) in earlier for each in owners):
        raise TaskError(
            "The Trainer's model was built outside the function that from_transformers got. Build "
            "or load it inside: a worker that starts again needs the initial weights."
        )
    return trainer, default_args


def build_on_worker(
    make_trainer: Callable[[], Any], device: torch.device, seed: int, forced: Mapping[str, Any]
) -> Any:
    """The Trainer, as its loop would find it. `forced` are arguments that the config decides."""
    set_seed(seed % 2**32)  # the same weights in every build
    silenced = replaced(CallbackHandler, "call_event", lambda _, event, args, state, c, **k: c)
    with _placing(device, _OFF_ON_WORKERS | dict(forced)), silenced:
        trainer = _checked(make_trainer())
        # All that `train` does before its loop: activation checkpointing, NEFTune, kernels.
        with replaced(trainer, "_inner_training_loop", do_nothing):
            Trainer.train(trainer)
    return trainer


@contextlib.contextmanager
def _placing(device: torch.device, forced: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the user's own values of the `forced` arguments, as far as those differ."""
    given: dict[str, Any] = {}
    initialize = TrainingArguments.__post_init__
    create_accelerator = Trainer.create_accelerator_and_postprocess

    def force(args: Any) -> None:
        for name in _OWN_PARALLELISM:
            if getattr(args, name, None):
                raise ConfigError(
                    f"TrainingArguments.{name} is set, and elastic shards models itself. Remove "
                    "it, and give config={'mesh': {'shard': N}}."
                )
        for name in forced.keys() & vars(args).keys():
            if getattr(args, name) != forced[name]:
                given[name] = getattr(args, name)
                setattr(args, name, forced[name])

    def post_init(args: Any) -> None:
        force(args)
        with replaced(args, "use_cpu", True):
            initialize(args)
        _pin(args, device)

    def before_accelerator(trainer: Any) -> None:  # for arguments made outside the function
        force(trainer.args)
        _pin(trainer.args, device)
        create_accelerator(trainer)

    with (
        replaced(TrainingArguments, "__post_init__", post_init),
        replaced(Trainer, "create_accelerator_and_postprocess", before_accelerator),
        _accelerate_on(device),
    ):
        yield given


def _pin(args: Any, device: torch.device) -> None:
    if args.world_size > 1:
        raise ConfigError(
            f"This process is one of {args.world_size} that a launcher has started. Run the script "
            "with plain `python`: elastic starts its own workers."
        )
    vars(args).update(_setup_devices=device, _n_gpu=int(device.type == "cuda"))


@contextlib.contextmanager
def _accelerate_on(device: torch.device) -> Iterator[None]:
    """accelerate keeps one device for the process, which it reads from this variable."""
    from accelerate.state import AcceleratorState
    from accelerate.utils import patch_environment

    AcceleratorState._reset_state(reset_partial_state=True)
    with patch_environment(accelerate_torch_device=device):
        yield


def _checked(trainer: Any) -> Any:
    if not isinstance(trainer, Trainer):
        raise TaskError(
            f"The function that from_transformers got returned {type(trainer).__name__}. Return "
            "the transformers.Trainer, without calling its train()."
        )
    return trainer
