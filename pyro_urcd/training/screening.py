"""What in a table stands apart: point masses, wild outcomes, and rare categories."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.arrays import as_array
from ..data.categories import MIN_ROWS, common_levels, factorize, spelling
from ..data.inputs import Argument
from ..data.scaling import Standardize, Trend, thin
from ..transport.line import sort

_MAX_ATOMS = 10
_FAR = 5  # times as far from the median as any other outcome


def point_masses(values: Tensor) -> Tensor:
    """The values that so many outcomes take exactly that a density cannot explain it.

    Such a value has ten rows, and three times as many as its neighbours, which on a grid have
    their share too. At an end of the range it has 1% of the rows, and inside it 3%, more than
    heaping on round numbers gives. If there are only a few values, all frequent, each is one.
    """
    ordered = sort(thin(values.flatten()).double())
    distinct, counts = ordered.unique_consecutive(return_counts=True)
    if len(distinct) < 2:
        return distinct[:0]
    is_frequent = counts >= max(0.01 * len(ordered), 2 * MIN_ROWS)
    if len(distinct) <= _MAX_ATOMS and is_frequent.all():
        return distinct
    padded = torch.nn.functional.pad(counts, (1, 1))
    is_atom = is_frequent & (counts >= 3 * torch.maximum(padded[:-2], padded[2:]))
    is_atom[1:-1] &= counts[1:-1] >= 0.03 * len(ordered)
    if len(distinct) > _MAX_ATOMS:  # a code for a missing value, such as -9999
        distances = (distinct - distinct[len(distinct) // 2]).abs()
        is_atom |= (counts >= MIN_ROWS) & (distances > _FAR * distances.topk(2).values[1])
    largest = (counts * is_atom).topk(min(int(is_atom.sum()), _MAX_ATOMS)).indices
    return distinct[largest.sort().values]


def staying_put(atoms: Tensor, draws: Tensor, inputs: Tensor) -> Tensor:
    """The atoms that several inputs share. Others only mark where some inputs were repeated.

    Args:
        draws: Outcomes `(n, S)`.
        inputs: A number for each distinct input, `(n,)`.
    """
    if inputs.max() < 10 * MIN_ROWS:  # so few inputs can each have atoms of their own
        return atoms
    counts = [len(inputs[(draws == atom).any(1).cpu()].unique()) for atom in atoms]
    return atoms[torch.tensor(counts, dtype=torch.long) >= MIN_ROWS]


def wild_rows(numbers: Tensor, outcomes: Tensor) -> Tensor:
    """The few rows whose outcome `(n, D)` lies far beyond all others', about a linear trend."""
    smooth = [y.masked_fill(torch.isin(y, point_masses(y)), math.nan) for y in outcomes.double().T]
    targets = torch.stack(smooth, 1)
    standardize = Standardize(numbers.shape[1]).to(targets.device)
    standardize.calibrate(numbers)
    trend = Trend(numbers.shape[1], targets.shape[1]).to(targets)
    trend.calibrate(standardize(thin(numbers, 20_000)), thin(targets, 20_000))
    fitted = torch.cat([trend(standardize(part)) for part in numbers.split(2**14)])
    is_wild = torch.zeros_like(targets[:, 0], dtype=torch.bool)
    for residuals, own in zip((targets - fitted).T, targets.T, strict=True):
        if len(own[~own.isnan()].unique()) >= 10 * MIN_ROWS:
            is_wild |= _stand_apart(residuals)
    return is_wild.nonzero().squeeze(1)


def _stand_apart(values: Tensor) -> Tensor:
    distances = (values - values.nanmedian()).abs().nan_to_num(0)
    largest = distances.topk(MIN_ROWS).values
    is_gap = largest[:-1] > _FAR * largest[1:]
    return distances >= largest[:-1].masked_fill(~is_gap, math.inf).min()


def keep_common(argument: Argument, x: Any, outcomes: Tensor, rows: Tensor) -> None:
    """Cut an argument's categories to those that several of these distinct rows have.

    Gaps count as unknown, unless their outcomes differ from the others'. They are then a category
    of their own, as the law of an unseen one would otherwise be theirs.
    """
    columns = argument.split(x) if argument.levels else []
    first = outcomes[rows].flatten(1)[:, :8].double().cpu()
    for index in argument.levels:
        labels, positions = factorize(as_array("x", columns[index])[rows.numpy()])
        levels = common_levels(labels, np.bincount(positions).tolist(), MIN_ROWS)
        is_gap = torch.tensor([not spelling(label) for label in labels])[positions]
        is_telling = is_gap.sum() >= MIN_ROWS and any(
            _differ(y[is_gap], y[~is_gap]) for y in first.T
        )
        argument.levels[index] = levels + [None] * bool(is_telling)


def _differ(first: Tensor, second: Tensor) -> bool:
    """The two-sample Kolmogorov–Smirnov test at level 0.001."""
    if not len(second):
        return False
    points = torch.cat([first, second])
    ours, theirs = (
        torch.searchsorted(sort(sample), points, right=True) / len(sample)
        for sample in (first, second)
    )
    return bool((ours - theirs).abs().max() > 1.95 * math.sqrt(1 / len(first) + 1 / len(second)))
