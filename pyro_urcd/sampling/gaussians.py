"""Gaussians as changes of coordinates, their mixtures, and two ways to fit one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..distributions.kernels import LOG_SQRT_2PI

MAX_FULL = 100  # coordinates, up to which a covariance is full by default
LOW_RANK = 10  # of a guide's covariance beyond that
_TAIL_DEGREES = 3


def standard_normal(count: int, like: Tensor) -> Tensor:
    """Noise `(count, D)`. It is drawn in float32, which is four times as fast."""
    return torch.randn(count, like.shape[-1], dtype=torch.float32, device=like.device).to(like)


class Gaussian(NamedTuple):
    """The law of `loc + F z`, with `F = diag(scale) (I + axes diag(spreads − 1) axesᵀ)`.

    The `axes` `(D, r)` are orthonormal; with r = D the covariance is full. All fields may have one
    leading dimension, for one Gaussian for each point.
    """

    loc: Tensor
    scale: Tensor
    axes: Tensor
    spreads: Tensor

    @classmethod
    def diagonal(cls, loc: Tensor, scale: Tensor) -> "Gaussian":
        return cls(loc, scale, loc.new_zeros(len(loc), 0), loc.new_zeros(0))

    @classmethod
    def from_factor(cls, loc: Tensor, factor: Tensor) -> "Gaussian":
        """The Gaussian with the covariance `factor @ factor.T`."""
        scale = factor.norm(dim=1)
        axes, spreads, _ = torch.linalg.svd(factor / scale[:, None], full_matrices=False)
        return cls(loc, scale, axes, spreads)

    def _along_axes(self, vectors: Tensor, factors: Tensor) -> Tensor:
        if self.axes.dim() == 2:
            return torch.addmm(vectors, vectors @ self.axes * (factors - 1), self.axes.T)
        lengths = vectors.unsqueeze(1) @ self.axes * (factors - 1).unsqueeze(1)
        return vectors + (lengths @ self.axes.mT).squeeze(1)

    def stretch(self, noise: Tensor) -> Tensor:
        """`F z`, for each row."""
        return self.scale * self._along_axes(noise, self.spreads)

    def whiten(self, points: Tensor) -> Tensor:
        """`F⁻¹ (x − loc)`."""
        return self._along_axes((points - self.loc) / self.scale, 1 / self.spreads)

    def pull_back(self, scores: Tensor) -> Tensor:
        """`Fᵀ g`: a gradient in the whitened coordinates."""
        return self._along_axes(scores * self.scale, self.spreads)

    def scores_at(self, noise: Tensor) -> Tensor:
        """The gradient of its own log-density at `loc + F z`."""
        return -self._along_axes(noise, 1 / self.spreads) / self.scale

    def widened(self, coordinates: Tensor, factor: float) -> "Gaussian":
        """The same law given these coordinates, with their own deviations multiplied."""
        picks = self.loc.new_zeros(len(coordinates), len(self.loc)).scatter_(
            1, coordinates[:, None], 1
        )
        extra = self.stretch(torch.linalg.qr(self.pull_back(picks).T)[0].T) / self.scale
        basis = torch.linalg.qr(torch.cat([self.axes, extra.T], 1))[0]
        own = self._along_axes(basis.T, self.spreads) @ basis
        root = torch.cat([own, (factor**2 - 1) ** 0.5 * extra @ basis])
        axes, spreads, _ = torch.linalg.svd(root.T, full_matrices=False)
        return self._replace(axes=basis @ axes, spreads=spreads)

    @property
    def log_normalizer(self) -> Tensor:
        return (self.scale.log() + LOG_SQRT_2PI).sum(-1) + self.spreads.log().sum(-1)


class Mixture(NamedTuple):
    """Weighted Gaussians, as a defensive proposal (Hesterberg, 1995).

    The `tail_share` of each component is a Student's t, which bounds importance weights.
    """

    log_weights: Tensor
    parts: Sequence[Gaussian]
    tail_share: float = 0.1

    @classmethod
    def of(
        cls,
        parts: Sequence[Gaussian],
        log_masses: Tensor | Sequence[float],
        tail_share: float = 0.1,
    ) -> "Mixture":
        masses = torch.as_tensor(log_masses, dtype=torch.float64, device=parts[0].loc.device)
        return cls(masses.log_softmax(0), parts, tail_share)

    def stacked(self) -> Gaussian:
        rank = max(len(part.spreads) for part in self.parts)
        padded = [
            (loc, scale, pad(axes, (0, rank - len(own))), pad(own, (0, rank - len(own)), value=1))
            for loc, scale, axes, own in self.parts
        ]
        return Gaussian(*map(torch.stack, zip(*padded, strict=True)))

    def sample(self, count: int) -> Tensor:
        labels = torch.multinomial(self.log_weights.exp(), count, replacement=True)
        points = standard_normal(count, self.parts[0].loc)
        is_tail = torch.rand(count, 1, device=points.device) < self.tail_share
        variances = torch.randn(count, _TAIL_DEGREES).to(points).square().mean(1, keepdim=True)
        points *= torch.where(is_tail, variances.rsqrt(), 1)
        if len(self.parts) == 1:
            return self.parts[0].loc + self.parts[0].stretch(points)
        for label, part in enumerate(self.parts):
            points[labels == label] = part.loc + part.stretch(points[labels == label])
        return points

    def log_joint(self, points: Tensor, tails: bool = False) -> Tensor:
        """Each component's weighted log-density `(K, N)`, with or without its heavy tails."""
        size, degrees = points.shape[1], _TAIL_DEGREES
        squares = torch.stack([part.whiten(points).square_().sum(1) for part in self.parts], 1)
        kernel = -0.5 * squares
        if tails:
            height = math.lgamma((degrees + size) / 2) - math.lgamma(degrees / 2)
            height += math.log(self.tail_share) - size / 2 * math.log(degrees / 2)
            student = height - (degrees + size) / 2 * (squares / degrees).log1p()
            kernel = torch.logaddexp(kernel + kernel.new_tensor(1 - self.tail_share).log(), student)
        return kernel + self.log_weights - torch.stack([p.log_normalizer for p in self.parts])

    def log_prob(self, points: Tensor) -> Tensor:
        return self.log_joint(points, tails=True).logsumexp(1)


