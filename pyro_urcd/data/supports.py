"""Reading torch's constraints as bounds on each coordinate."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from pyro.distributions import constraints as pyro_constraints
from torch import Tensor
from torch.distributions import Transform, constraints

from ..distributions.intervals import Bounds, ToInterval, ToSimplex, interior
from ..distributions.tensors import element_support
from ..transport.line import sort

_UNBOUNDED = type(constraints.real), type(pyro_constraints.integer)


@dataclass(frozen=True)
class Support:
    """Closed bounds on each coordinate of an outcome, or the simplex."""

    low: Bounds
    high: Bounds
    discrete: bool = False
    simplex: bool = False

    @classmethod
    def read(cls, constraint: Any, size: int) -> "Support":
        """The support of `size` coordinates that a constraint describes; None means the reals."""
        if isinstance(constraint, Support):
            return constraint
        constraint = element_support(constraint)
        if isinstance(constraint, type(constraints.simplex)):
            return cls((0.0,) * size, (1.0,) * size, simplex=True)
        if isinstance(constraint, type(constraints.boolean)):
            constraint = constraints.integer_interval(0, 1)
        if isinstance(constraint, constraints.cat) and sum(constraint.lengths) == size:
            return cls.join(
                [cls.read(*part) for part in zip(constraint.cseq, constraint.lengths, strict=True)]
            )
        unbounded = constraint is None or isinstance(constraint, _UNBOUNDED)
        bounded = hasattr(constraint, "lower_bound") or hasattr(constraint, "upper_bound")
        if not (unbounded or bounded) or getattr(constraint, "event_dim", 0) > 0:
            raise ValueError(
                f"support {constraint!r} is not one of torch.distributions.constraints for real, "
                "positive or bounded values, counts, labels or the simplex"
            )
        ends = [
            torch.as_tensor(getattr(constraint, name, default), dtype=torch.float64).flatten()
            for name, default in (("lower_bound", -math.inf), ("upper_bound", math.inf))
        ]
        if any(len(end) not in (1, size) for end in ends):
            raise ValueError(
                f"support {constraint!r} must have one bound, or one for each of {size} coordinates"
            )
        low, high = (tuple(end.expand(size).tolist()) for end in ends)
        return cls(low, high, getattr(constraint, "is_discrete", False))

    @classmethod
    def join(cls, parts: list["Support"]) -> "Support":
        if len(parts) == 1:
            return parts[0]
        if any(part.simplex for part in parts) or len({part.discrete for part in parts}) > 1:
            raise ValueError(
                "one joint law needs all integers or all reals, and no simplex; pass support=, "
                "or learn the sites apart"
            )
        return cls(
            sum((p.low for p in parts), ()), sum((p.high for p in parts), ()), parts[0].discrete
        )

    def __str__(self) -> str:
        ranges = " × ".join(
            dict.fromkeys(f"[{a:g}, {b:g}]" for a, b in zip(self.low, self.high, strict=True))
        )
        return (
            "the simplex"
            if self.simplex
            else f"the integers in {ranges}"
            if self.discrete
            else ranges
        )

    def contains(self, values: Tensor) -> Tensor:
        """Whether each vector of values is inside, allowing for bounds rounded to float32."""
        low, high = values.new_tensor(self.low), values.new_tensor(self.high)
        inside = (values >= low.minimum(low.float())) & (values <= high.maximum(high.float()))
        inside = (inside & (values % 1 == 0) if self.discrete else inside).all(-1)
        return inside & ((values.sum(-1) - 1).abs() < 1e-4) if self.simplex else inside

    def bijection(self, reach: Tensor) -> Transform | None:
        """A map from the reals onto the support, or onto all that rounds to it, if needed."""
        if self.simplex:
            return ToSimplex()
        if not self.discrete and all(map(math.isinf, self.low + self.high)):
            return None
        margin = 0.5 * self.discrete
        return ToInterval(
            tuple(b - margin for b in self.low), tuple(b + margin for b in self.high), reach
        )

    def reach(self, values: Tensor) -> Tensor:
        """How far values `(n, size)` extend from the end of each half-line."""
        low, high = values.new_tensor(self.low), values.new_tensor(self.high)
        distances = sort((values - torch.where(low.isfinite(), low, high)).abs().T)
        reach = distances[:, math.ceil(0.99 * len(values)) - 1] + self.discrete
        return torch.where(reach.isfinite() & (reach > 0), reach, 1)

    def off_boundary(self, values: Tensor) -> Tensor:
        """Move continuous values on the boundary half-way to the nearest value inside."""
        transform = self.bijection(values.new_ones(len(self.low)))
        if self.discrete or transform is None:
            return values
        flat = values.flatten(0, -2)
        for side, end in ((1, flat.new_tensor(self.low)), (-1, flat.new_tensor(self.high))):
            distance = side * (flat - end)
            if (distance <= 0).any() and not (self.simplex and side < 0):
                step = (
                    distance.masked_fill(distance <= 0, math.inf).amin(0).minimum(flat.std(0) / 50)
                    / 2
                )
                flat = torch.where(distance <= 0, end + side * step, flat)
        flat = interior(flat, transform)
        return (flat / flat.sum(-1, keepdim=True) if self.simplex else flat).reshape(values.shape)
