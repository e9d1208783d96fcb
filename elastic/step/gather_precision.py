"""Gathering a sharded model's parameters in the run's precision, unseen by the model's code.

Under autocast alone, FSDP2 gathers float32, and the cast of every weight is saved for backward:
each rank keeps a whole half-precision model. With FSDP2's own mixed precision nothing stays, but
code that was written for autocast breaks on half-precision weights: BatchNorm, a router that turns
autocast off, an FFT. So FSDP2 gathers in half precision, a module reads its parameters widened to
float32 again, and only matrix products under autocast get the gathered tensor, as they would have
cast it anyway.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn import functional as F

from elastic.comm.shards import is_sharded
from elastic.private_names import if_still_there
from elastic.torch_versions import parameter_groups, set_policy

_Tensor = torch.Tensor
_PRODUCTS = {
    *(F.linear, F.multi_head_attention_forward, torch.einsum, _Tensor.__rmatmul__),
    *(getattr(F, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in (1, 2, 3)),
    *(getattr(home, name) for home in (torch, _Tensor) for name in ("matmul", "mm", "bmm")),
    *(getattr(home, name) for home in (torch, _Tensor) for name in ("addmm", "baddbmm")),
}
_VIEWS = {
    *(_Tensor.T.__get__, _Tensor.mT.__get__, _Tensor.__getitem__),  # type: ignore[attr-defined]
    *(_Tensor.t, _Tensor.transpose, _Tensor.permute, _Tensor.view, _Tensor.reshape),
    *(_Tensor.chunk, _Tensor.split, _Tensor.unbind, torch.t, torch.transpose),
}


class GatherPrecision:
    def __init__(self, units: Sequence[nn.Module], dtype: torch.dtype) -> None:
        # Inputs stay as they are: a timestep or a coordinate may need all its digits.
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        self._groups: list[Any] = []
        with if_still_there("torch", "A mesh gathers its parameters in float32."):
            for unit in units:
                for group in parameter_groups(unit):
                    if group not in self._groups and _can_narrow(unit, group, dtype):
                        _widen_on_reading(unit, group)
                        set_policy(group, policy)
                        self._groups.append(group)

    def refresh(self) -> None:
        """After a thaw: FSDP2 took the reduction's dtype from what it first saw being trained."""
        with if_still_there("torch", "A block that is frozen at first cannot be thawed on a mesh."):
            for group in self._groups:
                group._init_mp_dtypes()


def _can_narrow(unit: nn.Module, group: Any, dtype: torch.dtype) -> bool:
    """Not under a policy of the Task's own, nor with parameters that autocast leaves alone."""
    return (
        group.mp_policy == MixedPrecisionPolicy()
        and all(each.sharded_param.dtype in (torch.float32, dtype) for each in group.fsdp_params)
        and not any(isinstance(module, torch.jit.ScriptModule) for module in unit.modules())
    )


def _widen_on_reading(unit: nn.Module, group: Any) -> None:
    sharded = (each.sharded_param for each in group.fsdp_params)
    wide = {id(parameter) for parameter in sharded if parameter.dtype == torch.float32}
    for module in unit.modules():
        if names := [name for name, own in module._parameters.items() if id(own) in wide]:
            kind = type(module)
            readers: dict[str, Any] = {name: property(_reader(name)) for name in names}
            readers |= {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
            module.__class__ = type(kind.__name__, (kind,), readers)


def _reader(name: str) -> Callable[[Any], torch.Tensor]:
    def read(module: Any) -> torch.Tensor:
        parameter = module._parameters[name]
        if parameter.dtype == torch.float32:  # it is not gathered just now
            return parameter
        if is_sharded(parameter):  # by tensor parallel, whose tensors cannot be subclassed
            product = isinstance(module, nn.Linear) and _is_autocast_to(parameter)
            return parameter if product else parameter.float()
        if parameter.dim() < 2 or torch.compiler.is_compiling():  # which drops needless casts
            return parameter.float()
        return _Widened.of(parameter.float(), parameter)

    return read


def _is_autocast_to(tensor: torch.Tensor) -> bool:
    device = tensor.device.type
    return torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == tensor.dtype


class _Widened(torch.Tensor):
    """A float32 copy of a gathered matrix, or of a view of one, that knows its source."""

    gathered: torch.Tensor
    version: int

    @staticmethod
    def of(copy: torch.Tensor, gathered: torch.Tensor) -> torch.Tensor:
        widened = copy.as_subclass(_Widened)
        widened.gathered, widened.version = gathered, copy._version
        return widened

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            call = partial(func, **kwargs or {})
            if func in _PRODUCTS:
                named = {key: _for_product(value) for key, value in (kwargs or {}).items()}
                return func(*map(_for_product, args), **named)
            result = call(*args)
            source = _for_product(args[0]) if func in _VIEWS else None
            if source is None or source is args[0] or torch.dtype in map(type, args):
                return result
            same = call(source, *args[1:])
            if isinstance(result, tuple):
                return tuple(map(cls.of, result, same))
            return cls.of(result, same)


def _for_product(value: Any) -> Any:
    """The gathered tensor, where autocast would make just that of the copy."""
    if isinstance(value, _Widened) and value._version == value.version:
        return value.gathered if _is_autocast_to(value.gathered) else value
    return value
