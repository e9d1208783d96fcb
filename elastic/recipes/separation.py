"""Whether a Hugging Face model keeps the documents of a packed sample apart."""

import warnings
from typing import Any

import torch

from elastic import ConfigError


def check_documents_stay_apart(model: Any, name: str, required: bool) -> None:
    """Warns of a model that mixes them, or refuses it if that is `required`."""
    try:
        if not _second_document_depends_on_first(model):
            return
    except (RuntimeError, TypeError, ValueError) as error:  # its kernels may need a GPU
        problem = f"could not be tried on a packed sample ({type(error).__name__}: {error})"
    else:
        problem = "cannot be told where a document ends"
        if required:
            raise ConfigError(
                f"CausalLM: {name} {problem}, so packed documents would see each other. Leave "
                "packing out."
            )
    warnings.warn(
        f"CausalLM: {name} {problem}. With a stream, a mixture or packing, it may see the "
        "documents that come earlier in the same sample. A plain `path` without packing keeps "
        "documents apart in any model.",
        stacklevel=2,
    )


def _second_document_depends_on_first(model: Any) -> bool:
    """By the gradient, which a mask makes exactly 0, whereas logits may differ by rounding."""
    embedded: list[torch.Tensor] = []

    def keep(_module: Any, _inputs: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with torch.enable_grad(), model.get_input_embeddings().register_forward_hook(keep):
        logits = model(
            input_ids=torch.tensor([[5, 6, 7, 8]]),
            position_ids=torch.tensor([[0, 1, 0, 1]]),
            use_cache=False,
        ).logits
        if not embedded:
            raise ValueError("it does not call its input embeddings")
        (gradient,) = torch.autograd.grad(logits[0, 2:].logsumexp(-1).sum(), embedded[0])
    return bool(gradient[0, :2].any())
