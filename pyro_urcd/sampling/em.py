"""Gaussian mixtures fitted to weighted points."""

import math

import torch
from torch import Tensor

from ..distributions.kernels import invert_lower
from ..transport.clusters import k_means
from .gaussians import LOW_RANK, MAX_FULL, Gaussian, Mixture, match_moments
from .particles import effective_size, resample

HIGH_DIMENSION = 20  # beyond it, all distances between draws are alike


def _factorize(covariance: Tensor) -> Tensor:
    """A Cholesky factor that exists even for points in a subspace."""
    ridge = 1e-7 * covariance.diagonal(dim1=-2, dim2=-1) + 1e-14
    return torch.linalg.cholesky(covariance.double() + ridge.diag_embed())


def _maximize(
    points: Tensor, shares: Tensor, prior_mass: float, roundness: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Masses, means and factors. A `prior_mass` of the usual spread prevents collapse."""
    mass = shares.sum(1) + 1e-9
    loc = shares @ points / mass.unsqueeze(1)
    offsets = points - loc.unsqueeze(1)
    scatter = (offsets * shares.unsqueeze(-1)).mT @ offsets
    usual = (scatter.sum(0).diag().mean() + 1e-6) * torch.eye(points.shape[1]).to(points)
    usual = torch.lerp(scatter.sum(0), usual, roundness)
    return (
        mass,
        loc,
        _factorize((scatter + prior_mass * usual) / (mass + prior_mass)[:, None, None]).float(),
    )


def fit_mixture(
    points: Tensor,
    log_weights: Tensor,
    most: int = 12,
    iterations: int = 12,
    roundness: float = 1.0,
) -> Mixture:
    """Expectation-maximisation, with as many components as the effective sample supports.

    Args:
        roundness: Components shrink towards the shape of all points (1), which widens them for
            importance weights, or towards their own mean shape (0), which suits distant modes.
    """
    ess, size = effective_size(log_weights), points.shape[1]
    kept, counts = resample(
        log_weights.softmax(0), int(min(4 * ess + 20, max(8000, 4 * size**2)))
    ).unique(return_counts=True)
    chosen, weights = points[kept].double(), counts / counts.sum()
    centre = weights.double() @ chosen
    overall = torch.cov(chosen.T, aweights=weights, correction=0).reshape(size, size)
    frame = _factorize(torch.lerp(overall, overall.diag().diag(), min(size / ess**2 * size, 1.0)))
    z = torch.linalg.solve_triangular(frame, (chosen - centre).T, upper=False).T.float()
    count = int(max(1, min(most, ess / (20 + size * (size + 3) / 1.5))))
    if count > 1 and size > HIGH_DIMENSION:  # group by spread, which may still differ
        rank = z.square().sum(1).argsort().argsort()
        labels = rank * count // len(z)
    else:
        labels = k_means(z, count, iterations=3)[1]
    shares = torch.nn.functional.one_hot(labels, count).T * weights.float()
    prior_mass = (size + 2) / ess * (1 if size > HIGH_DIMENSION else 0.2)
    mass, loc, factors = _maximize(z, shares, prior_mass, roundness)
    for _ in range(iterations if count > 1 else 0):
        whitened = (z - loc.unsqueeze(1)) @ invert_lower(factors).mT
        heights = mass.log() - factors.diagonal(dim1=1, dim2=2).log().sum(1)
        scores = heights.unsqueeze(1) - 0.5 * whitened.square_() @ z.new_ones(size)
        shares = (scores - scores.amax(0)).clamp_(min=-30).softmax(0) * weights.float()
        mass, loc, factors = _maximize(z, shares, prior_mass, roundness)
    means, factors = centre + loc.double() @ frame.T, frame @ factors.double()
    return Mixture.of(list(map(Gaussian.from_factor, means, factors)), mass.log())


def fit_draws(points: Tensor, modes: Tensor | None) -> Mixture:
    """For each mode, the number of Gaussians that gives its held-out draws the highest density."""
    labels = points.new_zeros(len(points)) if modes is None else modes
    found, counts = labels.unique(return_counts=True)
    kept = found[(counts > 10) | (counts == counts.max())]
    parts: list[Gaussian] = []
    log_masses = []
    for label in kept:
        own = points[labels == label]
        mixture = _fit_some(own, _best_count(own, 16 // len(kept)))
        parts += mixture.parts
        log_masses.append(mixture.log_weights + math.log(len(own)))
    return Mixture.of(parts, torch.cat(log_masses))


def _best_count(points: Tensor, most: int) -> int:
    training, held_out = points.tensor_split([3 * len(points) // 4])
    if most < 2 or points.shape[1] > MAX_FULL or len(held_out) < 50:
        return 1

    def score(count: int) -> float:
        log_densities = _fit_some(training, count).log_joint(held_out).logsumexp(1)
        return float(log_densities.mean()) - 0.002 * count  # a tie goes to the smaller mixture

    return max((count for count in (1, 2, 4, 8) if count <= most), key=score)


def _fit_some(points: Tensor, count: int) -> Mixture:
    if count > 1:
        return fit_mixture(points, points.new_zeros(len(points)), count, iterations=30)
    size = points.shape[1]
    return Mixture.of([match_moments(points, size if size <= MAX_FULL else LOW_RANK)], [0.0])
