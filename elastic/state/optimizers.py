"""The Task's optimizers and schedulers, on the device or offloaded to the CPU."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from elastic.comm.shards import is_sharded, local, shard_like
from elastic.state.codec import Codec
from elastic.state.gradient_aliases import copy_kept_gradients
from elastic.state.learning_rate import check_scalable, scaled_rates
from elastic.state.optimizer_modes import evaluation_weights, switched, with_modes
from elastic.state.pinned import HostBlock
from elastic.state.schedules import Schedules
from elastic.state.wrappers import members as members
from elastic.state.wrappers import with_wrapped

EVERY = -1
"""The bit set with all bits: every optimizer, or every parameter."""


class Optimizers:
    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], offload: bool, lr_scale: float = 1
    ) -> None:
        check_scalable(optimizers, lr_scale)
        self.all = list(optimizers)
        self.family = with_wrapped(optimizers)
        """`all`, and after them the optimizers that those wrap."""
        self.schedules = Schedules()
        self.task_schedulers: list[Any] = []
        """Schedulers that the Task keeps on itself, and steps by itself."""
        self._lr_scale = lr_scale
        owned = {id(p) for optimizer in self.all for p in members(optimizer)}
        self.parameters = {name: p for name, p in model.named_parameters() if id(p) in owned}
        """These are in the model's order, since an optimizer's may come from a set."""
        self._copies: dict[torch.Tensor, torch.Tensor] = {}
        self._host_gradients: dict[torch.Tensor, torch.Tensor] = {}
        if offload:
            self._offload()
        self.names = {self._copies.get(p, p): name for name, p in self.parameters.items()}
        """The name of each tensor that is stepped: a parameter, or its copy on the CPU."""
        self.stepped = {name: tensor for tensor, name in self.names.items()}
        packages = {k.__module__.partition(".")[0] for o in self.family for k in type(o).__mro__}
        self.codec = Codec(self.stepped, packages - {"torch", "builtins", "abc", "typing"})
        self._with_modes = with_modes(self.all)
        for optimizer in self._with_modes:
            optimizer.train()
        for optimizer in self.family:
            for group in optimizer.param_groups:
                if (
                    group.get("foreach", False) is None
                    and len(set(map(is_sharded, group["params"]))) > 1
                ):
                    group["foreach"] = False  # CUDA's default, which cannot mix the two kinds

    def _offload(self) -> None:
        """Hand the optimizers CPU copies. Pinning is slow, so it precedes the join."""
        parameters = list(self.parameters.values())
        for parameter, copy in zip(parameters, _host_room(parameters), strict=True):
            local(copy).copy_(local(parameter))
            self._copies[parameter] = copy.requires_grad_(parameter.requires_grad)
        trained = [p for p in parameters if p.requires_grad and local(p).is_cuda]
        self._host_gradients = dict(zip(trained, _host_room(trained), strict=True))
        for optimizer in self.family:
            for group in optimizer.param_groups:
                group["params"] = [self._copies.get(p, p) for p in group["params"]]
            for stepped in self._copies.keys() & optimizer.state.keys():
                optimizer.state[self._copies[stepped]] = {
                    key: _on_host(value) if isinstance(value, torch.Tensor) else value
                    for key, value in optimizer.state.pop(stepped).items()
                }

    @property
    def schedulers(self) -> list[Any]:
        """Those that `Task.scheduler` has returned."""
        return [entry.schedule.scheduler for entry in self.schedules.entries]

    def names_by_optimizer(self) -> list[set[str]]:
        return [{self.names[tensor] for tensor in members(each)} for each in self.all]

    @property
    def lr(self) -> float:
        """The rate of the first group, as the next update uses it."""
        return float((self.all[0].param_groups[0].get("lr") or 0.0) * self._lr_scale)

    def step(self, stepping: int = EVERY) -> None:
        """Use the parameters' gradients. `stepping` has a bit for each optimizer that does."""
        self._gradients_to_host()
        with scaled_rates(self.family, self._lr_scale):
            for index, optimizer in enumerate(self.all):
                if stepping >> index & 1:
                    optimizer.step()
        copy_kept_gradients(self.family)
        for parameter, copy in self._copies.items():
            if copy.grad is not None:
                local(parameter).copy_(local(copy), non_blocking=True)
                copy.grad = None

    def switched(self) -> list[torch.Tensor]:
        """The parameters whose values `evaluation_weights` may change."""
        names = [self.names[tensor] for each in self._with_modes for tensor in switched(each)]
        return [self.parameters[name] for name in names]

    @contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        """The model has the weights after `eval()`, of the optimizers that have such a method."""
        offloaded = [p for p in self.switched() if p in self._copies]

        def to_model() -> None:
            for parameter in offloaded:
                local(parameter).copy_(local(self._copies[parameter]))

        with ExitStack() as stack:
            if offloaded and (device := local(offloaded[0]).device).type == "cuda":
                torch.cuda.current_stream(device).synchronize()  # `step` may still read the copies
            stack.callback(to_model)
            for optimizer in self._with_modes:
                stack.enter_context(evaluation_weights(optimizer))
            to_model()
            yield

    def _gradients_to_host(self) -> None:
        device = None
        for parameter, copy in self._copies.items():
            gradient = parameter.grad
            if gradient is None or gradient.is_sparse or local(gradient).is_cpu:
                copy.grad = (
                    gradient.cpu() if gradient is not None and gradient.is_sparse else gradient
                )
                continue
            if parameter not in self._host_gradients:  # it was thawed
                self._host_gradients[parameter] = _on_host(gradient)
            copy.grad = self._host_gradients[parameter]
            local(copy.grad).copy_(local(gradient), non_blocking=True)
            device = local(gradient).device
        if device:
            torch.cuda.current_stream(device).synchronize()

    def refresh_copies(self) -> None:
        """Update the CPU copies, after anything but `step` has changed the weights."""
        for parameter, copy in self._copies.items():
            local(copy).copy_(local(parameter))


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return shard_like(local(tensor).to("cpu", copy=True), tensor)


def _host_room(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Blank CPU tensors like these, pinned if these are on a GPU."""
    parts = [local(tensor) for tensor in tensors]
    block = HostBlock([torch.empty_like(part, device="meta") for part in parts])
    if any(part.is_cuda for part in parts):
        block.pin()
    return list(map(shard_like, block.tensors, tensors))
