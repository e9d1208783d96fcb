"""Deterministic kernels: strict wherever torch has one, and a warning wherever it has none.

torch's strict mode raises in the middle of a pass, which on a mesh cannot be redone, and its
lenient mode differs from it in one more way: attention stays non-deterministic. So the process is
lenient, and attention alone runs strictly. No worker ever changes its mode, so all stay alike.
"""

import re
import warnings
import weakref
from functools import partial
from typing import Any

import torch

from elastic.util.private_names import if_still_there

STRICT_OPERATORS = (
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
)
_LACKS_KERNEL = re.compile(
    r"(.+?) (does not have a deterministic implementation|defaults to a non-deterministic)"
)
_libraries: weakref.WeakSet[torch.library.Library] = weakref.WeakSet()
"""The one that is in use, if any: torch refuses a second kernel for an operator."""


class DeterministicKernels:
    """Sets torch's mode for the whole process, which must keep this object while it trains."""

    def __init__(self) -> None:
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.benchmark = False
        torch.backends.cuda.enable_cudnn_sdp(False)  # as strict mode does
        self._library: object = next(iter(_libraries), None) or _strict_attention()
        self._lacking: list[str] = []
        self._told = 0
        self._filter: object = None
        self._hook: object = None
        self._listen()

    def close(self) -> None:
        """Give attention its own kernels back, which torch does as the library is freed."""
        self._library = None

    @property
    def lacks_one(self) -> bool:
        return bool(self._lacking)

    def new_warnings(self) -> list[str]:
        """A warning for each operation that ran without a deterministic kernel, each only once."""
        self._listen()
        names = self._lacking[self._told :]
        self._told = len(self._lacking)
        return [
            f"torch has no deterministic kernel for {name}, so the weights may equal an "
            "undisturbed run's only up to rounding"
            for name in names
        ]

    def _listen(self) -> None:
        """Hook into `warnings` anew: a Task or its libraries may have silenced or redirected it."""
        if not warnings.filters or warnings.filters[0] is not self._filter:
            warnings.filterwarnings("always", _LACKS_KERNEL.pattern)
            self._filter = warnings.filters[0]
        if warnings.showwarning is not self._hook:
            self._hook = warnings.showwarning = partial(self._show, warnings.showwarning)

    def _show(self, show_others: Any, message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if not (match := _LACKS_KERNEL.match(str(message))):
            show_others(message, *args, **kwargs)
        elif match[1] not in self._lacking:
            self._lacking.append(match[1])


def _strict_attention() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    _libraries.add(library)
    with if_still_there("torch", "Attention on a GPU may give other bits in each run."):
        for name in STRICT_OPERATORS:
            operator = getattr(torch.ops.aten, name).default
            # This key comes right before the device's own kernel, in compiled code too.
            strictly = partial(_run_strictly, operator)
            library.impl(operator, strictly, "BackendSelect", with_keyset=True)
    return library


def _run_strictly(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    mode = torch.are_deterministic_algorithms_enabled()  # the Task may have turned it off
    lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(mode, warn_only=False)
    try:
        return operator.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args, **kwargs)
    finally:
        torch.use_deterministic_algorithms(mode, warn_only=lenient)
