"""From a network's answer to the model's own: by weights, and failing that by the whole engine."""

import math
from collections.abc import Sequence

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from ...model import LogJoint
from ...model.target import ModelTarget
from ...sampling.em import HIGH_DIMENSION
from ...sampling.engine import MIN_ESS, Draws, by_weights
from ...sampling.gaussians import Mixture, match_moments
from ...sampling.importance import extend, weigh
from ...sampling.target import Budget
from ..exact import from_density, result_of
from ..results import Posterior
from .scaling import LatentScaling

_PILOT, _CHUNK = 2000, 4096
_WIDE_SHARE = 0.05
_MAX_NUMBERS = 500_000  # that the network is asked to propose


class NetworkProposal:
    """A network's law of one data set, on the unscaled latent vectors.

    Args:
        is_defensive: Whether a twentieth comes from a wide law, which shows mass that it misses.
    """

    def __init__(self, law: TorchDistribution, scaling: LatentScaling, is_defensive: bool) -> None:
        self.law, self.scaling, self.wide = law, scaling, None
        if is_defensive:
            size = law.event_shape[0]
            pilot = self._draw(max(500, 4 * size)).nan_to_num().clamp(-1e3, 1e3)
            self.wide = Mixture.of([match_moments(pilot, size)], [0.0], tail_share=1.0)

    def _draw(self, count: int) -> Tensor:
        sizes = [min(_CHUNK, count - start) for start in range(0, count, _CHUNK)]
        return torch.cat([self.law.sample((size,)).flatten(0, -2) for size in sizes]).double()

    def sample(self, count: int) -> Tensor:
        if self.wide is None:
            return self.scaling.inverse(self._draw(count))[0]
        num_wide = max(round(_WIDE_SHARE * count), 1)
        return self.scaling.inverse(
            torch.cat([self._draw(count - num_wide), self.wide.sample(num_wide)])
        )[0]

    def log_prob(self, points: Tensor) -> Tensor:
        vectors = self.scaling.standardized(points)
        parts = (
            vectors.to(self.scaling.scale.device, torch.get_default_dtype())
            .unsqueeze(1)
            .split(_CHUNK)
        )
        scores = torch.cat([self.law.log_prob(part).flatten() for part in parts]).double()
        if self.wide is not None:
            scores = scores.nan_to_num(-torch.inf, None, -torch.inf) + math.log1p(-_WIDE_SHARE)
            scores = scores.logaddexp(self.wide.log_prob(vectors) + math.log(_WIDE_SHARE))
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
    joint, proposal = joint.in_float64(), NetworkProposal(law, scaling, True)
    target = ModelTarget(joint)
    pool = weigh(target, proposal, _PILOT if joint.space.size <= HIGH_DIMENSION else _PILOT // 4)
    target.width = max(joint.runner.chunk_size // 10, 1)
    wanted = max(size, MIN_ESS)
    # For many draws of many latents, the engine's Gaussians are quicker than the network.
    is_long = wanted * joint.space.size > _MAX_NUMBERS * pool.efficiency
    if not (is_long and joint.runner.vectorized) or budget.is_spent():
        pool = extend(target, proposal, pool, wanted, budget)
        if (draws := by_weights(pool, size)) is not None:
            return result_of(joint, draws, derived)
    if budget.is_spent():
        problem = f"weights have an effective size of {pool.ess:.0f}, so the draws are uncorrected"
        points = NetworkProposal(law, scaling, False).sample(size)
        return result_of(joint, Draws(points, "network", (problem,)), derived)
    best = pool.points[pool.log_weights.topk(32).indices]
    guesses = joint.decode(torch.cat([best, pool.points[:96]]))[0]
    model = joint.model.at(joint.call, joint.given)
    return from_density(model, joint.given, guesses, derived, size, budget)
