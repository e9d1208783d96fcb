"""Whole tensors for initialisers to work on, of which only a few are in memory at a time.

An initialiser may reach any tensor below its module. So each looks like a plain CPU tensor, but has
no memory until an operator needs it. To make room, the worker keeps its own part of another, which
the siblings gather again if it is needed later. All run the same code, so their gathers match.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from elastic.comm.shards import is_sharded, local, region
from elastic.util.seeds import derive

_OVERWRITES = {"aten::normal_", "aten::uniform_", "aten::fill_", "aten::zero_", "aten::copy_"}


@dataclass(eq=False)
class Page:
    name: str
    whole: Tensor
    target: Any
    """The model's tensor, perhaps sharded. None if the values are to be thrown away."""
    read_only: bool = False
    """The target had values from the start, and keeps them."""
    stored: bool = False
    """The target holds the values, though initialisers may have left out some of them."""
    complete: bool = False
    written: bool = False
    draws: dict[Any, Tensor] = field(default_factory=dict)
    """By random operator and region: the generator's state before its latest draw."""


class Pager(TorchDispatchMode):
    """Runs initialisers, and gives a page its memory and values before an operator takes it."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed
        self._pages: dict[torch.UntypedStorage, Page] = {}
        self._resident: list[Page] = []
        """The one that was used longest ago comes first."""
        self._budget = 0
        self._layer: Collection[Page] = ()
        self._drawn: dict[Page, set[Any]] = {}
        self._fresh_draws = 0

    def new_page(self, name: str, like: Tensor, target: Any) -> Page:
        page = Page(name, torch.empty_like(like, device="cpu"), target)
        page.whole.untyped_storage().resize_(0)
        self._pages[page.whole.untyped_storage()] = page
        self._budget = max(self._budget, page.whole.nbytes)
        return page

    def run(self, initializer: Callable[[], object], layer: Collection[Page]) -> set[Page]:
        """Call it, and return the pages that it filled with random numbers.

        Those of `layer` draw from torch's generator. Any other page repeats its earlier draw, so
        that to initialise a tensor again in the same way changes no bit of it, or of another.
        """
        self._layer = layer
        self._drawn = {}
        with self:
            initializer()
        return set(self._drawn)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        outputs = [
            args[index] if index < len(args) else kwargs.get(argument.name)
            for index, argument in enumerate(func._schema.arguments)
            if argument.alias_info and argument.alias_info.is_write
        ]
        used = self._pages_in((args, kwargs))
        written = self._pages_in(outputs)
        for page in used:
            overwritten = (
                func._schema.name in _OVERWRITES
                and self._pages_in(args) == written == [page]
                and args[0].is_set_to(page.whole)
            )
            self._load(page, used, needs_values=not overwritten)
        for page in written:
            page.written = True
        if written and torch.Tag.nondeterministic_seeded in func.tags:
            key = (func, outputs[0].storage_offset(), outputs[0].shape)
            return self._draw(written[0], key, lambda: func(*args, **kwargs))
        return func(*args, **kwargs)

    def _pages_in(self, values: Any) -> list[Page]:
        tensors = (each for each in tree_leaves(values) if isinstance(each, Tensor))
        storages = (each.untyped_storage() for each in tensors if each.layout == torch.strided)
        return [self._pages[storage] for storage in storages if storage in self._pages]

    def _draw(self, page: Page, key: Any, draw: Callable[[], Any]) -> Any:
        drawn = self._drawn.setdefault(page, set())
        again = key in drawn
        drawn.add(key)
        if page in self._layer:
            page.draws[key] = torch.get_rng_state()
            return draw()
        with torch.random.fork_rng(devices=[]):
            if key in page.draws and not again:
                torch.set_rng_state(page.draws[key])
            else:
                self._fresh_draws += 1
                seed = derive(self._seed, "reset_parameters", page.name, self._fresh_draws)
                torch.default_generator.manual_seed(seed)
            return draw()

    def _load(self, page: Page, in_use: list[Page], needs_values: bool) -> None:
        if page in self._resident:
            self._resident.remove(page)
        else:
            self._make_room(self._budget - page.whole.nbytes, in_use)
            if (storage := page.whole.untyped_storage()).resizable():
                storage.resize_(page.whole.nbytes)
            if needs_values and page.stored:
                target = page.target.detach()
                page.whole.copy_(target.full_tensor() if is_sharded(target) else target)
            elif needs_values:
                page.whole.fill_(torch.nan if _has_nan(page.whole) else 1)
        self._resident.append(page)

    def _make_room(self, limit: int, in_use: Collection[Page]) -> None:
        held = sum(page.whole.nbytes for page in self._resident)
        for page in [each for each in self._resident if each not in in_use]:
            if held <= limit:
                return
            held -= page.whole.nbytes
            self._resident.remove(page)
            self._store(page)
            if (storage := page.whole.untyped_storage()).resizable():  # `.numpy()` pins it
                storage.resize_(0)

    @staticmethod
    def _store(page: Page) -> None:
        if page.target is not None and not page.read_only:
            whole = page.whole
            local(page.target).copy_(whole[region(page.target)])
            page.stored = True
            page.complete = not whole.isnan().any() if _has_nan(whole) else page.written

    def flush(self) -> None:
        """Bring every target up to date, and free all pages."""
        self._make_room(-1, ())


def _has_nan(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