def match_scores(points: Tensor, scores: Tensor, rank: int) -> Gaussian:
    """The Gaussian about the points' mean whose gradients are nearest to `scores`.

    Its covariance solves `Σ Cov(scores) Σ = Cov(points)`, which minimises the Fisher divergence
    (Seyboldt et al., "Preconditioning Hamiltonian Monte Carlo by minimizing Fisher Divergence",
    2026). For a Gaussian density that is exact, wherever the points lie.
    """
    loc = points.mean(0)
    x, g = points - loc, scores - scores.mean(0)
    spread = x.square().mean(0).sqrt().clamp(min=1e-15 * loc.abs() + 1e-100)
    scale = (spread / g.square().mean(0).sqrt()).sqrt().minimum(1e6 * spread)
    x, g = x / scale, g * scale
    if rank >= len(loc):
        return Gaussian(loc, scale, *_geometric_mean(x, g))
    # The axes are chosen on other rows than they are measured on, or noise would pass for shape.
    half = len(x) // 2
    basis = torch.svd_lowrank((x + g)[:half], min(rank, half // 2), niter=1)[2]
    axes, spreads = _geometric_mean(x[half:] @ basis, g[half:] @ basis)
    is_clear = spreads.log().abs() > 0.25
    return Gaussian(loc, scale, basis @ axes[:, is_clear], spreads[is_clear])


def _geometric_mean(x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """The axes and deviations of Σ. Factors stand in for covariances, which would lose digits."""
    ridge = (1e-7 * x.norm(dim=0).mean() + 1e-100) * torch.eye(x.shape[1]).to(x)
    a, b = (torch.linalg.qr(torch.cat([rows, ridge]), mode="r")[1] for rows in (x, g))
    _, values, right = torch.linalg.svd(b @ a.T)
    axes, spreads, _ = torch.linalg.svd(a.T @ right.T / values.sqrt())
    return axes, spreads


def match_moments(points: Tensor, rank: int) -> Gaussian:
    """The points' mean and covariance; or their variances and `rank` main axes."""
    (count, size), loc = points.shape, points.mean(0)
    scale = points.std(0).nan_to_num().clamp(min=1e-15 * loc.abs() + 1e-100)
    x = (points - loc) / scale / count**0.5
    if rank >= size:
        ridge = (size / count) * torch.eye(size).to(x)
        return Gaussian.from_factor(loc, scale[:, None] * torch.cat([x, ridge * 1e-2]).T)
    _, spreads, axes = torch.svd_lowrank(x, min(rank, count))
    is_clear = spreads > 1.2 * (1 + (size / count) ** 0.5)  # beyond what noise alone would give
    axes, spreads = axes[:, is_clear], spreads[is_clear]
    rest = (1 - (axes * spreads).square().sum(1)).clamp(min=0.01).sqrt()
    axes, lengths, _ = torch.linalg.svd(axes * spreads / rest[:, None], full_matrices=False)
    return Gaussian(loc, scale * rest, axes, (1 + lengths**2).sqrt())
