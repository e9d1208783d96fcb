"""`CausalLM`'s `lora`: checking it, recording it, and adding the adapter to a model."""

import dataclasses
import json
import warnings
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import xxhash
from omegaconf import DictConfig, OmegaConf

from elastic import ConfigError
from elastic.recipes.arguments import converted

_NUMBERS = {"r": int, "lora_alpha": float, "lora_dropout": float}
_MOST_RECORDED = 200
"""The longest attribute of a Task that a manifest keeps."""


def checked(lora: Any) -> dict[str, Any] | None:
    """`lora` as plain values, which config.yaml can hold."""
    if (flag := converted(lora, bool)) is None or flag is False:
        return None
    if isinstance(lora, DictConfig):
        lora = OmegaConf.to_container(lora, resolve=True)
    if not (flag is True or isinstance(lora, Mapping)):
        raise ConfigError(
            f"CausalLM: lora is a {type(lora).__name__}. Give the arguments of PEFT's LoraConfig "
            "as a mapping, such as {r: 16, target_modules: all-linear}."
        )
    if find_spec("peft") is None:
        raise ConfigError("CausalLM: lora needs PEFT. Install the `hf` extra.")
    settings = {}
    for name, value in ({} if flag is True else lora).items():
        value = converted(value, _NUMBERS.get(name, bool))
        if name in _NUMBERS and (type(value) not in (int, _NUMBERS[name]) or value < 0):
            raise ConfigError(f"CausalLM: lora.{name} is {value!r}. Give a number, 0 or more.")
        settings[name] = sorted(value) if isinstance(value, set | frozenset) else value
    return settings


def summary(lora: Mapping[str, Any] | None) -> str | None:
    """The settings as JSON, or where that is too long for a manifest, its digest."""
    if lora is None:
        return None
    text = json.dumps(lora, sort_keys=True, separators=(",", ":"), default=repr)
    return text if len(text) <= _MOST_RECORDED else xxhash.xxh3_64_hexdigest(text.encode())


def peft_config(lora: Mapping[str, Any]) -> Any:
    import peft

    known = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    for name in lora:
        if name not in known:
            raise ConfigError(
                f"CausalLM: lora.{name} is no argument of PEFT's LoraConfig. The usual ones are r, "
                "lora_alpha, lora_dropout and target_modules."
            )
    try:
        return peft.LoraConfig(**{"task_type": "CAUSAL_LM", **lora})
    except (TypeError, ValueError) as error:
        raise ConfigError(f"CausalLM: lora: {error}") from None


def adapted(model: Any, lora: Mapping[str, Any], revision: str | None) -> Any:
    """`model`, frozen, with an adapter. Checkpoints leave the frozen weights out."""
    import peft

    modules = [name for name, _ in model.named_modules()]
    try:
        model = peft.get_peft_model(model, peft_config(lora), revision=revision)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ConfigError(f"CausalLM: lora does not fit the model: {error}") from None
    _warn_of_unused_names(lora, modules)
    parameters = model.named_parameters(remove_duplicate=False)
    model.elastic_exclude = tuple(name for name, each in parameters if not each.requires_grad)
    return model


def _warn_of_unused_names(lora: Mapping[str, Any], modules: list[str]) -> None:
    """PEFT passes over them, as long as one target is found."""
    for setting in ("target_modules", "modules_to_save"):
        if isinstance(names := lora.get(setting), list | tuple):
            unused = [name for name in names if not any(m.endswith(str(name)) for m in modules)]
            if unused:
                warnings.warn(
                    f"CausalLM: lora.{setting} has {unused}, which no module of the model is "
                    "called, so nothing is trained there. Check the spelling.",
                    stacklevel=3,
                )


def check_loads_alone(config: Any) -> None:
    """PEFT changes the base again when it loads such an adapter, and with other random numbers."""
    if str(start := getattr(config, "init_lora_weights", "")).startswith("pissa_niter"):
        raise ConfigError(
            f"An adapter with init_lora_weights={start} fits only the weights that its own run "
            "has drawn, so PEFT would load it wrongly. Export it with --merge."
        )
