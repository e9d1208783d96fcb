"""A join or a resume costs in proportion to the number of tensors."""

import sys
from collections import OrderedDict

import pytest
import torch
from torch import nn

from elastic.state import module_loading
from elastic.state.module_loading import load_state_dict
from elastic.state.snapshot import capture, digest, install, outline
from tests.support.handover import hand_over, new_state


def trained(layers):
    state = new_state(
        lambda model: torch.optim.AdamW(model.parameters()),
        lambda: nn.ModuleList(nn.Linear(1, 1) for _ in range(layers)),
    )
    for parameter in state.parameters.values():
        parameter.grad = torch.ones_like(parameter)
    state.optimizers.step()
    return state


def join(donor, taker):
    snapshot = capture(donor).steadied()
    outline(snapshot)
    digest(snapshot)
    install(taker, snapshot.tree, {key: piece.tensor for key, piece in snapshot.pieces.items()})


def calls(carry, layers):
    """How many functions it calls, built-in ones too."""
    states = trained(layers), trained(layers)
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(note)
    try:
        carry(*states)
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("carry", [join, hand_over], ids=["join", "resume"])
def test_each_further_layer_costs_the_same(carry):
    calls(carry, 1)  # imports and caches
    few, more, most = (calls(carry, layers) for layers in (10, 50, 90))
    assert most - more <= 1.01 * (more - few)


class Logging(nn.Sequential):
    """Notes what it is given, and renames a key for its child."""

    _version = 7

    def __init__(self, log, *layers):
        super().__init__(*layers)
        self.log = log
        self.register_load_state_dict_post_hook(lambda _, keys: log.append(repr(keys)))

    def _load_from_state_dict(self, weights, prefix, versions, *rest):
        self.log.append((prefix, list(weights), dict(versions)))
        if prefix + "old" in weights:
            weights[prefix + "0.bias"] = weights.pop(prefix + "old")
        super()._load_from_state_dict(weights, prefix, versions, *rest)


def test_modules_and_hooks_see_what_torch_shows_them():
    def load_with(load):
        torch.manual_seed(0)
        log = []
        model = Logging(log, *(Logging(log, nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(11)))
        model._modules["dotted.name"] = Logging(log, nn.Linear(2, 2))
        weights = model.state_dict()
        weights.update({key: torch.full_like(value, 3) for key, value in weights.items()})
        weights["1.old"] = weights.pop("1.0.bias") + 1
        weights["10.stray"] = weights.pop("2.0.weight")
        load(model, weights)
        return log, {key: value.tolist() for key, value in model.state_dict().items()}

    assert module_loading._knows_torchs_walk(nn.Module()), "a private name has moved"
    assert load_with(load_state_dict) == load_with(lambda m, w: m.load_state_dict(w, strict=False))


def test_a_misfit_raises_and_a_models_own_method_is_called():
    class Own(nn.Module):
        def load_state_dict(self, weights, strict):
            self.given = weights

    with pytest.raises(RuntimeError, match=r"size mismatch for 0\.bias"):
        load_state_dict(nn.Sequential(nn.Linear(2, 2)), {"0.bias": torch.zeros(3)})
    load_state_dict(model := Own(), weights := OrderedDict())
    assert model.given is weights
