"""Finding the rows that a join or a bootstrap has repeated."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_MIN_DISTINCT = 20  # with fewer distinct rows, equal ones are just frequent values
_CHANCE = 0.05  # the most coincidences, for each distinct row, that grouping may lump together


def find_repeats(columns: Sequence[Tensor], outcomes: Tensor) -> Tensor | None:
    """A number for each row that its repeats share; None if there are none.

    Repeats have equal outcomes and equal inputs, but for any columns that a join brought in. Rows
    of a coarse table are equal by chance as well. Those are left apart, since holding out all
    rows with one outcome would bias the rest.
    """
    y = row_ids(outcomes.flatten(1)[:, :64].unbind(1))
    if y.max() + 1 == len(y) or not columns:
        return None
    order = np.argsort(y, kind="stable")
    is_tied = y[order[1:]] == y[order[:-1]]
    first, second = order[1:][is_tied][:20_000], order[:-1][is_tied][:20_000]
    shared = [column for column in columns if _follows(_bits(column), first, second)]
    for own in (shared, columns) if 0 < len(shared) < len(columns) else (columns,):
        x = row_ids(own)
        _, kept, groups, sizes = np.unique(x * len(y) + y, True, True, True)
        identifies = own is columns or x.max() + 1 >= len(kept) / 2
        coincidences = _pairs(x[kept]) * _pairs(y[kept]) / max(len(kept) * (len(kept) - 1) / 2, 1)
        if (
            identifies
            and _MIN_DISTINCT <= len(kept) < len(y)
            and coincidences < _CHANCE * len(kept)
        ):
            # A group that would fill half of a validation fold is a frequent value.
            groups = np.where(sizes[groups] > len(y) / 20, len(y) + np.arange(len(y)), groups)
            return torch.from_numpy(np.unique(groups, return_inverse=True)[1])
    return None


def _follows(column: np.ndarray, first: np.ndarray, second: np.ndarray) -> bool:
    """Whether these pairs of rows agree in a column far more often than others: Cohen's kappa."""
    chance = np.mean(column[first] == column[np.roll(second, len(second) // 2)])
    return bool(np.mean(column[first] == column[second]) - chance > 0.3 * (1 - chance))


def _pairs(ids: np.ndarray) -> float:
    counts = np.bincount(ids).astype(float)
    return float((counts * (counts - 1)).sum() / 2)


def _bits(column: Tensor) -> np.ndarray:
    numbers = column.detach().to("cpu", torch.float64).nan_to_num(torch.inf) + 0.0
    return numbers.numpy().view(np.uint64)


def row_ids(columns: Sequence[Tensor]) -> np.ndarray:
    """Numbers from zero that are equal where rows are, by a 64-bit multiplicative hash."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        hashes = (hashes ^ _bits(column)) * np.uint64(0x9E3779B97F4A7C15)
        hashes ^= hashes >> np.uint64(32)
    return np.unique(hashes, return_inverse=True)[1]
