"""What the samplers ask of a density, and the time that they have."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, Self

from torch import Tensor
from tqdm.auto import tqdm


class Target(Protocol):
    """An unnormalised density of float64 vectors.

    Attributes:
        width: How many points cost twice as much to evaluate as one does.
        is_smooth: False if the density has steps, so that its gradient says little.
    """

    width: int
    is_smooth: bool

    def __call__(self, points: Tensor) -> Tensor:
        """The log-density `(K,)` at points `(K, D)`. It is finite or −inf."""

    def with_scores(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """The log-density, and its gradient `(K, D)`, which is zero where the density is."""


class Searchable(Target, Protocol):
    """A target that helps the search for its modes."""

    def starts(self, count: int) -> Tensor:
        """Points from which to look for modes."""

    def reparameterize(self, points: Tensor, scores: Tensor) -> Tensor | None:
        """Change to coordinates that suit these typical points, and return them in those.

        None means that the coordinates stay as they are.
        """


class Budget:
    """A deadline, and a progress bar that appears after half a second."""

    def __init__(self, max_time: float | None = None, progress: bool | None = False) -> None:
        if max_time is not None and not max_time >= 0:
            raise ValueError(f"max_time must be a number of seconds, got {max_time!r}")
        self._start = time.monotonic()
        self._seconds = math.inf if max_time is None else max_time
        disable = None if progress is None else not progress
        layout = "{l_bar}{bar}| {elapsed}"
        delay = 0 if progress else 0.5
        self._bar = tqdm(
            total=100, disable=disable, leave=False, delay=delay, miniters=0, bar_format=layout
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()

    def is_spent(self, share: float = 1.0) -> bool:
        """Whether this share of the time has passed."""
        self._bar.update(0)
        return time.monotonic() - self._start > share * self._seconds

    def seconds_left(self) -> float | None:
        """What remains, and at least a moment; None without a deadline."""
        left = self._seconds - (time.monotonic() - self._start)
        return None if left == math.inf else max(left, 0.01)

    @contextmanager
    def share(self, share: float) -> Iterator[None]:
        """Within it, only this share of the time counts as the whole."""
        seconds, self._seconds = self._seconds, share * self._seconds
        try:
            yield
        finally:
            self._seconds = seconds

    def show(self, stage: str, done: float = 0.0) -> None:
        self._bar.set_description_str(stage, refresh=False)
        self._bar.update(int(100 * min(done, 1)) - self._bar.n)
