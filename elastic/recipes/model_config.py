"""Reads and changes a Hugging Face model's config, which may nest those of its parts."""

import re
from typing import Any


def longest_context(config: Any) -> int | None:
    """The most tokens that the model takes, if its config says."""
    return _text_setting(config, "max_position_embeddings")


def stop_tokens(config: Any) -> list[int]:
    """The ids of the tokens that end the model's answer, if its config says."""
    stops = _text_setting(config, "eos_token_id")
    return [stops] if isinstance(stops, int) else list(stops or ())


def set_dropout(config: Any, rate: float) -> None:
    """Replace every dropout rate in `config`, and in the configs nested in it."""
    for name, value in config.to_dict().items():
        if isinstance(value, dict) and hasattr(part := getattr(config, name, None), "sub_configs"):
            set_dropout(part, rate)
        # A rate that is right stays, since some configs declare theirs an int and refuse 0.0.
        elif re.search("dropout|pdrop", name) and type(value) in (int, float) and value != rate:
            setattr(config, name, float(rate))


def adds_auxiliary_loss(config: Any) -> bool:
    """Whether the model's own loss is more than cross-entropy: a router loss or a z-loss is on."""
    routed = _text_setting(config, "output_router_logits")
    weights = [_text_setting(config, name) for name in ("router_aux_loss_coef", "aux_loss_coef")]
    return bool((routed and 0 not in weights) or _text_setting(config, "z_loss_coefficient"))


def _text_setting(config: Any, name: str) -> Any:
    text = config.get_text_config() if getattr(config, "sub_configs", None) else config
    return getattr(text, name, getattr(config, name, None))
