"""The Tabular recipe's network. Its state holds all that is needed to read a new row."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from elastic import CheckpointError
from elastic.recipes.tabular_columns import Scale, category

_EMBEDDING_WIDTH = 16
_OUTLIER = 10.0


@dataclass(frozen=True)
class Encoding:
    """How rows become tensors. It has plain values only, since a checkpoint holds it as JSON."""

    target: str
    classes: list[str]
    """The target's classes. Empty for regression."""
    numeric: list[str]
    categorical: list[str]
    categories: list[list[str]]
    missing: list[str]
    """Further cells that stood for no value in the training file."""
    types: dict[str, str]
    """Column types for `read_table`, since a few new rows may not show them."""
    dialect: dict[str, Any]
    """The training file's dialect."""

    @cached_property
    def _codes(self) -> list[dict[str | None, int]]:
        # 0 is for a value that is missing, rare or new.
        return [{key: code for code, key in enumerate(keys, 1)} for keys in self.categories]

    @cached_property
    def _class_codes(self) -> dict[str | None, int]:
        return {key: code for code, key in enumerate(self.classes)}

    def features(self, rows: Sequence[Mapping[str, Any]]) -> tuple[torch.Tensor, torch.Tensor]:
        numbers = [
            [math.nan if row[name] is None else float(row[name]) for name in self.numeric]
            for row in rows
        ]
        columns = list(zip(self.categorical, self._codes, strict=True))
        codes = [[known.get(category(row[name]), 0) for name, known in columns] for row in rows]
        return torch.tensor(numbers, dtype=torch.float64), torch.tensor(codes, dtype=torch.int64)

    def targets(self, rows: Sequence[Mapping[str, Any]]) -> torch.Tensor:
        if self.classes:
            return torch.tensor([self._class_codes[category(row[self.target])] for row in rows])
        return torch.tensor([float(row[self.target]) for row in rows], dtype=torch.float64)


class TabularModel(nn.Module):
    """An MLP over standardised numbers, flags for missing ones, and embedded categories."""

    mean: torch.Tensor
    spread: torch.Tensor
    has_gaps: torch.Tensor
    target_scale: torch.Tensor

    def __init__(self, encoding: Encoding, hidden: Sequence[int], dropout: float = 0.0) -> None:
        super().__init__()
        self.encoding = encoding
        self.hidden = list(hidden)
        count = len(encoding.numeric)
        # Float64 until standardised: float32 cannot tell timestamps a minute apart.
        self.register_buffer("mean", torch.zeros(count, dtype=torch.float64))
        self.register_buffer("spread", torch.ones(count, dtype=torch.float64))
        self.register_buffer("has_gaps", torch.zeros(count, dtype=torch.bool))
        self.register_buffer("target_scale", torch.tensor([0.0, 1.0], dtype=torch.float64))
        widths = [min(len(keys) + 1, _EMBEDDING_WIDTH) for keys in encoding.categories]
        self.embeddings = nn.ModuleList()
        for keys, width in zip(encoding.categories, widths, strict=True):
            embedding = nn.Embedding(len(keys) + 1, width)
            with torch.no_grad():
                embedding.weight.mul_(width**-0.5)[0].zero_()
            self.embeddings.append(embedding)
        layers: list[nn.Module] = []
        width = 2 * count + sum(widths)
        for size in hidden:
            layers += [nn.Linear(width, size), nn.ReLU(), nn.Dropout(dropout)]
            width = size
        self.layers = nn.Sequential(*layers, nn.Linear(width, len(encoding.classes) or 1))

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "TabularModel":
        """The trained model of a Tabular run, in eval mode."""
        saved = state.get("_extra_state")
        if not isinstance(saved, Mapping) or saved.get("recipe") != "Tabular":
            raise CheckpointError(
                "These weights are not those of an elastic.recipes.Tabular run. Load other models "
                "with elastic.load_weights()."
            )
        model = cls(Encoding(**saved["encoding"]), saved["hidden"])
        model.load_state_dict(state)
        return model.eval()

    def set_scales(self, features: Sequence[Scale], target: Scale | None) -> None:
        for index, scale in enumerate(features):
            self.mean[index] = scale.mean
            self.spread[index] = scale.spread
            self.has_gaps[index] = scale.has_gaps
        if target:
            self.target_scale[0] = target.mean
            self.target_scale[1] = target.spread

    def forward(self, numbers: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
        """Logits, or for regression one standardised value a row."""
        absent = ~numbers.isfinite()
        standard = ((numbers - self.mean) / self.spread).masked_fill(absent, 0)
        # A column without gaps in training has untrained weights for its flag, so that stays 0.
        parts = [standard.clamp(-_OUTLIER, _OUTLIER).float(), (absent & self.has_gaps).float()]
        parts += [embed(codes[:, index]) for index, embed in enumerate(self.embeddings)]
        return self.layers(torch.cat(parts, dim=1)).float()

    def unscaled(self, output: torch.Tensor) -> torch.Tensor:
        return output[:, 0].double() * self.target_scale[1] + self.target_scale[0]

    @torch.no_grad()
    def predict(self, rows: Sequence[Mapping[str, Any]]) -> Iterator[tuple[Any, ...]]:
        """For each row its class and that class's probability, or its value."""
        output = self(*(part.to(self.mean.device) for part in self.encoding.features(rows)))
        if not self.encoding.classes:
            return zip(self.unscaled(output).tolist())
        probability, code = output.softmax(dim=1).max(dim=1)
        names = [self.encoding.classes[index] for index in code.tolist()]
        return zip(names, probability.tolist(), strict=True)

    def get_extra_state(self) -> dict[str, Any]:
        encoding = dataclasses.asdict(self.encoding)
        return {"recipe": "Tabular", "encoding": encoding, "hidden": self.hidden}

    def set_extra_state(self, state: Any) -> None:
        for part in ("classes", "numeric", "categorical", "categories"):
            if state["encoding"][part] != getattr(self.encoding, part):
                raise CheckpointError(
                    f"Tabular: these weights were trained on other columns or values than the "
                    f"file has now ({part!r} differs). Start a new run."
                )
