"""The models, data, loss and optimizer that every system trains."""

import hashlib
import os
import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.compare.journal import Writer
from benchmarks.compare.sleeping import Sleeping
from benchmarks.compare.trial import Trial

VOCABULARY = 256
CONTEXT = 64
FEATURES = 32
CLASSES = 10
DISTINCT_SAMPLES = 4096


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = width // 64
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        attended = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Embedding(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, width))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.tokens(tokens) + self.positions


def _gpt(width: int, layers: int) -> nn.Sequential:
    blocks = (Block(width) for _ in range(layers))
    return nn.Sequential(
        Embedding(width), *blocks, nn.LayerNorm(width), nn.Linear(width, VOCABULARY)
    )


NETWORKS = {
    "mlp": lambda: nn.Sequential(nn.Linear(FEATURES, 64), nn.ReLU(), nn.Linear(64, CLASSES)),
    "gpt-3m": lambda: _gpt(width=256, layers=4),
    "gpt-50m": lambda: _gpt(width=768, layers=7),
}


class Model(nn.Module):
    """A batch in, its mean loss out."""

    def __init__(self, trial: Trial) -> None:
        super().__init__()
        torch.manual_seed(0)
        network = NETWORKS[trial.workload]()
        self.network = network if trial.pass_s is None else Sleeping(network, trial.pass_s)
        # One weight for each sample. It stays zero unless that sample's gradient is applied, so
        # the final weights tell which samples were lost, whatever a system says of itself.
        samples = trial.steps * trial.global_batch
        self.tally = nn.Parameter(torch.zeros(samples)) if trial.tally else None

    def forward(self, inputs: Tensor, targets: Tensor, indices: Tensor) -> Tensor:
        if isinstance(self.network, Sleeping):
            loss = self.network(inputs)
        else:
            loss = F.cross_entropy(self.network(inputs).flatten(0, -2), targets.flatten())
        if self.tally is not None:
            loss = loss + 1e-3 * self.tally[indices].mean()
        return loss


class Samples:
    """Exactly one epoch for the trial's steps, to be read in index order."""

    def __init__(self, trial: Trial) -> None:
        self._length = trial.steps * trial.global_batch
        generator = torch.Generator().manual_seed(0)
        if trial.workload == "mlp":
            self._inputs = torch.randn(DISTINCT_SAMPLES, FEATURES, generator=generator)
            self._targets = torch.randint(CLASSES, (DISTINCT_SAMPLES,), generator=generator)
        else:
            text = torch.randint(VOCABULARY, (DISTINCT_SAMPLES, CONTEXT + 1), generator=generator)
            self._inputs = text[:, :-1]
            self._targets = text[:, 1:]

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, int]:
        row = index % DISTINCT_SAMPLES
        return self._inputs[row], self._targets[row], index


def build_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)


def build_model(trial: Trial) -> Model:
    """Build the model in a worker, and note that worker in the journal for the harness."""
    model = Model(trial)
    size = sum(parameter.nbytes for parameter in model.parameters())
    Writer(trial).note("worker", pid=os.getpid(), gradient_bytes=size)
    if trial.slowdown > 1 and _first_to_ask(trial):
        if isinstance(model.network, Sleeping):
            model.network.pass_s *= trial.slowdown
        else:
            _slow_down(model.network[0], trial.slowdown)
    return model


def note_pass(trial: Trial, step: int) -> None:
    """A worker calls it for each micro-batch that it trains on."""
    if trial.note_passes:
        Writer(trial).note("pass", pid=os.getpid(), step=step)


def summary(weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """What the harness wants to know of the final weights."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(weights[name].cpu().contiguous().numpy().tobytes())
    tally = weights["tally"].tolist() if "tally" in weights else None
    return {"digest": digest.hexdigest(), "tally": tally}


def _first_to_ask(trial: Trial) -> bool:
    try:
        trial.path("slow").touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _slow_down(first_layer: nn.Module, factor: float) -> None:
    """Sleep when backward reaches the first layer, before the last gradients can go out."""

    def on_forward(_layer: nn.Module, _inputs: Any, output: Tensor) -> None:
        began = time.perf_counter()

        def on_backward(gradient: Tensor) -> None:
            if gradient.is_cuda:
                torch.cuda.current_stream(gradient.device).synchronize()
            time.sleep((factor - 1) * (time.perf_counter() - began))

        if output.requires_grad:
            output.register_hook(on_backward)

    first_layer.register_forward_hook(on_forward)
