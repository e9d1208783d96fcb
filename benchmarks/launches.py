"""Kernel launches and waits for the device in one step, beside a plain loop's. It needs no GPU.

    python -m benchmarks.launches [--ops]

One worker's `train_step` runs on the meta device, which the step treats as a GPU. A launch is an
operator on that device that is neither a view nor an allocation; a `_foreach_` operator counts
once, or for each tensor if its dtypes would make CUDA fall back to a loop. A wait is a read of a
value, a blocking copy to or from the host, or a group's `confirm`. Both sides run in float32, as
the meta device has no autocast. Its casts would add the same launches to both.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.gpt2 import GPT2
from elastic import Loss, Task
from elastic.config import load_config
from elastic.state.patches import form_of
from elastic.worker import in_process
from elastic.worker.solo import Solo, open_solo

META = torch.device("meta")
MICRO_BATCH = 2
WARM_UP_STEPS = 1
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "set_", "_lazy_clone"}
_RESULTS: dict[tuple[Any, str], Any] = {}


@dataclass
class Counts:
    launches: Counter[str] = field(default_factory=Counter)
    waits: Counter[str] = field(default_factory=Counter)


class Counting(TorchDispatchMode):
    """Counts work on the meta device, and makes up the values that are read from it."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counts()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        reads_device = any(each.is_meta for each in tensors)
        if reads_device and name in ("_local_scalar_dense", "equal"):
            self.counts.waits[name] += 1
            return False if name == "equal" else 1.0
        if name == "_to_copy" and kwargs.get("device", args[0].device) != args[0].device:
            self.counts.launches["copy to the host" if reads_device else "copy from the host"] += 1
            if not kwargs.get("non_blocking"):
                self.counts.waits["blocking copy"] += 1
            return _made_up(args[0]) if reads_device else func(*args, **kwargs)
        result = self._run(func, args, kwargs) if reads_device else func(*args, **kwargs)
        on_device = reads_device or (isinstance(result, torch.Tensor) and result.is_meta)
        if on_device and not (func.is_view or name in _FREE):
            loops = name.startswith("_foreach_") and len({each.dtype for each in args[0]}) > 1
            self.counts.launches[name] += len(args[0]) if loops else 1
        return result

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Meta kernels are slow Python, so each runs once for each kind of arguments."""
        if func.is_view or func.overloadpacket.__name__ in _FREE:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return kwargs.get("out", args[0]) if func._schema.returns else None
        key = (func, repr(tree_map_only(torch.Tensor, form_of, (args, kwargs))))
        if key not in _RESULTS:
            _RESULTS[key] = func(*args, **kwargs)
        return tree_map_only(torch.Tensor, _alike, _RESULTS[key])


def _alike(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )


def _made_up(like: torch.Tensor) -> torch.Tensor:
    """Random bytes below 0x40: as any float they are finite and positive, and no two alike."""
    data = torch.randint(0x30, 0x40, (like.nbytes,), dtype=torch.uint8)
    return data.view(like.dtype).view(like.shape)


@dataclass
class ConvNet(Task):
    """With BatchNorm, a metric and sums. By default it has as many norms as ResNet-50."""

    layers: int = 53

    def model(self) -> nn.Module:
        blocks = (
            nn.Sequential(
                nn.Conv2d(64, 64, 3, padding=1, bias=False), nn.BatchNorm2d(64), nn.ReLU()
            )
            for _ in range(self.layers)
        )
        return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=True)

    def dataset(self) -> list[tuple[torch.Tensor, int]]:
        return [(torch.zeros(64, 8, 8), 0)] * 64

    def loss(self, model: nn.Module, batch: list[torch.Tensor]) -> Loss:
        logits = model(batch[0])
        hits = (logits.argmax(1) == batch[1]).float()
        value = F.cross_entropy(logits, batch[1])
        return Loss(value, len(hits), {"accuracy": hits.mean()}, sums={"hits": hits.sum()})


def _to_meta(batch: Any, device: torch.device = META) -> Any:
    """As a GPU's batch arrives, from pinned memory."""
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=True)
    return [_to_meta(each) for each in batch]


@contextmanager
def on_meta(task: Task, micro_batches: int) -> Iterator[Solo]:
    train = {
        "steps": 100,
        "global_batch_size": MICRO_BATCH * micro_batches,
        "micro_batch_size": MICRO_BATCH,
        "clip_norm": 1.0,
    }
    with (
        mock.patch.object(in_process, "_device", lambda config: META),
        mock.patch("elastic.step.passes.to_device", _to_meta),
        open_solo(task, load_config({"train": train})) as solo,
    ):
        yield solo


def ours(task: Task, micro_batches: int) -> Counts:
    with on_meta(task, micro_batches) as solo, Counting() as counting:
        solo.groups.data.confirm = lambda: counting.counts.waits.update(["confirm"])
        for _ in range(WARM_UP_STEPS + 1):
            counting.counts = Counts()
            solo.step()
    return counting.counts


def plain_loop(task: Task, micro_batches: int) -> Counts:
    """It accumulates, clips by the norm, and logs the mean loss."""
    with META:
        model = task.model()
    optimizer = task.optimizer(model)
    batch = task.collate(task.dataset()[:MICRO_BATCH])
    with Counting() as counting:
        for _ in range(WARM_UP_STEPS + 1):
            counting.counts = Counts()
            losses = []
            for _ in range(micro_batches):
                loss = task.loss(model, _to_meta(batch)).value
                (loss / micro_batches).backward()
                losses.append(loss.detach())
            _clip([parameter.grad for parameter in model.parameters()])
            torch.stack(losses).mean().item()
            optimizer.step()
            optimizer.zero_grad()
    return counting.counts


def _clip(gradients: list[Any]) -> None:
    """The kernels of `clip_grad_norm_` on a GPU. On the meta device it would loop."""
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    torch._foreach_mul_(gradients, (1.0 / (norm + 1e-6)).clamp(max=1.0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ops", action="store_true", help="list the operators that differ")
    lists_ops = parser.parse_args().ops
    tasks = {
        "GPT-2 124M, the weight a number": GPT2(),
        "GPT-2 124M, the weight a tensor": GPT2(counts_tokens=True),
        "53 convolutions with BatchNorm": ConvNet(),
    }
    print("| Model | Micro-batches | Launches | A plain loop's | Ratio | Waits | A plain loop's |")
    print("|---|---|---|---|---|---|---|")
    for name, task in tasks.items():
        for micro_batches in (1, 4, 16):
            own = ours(task, micro_batches)
            plain = plain_loop(task, micro_batches)
            launches = own.launches.total(), plain.launches.total()
            ratio = f"{launches[0] / launches[1]:.2f}"
            cells = (name, micro_batches, *launches, ratio, own.waits.total(), plain.waits.total())
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            if lists_ops:
                print("    more:", dict(own.launches - plain.launches))
                print("    fewer:", dict(plain.launches - own.launches))


if __name__ == "__main__":
    main()
