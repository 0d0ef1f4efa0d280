"""The likelihood of one data set, as a weighted product of emulators."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...data.scaling import thin
from ...sampling.target import Budget
from .columns import Cells
from .emulator import Emulator
from .fitting import Recipe, Rows, fit_emulator
from .stacking import match_losses, stacking_weights

MEMBERS = 5
_ELEMENTS = 2**19  # in one batch of evaluations
_MAX_ROWS = 2**21  # that training draws from
_SUCCESS = Recipe(1, 400, 1.0, decay=0.01)


class Runs(NamedTuple):
    """Parameters `(n, d)`, their data `(n, rows, D)`, and their distances as in `Rows`.

    A row with NaN is absent. The `covariates` `(rows, k)` are the same in every run.
    """

    vectors: Tensor
    data: Tensor
    covariates: Tensor
    distances: Tensor

    def rows(self, values: Tensor, is_kept: Tensor) -> Rows:
        run, row = thin(is_kept.nonzero(), _MAX_ROWS).T
        inputs = torch.cat([self.vectors[run], self.covariates[row]], 1)
        return Rows(inputs, values[run, row], run % MEMBERS, self.distances[run])


class Factor(NamedTuple):
    """An emulator, and the rows that it scores."""

    emulator: Emulator
    cells: Cells
    covariates: Tensor

    def __call__(self, vectors: Tensor) -> Tensor:
        """Each member's log-likelihood `(members, K)`."""
        size = self.cells.values.numel() * self.emulator.components.num_components
        size = max(size, 32 * len(self.covariates.unique(dim=0)) if self.covariates.numel() else 32)
        parts = vectors.split(max(_ELEMENTS // (MEMBERS * size), 1))
        scores = [
            _scores(self.emulator, part.expand(MEMBERS, -1, -1), self.covariates, self.cells)
            for part in parts
        ]
        return torch.cat(scores, 1).sum(-1)


def _scores(emulator: Emulator, vectors: Tensor, covariates: Tensor, cells: Cells) -> Tensor:
    """Log-densities `(members, *batch, rows)` at vectors `(members, *batch, d)`."""
    inputs = vectors.unsqueeze(-2)
    if not covariates.numel():
        return emulator.log_prob(emulator(emulator.features(inputs)), cells)
    distinct, index = covariates.unique(dim=0, return_inverse=True)
    shape = (*vectors.shape[:-1], len(distinct), -1)
    laws = emulator(
        emulator.features(torch.cat([inputs.expand(shape), distinct.expand(shape)], -1))
    )
    laws = type(laws)(*(part.index_select(vectors.dim() - 1, index) for part in laws))
    return emulator.log_prob(laws, cells)


class LearnedLikelihood:
    """`θ ↦ log p(observed | θ)` up to a constant, for rows that are independent given θ.

    Args:
        observed: The rows `(rows, D)`, with the covariates of `runs`.
        groups: Held-out runs `(members, G, J)` on which the recipes are weighted.

    Attributes:
        losses: The contrastive loss of each run in the groups.
    """

    def __init__(
        self,
        runs: Runs,
        observed: Tensor,
        recipes: Sequence[Recipe],
        groups: Tensor,
        budget: Budget,
    ) -> None:
        is_present, is_seen = runs.data.isfinite().all(2), observed.isfinite().all(1)
        varies = (runs.data[is_present] != runs.data[is_present][0]).any(0)
        if not varies.any():
            raise ValueError("every simulation gave the same data, so they say nothing")
        data, observed = runs.data[..., varies].double(), observed[is_seen][:, varies].double()
        rows = runs.rows(data, is_present)
        columns, scores = rows.columns(observed), []
        factors: list[Factor] = []
        held_out = columns.encode(data.where(is_present.unsqueeze(-1), rows.values[0])[groups])
        for recipe in recipes:
            if factors and budget.is_spent():
                break
            emulator = fit_emulator(rows, columns, recipe, MEMBERS, budget.seconds_left())[0]
            if factors and not emulator.network.last.weight.any():
                continue  # training did not improve on the regression
            factors.append(Factor(emulator, columns.encode(observed), runs.covariates[is_seen]))
            scores.append(_cross_scores(emulator, runs, groups, held_out, is_present[groups]))
        weights = stacking_weights(torch.stack(scores))
        self.losses = match_losses(torch.einsum("c,c...", weights.float(), torch.stack(scores)))
        # Members that saw fewer runs may ask for a lower power, but never for a higher one.
        power, weights = weights.sum().clamp(max=1), weights * (weights >= 0.1 * weights.max())
        weights = weights * power / weights.sum().clamp(min=1e-9)
        self.parts = [(float(w), own) for w, own in zip(weights, factors, strict=True) if w > 0]
        self.success = _success(runs)

    @torch.no_grad()
    def __call__(self, vectors: Tensor) -> Tensor:
        total = vectors.new_zeros(len(vectors))
        for weight, factor in self.parts:
            total += weight * factor(vectors).mean(0)
        return total if self.success is None else total + self.success(vectors).logsumexp(0)


@torch.no_grad()
def _cross_scores(
    emulator: Emulator, runs: Runs, groups: Tensor, cells: Cells, is_present: Tensor
) -> Tensor:
    """In each group, every run's data at every run's parameters, by the member that saw none."""
    scores = []
    for group in range(groups.shape[1]):
        vectors = runs.vectors[groups[:, group]].unsqueeze(1)
        own = cells.take((slice(None), group, slice(None), None))
        terms = _scores(emulator, vectors, runs.covariates, own)
        scores.append(terms.where(is_present[:, group].unsqueeze(2), 0).sum(-1))
    return torch.stack(scores, 1).flatten(0, 1).float()


def held_out_groups(is_usable: Tensor, distances: Tensor, cost: int) -> Tensor:
    """Runs near the region of interest, in groups `(members, G, J)` that each lie in one fold.

    Args:
        cost: How many numbers a run has.
    """
    order = (distances.clamp(min=2) + torch.rand_like(distances)).argsort()
    order = order[is_usable[order]]
    folds = [order[order % MEMBERS == member] for member in range(MEMBERS)]
    near = max(int((distances[order] <= 2).sum()) // MEMBERS, 32)
    count = min(*map(len, folds), near, 200, max(2**17 // cost, 32))
    most = min(max(2**19 // (count * cost), 4), 32)
    size = count // -(-count // most)
    return torch.stack([own[: count // size * size].reshape(-1, size) for own in folds])


def _success(runs: Runs) -> Factor | None:
    """The chance that a run does not fail, if some do.

    Without it the likelihood would be that of the runs that succeed, and favour the others.
    """
    is_valid = runs.data.isfinite().all(2).any(1, keepdim=True)
    if (~is_valid).sum() < 3:
        return None
    runs = runs._replace(covariates=runs.covariates[:1, :0], distances=0 * runs.distances)
    rows = runs.rows(is_valid.double().unsqueeze(-1), torch.ones_like(is_valid))
    columns = rows.columns()._replace(ceiling=rows.values.new_ones(1))
    emulator = fit_emulator(rows, columns, _SUCCESS, MEMBERS)[0]
    return Factor(emulator, columns.encode(rows.values.new_ones(1, 1)), runs.covariates)
