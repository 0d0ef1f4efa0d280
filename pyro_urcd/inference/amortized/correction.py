"""From a network's answer to the model's own: by weights, and failing that by the whole engine."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from ...model import LogJoint
from ...model.target import ModelTarget
from ...sampling.em import HIGH_DIMENSION, fit_mixture
from ...sampling.engine import MIN_ESS, Draws, by_weights
from ...sampling.gaussians import Mixture, match_moments
from ...sampling.importance import extend, weigh
from ...sampling.particles import Particles
from ...sampling.target import Budget
from ..exact import from_density, result_of
from ..results import Posterior
from .scaling import LatentScaling

_PILOT, _CHUNK = 2000, 4096
_MAX_NUMBERS = 500_000  # that the network is asked to propose
_MAX_REFITS, _LEAST_EFFICIENCY = 2, 0.03


class NetworkProposal(NamedTuple):
    """A network's law of one data set, on the unscaled latent vectors.

    Attributes:
        mixture: A law of the scaled vectors, which gives this `share` of the draws.
    """

    law: TorchDistribution
    scaling: LatentScaling
    mixture: Mixture | None = None
    share: float = 0.0

    def defensive(self) -> "NetworkProposal":
        """With a twentieth from a wide law, which shows mass that the network misses."""
        size = self.law.event_shape[0]
        pilot = self._draw(max(500, 4 * size)).nan_to_num().clamp(-1e3, 1e3)
        wide = Mixture.of([match_moments(pilot, size)], [0.0], tail_share=1.0)
        return self._replace(mixture=wide, share=0.05)

    def refitted(self, pool: Particles) -> "NetworkProposal":
        """With half from a mixture that follows these weighted draws."""
        mixture = fit_mixture(self.scaling.standardized(pool.points), pool.log_weights, 24)
        return self._replace(mixture=mixture._replace(tail_share=0.3), share=0.5)

    def _draw(self, count: int) -> Tensor:
        sizes = [min(_CHUNK, count - start) for start in range(0, count, _CHUNK)]
        return torch.cat([self.law.sample((size,)).flatten(0, -2) for size in sizes]).double()

    def sample(self, count: int) -> Tensor:
        num_others = round(self.share * count)
        others = [] if self.mixture is None else [self.mixture.sample(num_others)]
        return self.scaling.inverse(torch.cat([self._draw(count - num_others), *others]))[0]

    def log_prob(self, points: Tensor) -> Tensor:
        vectors = self.scaling.standardized(points)
        parts = vectors.to(torch.get_default_dtype()).unsqueeze(1).split(_CHUNK)
        scores = torch.cat([self.law.log_prob(part).flatten() for part in parts]).double()
        if self.mixture is not None:
            scores = scores.nan_to_num(-torch.inf, None, -torch.inf) + math.log1p(-self.share)
            scores = scores.logaddexp(self.mixture.log_prob(vectors) + math.log(self.share))
        return scores - self.scaling.inverse(vectors)[1]


def corrected(
    joint: LogJoint,
    law: TorchDistribution,
    scaling: LatentScaling,
    derived: Sequence[str],
    size: int,
    budget: Budget,
) -> Posterior:
    """The exact posterior at the joint's data, for which the network proposes `law`."""
    joint, network = joint.in_float64(), NetworkProposal(law, scaling)
    target, proposal, wanted = ModelTarget(joint), network.defensive(), max(size, MIN_ESS)
    is_small = joint.space.size <= HIGH_DIMENSION
    pool = weigh(target, proposal, _PILOT if is_small else _PILOT // 4)
    target.width = max(joint.runner.chunk_size // 10, 1)
    # For many draws of many latents, the engine's Gaussians are quicker than the network.
    is_long = not is_small and wanted * joint.space.size > _MAX_NUMBERS * pool.efficiency
    num_tries = 1 + _MAX_REFITS if is_small else 1
    if is_long and joint.runner.vectorized and not budget.is_spent():
        num_tries = 0
    for left in reversed(range(num_tries)):
        pool = extend(target, proposal, pool, wanted, budget)
        if (draws := by_weights(pool, size)) is not None:
            return result_of(joint, draws, derived)
        if not left or pool.efficiency < _LEAST_EFFICIENCY or budget.is_spent():
            break
        proposal = network.refitted(pool)
        pool = weigh(target, proposal, 2 * _PILOT)
    if budget.is_spent():
        problem = f"weights have an effective size of {pool.ess:.0f}, so the draws are uncorrected"
        points = network.sample(size)
        return result_of(joint, Draws(points, "network", (problem,)), derived)
    best = pool.points[pool.log_weights.topk(32).indices]
    guesses = joint.decode(torch.cat([best, pool.points[:96]]))[0]
    model = joint.model.at(joint.call, joint.given)
    return from_density(model, joint.given, guesses, derived, size, budget)
