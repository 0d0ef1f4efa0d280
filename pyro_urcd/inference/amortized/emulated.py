"""Endless training pairs, from a likelihood that is learned on a fixed set of simulations.

A simulator's noise is often far simpler than the posterior that it leads to.
"""

import torch
from torch import Tensor

from ...sampling.target import Budget
from ..emulation.emulator import Emulator
from ..emulation.fitting import Recipe, Rows, fit_emulator
from ..simulators.prior import Prior
from .encoders import Data
from .pairs import Examples, Pairs
from .scaling import LatentScaling

_MAX_COLUMNS, _MAX_ROWS = 32, 32
_MEMBERS, _FOLDS = 3, 10
_POOL = 3 * 2**13


def can_emulate(examples: Examples) -> bool:
    layout, data = examples.layout, examples.training.data
    is_small = data.rows.shape[1] <= _MAX_ROWS and data.rows.shape[2] <= _MAX_COLUMNS
    is_whole = data.known.all() and not data.rest.numel()
    return layout.kind != "series" and not layout.sizes_vary and is_small and bool(is_whole)


def emulated(
    examples: Examples, prior: Prior, scaling: LatentScaling, steps: int, budget: Budget
) -> Examples:
    """Pairs from the prior and the best of three emulators, which see no held-out pair."""
    layout, pairs = examples.layout, examples.training
    table = pairs.data.rows.mT if layout.kind == "flat" else pairs.data.rows
    size, length = table.shape[:2]
    values, covariates = table.tensor_split(
        [layout.num_observed if length > 1 else table.shape[2]], 2
    )
    varies = (values != values[:1, :1]).flatten(0, 1).any(0)

    def inputs(vectors: Tensor, runs: Tensor) -> Tensor:
        repeated = prior.natural(scaling.inverse(vectors)[0]).unsqueeze(1).expand(-1, length, -1)
        return torch.cat([repeated, covariates[runs].to(vectors)], 2).flatten(0, 1)

    runs = torch.arange(size, device=table.device)
    folds = (runs % _FOLDS).repeat_interleave(length)
    rows = Rows(inputs(pairs.vectors, runs), values[..., varies].flatten(0, 1), folds, 0.0 * folds)
    columns, decay = rows.columns(), min(300 / len(folds), 0.2)
    steps = max(min(steps, len(folds) // 4), 20)
    recipes = [
        Recipe(1, 0, 1),
        *(Recipe(k, steps, 1, decay, width=48, batch_size=256) for k in (1, 6)),
    ]

    def fit(recipe: Recipe, time_share: float) -> tuple[Emulator, float]:
        left = budget.seconds_left()
        return fit_emulator(rows, columns, recipe, _MEMBERS, left and time_share * left)

    # A richer law must be clearly better: a regression extrapolates best, and a mixture starts
    # faster than it ends.
    margins = [own * (1 + rows.values.shape[1]) for own in (0, 0.01, 0.06)]
    trials = [fit(own._replace(steps=own.steps // 5), 0.05)[1] for own in recipes]
    best = min(range(len(recipes)), key=lambda index: trials[index] + margins[index])
    emulator = fit(recipes[best], 0.3)[0]

    def renew() -> Pairs:
        vectors, runs = scaling(prior.sample(_POOL)), torch.randint(size, (_POOL,))
        drawn = emulator.sample(inputs(vectors, runs).unflatten(0, (_MEMBERS, -1)))
        new = table[runs]
        new[..., varies.nonzero()[:, 0]] = drawn.reshape(_POOL, length, -1).to(new)
        present, rest = (part[runs] for part in pairs.data[1:])
        data = Data(new.mT if layout.kind == "flat" else new, present, rest)
        return Pairs.of(data, vectors).take(layout.is_valid(data) & vectors.isfinite().all(1))

    return Examples.split(layout, renew())._replace(renew=renew)
