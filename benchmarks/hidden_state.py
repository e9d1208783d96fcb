"""What the search for hidden state adds to a run of 1,000 steps, on one worker.

    python -m benchmarks.hidden_state

Both the steps and the search are timed in the same run, as CPU time. A lone worker with one
micro-batch a step is the worst case: it has the least work to set against each rehearsal.
"""

import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from elastic import Task
from elastic.config import load_config
from elastic.step.hidden.search import start_search
from elastic.worker.solo import open_solo

STEPS = 1000
MICRO_BATCH = 8
MODELS: dict[str, Callable[[], nn.Module]] = {
    "tiny MLP": lambda: nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)),
    "transformer": lambda: nn.Sequential(
        *(nn.TransformerEncoderLayer(64, 2, 256, batch_first=True) for _ in range(4))
    ),
}


class Denoise(Task):
    def __init__(self, name: str, keeps_loss: bool) -> None:
        self.name = name
        self.keeps_loss = keeps_loss

    def model(self) -> nn.Module:
        return MODELS[self.name]()

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters())

    def dataset(self) -> torch.Tensor:
        return torch.randn(512, 16, 64)

    def loss(self, model: nn.Module, batch: Any) -> torch.Tensor:
        value = F.mse_loss(model(batch + torch.randn_like(batch)), batch)
        if self.keeps_loss:  # a harmless change, which takes rehearsals to clear
            self.last = value.detach()
        return value


def seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def measure(task: Task, micro_batches: int, steps: int = STEPS) -> tuple[float, float]:
    """The seconds in the search, and in the steps."""
    sizes = {"global_batch_size": micro_batches * MICRO_BATCH, "micro_batch_size": MICRO_BATCH}
    with open_solo(task, load_config({"train": {"steps": steps, **sizes}})) as solo:
        search_s = seconds(lambda: start_search(solo.context))
        search = solo.context.search
        search.begin(joins=False)
        steps_s = 0.0
        for _ in range(steps):
            steps_s += seconds(solo.step)
            search_s += seconds(lambda: search.after_step(replicas=1))
        assert not search.findings.all
    return search_s, steps_s


def main() -> None:
    print("| Model | Micro-batches a step | Changing attribute | Search | Steps | Ratio |")
    print("|---|---|---|---|---|---|")
    for name in MODELS:
        measure(Denoise(name, False), 1, steps=2)  # a first pass is slow, whoever makes it
        for micro_batches, keeps_loss in itertools.product((1, 4), (False, True)):
            search_s, steps_s = measure(Denoise(name, keeps_loss), micro_batches)
            print(
                f"| {name} | {micro_batches} | {'yes' if keeps_loss else 'no'} | "
                f"{search_s * 1e3:.0f} ms | {steps_s:.1f} s | {search_s / steps_s:.2%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
