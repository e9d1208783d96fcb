"""A joiner or a resume builds the model and optimizers anew, so their parts must stay the same."""

from torch import nn

from elastic.errors import TaskError
from elastic.state.optimizers import Optimizers, members


class Anatomy:
    def __init__(self, model: nn.Module, optimizers: Optimizers) -> None:
        self._model, self._optimizers = model, optimizers
        self._keys = set(model.state_dict())
        self._sizes = self._optimizer_sizes()
        self._modules = list(model.modules())
        self._names = self._own_names()

    def check(self, step: int) -> None:
        if self._optimizer_sizes() != self._sizes:
            raise TaskError(
                f"In step {step} an optimizer's parameters changed, which a new worker could not "
                "follow. Give it the frozen ones too in optimizer(), and thaw them in "
                "after_update()."
            )
        if self._own_names() == self._names:
            return
        keys = set(self._model.state_dict())
        if changed := sorted(keys - self._keys) or sorted(self._keys - keys):
            raise TaskError(
                f"In step {step} the model {'gained' if changed[0] in keys else 'lost'} "
                f"{changed[0]}, which a new worker or a resume could not follow. Make every "
                "parameter and buffer in model(); a buffer may change its shape later."
            )
        self._modules = list(self._model.modules())
        self._names = self._own_names()

    def _optimizer_sizes(self) -> list[int]:
        return [len(members(optimizer)) for optimizer in self._optimizers.all]

    def _own_names(self) -> list[str]:
        """Far cheaper than a state dict, and it changes whenever that one's keys do."""
        return [
            name
            for module in self._modules
            for parts in (module._parameters, module._buffers, module._modules)
            for name, part in parts.items()
            if part is not None
        ]
