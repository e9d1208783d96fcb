"""Telling iterables from datasets with indices, and checking those."""

import copy
import os
import sys
from collections.abc import Iterable, Mapping, Set
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from elastic.errors import TaskError

_SAMPLED_ROWS = 256

_REFUSED = [
    ("datasets", "DatasetDict", 'Return one split of it, such as dataset["train"].'),
    ("datasets", "IterableDatasetDict", 'Return one split of it, such as dataset["train"].'),
    ("torch.utils.data", "DataLoader", "Return its .dataset: the trainer makes the batches."),
    ("pandas", "DataFrame", 'Its indices are columns: return frame.to_dict("records").'),
    ("polars", "DataFrame", "Return frame.to_dicts(), or save it for elastic.data.read_table."),
    ("pyarrow", "Table", "Its indices are columns: return table.to_pylist()."),
    ("ray.data", "DataIterator", "Return the Ray Data Dataset itself."),
]


def is_iterable(data: Any) -> bool:
    """Whether `data` can only be read from start to end, as a function's iterator can."""
    if _is_a(data, "ray.data", "Dataset") or isinstance(data, Set | type):
        return False
    if any(_is_a(data, module, name) for module, name, _ in _REFUSED):
        return False
    if _is_a(data, "torch.utils.data", "IterableDataset"):
        return True
    if _is_a(data, "datasets", "IterableDataset"):
        return True
    has = {name for name in ("__len__", "__getitem__") if hasattr(type(data), name)}
    return len(has) < 2 if isinstance(data, Iterable) else callable(data) and not has


def is_shards(data: Any) -> bool:
    return _is_a(data, "elastic.data.shards", "Shards")


def as_indexable(dataset: Any, method: str, run_id: str | None = None, part: str = "") -> Any:
    """`dataset`, as something with `__len__` and `__getitem__`.

    `method` is the Task method that returned it, and `part` where in a Mixture. Workers that give
    the same `run_id` share one conversion of a Ray Data Dataset on each node.
    """
    source = f"Task.{method.removeprefix('Task.').removesuffix('()')}(){part}"
    if _is_a(dataset, "ray.data", "Dataset"):
        from elastic.ray_backend.ray_data import convert

        return convert(dataset, source, run_id)
    if _is_a(dataset, "datasets", "Dataset"):
        return _with_fingerprint(dataset)
    if problem := _problem(dataset):
        raise TaskError(f"{source} returned {problem}")
    return dataset


def opening_data() -> AbstractContextManager[None]:
    """A context for calling `Task.dataset()`, in which Ray Data's tasks reserve no CPUs.

    The workers may hold every CPU, and `count()` or a split would wait for ever.
    """
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return nullcontext()
    from elastic.ray_backend.ray_data import without_cpu_reservations

    return without_cpu_reservations()


def _problem(dataset: Any) -> str | None:
    if dataset is None:
        return "None. Return anything with __len__ and __getitem__; is a `return` missing?"
    kind = f"a {type(dataset).__name__}"
    for module, name, advice in _REFUSED:
        if _is_a(dataset, module, name):
            return f"{kind}. {advice}"
    if isinstance(dataset, str | os.PathLike):
        return f"{kind}. To read a file, return elastic.data.read_table(path)."
    if isinstance(dataset, Mapping) and dataset and 0 not in dataset:
        return (
            f"{kind} whose keys are not sample indices. Return one split, a list of samples, or "
            "torch.utils.data.StackDataset(**columns). Evaluation sets need strings as names."
        )
    if isinstance(dataset, Set):
        return f"{kind}, which has no fixed order. Return sorted(...) of it."
    if isinstance(dataset, type):
        return f"the class {dataset.__name__}. Return an instance of it."
    missing = [name for name in ("__len__", "__getitem__") if not hasattr(type(dataset), name)]
    if missing:
        return f"{kind}, which has no {' and no '.join(missing)}. It needs both, or __iter__."
    return None


def _is_a(value: Any, module: str, name: str) -> bool:
    # A library that nobody imported cannot have made the value.
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(value, kind)


def _with_fingerprint(dataset: Any) -> Any:
    """A copy of a Hugging Face dataset, with a fingerprint of sampled rows.

    The library's own fingerprint follows paths and file times, which differ between nodes.
    """
    from elastic.tables.fingerprint import Fingerprint

    # Images and audio are stored with a path into this node's cache.
    stored = [name for name, feature in dataset.features.items() if not hasattr(feature, "decode")]
    rows = range(0, len(dataset), max(1, len(dataset) // _SAMPLED_ROWS))
    fingerprint = Fingerprint()
    for batch in dataset.with_format("arrow", columns=stored)[list(rows)].to_batches():
        fingerprint.add(batch)
    dataset = copy.copy(dataset)
    dataset.elastic_fingerprint = f"{len(dataset)}-{fingerprint.text()}"
    return dataset
