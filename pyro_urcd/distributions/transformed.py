"""Gaussian mixtures carried onto a constrained support, continuous or integer."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Transform, constraints

from ..internals import under_transform
from .gaussian import GaussianMixture
from .intervals import ToInterval, constraint_for, interior
from .mixture import ReadsValues
from .tensors import as_floats, broadcast_shapes


class TransformedMixture(ReadsValues, dist.TransformedDistribution):
    """The law of `transform(Z)` for a Gaussian mixture Z, with moments by quadrature.

    Args:
        base: The law of Z.
        transform: A `ToInterval` or `ToSimplex`.
    """

    def __init__(
        self, base: GaussianMixture, transform: Transform, validate_args: bool | None = None
    ) -> None:
        self.transform = transform
        super().__init__(base, [transform], validate_args=validate_args)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "TransformedMixture":
        base = self.base_dist.expand(batch_shape)
        new = TransformedMixture(base, self.transform, self._validate_args)
        new.reader = self.reader
        return new

    @property
    def probs(self) -> Tensor:
        """The components' weights."""
        return self.base_dist.probs

    def _push(self, z: Tensor) -> Tensor:
        return interior(self.transform(z), self.transform)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._push(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._push(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        value = as_floats(self.base_dist.loc, self._read(value))[1]
        if not value.numel():
            return self.base_dist.log_prob(value)
        if self._validate_args:
            self._validate_sample(value)
        inside = interior(value, self.transform)
        z = self.transform.inv(inside)
        stretch = self.transform.log_abs_det_jacobian(z, inside)
        if self.transform.codomain.event_dim < self.event_dim:
            stretch = stretch.sum(-1)
        return (self.base_dist.log_prob(z) - stretch).masked_fill(
            ~self.support.check(value), -math.inf
        )

    def cdf(self, value: Tensor) -> Tensor:
        value = as_floats(self.base_dist.loc, self._read(value))[1]
        below = self._scalar_base().cdf(self.transform.inv(interior(value, self.transform)))
        value = value.squeeze(-1) if self.event_shape and value.dim() else value
        low, high = self._intervals().bounds(value)
        return below.masked_fill(value <= low, 0).masked_fill(value >= high, 1)

    def icdf(self, value: Tensor) -> Tensor:
        return self.transform(self._scalar_base().icdf(value))

    def _scalar_base(self) -> GaussianMixture:
        if self.event_shape.numel() != 1:
            raise ValueError("cdf and icdf need a scalar event; take marginal(i) of a vector first")
        return self.base_dist

    def _intervals(self) -> ToInterval:
        if not isinstance(self.transform, ToInterval):
            raise NotImplementedError("marginals on the simplex have no closed form; use sample")
        return self.transform

    def marginal(self, index: int | Sequence[int]) -> "TransformedMixture":
        """The law of one coordinate or of several. Not available on the simplex."""
        index = self.base_dist._coordinates(index)
        transform = self._intervals().coordinates(index)
        return TransformedMixture(self.base_dist.marginal(index), transform, self._validate_args)

    def expectation(self, fn: Callable[[Tensor], Tensor], num_points: int = 1024) -> Tensor:
        """`E[fn(Y)]`, as in `SoftmaxMixture.expectation`."""
        return self.base_dist.expectation(lambda z: fn(self._push(z)), num_points)

    def _moment(self, fn: Callable[[Tensor], Tensor]) -> Tensor:
        return self.expectation(fn, 256 if self.base_dist.event_shape.numel() > 1 else 96)

    def _by_coordinate(self, moment: str) -> Tensor | None:
        """A moment from the marginals, whose quadrature is far more precise, where they exist."""
        if self.event_shape.numel() == 1 or not isinstance(self.transform, ToInterval):
            return None
        return torch.stack(
            [getattr(self.marginal(i), moment) for i in range(self.event_shape[0])], -1
        )

    @property
    def mean(self) -> Tensor:
        mean = self._by_coordinate("mean")
        return self._moment(lambda y: y) if mean is None else mean

    @property
    def variance(self) -> Tensor:
        if (variance := self._by_coordinate("variance")) is not None:
            return variance
        mean = self.mean
        return self._moment(lambda y: (y - mean) ** 2)

    @property
    def covariance_matrix(self) -> Tensor:
        self.base_dist._require_vector("covariance_matrix")
        mean = self.mean
        rough = self._moment(lambda y: (y - mean).unsqueeze(-1) * (y - mean).unsqueeze(-2))
        correction = (self.variance / rough.diagonal(dim1=-2, dim2=-1)).sqrt()
        return rough * correction.unsqueeze(-1) * correction.unsqueeze(-2)


class RoundedNormal(dist.TorchDistribution):
    """The law of the integer nearest to `transform(Z)`, with Z ~ Normal(loc, scale).

    Args:
        transform: Increases from half below the least integer to half above the greatest.
        ceiling: A further upper bound for each member of the batch, which takes all mass above it.
    """

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}  # noqa: RUF012

    def __init__(
        self, loc: Tensor, scale: Tensor, transform: ToInterval, ceiling: Tensor | None = None
    ) -> None:
        self.loc, self.scale = torch.broadcast_tensors(loc, scale)
        self.transform, self.ceiling = transform, ceiling
        low, high = transform.bounds(self.loc.new_zeros((), dtype=torch.float64))
        self.low, self.high = low + 0.5, high - 0.5 if ceiling is None else ceiling.double()
        super().__init__(self.loc.shape, validate_args=False)

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> Any:
        if (
            self.ceiling is None
            and len(set(zip(self.transform.low, self.transform.high, strict=True))) == 1
        ):
            return self.transform.support(discrete=True)
        return constraint_for(self.low.to(self.loc), self.high.to(self.loc), discrete=True)

    def coordinates(self, index: int | list[int]) -> "RoundedNormal":
        """The members at `index` of the last batch dimension."""
        ceiling = (
            None if self.ceiling is None else self.ceiling.expand(self.batch_shape)[..., index]
        )
        return RoundedNormal(
            self.loc[..., index], self.scale[..., index], self.transform.coordinates(index), ceiling
        )

    def _round(self, z: Tensor) -> Tensor:
        return (self.transform(z) + 0.5).floor().clamp(self.low.to(z), self.high.to(z))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        noise = torch.randn(
            self.shape(torch.Size(sample_shape)), dtype=self.loc.dtype, device=self.loc.device
        )
        return self._round((self.loc + self.scale * noise).detach())

    def _upper_edge(self, count: Tensor) -> Tensor:
        """The standard score at which rounding passes from `count` to the next integer."""
        count = count.double()  # the edges of a large count differ only in late digits
        z = (
            self.transform.inv(count.minimum(self.high - 1).maximum(self.low) + 0.5) - self.loc
        ) / self.scale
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
        return result.masked_fill(~self.support.check(value), -math.inf)

    def mixture_quantile(self, logits: Tensor, q: Tensor) -> Tensor:
        """Quantiles of a mixture of these components, by rounding those of its Gaussians."""
        base = GaussianMixture(logits, self.loc, self.scale, validate_args=False)
        counts = self._round(base.icdf(q * (1 - 4 * torch.finfo(logits.dtype).eps)).unsqueeze(-1))
        return counts[..., 0]

    def _moments(self) -> tuple[Tensor, Tensor]:
        """Sums over cells: single integers where 256 span the mass, else runs of them."""
        loc, scale = self.loc.double(), self.scale.double()
        first, last = (self._round(loc + reach * scale).detach() for reach in (-6, 6))
        span = last - first
        count = (
            int(span.max().clamp(max=255)) + 1 if span.numel() and not under_transform() else 256
        )
        steps = torch.arange(count).to(loc).reshape(-1, *(1 for _ in self.batch_shape))
        end, below = (first - 1).unsqueeze(0), torch.zeros_like(first).unsqueeze(0)
        mean, square = torch.zeros_like(first), torch.zeros_like(first)
        for part in steps.split(max(2**17 // max(first.numel(), 1), 1)):
            ends = first + part
            if count == 256:  # runs that are even on the Gaussian's scale
                even = self._round(loc + scale * (12 * (part + 1) / 256 - 6)).detach()
                ends = torch.where(span > 255, even.maximum(ends), ends)
            ends = ends.minimum(self.high)
            end, below = (
                torch.cat([end[-1:], ends]),
                torch.cat([below[-1:], torch.special.ndtr(self._upper_edge(ends))]),
            )
            mass, centre = below.diff(dim=0), (end[:-1] + 1 + end[1:]) / 2 - first
            mean, square = mean + (mass * centre).sum(0), square + (mass * centre**2).sum(0)
        return (first + mean).to(self.loc.dtype), (square - mean**2).clamp(min=0).to(self.loc.dtype)

    @property
    def mean(self) -> Tensor:
        return self._moments()[0]

    @property
    def variance(self) -> Tensor:
        return self._moments()[1]

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "RoundedNormal":
        shape = broadcast_shapes(batch_shape, self.batch_shape)
        return RoundedNormal(self.loc.expand(shape), self.scale, self.transform, self.ceiling)
