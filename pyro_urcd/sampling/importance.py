"""Importance sampling from a network's proposal, adapted to the data set where that is poor."""

import math
import time
from collections.abc import Sequence
from typing import Any

import pyro.distributions as dist
import torch

from ..distributions import GaussianMixture
from .em import HIGH_DIMENSION, factorize, fit_mixture
from .modes import LogDensity, fit_modes, is_saturated
from .particles import Particles, temper

MAX_PARETO_K = 0.7
_MAX_ROUNDS, _MAX_PROPOSALS = 40, 300_000


class Proposal:
    """A defensive mixture (Hesterberg, 1995) of laws in fixed shares.

    The last has heavy tails, which bounds the weights.

    Args:
        parts: Laws of one vector, each with its share. The first is the best guess.
    """

    misses_modes = False

    def __init__(self, parts: Sequence[tuple[Any, float]]) -> None:
        self.guess, size = parts[0][0], parts[0][0].event_shape[0]
        pilot = self.guess.sample((max(500, 8 * size),)).reshape(-1, size)
        pilot = pilot.nan_to_num().clamp(-1e3, 1e3)
        factor = factorize(torch.cov(pilot.double().T).reshape(size, size)).to(pilot)
        tails = dist.MultivariateStudentT(
            pilot.new_tensor(3.0), pilot.mean(0), factor, validate_args=False
        )
        self.parts = [*parts, (tails, 1 - sum(share for _, share in parts))]

    def weigh(self, log_density: LogDensity, size: int) -> Particles:
        counts = [math.ceil(share * size) for _, share in self.parts]
        draws = [
            law.sample((min(4096, count - start),)).flatten(0, -2)
            for (law, _), count in zip(self.parts, counts, strict=True)
            for start in range(0, count, 4096)
        ]
        points = torch.cat(draws)
        scores = [
            torch.cat([law.log_prob(part.unsqueeze(1)).flatten() for part in points.split(4096)])
            + math.log(count / len(points))
            for (law, _), count in zip(self.parts, counts, strict=True)
        ]
        log_weights = log_density(points) - torch.stack(scores).nan_to_num(
            -math.inf, None, -math.inf
        ).logsumexp(0)
        return Particles(points, log_weights.nan_to_num(-math.inf, -math.inf, -math.inf))


def importance_sample(
    network: dist.TorchDistribution,
    log_density: LogDensity,
    wanted: int,
    max_time: float,
    differentiable: bool,
) -> tuple[Particles, Proposal]:
    """Particles draws whose effective size reaches `wanted` if the limits allow."""
    deadline, size = time.monotonic() + max_time, network.event_shape[0]
    proposal = Proposal([(network, 0.95)])
    pool = proposal.weigh(log_density, 4000)
    limit = max(_MAX_PROPOSALS, 4 * wanted) if size <= 100 else 4 * wanted
    # A large sample can show mass that a small one missed, and is then adapted to in its turn.
    for attempt in range(3):
        if pool.efficiency < 0.3 or pool.pareto_k > MAX_PARETO_K:
            halfway = (time.monotonic() + deadline) / 2
            proposal = _adapt(
                network, proposal, pool, log_density, halfway, differentiable and not attempt
            )
            # Weights that chose their own proposal look better than they are, so draw afresh.
            pool = proposal.weigh(log_density, 4000)
        while (
            pool.ess < wanted
            and len(pool.points) < limit
            and pool.efficiency > 1e-3
            and time.monotonic() < deadline
        ):
            shortfall = 1.05 * (wanted - pool.ess) / pool.efficiency
            pool = pool.joined(proposal.weigh(log_density, int(min(max(shortfall, 2000), 20_000))))
        if pool.pareto_k <= MAX_PARETO_K or time.monotonic() > deadline:
            break
    return pool, proposal


def _adapt(
    network: dist.TorchDistribution,
    proposal: Proposal,
    pool: Particles,
    log_density: LogDensity,
    deadline: float,
    differentiable: bool,
) -> Proposal:
    """Refit a mixture to tempered weights, round after round, and return the best proposal."""
    size = pool.points.shape[1]
    batch, least = max(8000, min(5 * size**2, 50_000)), 50 + 5 * size

    is_hopeless = pool.ess < 5
    alone = is_hopeless and size > HIGH_DIMENSION

    def merit(pair: tuple[Proposal, Particles]) -> float:
        return pair[1].efficiency / (1 if pair[1].pareto_k <= MAX_PARETO_K else 2)

    def attempt(mixture: GaussianMixture) -> tuple[Proposal, Particles]:
        # The network stays in, so that a mode which the mixture lacks still shows in the weights.
        new = Proposal([(mixture, 0.95)] if alone else [(mixture, 0.85), (network, 0.1)])
        return new, new.weigh(log_density, batch)

    best, misses_modes = (proposal, pool), proposal.misses_modes
    if pool.ess < least and differentiable:  # climbing is far quicker than tempering
        starts = torch.cat([pool.points[pool.log_weights.topk(16).indices], pool.points[:48]])
        count, num_draws = 3 if size > HIGH_DIMENSION else 9, max(8, size // 2 * 2)
        found = fit_modes(log_density, starts, count, full=True, effort=1, num_draws=num_draws)
        if found is not None:
            mixture = GaussianMixture(
                found.log_mass, found.loc, scale_tril=found.frame, validate_args=False
            )
            best = max(best, attempt(mixture), key=merit)
            misses_modes = is_hopeless and is_saturated(found)
    pool, stale = best[1], 0
    for _ in range(_MAX_ROUNDS):
        good = best[1].efficiency > 0.3 and best[1].pareto_k <= MAX_PARETO_K
        has_points = (pool.log_weights > -math.inf).sum() > size + 1
        if good or stale >= 2 or time.monotonic() > deadline or not has_points:
            break
        log_weights, power = temper(pool.log_weights, least)
        proposal, pool = attempt(fit_mixture(pool.points, log_weights))
        stale = 0 if power < 1 or pool.efficiency > 1.15 * best[1].efficiency else stale + 1
        best = max(best, (proposal, pool), key=merit)
    best[0].misses_modes = misses_modes
    return best[0]
