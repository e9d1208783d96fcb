"""The codec's table of types from Python, numpy and torch: how each comes apart, and together."""

import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

_CONTAINERS: dict[str, Any] = {
    "size": torch.Size,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
}
_MAPPINGS: dict[str, Any] = {"counter": Counter, "ordered": OrderedDict, "dict": dict}
_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (dict, list, set, int, float)}
_BIT_GENERATORS: dict[str, Any] = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}


def taken_apart(value: Any) -> tuple[str | None, Sequence[Any]] | None:
    """The kind of `value`, and its parts. A list has no kind, and an unknown type gives None."""
    match value:
        case bytes():
            return "bytes", [value.hex()]
        case complex():
            return "complex", [value.real, value.imag]
        case range():
            return "range", [value.start, value.stop, value.step]
        case torch.dtype():
            return "dtype", [str(value).removeprefix("torch.")]
        case torch.device():
            return "device", [value.type]  # the index is the worker's own
        case torch.Generator():
            return "generator", [value.device.type, value.get_state().numpy().tobytes()]
        case random.Random() if type(value) is random.Random:
            return "random", value.getstate()
        case np.random.Generator():
            return "numpy_generator", [value.bit_generator.state]
        case np.random.RandomState():
            return "numpy_random_state", [value.get_state(legacy=False)]
        case deque():
            return "deque", [list(value), value.maxlen]
        case Sequence() | set() | frozenset():  # an OmegaConf list comes back as a list
            kind = next((k for k, t in _CONTAINERS.items() if isinstance(value, t)), None)
            return kind, value if isinstance(value, Sequence) else sorted(value, key=repr)
    return None


def tagged_mapping(value: Mapping[Any, Any], items: list[Any]) -> Any:
    """The tree of a mapping whose `items` are encoded already."""
    if isinstance(value, defaultdict):
        for name, factory in _FACTORIES.items():
            if value.default_factory is factory:
                return {"defaultdict": [name, items]}
    return {next((k for k, t in _MAPPINGS.items() if isinstance(value, t)), "dict"): items}


def put_together(kind: str, body: Any) -> Any:
    match kind:
        case "numpy":
            return np.dtype(body[0]).type(body[1])
        case "numpy_bytes":
            flat = np.frombuffer(bytearray.fromhex(body[2]), body[0])
            return flat[0] if body[1] is None else flat.reshape(body[1])
        case "sparse":
            indices, values, shape, coalesced = body
            return torch.sparse_coo_tensor(
                indices, values, shape, is_coalesced=coalesced, check_invariants=True
            )
        case "bytes":
            return bytes.fromhex(body)
        case "complex":
            return complex(*body)
        case "range":
            return range(*body)
        case "dtype":
            return vars(torch)[body]
        case "device":
            return torch.device(body[0] if torch.cuda.is_available() else "cpu")
        case "generator":
            state = torch.frombuffer(bytearray(body[1]), dtype=torch.uint8)
            return torch.Generator(body[0]).set_state(state)
        case "random":
            generator = random.Random()
            generator.setstate(tuple(body))
            return generator
        case "numpy_generator":
            bits = _BIT_GENERATORS[body[0]["bit_generator"]]()
            bits.state = body[0]
            return np.random.Generator(bits)
        case "numpy_random_state":
            legacy = np.random.RandomState(_BIT_GENERATORS[body[0]["bit_generator"]]())
            legacy.set_state(body[0])
            return legacy
        case "deque":
            return deque(*body)
        case "defaultdict":
            return defaultdict(_FACTORIES[body[0]], body[1])
    return _MAPPINGS[kind](dict(body)) if kind in _MAPPINGS else _CONTAINERS[kind](body)
