"""A pretrained Hugging Face model: loading its parts, and writing it again with other weights."""

import contextlib
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from elastic import CheckpointError, TaskError
from elastic.recipes import model_config


@dataclass(frozen=True)
class Pretrained:
    name: str
    """On the Hub, or a folder."""
    revision: str | None = None
    trust_remote_code: bool = False

    def load(self, kind: str, **options: Any) -> Any:
        """`from_pretrained` of the class `kind`, such as "AutoTokenizer"."""
        import transformers

        transformers.logging.disable_progress_bar()
        options |= {"revision": self.revision, "trust_remote_code": self.trust_remote_code}
        try:
            return getattr(transformers, kind).from_pretrained(self.name, **options)
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise TaskError(
                    f"{self.name} comes with code of its own. If you have read it and trust it, "
                    "set trust_remote_code to true, and pin its revision."
                ) from None
            missing = self.name.startswith(("/", ".")) and not os.path.isdir(self.name)
            reason = "there is no such folder." if missing else str(error).partition("\n")[0]
            raise TaskError(
                f"Cannot load {self.name}: {reason}\nGive the name of a causal language "
                "model on the Hugging Face Hub, or a folder that `save_pretrained` wrote."
            ) from None

    def stop_tokens(self) -> list[int]:
        """The ids of the tokens that end the model's answer, by either of its configs."""
        stops = model_config.stop_tokens(self.load("AutoConfig"))
        with contextlib.suppress(TaskError):  # a model need not have this one
            stops += model_config.stop_tokens(self.load("GenerationConfig"))
        return list(dict.fromkeys(stops))

    def save_with(
        self, weights: Mapping[str, torch.Tensor], folder: str, excluded: Collection[str] = ()
    ) -> None:
        """Write the model with these weights, and its tokenizer, for `from_pretrained` to load.

        The weights are rounded to its dtype. The `excluded` keys keep its own values.
        """
        model = self.load("AutoModelForCausalLM", dtype="auto")
        _untie_head_if_it_differs(model, weights)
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
                f"The run's weights do not fit {self.name} ({misfits[0].strip()}). "
                "Give the model that the run started from with --base."
            )
        model.save_pretrained(folder)
        self.load("AutoTokenizer").save_pretrained(folder)


def _untie_head_if_it_differs(model: Any, weights: Mapping[str, torch.Tensor]) -> None:
    """An adapter's `modules_to_save` trains the head apart from the embeddings."""
    head = model.get_output_embeddings()
    if head is None:
        return
    parameters = model.named_parameters(remove_duplicate=False)
    given = [weights[key] for key, each in parameters if each is head.weight and key in weights]
    if any(each is not given[0] and not each.equal(given[0]) for each in given):
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
        model.config.get_text_config().tie_word_embeddings = False
