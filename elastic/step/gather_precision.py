"""A sharded model in half precision: half the bytes on the links, and no copy kept for backward.

Under autocast, a matrix product casts its weight and autograd saves the cast, so each rank would
keep a whole half-precision model. FSDP2's own mixed precision avoids that by handing the model
half-precision parameters, which breaks code that was written for autocast: BatchNorm, a router
that turns autocast off, an FFT. Here the model keeps float32 parameters. They are narrowed only
for the gather, and the casts are freed and made again as FSDP2 does it with the parameters.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from elastic.comm.shards import local
from elastic.util.private_names import if_still_there

_PRODUCTS = {
    *(F.linear, F.multi_head_attention_forward, torch.einsum, Tensor.__rmatmul__),
    *(getattr(F, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3)),
    *(getattr(home, name) for home in (torch, Tensor) for name in ("matmul", "mm", "bmm")),
    *(getattr(home, name) for home in (torch, Tensor) for name in ("addmm", "baddbmm")),
}
_DATA = (Tensor.data.__get__, Tensor.data.__set__)  # type: ignore[attr-defined]


@dataclass
class _Gathered:
    parameter: Tensor
    unit: Any
    """The FSDP2 module that gathers the parameter."""
    version: int


class WeightCasts(TorchFunctionMode):
    """Active during a forward pass: casts a product's weights before autocast, to the same bits.

    A weight that it does not recognise is left to autocast, which costs only memory.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self._dtype = dtype
        self._device = device.type
        self._gathered: dict[int, _Gathered] = {}
        self._written: set[int] = set()
        """What a forward pass may have changed through `.data`, which the next gather undoes."""
        with if_still_there("torch", "A compiled model on a mesh may compile again and again."):
            from torch._dynamo.eval_frame import skip_code

            # Else each operator between two compiled graphs would become a graph of its own.
            skip_code(WeightCasts.__torch_function__.__code__)

    def watch(self, parameter: Tensor, unit: nn.Module) -> None:
        """Call it each time that `unit` has gathered this parameter for a forward pass."""
        self._gathered[id(parameter)] = _Gathered(parameter, unit, parameter._version)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*(map(self._recast, args) if func is F.linear else args), **kwargs)
        return self._call(func, args, kwargs)

    @torch.compiler.disable
    def _call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func in _DATA and id(base := _base(args[0])) in self._gathered:
            self._written.add(id(base))
        if func not in _PRODUCTS or not self._autocasts() or _is_transformed():
            return func(*args, **kwargs)
        sources = {index: arg for index, arg in enumerate(args) if self._is_weight(arg)}
        casts = {index: source.to(self._dtype) for index, source in sources.items()}
        result = func(*(casts.get(index, arg) for index, arg in enumerate(args)), **kwargs)
        returned = result if type(result) is tuple else [result]
        outputs = [_base(each) for each in returned if isinstance(each, Tensor)]
        nodes = [output.grad_fn for output in outputs if output.grad_fn]
        for index, cast in casts.items() if nodes else ():
            if all(output is not cast for output in outputs):  # an einsum can be a mere view
                self._free_until(nodes, cast, sources[index])
        return result

    def _autocasts(self) -> bool:
        device = self._device
        return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == self._dtype

    def _is_weight(self, value: Any) -> bool:
        """A gathered float32 matrix, or a view of one, that is as the next gather will bring it."""
        if not isinstance(value, Tensor) or value.dtype != torch.float32 or value.dim() < 2:
            return False
        known = self._gathered.get(key := id(_base(value)))
        return known is not None and key not in self._written and known.version == value._version

    def _free_until(self, nodes: list[Any], cast: Tensor, source: Tensor) -> None:
        """Free the memory of `cast`, until the first of these autograd nodes runs."""
        unit = self._gathered[id(_base(source))].unit
        pending = [(local(cast), local(source))]  # emptied, so that the cast dies with its node
        storage = pending[0][0].untyped_storage()
        for node in nodes:
            node.register_prehook(partial(_refill, pending, storage.nbytes(), unit))
        storage.resize_(0)

    def _recast(self, value: Any) -> Any:
        """Cast a weight so that compiled code saves the original, and casts again in backward."""
        weight = isinstance(value, nn.Parameter) and value.dtype == torch.float32
        if weight and value.dim() > 1 and self._autocasts():
            return checkpoint(lambda w: w.to(self._dtype), value, use_reentrant=False)
        return value


def _refill(pending: list[tuple[Tensor, Tensor]], nbytes: int, unit: Any, _: Any) -> None:
    while pending:
        cast, source = pending.pop()
        # FSDP2 gathers again only when a gradient comes through the unit's output.
        if freed := source.numel() and not source.untyped_storage().nbytes():
            unit.unshard()
        cast.untyped_storage().resize_(nbytes)
        cast.data.copy_(source)  # through `.data`, which autograd does not count as a change
        if freed:
            unit.reshard()


def _base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _is_transformed() -> bool:
    """True inside `torch.func`, where another node than the output's saves the cast."""
    return torch._C._are_functorch_transforms_active()
