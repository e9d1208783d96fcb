"""A model on a mesh: applying FSDP2, and summing its shard ranks' gradients in a fixed order."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from elastic.comm.mesh import Mesh
from elastic.comm.shards import is_sharded, local, shard_like, split_dims
from elastic.errors import TaskError
from elastic.step.fsdp_unit import Unit, after_backward, units_of
from elastic.step.gather_precision import WeightCasts
from elastic.step.lockstep import Lockstep, Need
from elastic.step.loss_weight import Number, weighted
from elastic.step.precision import DTYPES
from elastic.step.reduce.buckets import Slot, sum_dtype
from elastic.step.second_order import explained_inner_gradients, watch_running_backward
from elastic.util.torch_versions import all_gather, policy_of


def apply_fsdp(model: nn.Module, mesh: Mesh) -> None:
    """Shard the repeated blocks, unless the Task's plan used FSDP2 itself; then all the rest."""
    scalars = {parameter for parameter in model.parameters() if parameter.dim() == 0}
    shard = partial(fully_shard, mesh=mesh.device_mesh["shard"], ignored_params=scalars)
    uses = _uses(model)

    def untied(module: nn.Module) -> bool:
        """A weight that is tied to one outside a module must stay with the root."""
        return all(uses[key] == count for key, count in _uses(module).items())

    blocks = list(filter(untied, _repeated_blocks(model)))
    parts = [] if _runs(model) else list(filter(untied, _called_parts(model)))
    if not any(isinstance(module, FSDPModule) for module in model.modules()):
        for block in blocks:
            shard(block)
    for part in parts:
        if _unsharded(part):
            shard(part)
    if _runs(model) or not isinstance(model, nn.ModuleList | nn.ModuleDict):
        if not isinstance(model, FSDPModule):
            shard(model)
    elif names := _unsharded(model):
        raise TaskError(
            f"{names[0]} cannot be sharded: no one module of the {type(model).__name__} that "
            "model() returned owns it. Return a module with a forward(), and call that in loss()."
        )


