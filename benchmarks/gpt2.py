"""GPT-2's architecture, by default with its 124M parameters, on random tokens."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

from elastic import Loss, Task


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.query_key_value(self.attention_norm(x)).chunk(3, dim=-1)
        attended = attend(*(part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts))
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x)), approximate="tanh"))


def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    if query.is_meta:  # where torch would take a dozen operations for a GPU's one
        fused = torch.ops.aten._scaled_dot_product_efficient_attention
        return fused(query, key, value, None, True, is_causal=True)[0]
    return F.scaled_dot_product_attention(query, key, value, is_causal=True)


class Network(nn.Module):
    def __init__(self, size: "GPT2") -> None:
        super().__init__()
        self.embedding = nn.Embedding(size.vocabulary, size.width)
        self.position = nn.Embedding(size.context, size.width)
        self.blocks = nn.Sequential(*(Block(size.width, size.heads) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width)
        for table in (self.embedding, self.position):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.blocks(self.embedding(tokens) + self.position(places))
        return F.linear(self.norm(x), self.embedding.weight)


@dataclass
class GPT2(Task):
    layers: int = 12
    width: int = 768
    heads: int = 12
    context: int = 1024
    vocabulary: int = 50257
    counts_tokens: bool = False
    """Whether `Loss.weight` is a tensor on the device, or else a number."""

    def model(self) -> nn.Module:
        return Network(self)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), 3e-4, foreach=True)  # a GPU's default

    def dataset(self) -> list[torch.Tensor]:
        generator = torch.Generator().manual_seed(0)
        return list(torch.randint(self.vocabulary, (512, self.context + 1), generator=generator))

    def loss(self, model: nn.Module, batch: torch.Tensor) -> Loss:
        labels = batch[:, 1:].flatten()
        value = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), labels)
        return Loss(value, (labels >= 0).sum() if self.counts_tokens else len(labels))


TINY = {"layers": 2, "width": 32, "heads": 2, "context": 16, "vocabulary": 64}
