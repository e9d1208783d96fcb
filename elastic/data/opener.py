"""Calling `Task.dataset()` or `Task.eval_dataset()`, and making streams of what it returns."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from elastic.config import Config
from elastic.data.datasets import as_indexable, is_iterable, is_shards, opening_data
from elastic.data.host import Host
from elastic.data.iterables import CHUNK, IterableStream, Origin, has_state
from elastic.data.mixture import MixedStream, Mixture
from elastic.data.packed import Packed, PackedStream
from elastic.data.planned import Planned
from elastic.data.sampler import FullShuffle, Permutation
from elastic.data.streams import Indexed, IndexedStream, Stream
from elastic.errors import TaskError
from elastic.task import Progress, Task, showing
from elastic.util.environment import environment
from elastic.util.seeds import derive, seed_all

Path = tuple[str, ...]
"""The names of the evaluation set and the Mixtures' sources that lead to a part of the data."""
_SPARE_COPIES = 3
"""Of each iterable: what its start takes, so that a Mixture's sources share the calls."""
_UNSPLIT = {"RANK": "0", "WORLD_SIZE": "1"}
"""WebDataset goes by these. Without them it would split its files over a mesh's workers."""


class Opener:
    """`data` is the result of the Task's `method`. That is called again for unread iterables."""

    def __init__(self, task: Task, method: str, config: Config, fit_id: str, host: Host) -> None:
        self._task = task
        self._method = method
        self._fit_id = fit_id
        self._seed = config.run.seed
        self.host = host
        training = method == "dataset"
        self._shuffles = training and config.train.shuffle
        self._window = config.train.shuffle_window if self._shuffles else CHUNK
        self.progress = Progress(0, 0, config.train.steps, training)
        """What the Task sees while its data is read, but for the epoch or a plan's step."""
        self.indexed: list[Indexed] = []
        """The datasets with indices, in the order in which they were opened."""
        self._numbers: dict[Path, int] = {}
        self._unread: dict[Path, list[Any]] = {}
        self._first: dict[Path, tuple[Any, Any]] = {}
        """Each iterable with a `state_dict()` as it first came, and its state then."""
        self.data = self._call()

    def _call(self) -> Any:
        seed_all(self._seed, self._method)
        with showing(self._task, None), self.host.serving(), opening_data():
            data = getattr(self._task, self._method)()
        parts = named_sets(data) if self._method == "eval_dataset" else {(): data}
        for path, source in (leaf for at, part in parts.items() for leaf in leaves(part, at)):
            if is_iterable(source):
                unread = self._unread.setdefault(path, [])
                unread[_SPARE_COPIES - 1 :] = [source]
                if has_state(source) and path not in self._first:
                    self._first[path] = (source, copy.deepcopy(source.state_dict()))
        return data

    def open_indexed(self, data: Any, path: Path = (), batch: int = 1) -> Indexed:
        """`batch` is the global batch size, where a position's place in its step is known."""
        if path not in self._numbers:
            with self.host.serving(), opening_data():
                dataset = as_indexable(data, self._method, self._fit_id, _subscripts(path))
                if len(dataset) == 0:
                    raise TaskError(f"{self.name(path)} returned no samples: its length is 0.")
                seed = self._shuffle_seed(path)
                permutation: Permutation = (
                    dataset.permutation(seed, batch)
                    if is_shards(dataset)
                    else FullShuffle(len(dataset), seed)
                )
            self._numbers[path] = len(self.indexed)
            self.indexed.append(Indexed(dataset, permutation))
        return self.indexed[self._numbers[path]]

    def stream(self, data: Any, path: Path = ()) -> Stream:
        """A new stream of `data`, a part of `self.data`. It has read nothing yet."""
        if isinstance(data, Planned):
            raise TaskError(
                f"{self.name(path)} has a Planned inside other data. A plan makes whole steps, so "
                "it goes around everything else: Planned(Mixture(...), plan)."
            )
        if isinstance(data, Mixture):
            streams = {
                name: self.stream(each, (*path, name)) for name, each in data.sources.items()
            }
            return MixedStream(streams, data.weights, "".join(f"{name}_" for name in path))
        if isinstance(data, Packed):
            documents = self.stream(data.data, path)
            return PackedStream(data, documents, self.indexed, self._origin(path, "pack"))
        if is_iterable(data):
            return IterableStream(
                self._origin(path, "read"), self._window, self._shuffle_seed(path)
            )
        indexed = self.open_indexed(data, path)
        return IndexedStream(self._numbers[path], indexed)

    def describe(self, data: Any, path: Path = ()) -> str:
        """What decides the samples and their order. Manifests store it, so it must not change."""
        if isinstance(data, Planned):
            return f"Planned({self.describe(data.data, path)})"
        if isinstance(data, Packed):
            return f"Packed({self.describe(data.data, path)}; length {data.length})"
        if isinstance(data, Mixture):
            parts = [
                f"{name} x {data.weights[name]!r}: {self.describe(each, (*path, name))}"
                for name, each in data.sources.items()
            ]
            return f"Mixture({'; '.join(parts)})"
        if is_iterable(data):
            window = f" with a train.shuffle_window of {self._window}" if self._shuffles else ""
            return f"an iterable{window}"
        dataset, permutation = self.open_indexed(data, path)
        return ", ".join(filter(None, [described(dataset), permutation.description]))

    def name(self, path: Path) -> str:
        return f"{self._method}(){_subscripts(path)}"

    def _shuffle_seed(self, path: Path) -> int | None:
        if not self._shuffles:
            return None
        return derive(self._seed, "source", *path) if path else self._seed

    def _origin(self, path: Path, purpose: str) -> Origin:
        reading = partial(self._reading, (purpose, self._method, *path))
        fresh = partial(self._fresh, path)
        return Origin(self.name(path), fresh, reading, self.host, self.progress.training)

    @contextlib.contextmanager
    def _reading(self, label: Path, epoch: int, number: int) -> Iterator[None]:
        seed_all(self._seed, *label, epoch, number)
        with showing(self._task, replace(self.progress, epoch=epoch)), environment(_UNSPLIT):
            yield

    @contextlib.contextmanager
    def planning(self, step: int) -> Iterator[None]:
        """The seeds and surroundings in which to call a plan."""
        seed_all(self._seed, "plan", step)
        with showing(self._task, replace(self.progress, step=step)):
            yield

    def _fresh(self, path: Path) -> Any:
        if not self._unread[path]:
            self._call()
        if not self._unread[path]:
            raise TaskError(f"{self.name(path)} was an iterable, and in a second call it is not.")
        source = self._unread[path].pop(0)
        first, state = self._first.get(path, (None, None))
        if source is first:  # the Task may have kept it from setup()
            source.load_state_dict(copy.deepcopy(state))
        return source


