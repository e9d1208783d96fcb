"""Naming the limit when a gradient of a gradient needs weights that FSDP2 has freed.

FSDP2 gathers a block again when a gradient reaches its output. The graph that
`create_graph=True` builds enters a block from the other side, where torch would read freed
memory. Some such graphs need no freed weight, so each node is checked just before it runs.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from elastic.comm.shards import is_sharded, local
from elastic.errors import TaskError

_ADVICE = (
    "Train this model with mesh.shard: 1, or estimate the inner gradient by finite differences, "
    "from two forward passes."
)
_WATCHED = "elastic.second_order"
_NOT_IN_GRAPH = "appears to not have been used in the graph"


def watch_running_backward() -> None:
    """From a hook of autograd: check the graph from here on, if this pass builds one of its own."""
    if torch.is_grad_enabled() and not torch._C._are_functorch_transforms_active():
        _watch([torch._C._current_autograd_node()])


def _watch(pending: list[Any]) -> None:
    while pending:
        node = pending.pop()
        # A leaf's node saves nothing, and may outlive the pass.
        if node is None or not node.next_functions or _WATCHED in node.metadata:
            continue
        node.metadata[_WATCHED] = True
        node.register_prehook(_check)
        node.register_hook(_watch_results)
        pending += [earlier for earlier, _ in node.next_functions]


def _watch_results(results: Any, _: Any) -> None:
    _watch([result.grad_fn for result in results if result is not None])


def _check(gradients: Any) -> None:
    node = torch._C._current_autograd_node()
    if any(each is not None for each in gradients) and any(map(_is_freed, _saved(node))):
        raise TaskError(
            "loss() takes a gradient of a gradient (create_graph=True), as a gradient penalty "
            "does. That is not supported with mesh.shard above 1: the second backward pass "
            f"({node.name()}) needs weights that FSDP2 freed after the first. {_ADVICE}"
        )


def _saved(node: Any) -> Iterator[torch.Tensor]:
    """What the node has saved, without unpacking it, which would start a recomputation."""
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            slots = getattr(node, name)
            for slot in slots if isinstance(slots, tuple) else [slots]:
                if isinstance(tensor := getattr(slot, "data", None), torch.Tensor):
                    yield tensor


def _is_freed(tensor: torch.Tensor) -> bool:
    part = local(tensor) if is_sharded(tensor) else tensor
    plain = part.layout == torch.strided and not part._is_zerotensor()
    return plain and part.numel() > 0 and not part.untyped_storage().nbytes()


@contextlib.contextmanager
def explained_inner_gradients() -> Iterator[None]:
    """Around `loss()`: say why `torch.autograd.grad` does not find a sharded parameter."""
    try:
        yield
    except RuntimeError as error:
        if _NOT_IN_GRAPH not in str(error):
            raise
        raise TaskError(
            f"torch.autograd.grad() failed in loss(): {error}\nWith mesh.shard above 1, a gradient "
            "with respect to parameters, as in a gradient penalty on them or in meta-learning, is "
            f"not supported: the model computes with gathered copies of them. {_ADVICE}"
        ) from error
