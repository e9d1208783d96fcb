"""What the two language-model recipes share: the split, AdamW, the schedule."""

import math

from torch import nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from elastic import ConfigError


def split(samples: int, fraction: float, most: int) -> tuple[range, range]:
    """The samples to train on, and the tail that is held out: at least one, if any is asked for."""
    held_out = min(math.ceil(samples * fraction), most, samples - 1)
    return range(samples - held_out), range(samples - held_out, samples)


def adamw(model: nn.Module, lr: float, weight_decay: float) -> AdamW:
    """AdamW that decays matrices, but not biases or norm gains."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim >= 2], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.ndim < 2], "weight_decay": 0.0},
    ]
    # torch's foreach kernels refuse a list that mixes meshes, as tensor parallelism leaves it.
    mixed = len({getattr(parameter, "device_mesh", None) for parameter in trained}) > 1
    return AdamW(groups, lr=lr, foreach=False if mixed else None)


def warmup_cosine(optimizer: Optimizer, total_steps: int | None, warmup: float) -> LambdaLR:
    """A linear warmup over the first `warmup` of the run, then a cosine decay to a tenth."""
    if total_steps is None:
        raise ConfigError(
            "The learning rate's schedule needs the run's length, and an epoch of streamed text "
            "has no known length. Give train.steps in place of train.epochs."
        )
    rising = math.ceil(total_steps * warmup)

    def factor(updates: int) -> float:
        if updates < rising:
            return (updates + 1) / rising
        done = min(1.0, (updates - rising) / max(1, total_steps - 1 - rising))
        return 0.55 + 0.45 * math.cos(math.pi * done)

    return LambdaLR(optimizer, factor)