def described(dataset: Any) -> str:
    content = getattr(dataset, "elastic_fingerprint", "")
    return f"{len(dataset)} samples, content {content}" if content else f"{len(dataset)} samples"


def is_streamed(data: Any) -> bool:
    return isinstance(data, Mixture | Packed) or is_iterable(data)


def named_sets(data: Any) -> dict[Path, Any]:
    """The sets that `eval_dataset()` has returned. A lone one has the empty path."""
    if data is None:
        return {}
    if not isinstance(data, Mapping) or (data and not isinstance(next(iter(data)), str)):
        return {(): data}
    if not data:
        raise TaskError("eval_dataset() returned an empty dict. Return None for no evaluation.")
    for name in data:
        if not (isinstance(name, str) and name and name.isprintable()):
            raise TaskError(
                f"eval_dataset() calls a set {name!r}. Its name goes into the history's columns, "
                "so use printable text."
            )
    shapes = [tuple(getattr(each, "shape", ())) for each in data.values()]
    are_arrays = all(hasattr(each, "dtype") for each in data.values())
    if are_arrays and len({shape[:1] for shape in shapes}) == 1 and len(set(shapes)) > 1:
        raise TaskError(
            "eval_dataset() returned a dict of columns, and a dict there names several sets. "
            "Return torch.utils.data.StackDataset(**columns). If they are sets, make each a list."
        )
    return {(name,): each for name, each in data.items()}


def leaves(data: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The iterables and indexed datasets in `data`."""
    if isinstance(data, Mixture):
        for name, each in data.sources.items():
            yield from leaves(each, (*path, name))
    elif isinstance(data, Packed | Planned):
        yield from leaves(data.data, path)
    else:
        yield path, data


def source_names(data: Any) -> list[str]:
    """Of all Mixtures in `data`, as the history's columns have them."""
    paths = dict.fromkeys(path[: n + 1] for path, _ in leaves(data) for n in range(len(path)))
    names = ["_".join(path) for path in paths]
    if twice := [name for name in names if names.count(name) > 1]:
        raise TaskError(f"Two sources would share the column data_{twice[0]}_samples. Rename one.")
    return names


def _subscripts(path: Path) -> str:
    return "".join(f"[{name!r}]" for name in path)
