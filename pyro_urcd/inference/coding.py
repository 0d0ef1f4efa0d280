"""Any latent site as unconstrained reals: continuous by a bijection, integer by added noise.

For integers the noise's density stands in for the log-Jacobian, which keeps weights exact.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Transform, biject_to, constraints
from torch.nn.functional import logsigmoid, softplus

from ..distributions.kernels import LOG_SQRT_2PI
from ..nn.scaling import median_and_spread
from ..simulation.runner import Values

# Up to this many values get a narrow bump each, which a mixture's components can match exactly.
_FEW, _BUMP = 8, 0.125


class _Box(type(constraints.unit_interval)):  # type: ignore[misc]
    """The support of a uniform prior."""


@biject_to.register(_Box)
class _ToBox(Transform):
    """Linear but for soft edges. Under a flat prior, the logistic would bend a simple posterior."""

    domain, codomain, bijective = constraints.real, constraints.real, True
    length = 12.0  # of the box, in units of the edges' softness

    def __init__(self, box: _Box) -> None:
        super().__init__()
        self.low, self.unit = box.lower_bound, (box.upper_bound - box.lower_bound) / self.length

    def _call(self, z: Tensor) -> Tensor:
        return self.low + self.unit * (softplus(z) - softplus(z - self.length)).clamp(
            0, self.length
        )

    def _inverse(self, y: Tensor) -> Tensor:
        t = ((y - self.low) / self.unit).clamp(1e-6, self.length - 1e-6)
        return t + (-(-t).expm1()).log() - (-(t - self.length).expm1()).log()

    def log_abs_det_jacobian(self, z: Tensor, y: Tensor) -> Tensor:
        return (
            (self.unit * -math.expm1(-self.length)).log()
            + logsigmoid(z)
            + logsigmoid(self.length - z)
        )


def _support(fn: Any) -> Any:
    """A distribution's support, marked if the distribution is flat on it."""
    base = fn
    while isinstance(base, torch.distributions.Independent):
        base = base.base_dist
    return (
        _Box(base.low, base.high) if isinstance(base, torch.distributions.Uniform) else fn.support
    )


def element_support(support: Any) -> Any:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return constraints.integer_interval(0, 1) if support is constraints.boolean else support


def _has_few_values(support: Any) -> bool:
    bounds = support.lower_bound, getattr(support, "upper_bound", math.inf)
    return not any(isinstance(bound, Tensor) for bound in bounds) and bounds[1] - bounds[0] < _FEW


def _cells(support: Any) -> Transform:
    """From the reals onto `[low, high + 1)`, in which each integer has the cell above it."""
    if hasattr(support, "upper_bound"):
        return biject_to(constraints.interval(support.lower_bound * 1.0, support.upper_bound + 1.0))
    return biject_to(constraints.greater_than(support.lower_bound * 1.0))


def encode(fn: Any, value: Tensor) -> Tensor:
    """A value of the distribution `fn`, unconstrained."""
    return _encode(_support(fn), value)


def decode(fn: Any, free: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """The value, of the kind of `like`, and log-Jacobian terms that are still to be summed."""
    return _decode(_support(fn), free, like)


def _encode(support: Any, value: Tensor) -> Tensor:
    base = element_support(support)
    if base is constraints.one_hot:
        return _encode(constraints.integer_interval(0, value.shape[-1] - 1), value.argmax(-1))
    if not base.is_discrete:
        return biject_to(support).inv(value)
    value = value if value.is_floating_point() else value.to(torch.get_default_dtype())
    if _has_few_values(base):
        return value + _BUMP * torch.randn_like(value).clamp(-3.9, 3.9)
    return _cells(base).inv(value + torch.rand_like(value).clamp(1e-3, 1 - 1e-3))


def _decode(support: Any, free: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    base = element_support(support)
    if base is constraints.one_hot:
        index, terms = _decode(
            constraints.integer_interval(0, like.shape[-1] - 1), free, like.long()
        )
        return (index.unsqueeze(-1) == torch.arange(like.shape[-1], device=like.device)).to(
            like
        ), terms
    if not base.is_discrete:
        transform = biject_to(support)
        value = transform(free.to(like.dtype))
        return _inside(base, value), transform.log_abs_det_jacobian(free, value)
    if _has_few_values(base):
        value = free.round().clamp(base.lower_bound, base.upper_bound)
        return value.to(like.dtype), -0.5 * ((free - value) / _BUMP) ** 2 - math.log(
            _BUMP
        ) - LOG_SQRT_2PI
    transform = _cells(base)
    value = transform(free.clamp(max=40))
    top = torch.as_tensor(getattr(base, "upper_bound", math.inf)).to(value)
    return value.floor().minimum(top).to(like.dtype), transform.log_abs_det_jacobian(free, value)


def _inside(support: Any, value: Tensor) -> Tensor:
    """Keep a value that rounds to the end of its range just inside it."""
    limits = torch.finfo(value.dtype)
    for name, side, limit in (
        ("lower_bound", 1, torch.maximum),
        ("upper_bound", -1, torch.minimum),
    ):
        if hasattr(support, name):
            end = torch.as_tensor(getattr(support, name)).to(value)
            value = limit(value, end + side * (end.abs() * limits.eps + limits.tiny**0.5))
    return value.clamp(limits.min, limits.max)


class Layout(nn.Module):
    """Lays encoded sites end to end, and compresses the coordinates with heavy tails.

    Attributes:
        shapes: The shape of each encoded site.
    """

    def __init__(self, shapes: Mapping[str, torch.Size]) -> None:
        super().__init__()
        self.shapes = dict(shapes)
        self.sizes = [shape.numel() for shape in self.shapes.values()]
        self.size = sum(self.sizes)
        self.centre: Tensor = nn.Buffer(torch.zeros(self.size))
        self.scale: Tensor = nn.Buffer(torch.ones(self.size))
        self.wild: Tensor = nn.Buffer(torch.zeros(self.size, dtype=torch.bool))

    def positions(self, name: str) -> Tensor:
        """Where a site's elements lie in the vector."""
        start = sum(self.sizes[: list(self.shapes).index(name)])
        return torch.arange(start, start + self.shapes[name].numel()).reshape(self.shapes[name])

    def _flat(self, encoded: Values) -> Tensor:
        return torch.cat([encoded[name].reshape(len(encoded[name]), -1) for name in self.shapes], 1)

    def calibrate(self, encoded: Values) -> None:
        flat = self._flat(encoded)
        centre, spread = median_and_spread(flat)
        self.centre, self.scale = centre.to(flat), torch.where(spread > 0, spread, 1).to(flat)
        self.wild = ((flat - self.centre).abs() > 10 * self.scale).float().mean(0) > 1e-3

    def join(self, encoded: Values) -> Tensor:
        z = (self._flat(encoded) - self.centre) / self.scale
        return torch.where(self.wild, z.asinh(), z).to(torch.get_default_dtype())

    def split(self, vectors: Tensor) -> tuple[Values, Tensor]:
        """Encoded sites `(K, *shape)` and the log-Jacobian `(K,)`."""
        log_jacobian = self.scale.log().sum().expand(len(vectors))
        if self.wild.any():
            tame = torch.where(self.wild, vectors, 0).clamp(-40, 40)
            vectors = torch.where(self.wild, tame.sinh(), vectors)
            log_jacobian = log_jacobian + tame.cosh().log().sum(1)
        parts = (self.centre + self.scale * vectors).split(self.sizes, 1)
        return {
            n: p.reshape(len(p), *s) for (n, s), p in zip(self.shapes.items(), parts, strict=True)
        }, log_jacobian
