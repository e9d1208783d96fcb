"""Keeping shard ranks in the same collectives, whatever blocks each of them runs.

FSDP2 assumes that all ranks run the same blocks in the same order. Here a rank first tells the
others what it needs, in a few bytes over Gloo. The least request goes next. A rank that asked for
something else *serves* it, and then asks again: it lends its part to a gather, or adds nothing to
a reduction and keeps its part of the sum. A rank that is done serves until all are.

Gathers go before reductions. So the order of sums follows from the leaf's micro-batches alone, and
not from what a worker prefetches or still holds.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from elastic.comm.mesh import Mesh
from elastic.errors import TaskError
from elastic.step.fsdp_unit import Unit

_DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)


class Need(IntEnum):
    GATHER = 0
    REDUCE = 1
    PAUSE = 2
    """Nothing for now. The Task's own collectives may follow, so no sibling may be left waiting."""
    END = 3
    """Nothing more in this forward or backward pass."""


class Request(NamedTuple):
    need: int
    turn: int = 0
    """Lower for the block that usually comes first, so that a rank that is behind catches up."""
    unit: int = 0
    length: int = 0
    """Elements in each rank's part."""
    dtype: int = 0
    own_group: int = 0
    """1 if the Task's plan has moved this collective off the mesh's shard group."""


class Lockstep:
    """Shard ranks call it before each collective, on the training thread or on autograd's."""

    def __init__(
        self,
        mesh: Mesh,
        units: Sequence[Unit],
        gather: Callable[[Unit, Tensor, Tensor, Any], None],
        reduce: Callable[[Tensor, Tensor, Any], None],
    ) -> None:
        self._mesh = mesh
        self._units = units
        self._gather = gather
        self._reduce = reduce
        self._group = mesh.device_mesh.get_group("shard")
        self._streams = torch.get_device_module(mesh.device)
        self._stream = self._streams.current_stream()
        self.served: dict[Tensor, Tensor] = {}
        """By parameter: this rank's part of the gradients that only its siblings computed."""

    def enter(self, need: Need, unit: Unit, part: Tensor, group: Any, forward: bool) -> None:
        """Return once all shard ranks are about to enter this collective."""
        request = Request(
            need,
            turn=unit.index if forward else -unit.index,
            unit=unit.index,
            length=part.numel(),
            dtype=_DTYPES.index(part.dtype),
            own_group=group.group_name != self._group.group_name,
        )
        self._await(request)

    @torch.compiler.disable
    def pause(self) -> None:
        """Serve the other shard ranks until none of them waits for a collective."""
        self._await(Request(Need.PAUSE))

    def end(self) -> None:
        """Serve the other shard ranks until all have ended the pass. All must call it."""
        self._await(Request(Need.END))

    def _await(self, own: Request) -> None:
        while True:
            first, last = (Request(*each) for each in self._mesh.extremes(own))
            if first.own_group and first != last:
                cause = "its collectives have a process group of their own"
                raise self._refusal(first, last, cause)
            if first == own:
                return
            if first.need != Need.PAUSE:
                # Not on the stream of FSDP2's that is current: the step reads what is served.
                with torch.no_grad(), self._streams.stream(self._stream):
                    self._serve(first, own)

    def _serve(self, request: Request, own: Request) -> None:
        unit = self._units[request.unit]
        dtype = _DTYPES[request.dtype]
        device = self._mesh.device
        whole = torch.empty(request.length * self._mesh.shard, dtype=dtype, device=device)
        if request.need == Need.GATHER:
            part = unit.weights(device)
            if part is None or part.numel() != request.length * dtype.itemsize:
                raise self._refusal(request, own, "its weights are converted for the gather")
            self._gather(unit, whole, part.view(dtype), self._group)
            return
        if unit.gradient_length() != request.length:
            raise self._refusal(request, own, "the ranks have frozen different parameters of it")
        reduced = whole.new_empty(request.length)
        self._reduce(reduced, whole.fill_(-0.0), self._group)  # the zero that changes no sum
        for parameter, gradient in unit.gradients(reduced):
            earlier = self.served.get(parameter)
            self.served[parameter] = gradient if earlier is None else earlier.add_(gradient)

    def _refusal(self, request: Request, other: Request, cause: str) -> TaskError:
        name = self._units[request.unit].name
        return TaskError(
            f"The shard ranks took different paths through the model: one {self._doing(request)} "
            f"while another {self._doing(other)}. The other cannot help out with {name}, because "
            f"{cause}. Run the same blocks in every micro-batch, or in parallelize() call "
            "fully_shard() only on modules that always run, such as the parent of these."
        )

    def _doing(self, request: Request) -> str:
        if request.need >= Need.PAUSE:
            return "had finished"
        verb = "gathered" if request.need == Need.GATHER else "reduced the gradients of"
        return f"{verb} {self._units[request.unit].name}"
