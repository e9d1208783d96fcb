"""Classification or regression on a table, with no Python."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from inspect import signature
from typing import Any, Literal

import numpy as np
import torch
from torch.nn import functional as F
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from torch.utils.data import Subset

from elastic import ConfigError, DataError, Loss, Task
from elastic.data import Table, read_table
from elastic.recipes import tabular_columns as columns
from elastic.recipes.arguments import converted
from elastic.recipes.tabular_model import Encoding, TabularModel

_READ_TYPES = {"header_line": int, "footer_rows": int, "quotes": bool, "numbers_in_text": bool}


@dataclass(frozen=True)
class _Prepared:
    table: Table
    encoding: Encoding
    train: np.ndarray
    """A mask over the table's rows, as is `held_out`."""
    held_out: np.ndarray


@dataclass
class Tabular(Task):
    """Trains an MLP to predict the column `target` of a table from its other columns."""

    path: str | os.PathLike[str]
    """Whatever `elastic.data.read_table` reads, on every node."""
    target: str
    """The column to predict. Rows in which it is missing are left out."""
    _: KW_ONLY
    kind: Literal["auto", "classification", "regression"] = "auto"
    """`auto`: classes if the target is words, or has at most 20 values, all whole numbers."""
    categorical: Sequence[str] = ()
    """Columns of numbers that are really codes. Text is always categorical."""
    ignore: Sequence[str] = ()
    read: Mapping[str, Any] = field(default_factory=dict)
    """Keywords for `read_table`."""
    eval_fraction: float = 0.2
    split_seed: int = 0
    hidden: Sequence[int] = (128, 128)
    dropout: float = 0.1
    lr: float = 3e-3
    weight_decay: float = 0.01
    max_categories: int = 1000

    def __post_init__(self) -> None:
        self._check("path", isinstance(self.path, str | os.PathLike), "a file, folder, glob or URI")
        self._check("target", type(self.target) in (str, int), "a column's name")
        kinds = ("auto", "classification", "regression")
        self._check("kind", self.kind in kinds, f"one of {kinds}")
        keywords = list(signature(read_table).parameters)[1:]
        known = isinstance(self.read, Mapping) and all(key in keywords for key in self.read)
        self._check("read", known, f"a mapping with keys among {keywords}")
        self.read = {
            key: converted(value, _READ_TYPES[key]) if key in _READ_TYPES else value
            for key, value in self.read.items()
        }
        if isinstance(self.hidden, list | tuple):
            self.hidden = type(self.hidden)(converted(size, int) for size in self.hidden)
        sizes = isinstance(self.hidden, list | tuple) and all(
            type(size) is int and size > 0 for size in self.hidden
        )
        self._check("hidden", sizes, "a list of layer widths, such as [128, 128]")
        for name in ("split_seed", "max_categories"):
            value = converted(getattr(self, name), int)
            setattr(self, name, value)
            self._check(name, type(value) is int and value >= 0, "a whole number from 0")
        for name in ("eval_fraction", "dropout", "lr", "weight_decay"):
            value = converted(getattr(self, name), float)
            setattr(self, name, value)
            limit = 1 if name in ("eval_fraction", "dropout") else math.inf
            holds = isinstance(value, int | float) and 0 <= value < limit
            self._check(name, holds, f"a number from 0 to below {limit}")
        self.path = os.fspath(self.path)
        self.target = str(self.target)
        if "://" not in self.path:
            # Workers need not share this process's current folder.
            self.path = os.path.abspath(os.path.expanduser(self.path))

    def dataset(self) -> Subset[Any]:
        return self._subset(self._prepared.train)

    def eval_dataset(self) -> Subset[Any] | None:
        return self._subset(self._prepared.held_out) if self.eval_fraction else None

    def collate(self, samples: list[Any]) -> tuple[torch.Tensor, ...]:
        encoding = self._prepared.encoding
        return *encoding.features(samples), encoding.targets(samples)

    def model(self) -> TabularModel:
        table = self._prepared.table
        encoding = self._prepared.encoding
        train = self._prepared.train
        model = TabularModel(encoding, self.hidden, self.dropout)
        model.set_scales(
            [columns.scale(table, name, train) for name in encoding.numeric],
            None if encoding.classes else columns.scale(table, encoding.target, train),
        )
        return model

    def optimizer(self, model: TabularModel) -> Optimizer:
        return AdamW(model.parameters(), self.lr, weight_decay=self.weight_decay)

    def scheduler(self, optimizer: Optimizer) -> LRScheduler:
        steps = self.progress.total_steps
        assert steps is not None  # a table has a length
        return LambdaLR(optimizer, lambda step: (1 + math.cos(math.pi * step / steps)) / 2)

    def loss(self, model: TabularModel, batch: tuple[torch.Tensor, ...]) -> Loss:
        numbers, codes, targets = batch
        output = model(numbers, codes)
        if model.encoding.classes:
            accuracy = (output.argmax(dim=1) == targets).double().mean()
            return Loss(F.cross_entropy(output, targets), metrics={"accuracy": accuracy})
        errors = model.unscaled(output) - targets
        value = (errors / model.target_scale[1]).square().mean().float()
        return Loss(value, outputs={"errors": errors.detach()})

    def eval_metrics(self, outputs: dict[str, Any]) -> dict[str, float]:
        return {"rmse": outputs["errors"].square().mean().sqrt().item()} if outputs else {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_prepared"}

    @cached_property
    def _prepared(self) -> _Prepared:
        table = self._read()
        target = table.column_name(self.target)
        left_out = {target, *map(table.column_name, columns.listed(self.ignore))}
        codes = set(map(table.column_name, columns.listed(self.categorical)))
        features = [name for name in table.column_names if name not in left_out]
        if not features:
            raise DataError(f"Tabular: the table has no column to predict {target!r} from.")
        numeric = [n for n in features if columns.is_numeric(table, n) and n not in codes]
        categorical = [name for name in features if name not in numeric]
        target_is_number = columns.is_numeric(table, target)
        labelled = columns.has_value(table, target, target_is_number)
        train, held_out = self._split(labelled, target)
        if self.kind == "regression" and not target_is_number:
            raise DataError(
                f"Tabular: regression needs numbers, but {target!r} holds other values."
            )
        classify = self.kind == "classification" or not target_is_number
        if self.kind == "auto" and target_is_number:
            classify = target in codes or columns.looks_like_classes(table, target, labelled)
            quoted = target in table.parsed_columns
            if quoted and not classify and columns.all_whole(table, target, labelled):
                raise DataError(
                    f"Tabular: {target!r} holds whole numbers written as text, which may be labels "
                    "or amounts. Set kind to classification or regression."
                )
        types = {name: kind for name in categorical if (kind := columns.category_type(table, name))}
        encoding = Encoding(
            target=target,
            classes=columns.classes(table, target, labelled) if classify else [],
            numeric=numeric,
            categorical=categorical,
            categories=[
                columns.categories(table, name, train, self.max_categories) for name in categorical
            ],
            missing=columns.listed(self.read.get("missing") or []),
            types=dict.fromkeys(numeric, "float") | types,
            dialect=table.dialect,
        )
        return _Prepared(table, encoding, train, held_out)

    def _read(self) -> Table:
        options: dict[str, Any] = {"numbers_in_text": True, **self.read}
        try:
            return read_table(self.path, **options)
        except DataError:
            # Text that is only partly numbers is no mistake in a column of ids or codes.
            codes = [*columns.listed(self.ignore), *columns.listed(self.categorical)]
            text = {name: "text" for name in codes if self._holds_text(name)}
        options["types"] = {**text, **(options.get("types") or {})}
        return read_table(self.path, **options)

    def _holds_text(self, name: str) -> bool:
        options: dict[str, Any] = {**self.read, "columns": [name], "types": None}
        try:
            return columns.category_type(read_table(self.path, **options), name) == "text"
        except DataError:
            # If the fault is not in this column's cells, the next reading raises it again.
            return True

    def _split(self, labelled: np.ndarray, target: str) -> tuple[np.ndarray, np.ndarray]:
        rows = np.flatnonzero(labelled)
        count = max(1, round(len(rows) * self.eval_fraction)) if self.eval_fraction else 0
        if len(rows) <= count:
            raise DataError(
                f"Tabular: {len(rows)} of {len(labelled)} rows have a value for {target!r}, which "
                "leaves none to train on. Add rows, or lower eval_fraction."
            )
        held_out = np.zeros_like(labelled)
        # The legacy generator is the one whose numbers numpy promises never to change.
        held_out[np.random.RandomState(self.split_seed % 2**32).permutation(rows)[:count]] = True
        return labelled & ~held_out, held_out

    def _subset(self, rows: np.ndarray) -> Subset[Any]:
        table: Any = self._prepared.table
        subset: Any = Subset(table, np.flatnonzero(rows))  # type: ignore[arg-type]
        subset.elastic_fingerprint = f"{table.elastic_fingerprint}, split {self.split_seed}"
        return subset

    def _check(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise ConfigError(f"Tabular: {name} must be {wanted}, not {getattr(self, name)!r}.")
