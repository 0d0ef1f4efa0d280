"""Seeding that leaves the caller's random state as it was, also among threads."""

import numbers
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


class _Turn(threading.local):
    """Generators and Pyro's handlers are process-wide, so threads take turns with `lock`."""

    lock = threading.RLock()


TURN = _Turn()


def reseed(*key: int) -> None:
    """Seed torch, NumPy and Python from a key such as (seed, chunk index)."""
    states = np.random.SeedSequence([k % 2**64 for k in key]).generate_state(3)
    for_torch, for_numpy, for_python = states.tolist()
    torch.default_generator.manual_seed(for_torch)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(for_torch)
    np.random.seed(for_numpy)
    random.seed(for_python)


def draw_seed() -> int:
    """A seed from torch's global generator, so that `pyro.set_rng_seed` governs it."""
    with TURN.lock:
        return int(torch.randint(2**62, (), device="cpu"))


@contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """Run with all generators seeded, then restore them. None leaves them alone."""
    if not isinstance(seed, numbers.Integral | None):
        raise TypeError(f"seed must be an integer or None, got {seed!r}")
    with TURN.lock:
        if seed is None:
            yield
            return
        numpy_state, python_state = np.random.get_state(), random.getstate()
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
        try:
            with torch.random.fork_rng(devices):
                reseed(int(seed))
                yield
        finally:
            np.random.set_state(numpy_state)
            random.setstate(python_state)
