"""Fine-tuning of a Hugging Face causal language model."""

import math
import os
from collections.abc import Collection, Mapping
from importlib.util import find_spec
from typing import Any

import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from elastic import CheckpointError, ConfigError, DataError, Loss, Task, TaskError
from elastic.recipes import arguments, language, model_config
from elastic.recipes.tokens import TokenSamples, tokenized

_IGNORED = -100


class CausalLM(Task):
    """Fine-tunes `model`, a name on the Hub or a folder, on the text files or tables at `path`."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        path: str | os.PathLike[str],
        *,
        text_field: str = "text",
        context: int = 512,
        lr: float = 5e-5,
        weight_decay: float = 0.0,
        warmup: float = 0.05,
        dropout: float | None = None,
        activation_checkpointing: bool = False,
        eval_fraction: float = 0.05,
        max_eval_samples: int = 512,
    ) -> None:
        if find_spec("transformers") is None:
            raise ConfigError(
                "CausalLM needs transformers. Install elastic-trainer with its `hf` extra."
            )
        for name, value in {"model": model, "path": path, "text_field": text_field}.items():
            if not value or not isinstance(value, str | os.PathLike):
                raise ConfigError(f"CausalLM: {name} is {value!r}. Give it as text.")
        # Absolute, since workers need not share this process's current folder.
        model = os.path.expanduser(model)
        path = os.path.expanduser(path)
        self.base = os.path.abspath(model) if os.path.isdir(model) else model
        self._model = self.base  # config.yaml finds an argument under its own name
        self.path = path if "://" in path else os.path.abspath(path)
        self.text_field = text_field
        self.context = context
        self.lr = lr
        self.weight_decay = weight_decay
        self.warmup = warmup
        self.dropout = dropout
        self.activation_checkpointing = activation_checkpointing
        self.eval_fraction = eval_fraction
        self.max_eval_samples = max_eval_samples
        arguments.check_counts(self, "context", least=2)
        arguments.check_counts(self, "max_eval_samples")
        arguments.check_numbers(self, "lr", "weight_decay")
        arguments.check_numbers(self, "warmup", "eval_fraction", below=1)
        arguments.check_flags(self, "activation_checkpointing")
        if dropout is not None:
            arguments.check_numbers(self, "dropout", below=1)

    def setup(self, device: torch.device) -> None:
        longest = model_config.longest_context(_load("AutoConfig", self.base))
        if longest and self.context > longest:
            raise ConfigError(
                f"CausalLM: context is {self.context}, and {self.base} takes at most {longest} "
                "tokens. Lower context."
            )
        tokenizer = _load("AutoTokenizer", self.base)
        self._tokens = tokenized(self.path, self.text_field, tokenizer, self.context)
        if len(self._tokens) < (2 if self.eval_fraction else 1):
            raise DataError(
                f"{self.path} gives {len(self._tokens)} samples: too few to train on and to hold "
                "one out. Add text, lower `context`, or set `eval_fraction` to 0."
            )
        self._rows = language.split(len(self._tokens), self.eval_fraction, self.max_eval_samples)

    def model(self) -> Any:
        config = _load("AutoConfig", self.base)
        if self.dropout is not None:
            model_config.set_dropout(config, self.dropout)
        # The weights are fp32 whatever the file holds; train.precision sets the compute dtype.
        model = _load("AutoModelForCausalLM", self.base, config=config, dtype=torch.float32)
        if self.activation_checkpointing:
            # Older transformers have the method only under the second name.
            enable = getattr(model, "activation_checkpointing_enable", None)
            (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
        return model

    def optimizer(self, model: Any) -> Optimizer:
        return language.adamw(model, self.lr, self.weight_decay)

    def scheduler(self, optimizer: Optimizer) -> LRScheduler:
        return language.warmup_cosine(optimizer, self.progress.total_steps, self.warmup)

    def dataset(self) -> TokenSamples:
        return TokenSamples(self._tokens, self._rows[0])

    def eval_dataset(self) -> TokenSamples | None:
        return TokenSamples(self._tokens, self._rows[1]) if self.eval_fraction else None

    def collate(self, samples: list[torch.Tensor]) -> torch.Tensor:
        return pad_sequence(samples, batch_first=True, padding_value=_IGNORED)

    def loss(self, model: Any, batch: torch.Tensor) -> Loss:
        auxiliary = model_config.adds_auxiliary_loss(getattr(model, "config", None))
        # An auxiliary loss covers every token of a sample, also the last, which predicts nothing.
        inputs = batch if auxiliary else batch[:, :-1]
        labels = {"labels": batch} if auxiliary else {}
        mask = (inputs != _IGNORED).long()
        output = model(input_ids=inputs * mask, attention_mask=mask, use_cache=False, **labels)
        targets = batch[:, 1:].flatten()
        tokens = (targets != _IGNORED).sum()
        if auxiliary and model.training:
            return Loss(output.loss, tokens)
        # Perplexity is of the cross-entropy alone.
        logits = output.logits[:, :-1] if auxiliary else output.logits
        entropy = F.cross_entropy(logits.flatten(0, 1).float(), targets, ignore_index=_IGNORED)
        outputs = {"loss": entropy.detach()[None], "tokens": tokens[None]}
        return Loss(output.loss if auxiliary else entropy, tokens, outputs=outputs)

    def eval_metrics(self, outputs: dict[str, Any]) -> dict[str, float]:
        mean = float((outputs["loss"].double() * outputs["tokens"]).sum() / outputs["tokens"].sum())
        return {"perplexity": math.inf if mean > 700 else math.exp(mean)}


def save_pretrained(
    base: str, weights: Mapping[str, torch.Tensor], folder: str, excluded: Collection[str] = ()
) -> None:
    """Write `base` with these weights, and its tokenizer, for `from_pretrained` to load.

    The weights are rounded to the base's dtype. The `excluded` keys keep the base's values.
    """
    model = _load("AutoModelForCausalLM", base, dtype="auto")
    state = model.state_dict(keep_vars=True)
    # Tensors are compared by identity, since one key of a tied weight covers its others.
    covered = {id(state[key]) for key in (*weights, *excluded) if key in state}
    misfits = [f"they lack {key}" for key, value in state.items() if id(value) not in covered]
    try:
        misfits += model.load_state_dict(weights, strict=False).unexpected_keys
    except RuntimeError as error:
        misfits += str(error).splitlines()[1:]
    if misfits:
        raise CheckpointError(
            f"The run's weights do not fit {base} ({misfits[0].strip()}). "
            "Give the model that the run started from with --base."
        )
    model.save_pretrained(folder)
    _load("AutoTokenizer", base).save_pretrained(folder)


def _load(kind: str, base: str, **options: Any) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, kind).from_pretrained(base, **options)
    except (OSError, ValueError) as error:
        missing = base.startswith(("/", ".")) and not os.path.isdir(base)
        reason = "there is no such folder." if missing else str(error).partition("\n")[0]
        raise TaskError(
            f"Cannot load {base}: {reason}\nGive the name of a causal language "
            "model on the Hugging Face Hub, or a folder that `save_pretrained` wrote."
        ) from None
