"""Optimizers with `train()` and `eval()`, which switch the weights: the schedule-free ones."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from elastic.comm.shards import local
from elastic.state.wrappers import members, refill, with_wrapped, wrapped


def with_modes(optimizers: Sequence[Optimizer]) -> list[Any]:
    """The outermost of these and the optimizers that they wrap that have the two methods."""
    everyone = with_wrapped(optimizers)
    modal = [o for o in everyone if all(callable(getattr(o, m, None)) for m in ("train", "eval"))]
    found: list[Any] = []
    for optimizer in modal:
        if not any(optimizer in with_wrapped(wrapped(outer)) for outer in found):
            found.append(optimizer)
    return found


def switched(optimizer: Optimizer) -> list[torch.Tensor]:
    """The parameters that its `eval()` may change: none before its first update."""
    states = [each.state for each in with_wrapped([optimizer])]
    known = {p for p in members(optimizer) if any(state.get(p) for state in states)}
    return [p for p in members(optimizer) if p in known or p.requires_grad] if known else []


@contextmanager
def evaluation_weights(optimizer: Any) -> Iterator[None]:
    """The weights after its `eval()`. Afterwards they and the optimizer are exactly as they were.

    `train()` alone would not do: it computes the weights back, with other last bits.
    """
    with ExitStack() as undo:
        if parameters := switched(optimizer):
            weights = [(p, local(p).to("cpu", copy=True)) for p in parameters]
            dicts = [(live, dict(live)) for live in _dicts(optimizer)]
            undo.callback(_put_back, weights, dicts)
            # The Task may have left it in eval mode, and `train()` then has nothing to undo.
            if _try_eval(optimizer) and _changed(weights, dicts):
                undo.callback(torch.no_grad()(optimizer.train))
            elif _changed(weights, dicts):
                _put_back(weights, dicts)
            # A Task's own calls in loss() would move the weights, differently on each worker.
            undo.callback(refill, vars(optimizer), dict(vars(optimizer)))
            vars(optimizer).update(train=lambda *_: None, eval=lambda: None)
        yield


def _try_eval(optimizer: Any) -> bool:
    try:
        with torch.no_grad():
            optimizer.eval()
    except KeyError as error:
        warnings.warn(
            f"{type(optimizer).__name__}.eval() found no {error} for some parameter, so the "
            "training weights are evaluated and saved. Give it only parameters that get gradients.",
            stacklevel=1,
        )
        return False
    return True


_Weights = list[tuple[torch.Tensor, torch.Tensor]]
_Dicts = list[tuple[dict[Any, Any], dict[Any, Any]]]
"""Each pair is something live, and its copy."""


def _dicts(optimizer: Optimizer) -> Iterator[dict[Any, Any]]:
    """Wherever it may note its mode."""
    for each in with_wrapped([optimizer]):
        held = [vars(each), *each.param_groups, each.state, *each.state.values()]
        yield from (live for live in held if isinstance(live, dict))


def _changed(weights: _Weights, dicts: _Dicts) -> bool:
    if any(live.get(key) is not value for live, copy in dicts for key, value in copy.items()):
        return True
    return not all(torch.equal(local(live).cpu(), copy) for live, copy in weights)


def _put_back(weights: _Weights, dicts: _Dicts) -> None:
    for parameter, values in weights:
        local(parameter).copy_(values)
    for live, copy in dicts:
        refill(live, copy)
