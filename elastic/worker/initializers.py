"""Finding the initialisers of a model on the meta device, and running them as in memory."""

import inspect
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import nn

from elastic.util.seeds import seed_all
from elastic.worker.hugging_face import from_transformers, left_uninitialized, named_tensors
from elastic.worker.paging import Page, Pager


class Initialization:
    """Runs the initialisers of a blueprint, children first, to fill the tensors of the model.

    A module has its own initialiser, and the shared ones of the models that it is part of. In
    memory each shared one would run later than those before it, over its whole model.
    """

    def __init__(
        self, root: nn.Module, targets: dict[str, torch.Tensor], kept: Collection[str], seed: int
    ) -> None:
        self._root = root
        self._targets = targets
        self._in_memory = kept
        self._kept = set(kept) - left_uninitialized(root, kept)
        self._seed = seed
        self._pager = Pager(seed)
        self._owners: dict[nn.Module, list[nn.Module]] = {}
        """The models whose shared initialiser applies to a module, innermost first."""
        self._slots: dict[nn.Module, dict[str, Page]] = {}
        """The page behind each of a module's own tensors."""
        self._pages: dict[int, Page] = {}
        """By the id of their target."""
        self._find_owners(root, [])

    def run(self) -> set[int]:
        """Returns the ids of the targets that got values."""
        self._visit(self._root, "")
        self._pager.flush()
        return {key for key, page in self._pages.items() if page.complete}

    def _find_owners(self, module: nn.Module, outer: list[nn.Module]) -> None:
        if _shares_initializer(module, is_root=module is self._root):
            # Hugging Face leaves alone what a nested model has initialised.
            nested = from_transformers(module)
            outer = [module, *(each for each in outer if not (nested and from_transformers(each)))]
        self._owners.setdefault(module, outer)
        for child in module.children():
            self._find_owners(child, outer)

    def _visit(self, module: nn.Module, prefix: str) -> None:
        # A layer draws from one generator, together with its children (attention has some).
        with_children = module is not self._root and bool(_own_initializer(module))
        if not with_children:
            for name, child in module.named_children():
                self._visit(child, f"{prefix}.{name}".lstrip("."))
        layer, tied = self._open(module, named_tensors(module, prefix, with_children), prefix)
        seed_all(self._seed, "reset_parameters", prefix)
        if with_children:
            module.apply(partial(self._initialize, layer=layer))
        else:
            self._initialize(module, layer)
        for home, attribute, page in tied:
            self._install(home, attribute, page)

    def _open(
        self, module: nn.Module, tensors: dict[str, torch.Tensor], prefix: str
    ) -> tuple[set[Page], list[tuple[nn.Module, str, Page]]]:
        """Put pages in place of a layer's tensors. Returns them, and the ties to make afterwards.

        A tied tensor gets its values under the first name that gives it any.
        """
        layer: set[Page] = set()
        tied = []
        for name, like in tensors.items():
            path, _, attribute = name.removeprefix(prefix).lstrip(".").rpartition(".")
            home = module.get_submodule(path)
            target = self._targets.get(name)
            first = self._pages.get(id(target))
            if first and (first.written or first in layer):
                target = None
                # Hugging Face ties after it has initialised.
                if not any(map(from_transformers, self._owners[home])):
                    tied.append((home, attribute, first))
            if first and target is not None:
                page = first
            else:
                page = self._pager.new_page(name, like, target)
                page.stored = target is not None and name in self._in_memory
                page.read_only = name in self._kept
            if target is not None:
                self._pages[id(target)] = page
            self._install(home, attribute, page)
            layer.add(page)
        return layer, tied

    def _install(self, home: nn.Module, attribute: str, page: Page) -> None:
        old = getattr(home, attribute)
        new = page.whole.detach()
        is_parameter = isinstance(old, nn.Parameter)
        setattr(home, attribute, nn.Parameter(new, old.requires_grad) if is_parameter else new)
        self._slots.setdefault(home, {})[attribute] = page

    def _initialize(self, module: nn.Module, layer: set[Page]) -> None:
        owners: list[Any] = self._owners[module]
        for own in (_own_initializer(module), _private_initializer(module)):
            if own:
                drawn = self._call(own, module, layer)
                self._repeat_below(module, [each for each in owners if each is not module], drawn)
        for index, owner in enumerate(owners, 1):
            # Only one shared initialiser takes from the layer's generator, however many there are.
            takes = index == len(owners) and self._root in self._owners[self._root]
            shared = partial(owner._init_weights, module)
            drawn = self._call(shared, module, layer if takes else set())
            self._repeat_below(module, owners[index:], drawn)

    def _repeat_below(self, module: nn.Module, owners: list[Any], drawn: set[Page]) -> bool:
        """Let later initialisers have the last word on the children that an earlier one drew.

        Returns whether `module` or one below it holds such a tensor.
        """
        found = not drawn.isdisjoint(self._slots.get(module, {}).values())
        for child in module.children() if owners and drawn else ():
            if self._repeat_below(child, owners, drawn):
                found = True
                for owner in (each for each in owners if each in self._owners[child]):
                    self._call(partial(owner._init_weights, child), child, set())
        return found

    def _call(self, call: Callable[[], object], module: nn.Module, layer: set[Page]) -> set[Page]:
        drawn = self._pager.run(call, layer)
        # An initialiser may assign a new tensor, or new `.data`, instead of filling the old one.
        for home in module.modules():
            for attribute, page in self._slots.get(home, {}).items():
                now = getattr(home, attribute, None)
                if now is not None and not now.is_meta and not now.is_set_to(page.whole):
                    self._pager.run(partial(_assign, page, now), ())
                    self._install(home, attribute, page)
        return drawn


def _assign(page: Page, values: torch.Tensor) -> None:
    page.whole.copy_(values.clone())  # they may be a view of the page


def _own_initializer(module: nn.Module) -> Callable[[], object] | None:
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def _init_weights_takes(module: nn.Module) -> list[str] | None:
    """The arguments that the module's `_init_weights` requires, if it has one."""
    if not callable(method := getattr(module, "_init_weights", None)):
        return None
    parameters = inspect.signature(method).parameters.values()
    return [each.name for each in parameters if each.default is each.empty]


def _private_initializer(module: nn.Module) -> Any:
    """An `_init_weights()` that takes no module, and so is the module's own."""
    alone = _init_weights_takes(module) == [] and not from_transformers(module)
    return module._init_weights if alone else None


def _shares_initializer(module: nn.Module, is_root: bool) -> bool:
    """Whether the module has an `_init_weights(module)` for all its layers, as in Hugging Face."""
    takes = _init_weights_takes(module)
    if takes is not None and from_transformers(module):
        return True
    return bool(takes) if is_root else takes in (["module"], ["m"], ["mod"], ["layer"])
