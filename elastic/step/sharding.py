"""A model on a mesh: applying FSDP2, and summing its shard ranks' gradients in a fixed order."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from elastic.comm.mesh import Mesh
from elastic.comm.shards import is_sharded, local, split_dims
from elastic.step.gather_precision import WeightCasts
from elastic.step.loss_weight import Number, weighted
from elastic.step.precision import DTYPES
from elastic.step.reduce.buckets import Slot, sum_dtype
from elastic.util.torch_versions import all_gather, policy_of, reduce_unused_parameters


def apply_fsdp(model: nn.Module, mesh: Mesh) -> None:
    """Shard the repeated blocks, unless the Task's plan used FSDP2 itself; then all the rest."""
    scalars = {parameter for parameter in model.parameters() if parameter.dim() == 0}
    shard = partial(fully_shard, mesh=mesh.device_mesh["shard"], ignored_params=scalars)
    if not any(isinstance(module, FSDPModule) for module in model.modules()):
        uses = _uses(model)
        for block in list(_repeated_blocks(model)):
            # A weight that is tied to one outside the block must stay with the root.
            if all(uses[key] == count for key, count in _uses(block).items()):
                shard(block)
    if not isinstance(model, FSDPModule):
        shard(model)


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    is_list = isinstance(module, nn.ModuleList | nn.Sequential)
    kinds = Counter(type(child) for child in module.children())
    for child in module.children():
        runs = type(child).forward is not nn.Module.forward
        if is_list and runs and kinds[type(child)] > 1 and any(True for _ in child.parameters()):
            yield child
        else:
            yield from _repeated_blocks(child)


class Sharding:
    """Takes over the collectives of FSDP2's modules, and notes which parameters a leaf uses."""

    def __init__(self, model: nn.Module, mesh: Mesh, precision: str) -> None:
        self._mesh = mesh
        self._units = [module for module in model.modules() if isinstance(module, FSDPModule)]
        self._power: Number = 1.0
        self._used: set[int] = set()
        self._watched: dict[int, torch.Tensor] = {}
        half = DTYPES.get(precision) if mesh.shard > 1 else None
        self._casts = WeightCasts(half, mesh.device) if half else None
        for module in model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and is_sharded(module.weight):
                module.sparse = False  # torch shards only dense gradients
        for unit in self._units:
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            reduce_unused_parameters(unit)
            unit.set_custom_reduce_scatter(_Collective(self._reduce_scatter))  # type: ignore[arg-type]
            # Any policy but the default is the Task's own, and stands.
            dtype = half if half and policy_of(unit) == MixedPrecisionPolicy() else torch.float32
            gather = partial(self._all_gather, dtype)
            unit.set_custom_all_gather(_Collective(gather))  # type: ignore[arg-type]
            self._watch_use(unit)

    def forward_pass(self) -> contextlib.AbstractContextManager[Any]:
        return self._casts or contextlib.nullcontext()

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

    def begin_leaf(self, power: Number) -> Number:
        """Call it before a leaf's backward. Returns the power that the caller has yet to apply.

        Shard ranks have different weights, so each applies its own before their parts are summed.
        """
        self._used.clear()
        self._power = power
        return 1.0 if self._mesh.shard > 1 else power

    def unused_bits(self, slots: Sequence[Slot]) -> int:
        unused = self._watched.keys() - self._used
        return sum(slot.bit for slot in slots if id(slot.parameter) in unused)

    def read_gradient(self, parameter: Any) -> torch.Tensor | None:
        """The local part of the leaf's gradient. Siblings call this in the same order."""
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
        total = torch.empty(own.numel(), dtype=sum_dtype(own), device=own.device)
        copies = own.reshape(-1).to(total.dtype).repeat(self._mesh.shard)
        self._reduce_scatter(total, copies, self._mesh.device_mesh.get_group("shard"))
        return total.view(own.shape)

    def _reduce_scatter(self, output: torch.Tensor, whole: torch.Tensor, group: Any) -> None:
        whole = weighted(whole, self._power)
        parts = torch.empty_like(whole)
        self._mesh.run(lambda: dist.all_to_all_single(parts, whole, group=group))
        first, *others = parts.view(group.size(), -1)
        output.copy_(first)
        for part in others:
            output.add_(part)

    def _all_gather(
        self, dtype: torch.dtype, output: torch.Tensor, part: torch.Tensor, group: Any
    ) -> None:
        """An all-gather in which float32 parameters travel as `dtype`."""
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
