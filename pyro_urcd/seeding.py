"""Seeding that leaves the caller's random state as it was."""

import numbers
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def reseed(*key: int) -> None:
    """Seed torch, NumPy and Python from a key such as (seed, chunk index)."""
    first, second, third = map(
        int, np.random.SeedSequence([k % 2**64 for k in key]).generate_state(3)
    )
    torch.default_generator.manual_seed(first)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(first)
    np.random.seed(second)
    random.seed(third)


def draw_seed() -> int:
    """A seed from torch's global generator, so that `pyro.set_rng_seed` governs it."""
    return int(torch.randint(2**62, (), device="cpu"))


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Run with all generators seeded, then restore them. None leaves them alone."""
    if seed is None:
        yield
        return
    if not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an integer or None, got {seed!r}")
    numpy_state, python_state = np.random.get_state(), random.getstate()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices):
            reseed(int(seed))
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
