"""Training data in memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data.arrays import as_numbers, require, require_finite


class Examples(NamedTuple):
    """A law's arguments, and outcomes `(n, S, *event)` at them.

    Attributes:
        weights: Each row's weight, if they differ. Rows of weight zero are left out.
        groups: A number for each row that its repeats share, if there are any.
    """

    values: Sequence[Any]
    outcomes: Tensor
    weights: Tensor | None = None
    groups: Tensor | None = None

    @property
    def used(self) -> Tensor:
        """The rows that have weight."""
        if self.weights is None:
            return torch.arange(len(self.outcomes))
        return self.weights.cpu().nonzero().squeeze(1)

    @property
    def distinct(self) -> Tensor:
        """The first of each group of those rows."""
        rows = self.used
        if self.groups is None:
            return rows
        last = len(self.outcomes)
        firsts = rows.new_full((last,), last).scatter_reduce_(0, self.groups[rows], rows, "amin")
        return firsts[firsts < last].sort().values


def require_rows(x: Any, outcomes: Tensor) -> None:
    if len(x) != len(outcomes):
        raise ValueError(
            f"x has {len(x)} rows but the outcomes have {len(outcomes)}, so row "
            f"{min(len(x), len(outcomes))} has no partner"
        )


def read_weights(sample_weight: Any, size: int) -> Tensor:
    if sample_weight is None:
        return torch.ones(size)
    weights = as_numbers("sample_weight", sample_weight).detach().double().cpu()
    if weights.shape != (size,):
        raise ValueError(f"sample_weight must have shape ({size},), got {tuple(weights.shape)}")
    require_finite(weights, "sample_weight")
    require(weights >= 0, "sample_weight", "is negative")
    if not weights.any():
        raise ValueError("sample_weight is zero in every row")
    return (weights / weights.max()).to(torch.get_default_dtype())
