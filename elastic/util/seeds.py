"""Seeds that follow from the run's seed and a label, never from the worker."""

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch


def derive(seed: int, *place: int | str) -> int:
    """A 64-bit seed from the run's seed and the parts of a label."""
    text = "/".join(map(str, (seed, *place)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def seed_all(seed: int, *place: int | str) -> None:
    """Seed torch, numpy and `random` from the run's seed and a label.

    A label is a Task method's name ("model"), ("load", step, micro_batch), ("loss", step,
    micro_batch), ("joint_loss", step, its first micro_batch), ("update", step) or
    ("reset_parameters", module). Evaluation uses step 0. Changing a label changes the results of
    existing runs.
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
    """Restore the CPU generators after the block, for seeding in the user's process."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
