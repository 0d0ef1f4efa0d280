"""Gaussian mixtures carried onto a constrained support, continuous or integer."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Transform, constraints

from .gaussian import GaussianMixture
from .tensors import as_floats, broadcast_shapes


def interior(value: Tensor, support: Any) -> Tensor:
    """Move values that lie on the support's boundary just inside it."""
    base, limits = getattr(support, "base_constraint", support), torch.finfo(value.dtype)
    if base is constraints.simplex:
        return value.clamp(min=limits.eps)
    for name, sign in (("lower_bound", 1), ("upper_bound", -1)):
        if hasattr(base, name):
            bound = torch.as_tensor(getattr(base, name), dtype=value.dtype, device=value.device)
            inside = bound + sign * (bound.abs() * limits.eps + math.sqrt(limits.tiny))
            value = value.clamp(min=inside) if sign > 0 else value.clamp(max=inside)
    return value


class TransformedMixture(dist.TransformedDistribution):
    """The law of `transform(Z)` for a Gaussian mixture Z, with moments by quadrature.

    Args:
        base: The law of Z.
        transform: A bijection onto `support`; increasing, if it acts on each coordinate.
        support: The set that holds all the mass.
    """

    def __init__(self, base: GaussianMixture, transform: Transform, support: constraints.Constraint, validate_args: bool | None = None) -> None:
        self.transform, self._support = transform, support
        super().__init__(base, [transform], validate_args=validate_args)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "TransformedMixture":
        base = self.base_dist.expand(batch_shape)
        return TransformedMixture(base, self.transform, self._support, self._validate_args)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> Any:
        extra = self.event_dim - self._support.event_dim
        return constraints.independent(self._support, extra) if extra else self._support

    @property
    def probs(self) -> Tensor:
        """The components' weights."""
        return self.base_dist.probs

    def _push(self, z: Tensor) -> Tensor:
        value = self.transform(z)
        return value if self._support is constraints.simplex else interior(value, self._support)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._push(self.base_dist.sample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        value = as_floats(self.base_dist.loc, value)[1]
        if self._validate_args:
            self._validate_sample(value)
        inside = interior(value, self._support)
        z = self.transform.inv(inside)
        stretch = self.transform.log_abs_det_jacobian(z, inside)
        if self.transform.codomain.event_dim < self.event_dim:
            stretch = stretch.sum(-1)
        return (self.base_dist.log_prob(z) - stretch).masked_fill(~self.support.check(value), -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        value = as_floats(self.base_dist.loc, value)[1]
        below = self._scalar_base().cdf(self.transform.inv(interior(value, self._support)))
        value = value.squeeze(-1) if self.event_shape and value.dim() else value
        below = below.masked_fill(value <= getattr(self._support, "lower_bound", -math.inf), 0)
        return below.masked_fill(value >= getattr(self._support, "upper_bound", math.inf), 1)

    def icdf(self, value: Tensor) -> Tensor:
        return self.transform(self._scalar_base().icdf(value))

    def _scalar_base(self) -> GaussianMixture:
        if self.event_shape.numel() != 1:
            raise ValueError("cdf and icdf need a scalar event; take marginal(i) of a vector first")
        return self.base_dist

    def marginal(self, index: int | Sequence[int]) -> "TransformedMixture":
        """The law of one coordinate or of several. Not available on the simplex."""
        if self.transform.codomain.event_dim:
            raise NotImplementedError("marginals on the simplex have no closed form; use sample")
        base = self.base_dist.marginal(index)
        return TransformedMixture(base, self.transform, self._support, self._validate_args)

    def expectation(self, fn: Callable[[Tensor], Tensor], num_points: int = 1024) -> Tensor:
        """`E[fn(Y)]`, as in `SoftmaxMixture.expectation`."""
        return self.base_dist.expectation(lambda z: fn(self._push(z)), num_points)

    def _moment(self, fn: Callable[[Tensor], Tensor]) -> Tensor:
        return self.expectation(fn, 1024 if self.base_dist.event_shape.numel() > 1 else 96)

    @property
    def mean(self) -> Tensor:
        return self._moment(lambda y: y)

    @property
    def variance(self) -> Tensor:
        mean = self.mean
        return self._moment(lambda y: (y - mean) ** 2)

    @property
    def covariance_matrix(self) -> Tensor:
        self.base_dist._require_vector("covariance_matrix")
        mean = self.mean
        return self._moment(lambda y: (y - mean).unsqueeze(-1) * (y - mean).unsqueeze(-2))


class RoundedNormal(dist.TorchDistribution):
    """The law of the integer nearest to `transform(Z)`, with Z ~ Normal(loc, scale).

    `transform` increases from half below the support's lower bound to half above its upper one.
    """

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}  # noqa: RUF012

    def __init__(self, loc: Tensor, scale: Tensor, transform: Transform, support: constraints.Constraint) -> None:
        self.loc, self.scale = torch.broadcast_tensors(loc, scale)
        self.transform, self._support = transform, support
        self.low = getattr(support, "lower_bound", -math.inf)
        self.high = getattr(support, "upper_bound", math.inf)
        super().__init__(self.loc.shape, validate_args=False)

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> Any:
        return self._support

    def coordinates(self, index: int | list[int]) -> "RoundedNormal":
        """The members at `index` of the last batch dimension."""
        return RoundedNormal(self.loc[..., index], self.scale[..., index], self.transform, self._support)

    def _round(self, z: Tensor) -> Tensor:
        return (self.transform(z) + 0.5).floor().clamp(self.low, self.high)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = torch.randn(self.shape(torch.Size(sample_shape)), dtype=self.loc.dtype, device=self.loc.device)
        return self._round((self.loc + self.scale * noise).detach())

    def _upper_edge(self, count: Tensor) -> Tensor:
        """The standard score at which rounding passes from `count` to the next integer."""
        count = count.double()  # the edges of a large count differ only in late digits
        z = (self.transform.inv(count.clamp(self.low, self.high - 1) + 0.5) - self.loc) / self.scale
        return z.masked_fill(count < self.low, -1e6).masked_fill(count >= self.high, 1e6)

    def cdf(self, value: Tensor) -> Tensor:
        return torch.special.ndtr(self._upper_edge(value.floor())).to(self.loc.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        low, high = self._upper_edge(value.double() - 1), self._upper_edge(value)
        flip = low + high > 0  # the lower tail is the precise one
        low, high = torch.where(flip, -high, low), torch.where(flip, -low, high)
        upper = torch.special.log_ndtr(high)
        gap = (torch.special.log_ndtr(low) - upper).clamp(max=-1e-300)
        result = (upper + (-gap.expm1()).log()).to(self.loc.dtype)
        return result.masked_fill(~self._support.check(value), -math.inf)

    def _moments(self) -> tuple[Tensor, Tensor]:
        """Sums over 256 cells: single integers where those span the mass, else runs of them."""
        loc, scale = self.loc.double(), self.scale.double()
        first = self._round(loc - 6 * scale).detach()
        start, mean, square, below = first, 0 * loc, 0 * loc, 0 * loc
        for step in range(1, 257):
            end = self._round(loc + scale * (12 * step / 256 - 6)).detach()
            end = torch.maximum(end, start).clamp(max=self.high)
            reached = torch.special.ndtr(self._upper_edge(end))
            mass, centre = reached - below, (start + end) / 2 - first
            mean, square = mean + mass * centre, square + mass * centre**2
            start, below = end + 1, reached
        return (first + mean).to(self.loc.dtype), (square - mean**2).clamp(min=0).to(self.loc.dtype)

    @property
    def mean(self) -> Tensor:
        return self._moments()[0]

    @property
    def variance(self) -> Tensor:
        return self._moments()[1]

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "RoundedNormal":
        shape = broadcast_shapes(batch_shape, self.batch_shape)
        return RoundedNormal(self.loc.expand(shape), self.scale, self.transform, self._support)
