"""The model's parts of the state: its tensors, which of them are frozen, and its modules' modes."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from elastic.comm.shards import is_sharded
from elastic.state.codec import decode, encode
from elastic.state.module_loading import load_state_dict
from elastic.state.part import MODEL, Reader, Recorder
from elastic.state.strides import contiguous_strides, strided_copy


class Weights:
    """The model's state dict, with the strides that have changed since it was built."""

    audited = True

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._built = {key: (t.shape, t.stride()) for key, t in self._plain_tensors().items()}

    def _plain_tensors(self) -> dict[str, torch.Tensor]:
        """The parameters and buffers. How a shard lies in memory is the mesh's affair."""
        tensors = [*self._model.named_parameters(), *self._model.named_buffers()]
        return {k: t for k, t in tensors if not is_sharded(t) and t.layout == torch.strided}

    def _default_strides(self, key: str, tensor: torch.Tensor) -> tuple[int, ...]:
        shape, strides = self._built.get(key, (None, ()))
        return strides if shape == tensor.shape else contiguous_strides(tensor.shape)

    def describe(self, name: str, recorder: Recorder) -> Any:
        entries = dict(self._model.state_dict(keep_vars=True))
        for key, tensor in self._plain_tensors().items():
            if key in entries and tensor.stride() != self._default_strides(key, tensor):
                recorder.strides[MODEL + key] = [list(tensor.stride()), 0]
        return encode(entries, name, recorder.keep)

    def restore(self, saved: Any, reader: Reader) -> None:
        weights = self._model.state_dict()
        weights.clear()  # what stays is the modules' versions, which some need in order to load
        entries = decode(saved, reader.fetch).items()
        weights.update((key, value) for key, value in entries if value is not reader.absent)
        for key, buffer in list(self._model.named_buffers()):
            new = weights.get(key, buffer)
            if (new.shape, new.dtype) != (buffer.shape, buffer.dtype):  # as it may, in training
                home, _, name = key.rpartition(".")
                room = buffer.new_empty(new.shape, dtype=new.dtype)
                setattr(self._model.get_submodule(home), name, room)
        load_state_dict(self._model, weights)
        for key, tensor in self._plain_tensors().items():
            strides, _ = reader.strides.get(MODEL + key, (self._default_strides(key, tensor), 0))
            if key in weights and tensor.stride() != tuple(strides):
                tensor.data = strided_copy(tensor.data, strides)


class Frozen:
    """Which parameters get no gradient."""

    audited = True

    def __init__(self, parameters: dict[str, nn.Parameter]) -> None:
        self._parameters = parameters

    def describe(self, name: str, recorder: Recorder) -> Any:
        return [key for key, parameter in self._parameters.items() if not parameter.requires_grad]

    def restore(self, saved: Any, reader: Reader) -> None:
        frozen = set(saved)
        for key, parameter in self._parameters.items():
            parameter.requires_grad_(key not in frozen)


class Modes:
    """Which modules are in eval mode."""

    audited = True

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def describe(self, name: str, recorder: Recorder) -> Any:
        return [key for key, module in self._model.named_modules() if not module.training]

    def restore(self, saved: Any, reader: Reader) -> None:
        in_eval_mode = set(saved)
        for key, module in self._model.named_modules():
            module.training = key not in in_eval_mode


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        model.train()  # an override may have more to undo than the flags
        for module, training in modes:
            module.training = training


class InitialModes:
    """Switches a new model to train mode, but for what `model()` meant to stay in eval mode.

    `from_pretrained` leaves a network in eval mode without meaning anything by it. So the whole
    model is switched on if it is in eval mode itself, and so is a network inside it that is
    trained. What stays is a frozen network, and a single layer such as a BatchNorm.
    """

    def __init__(self, model: nn.Module) -> None:
        self._resting = list(_outermost_in_eval_mode(model)) if model.training else []
        model.train()
        self.keep_untrained([p for p in model.parameters() if p.requires_grad])

    def keep_untrained(self, trained: Collection[torch.Tensor]) -> None:
        """Call it again once the optimizers tell which parameters are `trained`."""
        ids = set(map(id, trained))
        for module, modes in list(self._resting):
            if len(modes) == 1 or ids.isdisjoint(map(id, module.parameters())):
                self._resting.remove((module, modes))
                module.eval()
                for inner, training in modes:
                    inner.training = training


def _outermost_in_eval_mode(
    module: nn.Module,
) -> Iterator[tuple[nn.Module, list[tuple[nn.Module, bool]]]]:
    """Each with the modes of all that it holds."""
    if module.training:
        for child in module.children():
            yield from _outermost_in_eval_mode(child)
    else:
        yield module, [(inner, inner.training) for inner in module.modules()]
