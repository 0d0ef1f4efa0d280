"""Importance sampling, and a proposal that is refitted to its own weights."""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from .em import HIGH_DIMENSION, fit_mixture
from .gaussians import Mixture
from .optimizers import SEARCH_SHARE, Fit
from .particles import Particles, effective_size, temper
from .target import Budget, Target

MAX_PARETO_K = 0.7
_MIN_EFFICIENCY = 0.2  # below it, weights that look fine too often miss a part of the mass
_GOOD_EFFICIENCY = 0.5
_BATCH_ELEMENTS = 2**21


class Proposal(Protocol):
    def sample(self, count: int) -> Tensor: ...

    def log_prob(self, points: Tensor) -> Tensor: ...


def weigh(log_density: Callable[[Tensor], Tensor], proposal: Proposal, count: int) -> Particles:
    points = proposal.sample(count)
    log_weights = log_density(points) - proposal.log_prob(points)
    return Particles(points, log_weights.nan_to_num(-math.inf, -math.inf, -math.inf))


def pilot_size(target: Target) -> int:
    return 1000 if target.width < 32 else 2000


def extend(
    target: Target, proposal: Proposal, pool: Particles, wanted: float, budget: Budget
) -> Particles:
    """More draws, until their effective size is as `wanted` or the weights prove poor."""
    most = min(_BATCH_ELEMENTS // pool.points.shape[1], 200 * target.width)
    points, log_weights = [pool.points], pool.log_weights
    while (ess := effective_size(log_weights)) < wanted and not budget.is_spent():
        if ess < _MIN_EFFICIENCY * len(log_weights):
            break
        budget.show("Weighing", ess / wanted)
        shortfall = 1.03 * (wanted / ess - 1) * len(log_weights)
        more = weigh(target, proposal, max(min(int(shortfall), most), 100))
        points.append(more.points)
        log_weights = torch.cat([log_weights, more.log_weights])
    return Particles(torch.cat(points), log_weights)


def is_trusted(pool: Particles) -> bool:
    return pool.efficiency >= _MIN_EFFICIENCY and pool.pareto_k <= MAX_PARETO_K


def _defensive(fits: Sequence[Fit]) -> Mixture:
    """The modes' Gaussians. Those that fit imperfectly get a copy that is wider at their hubs.

    A fitted Gaussian is too narrow there, and in many dimensions a t's tails would not show it.
    """
    wide = [fit for fit in fits if fit.misfit > 0.02]
    parts = [*(fit.gaussian for fit in fits), *(fit.gaussian.widened(fit.hubs, 2) for fit in wide)]
    return Mixture.of(parts, [*(fit.elbo for fit in fits), *(fit.elbo - 1 for fit in wide)])


def adapt(target: Target, fits: Sequence[Fit], budget: Budget) -> tuple[Mixture, Particles]:
    """The best proposal among the modes and refits to tempered weights, with a first sample."""
    budget.show("Weighing")
    modes, size = _defensive(fits), len(fits[0].gaussian.loc)
    pool = weigh(target, modes, pilot_size(target) // (1 if size <= HIGH_DIMENSION else 4))
    best, least = (modes, pool), 50 + 10 * size
    # Chains are the quicker way from a poor start, unless gradients are of no use to them.
    rounds = 0 if size > HIGH_DIMENSION else 3 if target.is_smooth else 15
    for _ in range(rounds):
        is_good = best[1].efficiency > _GOOD_EFFICIENCY and is_trusted(best[1])
        is_hopeless = pool.ess < (least / 4 if target.is_smooth else 1e-9)
        if is_good or is_hopeless or budget.is_spent(SEARCH_SHARE):
            break
        refitted = fit_mixture(pool.points, temper(pool.log_weights, least))
        # The modes stay in, so that one which the refit lacks still shows in the weights.
        log_weights = [*refitted.log_weights, *(modes.log_weights + math.log(0.1))]
        proposal = Mixture.of([*refitted.parts, *modes.parts], log_weights)
        pool = weigh(target, proposal, 2 * pilot_size(target))
        best = max(best, (proposal, pool), key=lambda pair: pair[1].efficiency)
    if best[0] is not modes:  # weights that chose their own proposal look better than they are
        best = best[0], weigh(target, best[0], pilot_size(target))
    return best
