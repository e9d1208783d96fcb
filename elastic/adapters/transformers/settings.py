"""The config that follows from a Trainer's arguments, under what the user's config says."""

import json
import math
import re
import zlib
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from typing import Any

import torch

from elastic import Config, ConfigError
from elastic.adapters.transformers import loaders
from elastic.adapters.transformers.task import model_of, plan_of, sizes_as_arguments
from elastic.config import ConfigSource, TrainConfig, load_config

_UNRECORDED = re.compile(
    r"hub_|log|save_|eval_|do_|report_|dataloader_|trackio_|.*_batch_size$|.*_dir$|"
    r"(run_name|disable_tqdm|max_steps|num_train_epochs|gradient_accumulation_steps)$|"
    r"peft_version|base_model_name_or_path"
)
"""Arguments that a resume may change without a word, or that the config has too."""


@dataclass(frozen=True)
class Length:
    """Of a run, in steps."""

    total: int
    epoch: int
    """As in transformers, the whole run for a stream."""


def configured(
    trainer: Any, source: ConfigSource, is_joint: bool, mini_batch: int | None
) -> tuple[Config, Length]:
    """Also gives the Trainer the config's batch sizes. `mini_batch` caps the micro-batch."""
    args = trainer.args
    defaults = _defaults(trainer, mini_batch)
    # The length follows from the batch sizes, and intervals from the length. The user's config
    # may override each, so it is read once for each.
    train = load_config(source, defaults=defaults | {"train.steps": 1}).train
    sizes = train.global_batch_size, train.micro_batch_size, is_joint
    vars(args).update(sizes_as_arguments(*sizes))
    trainer._train_batch_size = args.train_batch_size
    loader = loaders.train_loader(trainer)
    plan = plan_of(loader, 0, *sizes)
    epoch = plan.steps_per_epoch if plan else _steps_per_epoch(loader, train)

    defaults |= _length(args, epoch)
    train = load_config(source, defaults=defaults).train
    if not (train.steps or epoch):
        raise ConfigError("The Trainer's data has no length. Give train.steps, not train.epochs.")
    total = train.steps or (train.epochs or 0) * (epoch or 0)
    length = Length(total, epoch or total)

    config = load_config(source, defaults=defaults | _intervals(args, length))
    if plan:
        for key in ("shuffle", "drop_last"):
            if getattr(config.train, key) != defaults[f"train.{key}"]:
                raise ConfigError(
                    f"The config sets train.{key}, and the Trainer's own sampler makes the "
                    "batches. Remove the key, and change the sampler or the TrainingArguments."
                )
        config.train.steps = total
        config.train.epochs = None
    return config, length


def _defaults(trainer: Any, mini_batch: int | None) -> dict[str, Any]:
    args = trainer.args
    loader = loaders.train_loader(trainer)
    batch = loaders.batch_size(loader) or args.per_device_train_batch_size
    defaults = {
        "run.storage_path": str(args.output_dir),
        # A name with a slash would be a folder in a folder.
        "run.name": args.run_name.replace("/", "-") if args.run_name else None,
        "run.seed": args.seed,
        "train.global_batch_size": batch * args.gradient_accumulation_steps,
        "train.micro_batch_size": min(batch, mini_batch or batch),
        "train.precision": args.mixed_precision.replace("no", "fp32"),
        "train.clip_norm": args.max_grad_norm if (args.max_grad_norm or 0) > 0 else None,
        "train.compile": bool(args.torch_compile),
        "train.shuffle": loaders.shuffles(loader) is not False,
        "train.drop_last": loaders.drops_last(loader),
        "train.loader_workers": loader.num_workers,
        "scaling.use_gpu": False if args.use_cpu else None,
        "checkpoint.keep": args.save_total_limit or None,
        "checkpoint.exclude": _frozen_base(trainer),
    }
    return {key: value for key, value in defaults.items() if value is not None}


def _frozen_base(trainer: Any) -> list[str] | None:
    """Globs for the weights beneath a PEFT adapter, which the user's function loads again."""
    model = model_of(trainer)
    if not any(hasattr(each, "peft_config") for each in model.modules()):
        return None
    by_glob: dict[str, bool] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        glob = re.sub(r"\d", "[0-9]", name.replace("[", "[[]"))
        by_glob[glob] = by_glob.get(glob, True) and not parameter.requires_grad
    return [glob for glob, is_frozen in by_glob.items() if is_frozen]


def _steps_per_epoch(loader: Any, train: TrainConfig) -> int | None:
    if not hasattr(loader.dataset, "__len__"):
        return None
    steps = len(loader.dataset) / train.global_batch_size
    return max(1, math.floor(steps) if train.drop_last else math.ceil(steps))


def _length(args: Any, epoch: int | None) -> dict[str, int]:
    if args.max_steps > 0:
        return {"train.steps": args.max_steps}
    if epoch and args.num_train_epochs % 1:
        return {"train.steps": math.ceil(args.num_train_epochs * epoch)}
    return {"train.epochs": int(args.num_train_epochs)}


def _intervals(args: Any, length: Length) -> dict[str, int]:
    intervals = {}
    for kind, key in (("eval", "train.eval_every_steps"), ("save", "checkpoint.every_steps")):
        strategy = getattr(args, f"{kind}_strategy")
        steps = getattr(args, f"{kind}_steps")
        if strategy == "epoch":
            intervals[key] = length.epoch
        elif strategy == "steps" and steps:
            intervals[key] = math.ceil(steps * length.total) if steps < 1 else int(steps)
    return intervals


def recorded(trainer: Any) -> dict[str, Any]:
    """The arguments that decide what is trained, and PEFT's, for the checkpoints' manifests."""
    owners = {"args": trainer.args}
    for module in trainer.model.modules():
        if isinstance(adapters := vars(module).get("peft_config"), dict):
            owners |= {f"peft.{name}": c for name, c in adapters.items() if is_dataclass(c)}
    return {
        f"{title}.{field.name}": _summary(getattr(owner, field.name))
        for title, owner in owners.items()
        for field in fields(owner)
        if not _UNRECORDED.match(field.name)
    }


def _summary(value: Any) -> Any:
    """A number or a short text. A dict becomes a digest, since it may hold a token."""
    value = _as_json(value) if isinstance(value, Enum) else value
    if isinstance(value, int | float | str | None):
        return value
    text = json.dumps(value, default=_as_json, skipkeys=True)
    return text if len(text) <= 200 and "{" not in text else f"#{zlib.crc32(text.encode()):08x}"


def _as_json(value: Any) -> Any:
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, torch.dtype):
        return str(value)
    return sorted(map(str, value)) if isinstance(value, set) else type(value).__name__
