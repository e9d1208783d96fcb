"""What a module collects from batch to batch: its metrics' states, and items in its lists.

A worker sees only some of the batches. So all of that is taken out of the module after each
step, and the whole of it is lent back to the hooks that read it.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from elastic.adapters.lightning.metrics import State, load, metrics_of, state_of, tensors_of

Path = tuple[Any, ...]
"""An attribute of the module, and the keys that lead from there to a list."""


@dataclass
class Collected:
    metrics: dict[str, list[State]] = field(default_factory=dict)
    lists: dict[Path, list[Any]] = field(default_factory=dict)

    def add(self, other: "Collected") -> None:
        for name, states in other.metrics.items():
            self.metrics.setdefault(name, []).extend(states)
        for path, items in other.lists.items():
            self.lists.setdefault(path, []).extend(items)

    def copy(self) -> "Collected":
        copy = Collected()
        copy.add(self)
        return copy


def spelled(path: Path) -> str:
    return f"self.{path[0]}" + "".join(f"[{key!r}]" for key in path[1:])


@contextlib.contextmanager
def lending(module: nn.Module, collected: Collected, takes_new: bool = True) -> Iterator[None]:
    """The module holds `collected` during the block, which afterwards has what the block left.

    Without `takes_new`, other metrics and lists keep what the block adds to them.
    """
    with (
        _lending_metrics(module, collected.metrics, takes_new),
        _lending_lists(module, collected.lists, takes_new),
    ):
        yield


@contextlib.contextmanager
def _lending_metrics(
    module: nn.Module, lent: dict[str, list[State]], takes_new: bool
) -> Iterator[None]:
    found = metrics_of(module)
    for name in lent.keys() & found.keys():
        load(found[name], lent[name])
    # By id, since a metric's hash follows its tensors.
    counts = {id(metric): metric.update_count for metric in found.values()}
    loaded = {name: tensors_of(found[name]) for name in lent.keys() & found.keys()}
    try:
        yield
    finally:
        used = []
        for name, metric in metrics_of(module).items():
            changed = metric.update_count != counts.get(id(metric), 0)
            if name in loaded:  # a reset and an update may leave the count as it was
                changed |= list(map(id, tensors_of(metric))) != list(map(id, loaded[name]))
            if name in lent or (changed and takes_new):
                used.append(metric)
                if not metric.update_count:
                    lent.pop(name, None)
                elif changed:
                    lent[name] = [state_of(metric)]
        for metric in used:  # only now, since a wrapper resets the metrics inside it
            metric.reset()


@contextlib.contextmanager
def _lending_lists(
    module: nn.Module, lent: dict[Path, list[Any]], takes_new: bool
) -> Iterator[None]:
    before = {path: (items, len(items)) for path, items, _ in _lists(vars(module))}
    for path, items in lent.items():
        _list_at(module, path).extend(items)
    try:
        yield
    finally:
        left = {}
        for path, items, holder in _lists(vars(module)):
            old, length = before.get(path, (None, 0))
            is_new_entry = old is None and len(path) > 1
            # Any other list that was replaced has not collected: it was assigned to.
            if path in lent or (takes_new and (items is old or is_new_entry)):
                left[path] = items[length:]
                del items[length:]
                if is_new_entry and isinstance(holder, dict):
                    del holder[path[-1]]
        lent.clear()
        lent.update((path, items) for path, items in left.items() if items)


def _lists(holder: Any, path: Path = ()) -> Iterator[tuple[Path, list[Any], Any]]:
    """Each list with its holder, and before the lists inside it."""
    for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        if not isinstance(value, list | dict) or key == "_hparams":
            continue
        if isinstance(value, list):
            yield (*path, key), value, holder
        first = next(iter(value.values() if isinstance(value, dict) else value), None)
        if isinstance(first, list) or (isinstance(first, dict) and isinstance(value, dict)):
            yield from _lists(value, (*path, key))


def _list_at(module: nn.Module, path: Path) -> list[Any]:
    holder: Any = vars(module)
    for depth, key in enumerate(path, 1):
        if isinstance(holder, dict):
            holder.setdefault(key, [] if depth == len(path) else {})
        holder = holder[key]
    return holder
