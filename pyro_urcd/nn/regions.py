"""Prediction intervals and highest-density regions, with split-conformal calibration."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..data.arrays import as_numbers, require_finite
from ..distributions import InflatedMixture
from ..distributions.tensors import element_support
from ..seeding import seeded
from ..transport.line import sort

_POINTS = 1024
_ABOVE = 1000  # any log-density


def check_coverage(coverage: float) -> None:
    if not 0 < coverage < 1:
        raise ValueError(f"coverage must lie strictly between 0 and 1, got {coverage}")


def outcomes_for(law: Any, y: Any) -> Tensor:
    """y as one outcome for each member of the batch, so that nothing broadcasts by accident."""
    values = as_numbers("y", y)
    require_finite(values, "y")
    shape = law.batch_shape + law.event_shape
    if [n for n in values.shape if n != 1] != [n for n in shape if n != 1]:
        raise ValueError(f"y must have shape {tuple(shape)}, got {tuple(values.shape)}")
    return values.reshape(shape).to(law.sample((0,)).device)


def conformal_quantile(scores: Tensor, coverage: float) -> Tensor:
    """The score that a new, exchangeable one stays within with at least this probability."""
    rank = math.ceil(coverage * (len(scores) + 1) - 1e-9)
    if rank > len(scores):
        needed = math.ceil(coverage / (1 - coverage) - 1e-9)
        raise ValueError(
            f"calibration needs at least {needed} rows for coverage {coverage}, got {len(scores)}"
        )
    return scores.kthvalue(rank, 0).values


def central_interval(law: Any, coverage: float) -> tuple[Tensor, Tensor]:
    """The equal-tailed interval of a scalar, or of each coordinate of a vector."""
    if law.event_shape:
        ends = [central_interval(law.marginal(i), coverage) for i in range(law.event_shape[0])]
        return torch.stack([end[0] for end in ends], -1), torch.stack([end[1] for end in ends], -1)
    levels = torch.tensor([1 - coverage, 1 + coverage], dtype=torch.float64) / 2
    low, high = law.icdf(levels.reshape(2, *(1 for _ in law.batch_shape)))
    return low, high


def conformal_interval(law: Any, held_out: Any, y: Any, coverage: float) -> tuple[Tensor, Tensor]:
    """Intervals widened or narrowed, in proportion to their width, to cover held-out outcomes."""

    def ends_and_unit(own: Any) -> tuple[Tensor, Tensor, Tensor]:
        low, high = central_interval(own, coverage)
        unit = high - low + own.support.is_discrete
        if (unit == 0).any():  # an interval within a point mass
            unit = torch.where(unit > 0, unit, own.stddev.clamp(min=1e-30))
        return low, high, unit

    (low, high, unit), y = ends_and_unit(held_out), outcomes_for(held_out, y)
    margin = conformal_quantile(torch.maximum(low - y, y - high) / unit, coverage)
    low, high, unit = ends_and_unit(law)
    low, high = (
        (low - margin * unit).to(unit.dtype if unit.is_floating_point() else margin.dtype),
        (high + margin * unit).to(unit.dtype if unit.is_floating_point() else margin.dtype),
    )
    support = element_support(law.support)
    bounds = [
        torch.as_tensor(getattr(support, end, limit)).to(low)
        for end, limit in (("lower_bound", -math.inf), ("upper_bound", math.inf))
    ]
    return low.clamp(*bounds), high.clamp(*bounds)


def _representatives(law: Any, size: int = _POINTS) -> Tensor:
    """Equally likely points of the law: quantiles of a scalar, otherwise draws."""
    if law.event_shape.numel() == 1:
        levels = (torch.arange(size) + 0.5) / size
        return law.icdf(levels.reshape(-1, *(1 for _ in law.batch_shape)))
    with seeded(0):
        return law.sample((4 * size,))


def _height(law: Any, values: Tensor) -> Tensor:
    """The log-density, with point masses ranked above any density: they take up no room."""
    scores = law.log_prob(values)
    return scores + _ABOVE * law.is_atom(values) if isinstance(law, InflatedMixture) else scores


def density_level(law: Any, coverage: float) -> Tensor:
    """The log-density above which the law has this much of its mass."""
    if coverage > 0.9999:
        raise ValueError(f"the coverage of a region is limited to 0.9999, got {coverage}")
    scores = _height(law, _representatives(law, max(_POINTS // 2, round(10 / (1 - coverage)))))
    return sort(scores.movedim(0, -1))[..., int((1 - coverage) * len(scores))]


@dataclass(frozen=True)
class Region:
    """For each input, the outcomes whose log-density under `law` is at least `level`."""

    law: Any
    level: Tensor
    read: Callable[[Any], Tensor]

    def contains(self, y: Any) -> Tensor:
        """Whether each input's outcome lies in its region."""
        y = outcomes_for(self.law, self.read(y))
        inside = self.law.support.check(y)
        usable = (
            torch.where(
                inside.reshape(inside.shape + (1,) * len(self.law.event_shape)),
                y,
                _representatives(self.law)[0],
            )
            if not inside.all()
            else y
        )
        return inside & (_height(self.law, usable) >= self.level)

    @property
    def intervals(self) -> Tensor:
        """The pieces `(*batch, K, 2)` of a continuous scalar's region, in order, padded by NaN."""
        law = self.law
        if law.event_shape or law.support.is_discrete:
            raise ValueError("only the region of a continuous scalar consists of intervals")
        tails = torch.tensor([1e-7, 1e-5, 1 - 1e-5, 1 - 1e-7]).reshape(
            -1, *(1 for _ in law.batch_shape)
        )
        points = torch.cat([_representatives(law), law.icdf(tails)])
        if isinstance(law, InflatedMixture):
            atoms = law.atoms.to(points).reshape(-1, *(1 for _ in law.batch_shape))
            points = torch.cat([points, atoms.expand(-1, *law.batch_shape)])
        points = points.sort(0).values
        points = torch.cat([points, (points[1:] + points[:-1]) / 2]).sort(0).values
        inside = _height(law, points) >= self.level
        padded = torch.cat([inside[:1] & False, inside, inside[:1] & False])
        crossing = padded[1:] != padded[:-1]
        count = int(crossing.sum(0).max())
        index = crossing.long().argsort(dim=0, descending=True, stable=True)[:count]
        left, right = (
            points.gather(0, (index - 1).clamp(min=0)),
            points.gather(0, index.clamp(max=len(points) - 1)),
        )
        entering = padded[1:].gather(0, index)
        for _ in range(20):
            middle = (left + right) / 2
            past = (_height(law, middle) >= self.level) == entering
            left, right = torch.where(past, left, middle), torch.where(past, middle, right)
        ends = torch.where(entering, right, left).masked_fill(~crossing.gather(0, index), math.nan)
        return ends.movedim(0, -1).unflatten(-1, (count // 2, 2))


def conformal_level(law: Any, held_out: Any, y: Any, coverage: float) -> Tensor:
    """Density levels moved by one amount, so that the regions cover held-out outcomes."""
    shortfall = density_level(held_out, coverage) - _height(held_out, outcomes_for(held_out, y))
    return density_level(law, coverage) - conformal_quantile(shortfall, coverage)
