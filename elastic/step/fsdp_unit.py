"""One of FSDP2's modules, seen from outside its hooks. The private names of FSDP2 are here."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from elastic.comm.shards import as_bytes, local
from elastic.util.torch_versions import policy_of


class Unit:
    """The parameters that FSDP2 gathers in one collective, and whose gradients it reduces in one.

    A rank's part of either is each parameter's local part in turn, padded to the same length on
    all ranks.
    """

    def __init__(self, index: int, name: str, module: Any, group: Any) -> None:
        self.index = index
        self.name = name or "the model's root"
        self.module = module
        self._group = group
        reduce = group.post_backward

        def post_backward(*args: Any) -> None:
            self._fill_unused()
            reduce(*args)

        group.post_backward = post_backward

    def before_backward(self, call: Callable[[], None]) -> None:
        """Have `call` run whenever a gradient reaches the module's output."""
        gather = self._group.pre_backward

        def pre_backward(*args: Any) -> None:
            call()
            gather(*args)

        self._group.pre_backward = torch.compiler.disable(pre_backward)

    def _gathered(self) -> list[Tensor]:
        twins = (getattr(record, "_unsharded_param", None) for record in self._group.fsdp_params)
        return [twin for twin in twins if twin is not None and twin.requires_grad]

    def _fill_unused(self) -> None:
        """Make FSDP2 reduce all trainable parameters or none, so that the layout is known."""
        twins = self._gathered()
        if any(twin.grad is not None for twin in twins):
            for twin in twins:
                if twin.grad is None:
                    twin.grad = torch.zeros_like(twin, dtype=twin.grad_dtype)

    def _layout(self) -> list[tuple[Tensor, int]]:
        records = self._group.fsdp_params
        return [(each.sharded_param, each.padded_sharded_param_size.numel()) for each in records]

    def weights(self, device: torch.device) -> Tensor | None:
        """The bytes of this rank's part of a gather. None if a tensor subclass has its own way."""
        dtype = getattr(policy_of(self.module), "param_dtype", None)
        pieces = []
        for parameter, length in self._layout():
            part = local(parameter)
            if hasattr(part, "fsdp_pre_all_gather"):
                return None
            travels_as = dtype if dtype and part.is_floating_point() else part.dtype
            piece = torch.zeros(length, dtype=travels_as, device=device)
            piece[: part.numel()] = part.flatten()
            pieces.append(as_bytes(piece))
        return torch.cat(pieces)

    def gradient_length(self) -> int:
        return sum(length for parameter, length in self._layout() if parameter.requires_grad)

    def gradients(self, reduced: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each trainable parameter, and the local part of its gradient within `reduced`."""
        layout = self._layout()
        # The releases of torch that let a unit mix gradient dtypes pack them dtype by dtype.
        dtypes = list(dict.fromkeys(parameter.grad_dtype for parameter, _ in layout))
        layout.sort(key=lambda each: dtypes.index(each[0].grad_dtype))
        parameters, lengths = zip(*(each for each in layout if each[0].requires_grad), strict=True)
        return [
            (parameter, piece[: local(parameter).numel()].view(local(parameter).shape))
            for parameter, piece in zip(parameters, reduced.split(lengths), strict=True)
        ]

    def finish_backward(self) -> None:
        """Reduce gradients that did not come through the module's output, which FSDP2 missed."""
        if any(twin.grad is not None for twin in self._gathered()):
            self._group.post_backward()
            self._group._wait_for_post_backward()

    @property
    def is_gathered(self) -> bool:
        return bool(self._group.is_unsharded)

    def reshard(self) -> None:
        """Free the whole parameters, and any that were prefetched in vain: they would go stale."""
        self._group.wait_for_unshard()
        self._group.reshard()

    def abandon_pass(self) -> None:
        """Give the modules their shards back. In mid-pass, `reshard` leaves the root gathered."""
        self._group._to_sharded()


def units_of(model: nn.Module) -> list[Unit]:
    """The units in the order of the model's modules. `fully_shard([a, b])` makes only one."""
    units: dict[int, Unit] = {}
    for name, module in model.named_modules():
        if isinstance(module, FSDPModule):
            group = module._get_fsdp_state()._fsdp_param_group
            if group is not None and id(group) not in units:
                units[id(group)] = Unit(len(units), name, module, group)
    return list(units.values())


def after_backward(call: Callable[[], None]) -> None:
    """From a hook of autograd: have `call` run after this backward pass and FSDP2's callbacks."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(call))
