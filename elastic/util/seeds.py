"""Seeds that follow from the run's seed and a place in the run, never from the worker."""

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch


def derive(seed: int, *place: int | str) -> int:
    text = "/".join(map(str, (seed, *place)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def seed_all(seed: int, *place: int | str) -> None:
    """Seed torch, numpy and `random`.

    The places are a Task method's name ("model"), ("load", step, micro_batch),
    ("loss", step, micro_batch) and ("update", step). Evaluation uses step 0.
    """
    value = derive(seed, *place)
    # Not torch.manual_seed, which formats a traceback for every backend that is not in use.
    torch.default_generator.manual_seed(value)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(value)
    np.random.seed(value & 0xFFFFFFFF)
    random.seed(value)


@contextlib.contextmanager
def unchanged_generators() -> Iterator[None]:
    """For seeding in the user's own process."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
