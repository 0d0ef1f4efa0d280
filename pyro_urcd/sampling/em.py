"""Gaussian mixtures fitted to weighted points."""

import torch
from torch import Tensor

from ..distributions import GaussianMixture
from ..distributions.kernels import invert_lower
from ..transport.clusters import k_means
from .particles import effective_size, resample

HIGH_DIMENSION = 20  # beyond it, all distances between draws are alike
_MAX_COMPONENTS = 24


def factorize(covariance: Tensor) -> Tensor:
    """A Cholesky factor that exists even for points in a subspace."""
    ridge = 1e-7 * covariance.diagonal(dim1=-2, dim2=-1) + 1e-14
    return torch.linalg.cholesky(covariance.double() + ridge.diag_embed())


def _maximize(points: Tensor, shares: Tensor, prior_mass: float) -> tuple[Tensor, Tensor, Tensor]:
    """Masses, means and factors. A `prior_mass` of the usual spread prevents collapse."""
    mass = shares.sum(1) + 1e-9
    loc = shares @ points / mass.unsqueeze(1)
    offsets = points - loc.unsqueeze(1)
    scatter = (offsets * shares.unsqueeze(-1)).mT @ offsets
    usual = (scatter.sum(0).diag().mean() + 1e-6) * torch.eye(points.shape[1]).to(points)
    return (
        mass,
        loc,
        factorize((scatter + prior_mass * usual) / (mass + prior_mass)[:, None, None]).float(),
    )


def fit_mixture(points: Tensor, log_weights: Tensor) -> GaussianMixture:
    """Expectation-maximisation, with as many components as the effective sample supports."""
    ess, size = effective_size(log_weights), points.shape[1]
    kept, counts = resample(
        log_weights.softmax(0), int(min(4 * ess + 20, max(8000, 4 * size**2)))
    ).unique(return_counts=True)
    chosen, weights = points[kept].double(), counts / counts.sum()
    centre = weights.double() @ chosen
    overall = torch.cov(chosen.T, aweights=weights, correction=0).reshape(size, size)
    frame = factorize(torch.lerp(overall, overall.diag().diag(), min(size / ess**2 * size, 1.0)))
    z = torch.linalg.solve_triangular(frame, (chosen - centre).T, upper=False).T.float()
    count = int(max(1, min(_MAX_COMPONENTS, ess / (20 + size * (size + 3) / 1.5))))
    if count > 1 and size > HIGH_DIMENSION:  # group by spread, which may still differ
        rank = z.square().sum(1).argsort().argsort()
        labels = rank * count // len(z)
    else:
        labels = k_means(z, count, iterations=3)[1]
    shares = torch.nn.functional.one_hot(labels, count).T * weights.float()
    prior_mass = (size + 2) / ess * (1 if size > HIGH_DIMENSION else 0.2)
    mass, loc, factors = _maximize(z, shares, prior_mass)
    for _ in range(12 if count > 1 else 0):
        whitened = (z - loc.unsqueeze(1)) @ invert_lower(factors).mT
        heights = mass.log() - factors.diagonal(dim1=1, dim2=2).log().sum(1)
        scores = heights.unsqueeze(1) - 0.5 * whitened.square_() @ z.new_ones(size)
        shares = (scores - scores.amax(0)).clamp_(min=-30).softmax(0) * weights.float()
        mass, loc, factors = _maximize(z, shares, prior_mass)
    return GaussianMixture(
        mass.log().to(points),
        (centre + loc.double() @ frame.T).to(points),
        scale_tril=(frame @ factors.double()).to(points),
        validate_args=False,
    )
