"""Importance weights: their quality, their smoothing, and resampling by them."""

import math
from typing import NamedTuple

import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor


def effective_size(log_weights: Tensor) -> float:
    if not log_weights.max() > -math.inf:
        return 0.0
    return 1 / float(log_weights.double().softmax(0).square().sum())


def pareto_smooth(log_weights: Tensor) -> tuple[Tensor, float]:
    """Weights with their largest replaced by a fitted tail's quantiles, and that tail's shape k.

    See Vehtari et al., "Pareto smoothed importance sampling" (2024).
    """
    weights = (log_weights.double() - log_weights.max()).exp().nan_to_num(0)
    size = math.ceil(min(len(weights) / 5, 3 * math.sqrt(len(weights))))
    top, index = weights.topk(size + 1)
    excess = (top[:-1] - top[-1]).flip(0)
    if not top[-1] > 0 or size < 5:
        return weights, math.inf
    # Where the largest weights are all but equal, a fitted shape would be noise.
    if excess[size // 4] <= 1e-6 * top[-1] or top[0] < 1.5 * top[-1]:
        return weights, 0.0 if top[0] < 2 * top[-1] else math.inf
    shape, scale = fit_generalized_pareto(excess.cpu())
    if not math.isfinite(shape):
        return weights, math.inf
    levels = (torch.arange(size).to(weights).flip(0) + 0.5) / size
    tail = top[-1] + scale * (-shape * (-levels).log1p()).expm1() / shape
    return weights.index_copy(0, index[:-1], tail.clamp(max=1)), float(shape)


def resample(weights: Tensor, size: int) -> Tensor:
    """Indices by systematic resampling, which repeats the fewest, in random order."""
    cumulative = weights.double().cumsum(0)
    points = (
        torch.randperm(size, device=weights.device) + torch.rand((), dtype=torch.float64)
    ) / size
    return torch.searchsorted(
        cumulative / cumulative[-1], points.double().clamp(max=1 - 1e-12), right=True
    )


def temper(log_weights: Tensor, size: float) -> Tensor:
    """The weights raised to their `tempering_power`."""
    return log_weights * tempering_power(log_weights, size)


def tempering_power(log_weights: Tensor, size: float) -> float:
    """The highest power of the weights, up to one, that leaves this effective size."""
    possible, low, high = log_weights > -math.inf, -60.0, 0.0
    if effective_size(log_weights) >= size:
        return 1.0
    for _ in range(14):
        middle = (low + high) / 2
        enough = effective_size(log_weights[possible] * 2**middle) >= size
        low, high = (middle, high) if enough else (low, middle)
    return 2**low


class Particles(NamedTuple):
    """Points `(K, D)` and their log-weights, whose mean weight estimates the evidence."""

    points: Tensor
    log_weights: Tensor

    @property
    def ess(self) -> float:
        return effective_size(self.log_weights)

    @property
    def efficiency(self) -> float:
        return self.ess / len(self.points)

    @property
    def pareto_k(self) -> float:
        return pareto_smooth(self.log_weights)[1]

    @property
    def log_evidence(self) -> float:
        return float(self.log_weights.double().logsumexp(0)) - math.log(len(self.points))
