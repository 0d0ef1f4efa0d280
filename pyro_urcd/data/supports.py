"""Reading torch's constraints as bounds on each coordinate."""

import math
from collections.abc import Mapping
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
    """Closed bounds on each coordinate of an outcome, or the simplex; if discrete, its corners."""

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
        is_one_hot = isinstance(constraint, type(constraints.one_hot))
        if is_one_hot or isinstance(constraint, type(constraints.simplex)):
            return cls((0.0,) * size, (1.0,) * size, is_one_hot, simplex=True)
        if isinstance(constraint, type(constraints.boolean)):
            constraint = constraints.integer_interval(0, 1)
        if isinstance(constraint, constraints.cat):
            return cls.join(read_parts(constraint, size))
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
        if not are_alike(parts):
            raise ValueError(
                "these components need all integers or all reals, and no simplex; leave out "
                "components= to get a joint law with each part on its own support"
            )
        low = tuple(bound for part in parts for bound in part.low)
        high = tuple(bound for part in parts for bound in part.high)
        return cls(low, high, parts[0].discrete)

    @property
    def size(self) -> int:
        return len(self.low)

    def split(self) -> list["Support"]:
        """Each coordinate's own support. A simplex stays whole."""
        if self.simplex:
            return [self]
        return [
            Support((a,), (b,), self.discrete) for a, b in zip(self.low, self.high, strict=True)
        ]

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


def are_alike(parts: list[Support]) -> bool:
    """Whether one `Support` can describe these together."""
    has_simplex = any(part.simplex for part in parts)
    return len(parts) == 1 or (not has_simplex and len({part.discrete for part in parts}) == 1)


def read_parts(support: Any, size: int, columns: list[str] | None = None) -> list[Support]:
    """The support of each coordinate in order, or of each run of them that is a simplex.

    Args:
        support: One constraint for all; a `constraints.cat`; a list with one for each coordinate;
            or a dict of some, by column name or position.
    """
    if isinstance(support, Mapping):
        keys = columns or [str(index) for index in range(size)]
        given = {str(key): constraint for key, constraint in support.items()}
        if unknown := [key for key in given if key not in keys]:
            raise ValueError(f"support names {unknown}, but the outcomes' columns are {keys}")
        support = [given.get(key) for key in keys]
    if isinstance(support, list | tuple):
        pairs = [(part, getattr(part, "size", 1)) for part in support]
    elif isinstance(base := element_support(support), constraints.cat):
        pairs = list(zip(base.cseq, base.lengths, strict=True))
    else:
        pairs = [(support, size)]
    if (total := sum(length for _, length in pairs)) != size:
        raise ValueError(f"support describes {total} coordinates, but the outcomes have {size}")
    return [own for pair in pairs for own in Support.read(*pair).split()]
