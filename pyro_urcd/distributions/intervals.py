"""Maps from the reals onto intervals and half-lines, one for each coordinate."""

import math
from collections.abc import Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Transform, constraints
from torch.nn.functional import logsigmoid, softplus

Bounds = tuple[float, ...]


def constraint_for(low: Any, high: Any, discrete: bool) -> constraints.Constraint:
    """Torch's constraint for the closed range between two bounds, which may be infinite."""
    has_low, has_high = (isinstance(b, Tensor) or math.isfinite(b) for b in (low, high))
    if discrete and has_high:
        return constraints.integer_interval(low, high)
    if discrete:
        return type(constraints.nonnegative_integer)(low) if has_low else dist.constraints.integer
    if has_low:
        return constraints.interval(low, high) if has_high else constraints.greater_than_eq(low)
    return constraints.less_than(high) if has_high else constraints.real


class ToInterval(Transform):
    """An increasing bijection from the reals onto `(low, high)`.

    An interval uses the logistic function. A half-line is logarithmic within `reach` of its end
    and linear beyond, so that a wide Gaussian cannot blow up the moments as it would under `exp`.

    Args:
        low: One lower bound, or one for each coordinate; they may be infinite.
        high: The upper bounds.
        reach: A length for each bound.
    """

    domain, bijective, sign = constraints.real, True, 1

    def __init__(self, low: Bounds, high: Bounds, reach: Tensor) -> None:
        super().__init__()
        self.low, self.high, self.reach = low, high, reach

    @property
    def codomain(self) -> constraints.Constraint:  # type: ignore[override]
        return self.support(discrete=False)

    def support(self, discrete: bool) -> constraints.Constraint:
        """The range, or the integers that it rounds to."""
        margin = 0.5 * discrete
        ranges = [
            (low + margin, high - margin) for low, high in zip(self.low, self.high, strict=True)
        ]
        parts = [constraint_for(low, high, discrete) for low, high in ranges]
        return parts[0] if len(set(ranges)) == 1 else constraints.cat(parts, -1)

    def coordinates(self, index: int | Sequence[int]) -> "ToInterval":
        chosen = [index] if isinstance(index, int) else list(index)
        return ToInterval(
            tuple(self.low[i] for i in chosen),
            tuple(self.high[i] for i in chosen),
            self.reach[chosen],
        )

    def bounds(self, like: Tensor) -> tuple[Tensor, Tensor]:
        return like.new_tensor(self.low).squeeze(), like.new_tensor(self.high).squeeze()

    def _by_kind(self, value: Tensor, free: Any, half: Any, closed: Any) -> Tensor:
        """Apply to each coordinate the formula for its kind of range."""
        kinds = [
            (math.isfinite(a), math.isfinite(b)) for a, b in zip(self.low, self.high, strict=True)
        ]
        if len(set(kinds)) > 1:
            parts = [
                self.coordinates(i)._by_kind(v, free, half, closed)
                for i, v in enumerate(value.unbind(-1))
            ]
            return torch.stack(parts, -1)
        (low, high), reach = self.bounds(value), self.reach.to(value).squeeze()
        if all(kinds[0]):
            return closed(value, low, high)
        return (
            half(value, low, 1, reach)
            if kinds[0][0]
            else half(value, high, -1, reach)
            if kinds[0][1]
            else free(value)
        )

    def _call(self, z: Tensor) -> Tensor:
        return self._by_kind(
            z,
            lambda z: z,
            lambda z, end, side, reach: end + side * reach * softplus(side * z, threshold=40),
            lambda z, low, high: low + (high - low) * z.sigmoid(),
        )

    def _inverse(self, y: Tensor) -> Tensor:
        def half(y: Tensor, end: Tensor, side: int, reach: Tensor) -> Tensor:
            distance = side * (y - end) / reach
            return side * (distance + (-(-distance).expm1()).log())

        return self._by_kind(
            y, lambda y: y, half, lambda y, low, high: (y - low).log() - (high - y).log()
        )

    def log_abs_det_jacobian(self, z: Tensor, y: Tensor) -> Tensor:
        return self._by_kind(
            z,
            torch.zeros_like,
            lambda z, end, side, reach: reach.log() + logsigmoid(side * z),
            lambda z, low, high: (high - low).log() + logsigmoid(z) + logsigmoid(-z),
        )


def interior(value: Tensor, transform: Transform) -> Tensor:
    """Move values that lie on the boundary of the transform's range just inside it."""
    limits = torch.finfo(value.dtype)
    if not isinstance(transform, ToInterval):  # the simplex
        return value.clamp(min=math.sqrt(limits.tiny))
    low, high = (bound.clamp(limits.min, limits.max) for bound in transform.bounds(value))
    margin = math.sqrt(limits.tiny)
    return value.clamp(
        low + (low.abs() * limits.eps + margin), high - (high.abs() * limits.eps + margin)
    )


class ToSimplex(Transform):
    """The softmax of a vector with a zero appended. Unlike stick-breaking, it keeps tiny shares."""

    domain, codomain, bijective = constraints.real_vector, constraints.simplex, True

    def _call(self, z: Tensor) -> Tensor:
        return torch.nn.functional.pad(z, (0, 1)).softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y[..., :-1].log() - y[..., -1:].log()

    def log_abs_det_jacobian(self, z: Tensor, y: Tensor) -> Tensor:
        return torch.nn.functional.pad(z, (0, 1)).log_softmax(-1).sum(-1)

    def forward_shape(self, shape: Sequence[int]) -> torch.Size:
        return torch.Size([*shape[:-1], shape[-1] + 1])

    def inverse_shape(self, shape: Sequence[int]) -> torch.Size:
        return torch.Size([*shape[:-1], shape[-1] - 1])
