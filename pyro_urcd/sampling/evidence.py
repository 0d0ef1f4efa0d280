"""The normalising constant of a density from its draws, by bridge sampling."""

import math

import torch
from torch import Tensor

from .gaussians import Mixture
from .target import Target

_MAX_ERROR = 0.1  # the standard error of the logarithm, beyond which there is no estimate


def bridge_log_evidence(
    target: Target, mixture: Mixture, points: Tensor, values: Tensor, ess: float
) -> float | None:
    """The optimal bridge of Meng and Wong (1996), to a mixture that was not fitted to `points`.

    Its error is that of Frühwirth-Schnatter (2004).
    """
    fresh = mixture.sample(min(len(points), 3000))
    ours, theirs = values - mixture.log_prob(points), target(fresh) - mixture.log_prob(fresh)
    odds, estimate = math.log(ess / len(fresh)), ours.median()
    for _ in range(100):
        above, below = (theirs - estimate + odds).sigmoid(), (estimate - ours - odds).sigmoid()
        change = above.mean().log() - below.mean().log() - odds
        estimate = estimate + change
        if not change.abs() > 1e-4:
            break
    variance = above.var() / above.mean() ** 2 / len(fresh) + below.var() / below.mean() ** 2 / ess
    return float(estimate) if torch.sqrt(variance) < _MAX_ERROR else None
