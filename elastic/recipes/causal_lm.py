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
from torch.utils.data import default_collate

from elastic import CheckpointError, ConfigError, DataError, Loss, Task, TaskError
from elastic.data.records import IGNORED
from elastic.recipes import arguments, language, model_config, separation, sources
from elastic.recipes.corpus import Corpus
from elastic.recipes.readers import Holdout
from elastic.recipes.tokens import Encoder, TokenSamples, tokenized
from elastic.util.credentials import without_credentials


class CausalLM(Task):
    """Fine-tunes `model`, a name on the Hub or a folder, on the text files or tables at `path`.

    With `stream`, `path` is shards or a Hub dataset. A mapping of names to sources is a mixture.
    Both are tokenized as training goes, and packed.
    """

    _sources: sources.TextSource | dict[str, sources.TextSource] | None = None
    _corpus: Corpus | None = None

    def __init__(
        self,
        model: str | os.PathLike[str],
        path: sources.PathArgument,
        *,
        text_field: str = "text",
        stream: bool = False,
        subset: str | None = None,
        split: str | None = None,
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
        if not model or not isinstance(model, str | os.PathLike):
            raise ConfigError(f"CausalLM: model is {model!r}. Give it as text.")
        # Absolute, since workers need not share this process's current folder.
        model = os.path.expanduser(model)
        self.base = os.path.abspath(model) if os.path.isdir(model) else model
        self._model = self.base  # config.yaml finds an argument under its own name
        self.path = sources.absolute(path)
        self.text_field = text_field
        self.stream = stream
        self.subset = subset
        self.split = split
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
        arguments.check_flags(self, "activation_checkpointing", "stream")
        if dropout is not None:
            arguments.check_numbers(self, "dropout", below=1)
        self._sources = sources.sources_of(self)

    def setup(self, device: torch.device) -> None:
        longest = model_config.longest_context(_load("AutoConfig", self.base))
        if longest and self.context > longest:
            raise ConfigError(
                f"CausalLM: context is {self.context}, and {self.base} takes at most {longest} "
                "tokens. Lower context."
            )
        tokenizer = _load("AutoTokenizer", self.base)
        if self._sources:
            holdout = Holdout(self.eval_fraction, self.max_eval_samples, self.context)
            self._corpus = Corpus(self._sources, Encoder(tokenizer), holdout)
            return
        self._tokens = tokenized(self.path, self.text_field, tokenizer, self.context)
        if len(self._tokens) < (2 if self.eval_fraction else 1):
            raise DataError(
                f"{without_credentials(self.path)} gives {len(self._tokens)} samples: too few to "
                "train on and to hold one out. Add text, lower `context`, or set `eval_fraction` "
                "to 0."
            )
        self._rows = language.split(len(self._tokens), self.eval_fraction, self.max_eval_samples)

    def model(self) -> Any:
        config = _load("AutoConfig", self.base)
        if self.dropout is not None:
            model_config.set_dropout(config, self.dropout)
        # The weights are fp32 whatever the file holds; train.precision sets the compute dtype.
        model = _load("AutoModelForCausalLM", self.base, config=config, dtype=torch.float32)
        if self._sources:
            separation.warn_if_documents_mix(model, self.base)
        if self.activation_checkpointing:
            # Older transformers have the method only under the second name.
            enable = getattr(model, "activation_checkpointing_enable", None)
            (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
        return model

    def optimizer(self, model: Any) -> Optimizer:
        return language.adamw(model, self.lr, self.weight_decay)

    def scheduler(self, optimizer: Optimizer) -> LRScheduler:
        return language.warmup_cosine(optimizer, self.progress.total_steps, self.warmup)

    def dataset(self) -> Any:
        if self._corpus:
            return self._corpus.training()
        return TokenSamples(self._tokens, self._rows[0])

    def eval_dataset(self) -> Any:
        if self._corpus:
            return self._corpus.held_out()
        return TokenSamples(self._tokens, self._rows[1]) if self.eval_fraction else None

    def collate(self, samples: list[Any]) -> Any:
        if isinstance(samples[0], Mapping):
            return default_collate(samples)
        return pad_sequence(samples, batch_first=True, padding_value=IGNORED)

    def loss(self, model: Any, batch: torch.Tensor | Mapping[str, torch.Tensor]) -> Loss:
        auxiliary = model_config.adds_auxiliary_loss(getattr(model, "config", None))
        inputs, labels = _inputs_and_labels(batch)
        # An auxiliary loss covers every token of a sample, also the last, which predicts nothing.
        if auxiliary:
            inputs["labels"] = labels
        else:
            inputs = {name: value[:, :-1].contiguous() for name, value in inputs.items()}
        output = model(**inputs, use_cache=False)
        targets = labels[:, 1:].flatten()
        tokens = (targets != IGNORED).sum()
        if auxiliary and model.training:
            return Loss(output.loss, tokens)
        # Perplexity is of the cross-entropy alone.
        logits = output.logits[:, :-1] if auxiliary else output.logits
        entropy = F.cross_entropy(logits.flatten(0, 1).float(), targets, ignore_index=IGNORED)
        # A packed epoch's last sample may have nothing to predict, and the mean of that is NaN.
        outputs = {"loss": entropy.detach().where(tokens > 0, 0)[None], "tokens": tokens[None]}
        return Loss(output.loss if auxiliary else entropy, tokens, outputs=outputs)

    def eval_metrics(self, outputs: dict[str, Any]) -> dict[str, float]:
        mean = float((outputs["loss"].double() * outputs["tokens"]).sum() / outputs["tokens"].sum())
        return {"perplexity": math.inf if mean > 700 else math.exp(mean)}

    def export_model(self, model: Any, folder: str) -> None:
        save_pretrained(self.base, model.state_dict(), folder)


def _inputs_and_labels(
    batch: torch.Tensor | Mapping[str, torch.Tensor],
) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    if isinstance(batch, Mapping):
        # transformers finds the documents' bounds in position_ids, but only if it gets no mask.
        return {name: batch[name] for name in ("input_ids", "position_ids")}, batch["labels"]
    mask = (batch != IGNORED).long()
    return {"input_ids": batch * mask, "attention_mask": mask}, batch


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
