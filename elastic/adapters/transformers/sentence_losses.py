"""Which of a sentence-transformers Trainer's losses can span the global batch.

Every function here does nothing for another Trainer.
"""

import inspect
from typing import Any

from torch import nn

from elastic import TaskError

_BY_SAMPLE = {
    "BinaryCrossEntropyLoss",
    "ContrastiveLoss",
    "CosineSimilarityLoss",
    "CrossEntropyLoss",
    "DistillKLDivLoss",
    "EmbedDistillLoss",
    "MSELoss",
    "MarginMSELoss",
    "SoftmaxLoss",
    "TripletLoss",
}
"""Means over samples that do not meet. Spanning the batch would only cost a second pass."""
_CACHED_RANKING = (
    "CachedMultipleNegativesRankingLoss",
    "CachedMultipleNegativesSymmetricRankingLoss",
)


def _losses(trainer: Any) -> dict[str | None, Any]:
    """By dataset, or None for all."""
    if not hasattr(trainer, "prepare_loss"):
        return {}
    return trainer.loss if isinstance(trainer.loss, dict) else {None: trainer.loss}


def _kinds(trainer: Any) -> list[type]:
    """The classes of the losses, without Matryoshka's wrapper, which only cuts the embeddings."""
    losses = _losses(trainer).values()
    return [type(each.loss if type(each).__name__ == "MatryoshkaLoss" else each) for each in losses]


def _spanning(trainer: Any) -> list[type]:
    return [kind for kind in _kinds(trainer) if kind.__name__ not in _BY_SAMPLE]


def _needs_only_embeddings(kind: Any) -> bool:
    # Only the library's own `forward` is known to embed each column once, and nothing else.
    is_dense = kind.forward.__module__.startswith("sentence_transformers.sentence_transformer.")
    return is_dense and hasattr(kind, "compute_loss_from_embeddings")


def is_joint(trainer: Any) -> bool:
    kinds = _spanning(trainer)
    return bool(kinds) and all(map(_needs_only_embeddings, kinds))


def notes(trainer: Any) -> list[str]:
    found = [
        f"{kind.__name__} may need more than embeddings, so the losses see one micro-batch at a "
        "time, as in the stock trainer. In-batch negatives do not span the global batch."
        for kind in _spanning(trainer)
        if not _needs_only_embeddings(kind)
    ]
    if own_weights(trainer) and (trainer.args.max_grad_norm or 0) > 0:
        found.append(
            "max_grad_norm also clips the loss's own weights, which the stock trainer leaves out."
        )
    return found


def remove_gradient_cache(trainer: Any) -> int | None:
    """Swap cached losses for plain ones, as a joint loss caches too. Returns their mini-batch."""
    sizes = []
    for name, loss in list(_losses(trainer).items()):
        is_wrapped = type(loss).__name__ == "MatryoshkaLoss"
        cached = loss.loss if is_wrapped else loss
        if type(cached).__name__ in _CACHED_RANKING:
            sizes.append(cached.mini_batch_size)
            plain = _plain_ranking(cached)
            if is_wrapped:
                options = loss.matryoshka_dims, loss.matryoshka_weights, loss.n_dims_per_step
                plain = type(loss)(loss.model, plain, *options)
            trainer.loss = plain if name is None else trainer.loss | {name: plain}
    for loss in _losses(trainer).values():
        if cached := next((each for each in loss.modules() if _runs_backward(each)), None):
            raise TaskError(
                f"{type(cached).__name__} runs backward passes of its own, which the workers "
                "cannot add up. Use the loss without a gradient cache."
            )
    return min(sizes, default=None)


def _runs_backward(loss: nn.Module) -> bool:
    return any(kind.__name__.startswith("Cached") for kind in type(loss).__mro__)


def _plain_ranking(cached: Any) -> Any:
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    names = inspect.signature(MultipleNegativesRankingLoss).parameters
    return MultipleNegativesRankingLoss(**{name: getattr(cached, name) for name in names})


def own_weights(trainer: Any) -> dict[str, nn.Module]:
    """The losses' modules that have weights to train, such as a classifier, beside the model's."""
    known = set(map(id, trainer.model.parameters()))
    found: dict[str, nn.Module] = {}

    def visit(module: nn.Module, name: str) -> None:
        trained = [each for each in module.parameters() if each.requires_grad]
        if known.issuperset(map(id, trained)):
            return
        holds_model = any(each is trainer.model for each in module.modules())
        if holds_model and not list(module.parameters(recurse=False)):
            for key, child in module.named_children():
                visit(child, f"{name}_{key}")
        else:
            found[name] = module
            known.update(map(id, trained))

    for number, loss in enumerate(_losses(trainer).values()):
        visit(loss, f"loss_{number}" if number else "loss")
    return found
