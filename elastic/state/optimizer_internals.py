"""What optimizers keep outside their state dicts: counters, running sums, generators."""

import json
from collections import deque
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from elastic.comm.shards import is_sharded, local
from elastic.state.codec import Unencodable, is_code
from elastic.state.optimizer_state import by_name, leaves, note_followers, put_state, state_dict
from elastic.state.optimizers import Optimizers
from elastic.state.part import Reader, Recorder
from elastic.state.wrappers import attributes, members, refill

_NOT_ATTRIBUTES = ("state", "param_groups", "defaults")
_TORCHS_OWN = ("_optimizer_", "_opt_called", "_warned_", "_zero_grad_profile_name")
_Encoded = tuple[Any, dict[str, torch.Tensor]]
"""A value's tree, and its tensors by key."""


class OptimizerInternals:
    """Each optimizer's attributes, and its live `state` where its state dict holds other things.

    An attribute that is as it was built is left out, so that it may follow the device or the
    Task's arguments. So is one that cannot be encoded, or that refers to the model.
    """

    audited = False

    def __init__(self, optimizers: Optimizers, model: nn.Module) -> None:
        self._optimizers = optimizers
        self._model = model
        self._built = [
            {
                key: None if tensors else json.dumps(tree)
                for key, (tree, tensors) in self._attributes(each, "").items()
            }
            for each in optimizers.family
        ]
        """The JSON of each attribute as it was built. None for one with tensors."""
        self._built_names = [set(vars(each)) for each in optimizers.family]

    def describe(self, name: str, recorder: Recorder) -> Any:
        described = []
        for index, optimizer in enumerate(self._optimizers.family):
            encoded = self._attributes(optimizer, f"{name}/{index}/attributes")
            built = self._built[index]
            changed = {
                key: (tree, tensors)
                for key, (tree, tensors) in encoded.items()
                if tensors or json.dumps(tree) != built.get(key)
            }
            state = self._live_state(optimizer, f"{name}/{index}", recorder)
            for _, tensors in [*changed.values(), *([state] if state else [])]:
                for key, tensor in tensors.items():
                    recorder.keep(key, tensor)
            trees = {key: tree for key, (tree, _) in changed.items()}
            as_built = [key for key in encoded if key not in changed]
            described.append({"changed": trees, "as_built": as_built, "state": state and state[0]})
        return described

    def restore(self, saved: Any, reader: Reader) -> None:
        optimizers = self._optimizers
        for index, (optimizer, each) in enumerate(zip(optimizers.family, saved, strict=True)):
            if each["state"]:
                state = optimizers.codec.decode(each["state"], reader.fetch)
                put_state(optimizer, state, optimizers)
            live = self._attributes(optimizer, "")
            for key in live.keys() - self._built_names[index] - each["changed"].keys():
                delattr(optimizer, key)
            trees = dict(each["changed"])
            for key in each["as_built"]:
                built = self._built[index].get(key)
                if built and (key not in live or json.dumps(live[key][0]) != built):
                    trees[key] = json.loads(built)
            for key, tree in trees.items():
                _set(optimizer, key, optimizers.codec.decode(tree, reader.fetch))

    def _live_state(self, optimizer: Optimizer, path: str, recorder: Recorder) -> _Encoded | None:
        """None if the state dict has just what `state` has, as that of torch's optimizers does."""
        if type(optimizer).state_dict is Optimizer.state_dict:
            return None
        saved, numbers = state_dict(optimizer)
        state = optimizer.state
        if numbers is None or not isinstance(state, dict):
            return None
        same = all(saved["state"].get(numbers.get(key, key)) is state[key] for key in state)
        if same and state:
            return None
        named = by_name(optimizer, state, None, self._optimizers)
        note_followers(named["state"], self._optimizers, recorder)
        return self._encoded(named, path)

    def _attributes(self, optimizer: Optimizer, path: str) -> dict[str, _Encoded]:
        found = {}
        for key, value in vars(optimizer).items():
            if key in _NOT_ATTRIBUTES or key.startswith(_TORCHS_OWN):
                continue
            if self._is_helper(value):
                value = value.state_dict()
            elif self._is_shared(value, optimizer):
                continue
            encoded = self._encoded(value, f"{path}/{key}")
            if not encoded or self._borrows(list(encoded[1].values())):
                continue
            if not any(map(is_code, leaves(vars(optimizer)[key]))):  # a copy would lack them
                found[key] = encoded
        return found

    def _is_helper(self, value: Any) -> bool:
        """Whether it has a state dict that nothing else saves, as a scheduler of its own does."""
        if not _has_state_dict(value) or any(value is each for each in self._optimizers.family):
            return False
        return not any(value is module for module in self._model.modules())

    def _is_shared(self, value: Any, optimizer: Optimizer) -> bool:
        """Whether it is or lists the optimizer's own containers, which a copy would not follow."""
        own = [optimizer.state, optimizer.param_groups, *optimizer.param_groups]
        own += [group["params"] for group in optimizer.param_groups]
        own += [optimizer.state[p] for p in members(optimizer) if p in optimizer.state]
        items = value.values() if isinstance(value, dict) else value
        held = [value, *items] if isinstance(value, dict | list | tuple) else [value]
        return not set(map(id, own)).isdisjoint(map(id, held))

    def _borrows(self, tensors: list[torch.Tensor]) -> bool:
        """Whether any is a view of the model's memory, or a shard with no parameter to follow."""
        if not tensors or any(map(is_sharded, tensors)):
            return bool(tensors)
        model = [*self._model.parameters(), *self._model.buffers(), *self._optimizers.names]
        memory = {local(t).untyped_storage().data_ptr() for t in model if not t.is_sparse} - {0}
        return any(tensor.untyped_storage().data_ptr() in memory for tensor in tensors)

    def _encoded(self, value: Any, path: str) -> _Encoded | None:
        tensors: dict[str, torch.Tensor] = {}
        try:
            return self._optimizers.codec.encode(value, path, tensors.__setitem__), tensors
        except (Unencodable, RecursionError):
            return None


def _has_state_dict(value: Any) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def _set(optimizer: Optimizer, key: str, value: Any) -> None:
    """A container is filled in place, so that it keeps its class and its other holders."""
    live: Any = vars(optimizer).get(key)
    if _has_state_dict(live):
        live.load_state_dict(value)
    elif isinstance(live, dict) and isinstance(value, dict):
        refill(live, value)
    elif isinstance(live, list | deque) and type(live) is type(value):
        live.clear()
        live.extend(value)
    elif isinstance(live, torch.Tensor) and isinstance(value, torch.Tensor):
        vars(optimizer)[key] = value.to(live.device) if value.dim() else value
    elif type(live) is type(value) and type(live).__new__ is object.__new__ and attributes(live):
        refill(vars(live), vars(value))
    else:
        vars(optimizer)[key] = value
