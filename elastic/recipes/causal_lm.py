"""Fine-tuning of a Hugging Face causal language model."""

import math
import os
from collections.abc import Collection, Mapping
from importlib.util import find_spec
from typing import Any

import pyarrow as pa
import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import default_collate

from elastic import ConfigError, DataError, Loss, Task
from elastic.data.records import IGNORED
from elastic.recipes import (
    adapter,
    arguments,
    chat_files,
    language,
    model_config,
    scored_samples,
    separation,
    sources,
)
from elastic.recipes.corpus import Corpus
from elastic.recipes.pretrained import Pretrained
from elastic.recipes.readers import Holdout
from elastic.recipes.scored_samples import ScoredSamples
from elastic.recipes.tokens import Encoder, TokenSamples, tokenized
from elastic.util.credentials import without_credentials
from elastic.worker.file_backed import mapped_if_sharded

_ADAPTER_ALONE = {"save_embedding_layers": False}


class CausalLM(Task):
    """Fine-tunes `model`, a name on the Hub or a folder, on the text or the chats at `path`.

    `lora` holds the arguments of PEFT's `LoraConfig`. `packing` puts several whole documents into a
    sample. Of a chat, only the answers are in the loss unless `assistant_only` is false.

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
        text_field: str | None = "text",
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
        lora: Mapping[str, Any] | None = None,
        packing: bool | None = None,
        assistant_only: bool = True,
        revision: str | None = None,
        trust_remote_code: bool = False,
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
        self._lora = adapter.checked(lora)
        self.lora_settings = adapter.summary(self._lora)  # a manifest keeps no mapping
        self.packing = packing
        self.assistant_only = assistant_only
        self.revision = revision
        self.trust_remote_code = trust_remote_code
        arguments.check_flags(self, "packing", "assistant_only", "trust_remote_code")
        if not isinstance(revision, str | None):
            raise ConfigError(
                f"CausalLM: revision is {revision!r}. Give it as text, in quotes if it looks like "
                "a number."
            )
        arguments.check_counts(self, "context", least=2)
        arguments.check_counts(self, "max_eval_samples")
        arguments.check_numbers(self, "lr", "weight_decay")
        arguments.check_numbers(self, "warmup", "eval_fraction", below=1)
        arguments.check_flags(self, "activation_checkpointing", "stream")
        if dropout is not None:
            arguments.check_numbers(self, "dropout", below=1)
        self._sources = sources.sources_of(self, "text" if text_field is None else text_field)
        if self._sources and text_field is None:
            raise ConfigError(f"CausalLM: text_field is null, for chats. {chat_files.NOT_STREAMED}")
        if self._sources and self.packing is not None and not self.packing:
            raise ConfigError(
                "CausalLM: a stream or a mixture is always packed. Leave packing out."
            )

    @property
    def _pretrained(self) -> Pretrained:
        return Pretrained(self.base, self.revision, bool(self.trust_remote_code))

    def setup(self, device: torch.device) -> None:
        config = self._pretrained.load("AutoConfig")
        longest = model_config.longest_context(config)
        if longest and self.context > longest:
            raise ConfigError(
                f"CausalLM: context is {self.context}, and {self.base} takes at most {longest} "
                "tokens. Lower context."
            )
        if self._lora is not None:
            adapter.peft_config(self._lora)  # a mistake shows before the text is tokenized
        tokenizer = self._pretrained.load("AutoTokenizer")
        if self._sources:
            chat_files.refuse_chats_among(self._sources)
            holdout = Holdout(self.eval_fraction, self.max_eval_samples, self.context)
            self._corpus = Corpus(self._sources, Encoder(tokenizer), holdout)
            return
        self._tokens = self._documents(tokenizer)
        starts = chat_files.row_starts(self._tokens)
        if len(starts) < (2 if self.eval_fraction else 1):
            if "scored" in self._tokens.column_names:
                raise DataError(
                    f"{without_credentials(self.path)} has one chat: too few to train on and to "
                    "hold one out. Add chats, or set `eval_fraction` to 0."
                )
            raise DataError(
                f"{without_credentials(self.path)} gives {len(starts)} samples: too few to "
                "train on and to hold one out. Add text, lower `context`, or set `eval_fraction` "
                "to 0."
            )
        _, held_out = language.split(len(starts), self.eval_fraction, self.max_eval_samples)
        kept = int(starts[held_out.start]) if held_out else len(self._tokens)
        self._rows = range(kept), range(kept, len(self._tokens))

    def _documents(self, tokenizer: Any) -> pa.Table:
        """Whatever reads as text is text, so that a file with both kinds of fields stays so."""
        if self.text_field is not None:
            try:
                table = tokenized(self.path, self.text_field, tokenizer, self.context)
            except DataError:
                if not chat_files.holds_chats(self.path, self.text_field):
                    raise
            else:
                if self.text_field == "text":
                    chat_files.warn_of_unused_chats(self.path)
                return table
        only = self.assistant_only in (True, None)
        stops = self._pretrained.stop_tokens()
        return chat_files.tokenized_chats(self.path, tokenizer, self.context, only, stops)

    def model(self) -> Any:
        config = self._pretrained.load("AutoConfig")
        if self.dropout is not None:
            model_config.set_dropout(config, self.dropout)
        # The weights are fp32 whatever the file holds; train.precision sets the compute dtype.
        with mapped_if_sharded():
            model = self._pretrained.load(
                "AutoModelForCausalLM", config=config, dtype=torch.float32
            )
        if self._sources or self.packing:
            separation.check_documents_stay_apart(model, self.base, required=bool(self.packing))
        if self.activation_checkpointing:
            # Older transformers have the method only under the second name.
            enable = getattr(model, "activation_checkpointing_enable", None)
            (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
        return model if self._lora is None else adapter.adapted(model, self._lora, self.revision)

    def optimizer(self, model: Any) -> Optimizer:
        return language.adamw(model, self.lr, self.weight_decay)

    def scheduler(self, optimizer: Optimizer) -> LRScheduler:
        return language.warmup_cosine(optimizer, self.progress.total_steps, self.warmup)

    def dataset(self) -> Any:
        if self._corpus:
            return self._corpus.training()
        return self._samples(self._rows[0])

    def eval_dataset(self) -> Any:
        if self._corpus:
            return self._corpus.held_out()
        return self._samples(self._rows[1]) if self.eval_fraction else None

    def _samples(self, rows: range) -> Any:
        if self.packing or "scored" in self._tokens.column_names:
            return ScoredSamples(self._tokens, rows, self.context if self.packing else None)
        return TokenSamples(self._tokens, rows)

    def collate(self, samples: list[Any]) -> Any:
        if isinstance(samples[0], Mapping):
            return (scored_samples.collate if "scored" in samples[0] else default_collate)(samples)
        return pad_sequence(samples, batch_first=True, padding_value=IGNORED)

    def loss(self, model: Any, batch: torch.Tensor | Mapping[str, torch.Tensor]) -> Loss:
        auxiliary = model_config.adds_auxiliary_loss(getattr(model, "config", None))
        inputs, labels = _inputs_and_labels(batch)
        # An auxiliary loss covers every token of a sample, also the last, which predicts nothing.
        if auxiliary:
            inputs["labels"] = labels
        else:
            inputs = {name: value[:, :-1].contiguous() for name, value in inputs.items()}
        targets = labels[:, 1:].flatten()
        tokens = (targets != IGNORED).sum()
        if not auxiliary and isinstance(batch, Mapping) and "scored" in batch:
            logits = scored_samples.scored_logits(model, inputs, labels[:, 1:] != IGNORED)
            targets = targets[targets != IGNORED]
        else:
            output = model(**inputs, use_cache=False)
            if auxiliary and model.training:
                return Loss(output.loss, tokens)
            # Perplexity is of the cross-entropy alone.
            logits = (output.logits[:, :-1] if auxiliary else output.logits).flatten(0, 1)
        entropy = F.cross_entropy(logits.float(), targets, ignore_index=IGNORED)
        # A packed epoch's last sample may have nothing to predict, and the mean of that is NaN.
        outputs = {"loss": entropy.detach().where(tokens > 0, 0)[None], "tokens": tokens[None]}
        return Loss(output.loss if auxiliary else entropy, tokens, outputs=outputs)

    def eval_metrics(self, outputs: dict[str, Any]) -> dict[str, float]:
        mean = float((outputs["loss"].double() * outputs["tokens"]).sum() / outputs["tokens"].sum())
        return {"perplexity": math.inf if mean > 700 else math.exp(mean)}

    def export_model(self, model: Any, folder: str) -> None:
        if not hasattr(model, "active_peft_config"):
            self._pretrained.save_with(model.state_dict(), folder)
            return
        adapter.check_loads_alone(model.active_peft_config)
        # PEFT would ask the Hub whether the embeddings have been resized.
        model.save_pretrained(folder, **({} if self._lora is None else _ADAPTER_ALONE))
        self._pretrained.load("AutoTokenizer").save_pretrained(folder)


def _inputs_and_labels(
    batch: torch.Tensor | Mapping[str, torch.Tensor],
) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
    if isinstance(batch, Mapping):
        # transformers finds the documents' bounds in position_ids, but only if it gets no mask.
        bounds = "position_ids" if "position_ids" in batch else "attention_mask"
        return {name: batch[name] for name in ("input_ids", bounds)}, batch["labels"]
    mask = (batch != IGNORED).long()
    return {"input_ids": batch * mask, "attention_mask": mask}, batch


def save_pretrained(
    base: str, weights: Mapping[str, torch.Tensor], folder: str, excluded: Collection[str] = ()
) -> None:
    """Write `base` with these weights, and its tokenizer, for `from_pretrained` to load."""
    Pretrained(base).save_with(weights, folder, excluded)
