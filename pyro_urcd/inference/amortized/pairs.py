"""Simulated training pairs for an amortized guide."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...model import LogJoint
from ..simulators.running import Batch
from .datasets import DataLayout
from .encoders import Data

LEAST_VALID = 50
_MAX_HELD_OUT = 3000


class Pairs(NamedTuple):
    """Data sets, the latent vectors that produced them, their weights, and their runs' numbers."""

    data: Data
    vectors: Tensor
    weights: Tensor
    numbers: Tensor

    @classmethod
    def of(cls, data: Data, vectors: Tensor) -> "Pairs":
        numbers = torch.arange(len(vectors), device=vectors.device)
        return cls(data, vectors, torch.ones_like(numbers, dtype=torch.float32), numbers)

    def take(self, index: Tensor | slice) -> "Pairs":
        return Pairs(self.data.take(index), *(part[index] for part in self[1:]))

    def shuffled(self) -> "Pairs":
        return self.take(torch.randperm(len(self.vectors), device=self.vectors.device))


def valid_pairs(joint: LogJoint, layout: DataLayout, batches: Sequence[Batch]) -> Pairs:
    """The runs that did not fail, with unscaled vectors.

    Leaving out failed runs changes no posterior of valid data.
    """
    parts, start = [], 0
    for call, values in batches:
        latents = {name: values[name] for name in joint.space.sites}
        size = len(next(iter(latents.values())))
        numbers, start = torch.arange(start, start + size), start + size
        observed = [values[name] for name in layout.shapes if name in values]
        if observed and not all(value.isnan().all() for value in observed):
            pairs = Pairs.of(layout.data(call, values), joint.at(call, {}).encode(latents))
            parts.append(pairs._replace(numbers=numbers.to(pairs.numbers)))
    if not parts:
        refuse_too_few(0, start)
    data = Data(*map(torch.cat, zip(*(part.data for part in parts), strict=True)))
    pairs = Pairs(data, *map(torch.cat, zip(*(part[1:] for part in parts), strict=True)))
    is_valid = layout.is_valid(data) & pairs.vectors.isfinite().all(1)
    return pairs if is_valid.all() else pairs.take(is_valid)


def refuse_too_few(count: int, total: int) -> None:
    if count < LEAST_VALID:
        raise ValueError(
            f"only {count} of {total} simulations gave finite data, and at least {LEAST_VALID} "
            "are needed; narrow the prior to where the model does not overflow. If NaN in its "
            "data means a gap, pass missing="
        )


def warn_of_absent_rows(data: Data, stacklevel: int) -> None:
    """Absent rows at the end of a set are padding. Others were NaN."""
    is_absent = data.present[:, 1:] > data.present[:, :-1]
    if is_absent.sum() > 0.01 * data.present.sum():
        warnings.warn(
            "some simulated rows are NaN, and are taken to be missing at random. If they are "
            "timeouts or censored, give them a value, such as the limit",
            stacklevel=stacklevel,
        )


class Examples(NamedTuple):
    """What a network learns from.

    Attributes:
        renew: Gives new pairs for training, if there is no end of them.
        passes: The epochs for which each set of new pairs serves.
    """

    layout: DataLayout
    training: Pairs
    validation: Pairs
    renew: Callable[[], Pairs] | None = None
    passes: int = 1

    @classmethod
    def split(cls, layout: DataLayout, pairs: Pairs, every: int = 10) -> "Examples":
        """Runs are held out by their number, so they stay so when more are added."""
        is_held = (pairs.numbers % every == 0) & (pairs.numbers < every * _MAX_HELD_OUT)
        is_held[0] |= not is_held.any()
        validation = pairs.take(is_held)
        validation = validation._replace(data=layout.varied(validation.data))
        return cls(layout, pairs.take(~is_held).shuffled(), validation)

    def typical(self, count: int) -> Pairs:
        """Pairs as training sees them."""
        pairs = self.training
        if (pairs.weights != 1).any():
            pairs = pairs.take(
                pairs.weights / pairs.weights.quantile(0.9) > torch.rand_like(pairs.weights)
            )
        pairs = pairs.take(slice(count))
        return pairs._replace(data=self.layout.varied(pairs.data))

    def batches(self, size: int) -> Iterator[Pairs]:
        """Shuffled epochs, in which weighted pairs are drawn by their weights."""
        pool, is_weighted = self.training, (self.training.weights != 1).any()
        while True:
            for _ in range(self.passes):
                order = torch.randperm(len(pool.vectors), device=pool.vectors.device)
                if is_weighted:
                    order = torch.multinomial(pool.weights, len(order), replacement=True)
                for rows in order.tensor_split(max(len(order) // size, 1)):
                    pairs = pool.take(rows)
                    yield pairs._replace(data=self.layout.varied(pairs.data))
            pool = pool if self.renew is None else self.renew()