def _runs(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _called_parts(container: nn.Module) -> Iterator[nn.Module]:
    """What `loss()` calls in place of a model that has no `forward`."""
    for child in container.children():
        yield from [child] if _runs(child) else _called_parts(child)


def _unsharded(module: nn.Module) -> list[str]:
    parameters = module.named_parameters()
    return [name for name, p in parameters if p.dim() and "shard" not in split_dims(p)]


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    kinds = Counter(type(child) for child in module.children())
    for child in module.children():
        repeated = is_list and kinds[type(child)] > 1
        if repeated and _runs(child) and any(True for _ in child.parameters()):
            yield child
        else:
            yield from _repeated_blocks(child)


class Sharding:
    """Takes over the collectives of FSDP2's modules, and notes which parameters a leaf uses.

    For each leaf, all siblings go through `forward_pass`. To train they then call `begin_backward`,
    run backward, and call `read_gradient` and `unused_bits`: once for each of the leaf's losses.
    """

    def __init__(self, model: nn.Module, mesh: Mesh, precision: str) -> None:
        self.watch: Callable[[int, torch.Tensor], None] | None = None
        """Is shown this rank's own gradients, each with a number, before their sum."""
        self._mesh = mesh
        self._units = units_of(model)
        self._lockstep = Lockstep(mesh, self._units, self._all_gather, self._reduce_scatter)
        self._in_forward = False
        self._kept: list[Unit] = []
        """Those that the last forward pass has left gathered, as it does the root."""
        self._backward_open = False
        self._pause_queued = False
        self._power: Number = 1.0
        self._used: set[int] = set()
        self._watched: dict[int, torch.Tensor] = {}
        self._served: set[int] = set()
        self._half = DTYPES.get(precision) if mesh.shard > 1 else None
        self._casts = WeightCasts(self._half, mesh.device) if self._half else None
        for module in model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and is_sharded(module.weight):
                module.sparse = False  # torch shards only dense gradients
        for unit in self._units:
            module = unit.module
            module.set_gradient_divide_factor(1.0)
            module.set_force_sum_reduction_for_comms(True)
            module.set_custom_reduce_scatter(_Collective(partial(self._reduce_unit, unit)))
            module.set_custom_all_gather(_Collective(partial(self._gather_unit, unit)))
            unit.before_backward(self._before_backward)
        for module in model.modules():
            if isinstance(module, FSDPModule):
                self._watch_use(module)
        if mesh.shard > 1:
            model.register_forward_hook(lambda *_: self._lockstep.pause())

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[None]:
        """Around `loss()`. It ends once no shard rank needs this one's parameters any more."""
        nothing = contextlib.nullcontext()
        explained = explained_inner_gradients() if self._mesh.shard > 1 else nothing
        self._lockstep.served.clear()
        self._pause_queued = False
        self._in_forward = True
        try:
            with explained, self._casts or nothing:
                yield
            self._lockstep.end()
            self._kept = [unit for unit in self._units if unit.is_gathered]
        finally:
            self._in_forward = False

    def gather_again(self) -> None:
        """Before a further backward pass through one graph, since each pass frees all weights.

        No hook would gather those that `loss()` has used outside their module's forward.
        """
        for unit in self._kept:
            unit.module.unshard()

    def _before_backward(self) -> None:
        watch_running_backward()
        if not self._pause_queued:
            self._pause_queued = True
            after_backward(self._pause)

    def _pause(self) -> None:
        self._pause_queued = False
        self._lockstep.pause()

    def _end_backward(self) -> None:
        """Wait for the other shard ranks, and add in the gradients that only they computed."""
        if not self._backward_open:
            return
        self._backward_open = False
        for unit in self._units:
            unit.finish_backward()
        self._lockstep.end()
        self.reshard()  # FSDP2 does it only if this rank's backward reached one of its modules
        served = self._lockstep.served
        self._served = {id(parameter) for parameter in served}
        while served:
            parameter, gradient = served.popitem()
            gradient = gradient.to(local(parameter))
            if parameter.grad is None:
                parameter.grad = shard_like(gradient, parameter)
            else:
                local(parameter.grad).add_(gradient)

    def _watch_use(self, unit: Any) -> None:
        """FSDP2 gives an unused parameter a zero gradient, so ask its unsharded twin instead."""
        homes = [
            (module, name, parameter)
            for module in unit.modules()
            for name, parameter in module.named_parameters(recurse=False)
        ]

        def before_forward(*_: Any) -> None:
            for module, name, sharded in homes:
                twin = getattr(module, name)
                if self._casts and twin is not sharded:
                    self._casts.watch(twin, unit)
                fresh = twin is not sharded and self._watched.get(id(sharded)) is not twin
                if fresh and twin.requires_grad and twin.is_leaf:
                    self._watched[id(sharded)] = twin
                    twin.register_hook(partial(self._note_use, id(sharded)))

        unit.register_forward_pre_hook(before_forward)

    def _note_use(self, key: int, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._used.add(key)

    def begin_backward(self, power: Number) -> None:
        """Shard ranks have different weights, so each applies its `power` before their sum."""
        self._used.clear()
        self._power = power
        self._backward_open = True

    def unused_bits(self, slots: Sequence[Slot]) -> int:
        self._end_backward()
        unused = (self._watched.keys() | self._served) - self._used
        return sum(slot.bit for slot in slots if id(slot.parameter) in unused)

    def read_gradient(self, parameter: Any) -> torch.Tensor | None:
        """The local part of the leaf's gradient. Siblings call this in the same order."""
        self._end_backward()
        gradient = parameter.grad
        if gradient is not None and is_sharded(gradient):
            if gradient.placements != parameter.placements:
                gradient = gradient.redistribute(placements=parameter.placements)
            gradient = local(gradient)
        if self._mesh.shard == 1 or "shard" in split_dims(parameter):
            return gradient
        # FSDP2 does not manage this parameter, so it is summed here.
        self._watched[id(parameter)] = parameter
        self._note_use(id(parameter), gradient)
        own = torch.zeros_like(local(parameter)) if gradient is None else gradient.to_dense()
        if self.watch:
            self.watch(-1, own)
        total = torch.empty(own.numel(), dtype=sum_dtype(own), device=own.device)
        copies = own.reshape(-1).to(total.dtype).repeat(self._mesh.shard)
        self._reduce_scatter(total, copies, self._mesh.device_mesh.get_group("shard"))
        return total.view(own.shape)

    def _reduce_unit(
        self, unit: Unit, output: torch.Tensor, whole: torch.Tensor, group: Any
    ) -> None:
        if self.watch:
            self.watch(unit.index, whole)
        self._lockstep.enter(Need.REDUCE, unit, output, group, forward=False)
        self._reduce_scatter(output, whole, group)

    def _gather_unit(
        self, unit: Unit, output: torch.Tensor, part: torch.Tensor, group: Any
    ) -> None:
        self._lockstep.enter(Need.GATHER, unit, part, group, forward=self._in_forward)
        self._all_gather(unit, output, part, group)

    def _reduce_scatter(self, output: torch.Tensor, whole: torch.Tensor, group: Any) -> None:
        whole = weighted(whole, self._power)
        parts = torch.empty_like(whole)
        self._mesh.run(lambda: dist.all_to_all_single(parts, whole, group=group))
        first, *others = parts.view(group.size(), -1)
        output.copy_(first)
        for part in others:
            output.add_(part)

    def _all_gather(self, unit: Unit, output: torch.Tensor, part: torch.Tensor, group: Any) -> None:
        """An all-gather in which float32 parameters travel in the run's precision."""
        # Any policy but the default is the Task's own, and stands.
        half = self._half
        dtype = half if half and policy_of(unit.module) == MixedPrecisionPolicy() else torch.float32
        narrows = output.dtype == torch.float32 != dtype
        sent = part.to(dtype) if narrows else part
        received = torch.empty_like(output, dtype=dtype) if narrows else output
        self._mesh.run(lambda: all_gather(received, sent, group))
        if narrows:
            output.copy_(received)

    def reshard(self) -> None:
        """Free the whole parameters that the root keeps after a forward pass without backward."""
        for unit in self._units:
            unit.reshard()

    def abandon_pass(self) -> None:
        """After an error anywhere in a pass. The model's state can be read, but it runs no more."""
        for unit in self._units:
            unit.abandon_pass()


class _Collective:
    """The shape in which FSDP2 takes a custom all-gather or reduce-scatter."""

    def __init__(self, call: Any) -> None:
        self._call = call

    def allocate(
        self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, group: Any, **_: Any
    ) -> None:
        self._call(output_tensor, input_tensor, group)
