"""A latent of any kind as unconstrained reals.

Where the map is many to one, as for integers and angles, the density of the encoder's noise
stands in for the log-Jacobian. That keeps importance weights and the ELBO exact; see Nielsen et
al., "SurVAE Flows" (2020).
"""

import math
from typing import Any, Protocol

import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints
from torch.nn.functional import logsigmoid, softplus

from ..distributions import SoftmaxMixture
from ..distributions.kernels import LOG_SQRT_2PI
from .handler import base_of, bounds_of, support_of

CIRCLE = "circle"  # the name of that support
_CIRCULAR = torch.distributions.VonMises, dist.SineBivariateVonMises, dist.SineSkewed


class Coding(Protocol):
    def encode(self, value: Tensor) -> Tensor: ...

    def decode(self, free: Tensor) -> tuple[Tensor, Tensor]:
        """The value, and log-Jacobian terms that are still to be summed."""


def is_circular(fn: TorchDistribution) -> bool:
    """Torch declares the real line as the support of angles, on which they have infinite mass."""
    base = base_of(fn)
    if isinstance(base, torch.distributions.MixtureSameFamily):
        return is_circular(base.component_distribution)
    if type(base) is SoftmaxMixture:
        return is_circular(base.components)
    return isinstance(base, _CIRCULAR)


def wrap(angle: Tensor) -> Tensor:
    return (angle + math.pi) % math.tau - math.pi


def coding_for(name: str, fn: TorchDistribution, soft_box: bool, bumps: bool = True) -> Coding:
    """The coding of a site. See `LatentSpace` for the options."""
    support, base = support_of(fn), base_of(fn)
    if is_circular(fn):
        return _Circle()
    if support is constraints.one_hot:
        return _OneHot(base.event_shape[-1], bumps)
    if support is constraints.boolean:
        return _integers(0, 1, bumps)
    if soft_box and isinstance(base, torch.distributions.Uniform):
        return Bijection(_ToBox(base.low, base.high), support)
    if support is not None and support.is_discrete and hasattr(support, "lower_bound"):
        return _integers(support.lower_bound, getattr(support, "upper_bound", math.inf), bumps)
    if isinstance(base, torch.distributions.MixtureSameFamily):  # torch wraps its support
        parts = base.component_distribution
        if not bounds_of(parts, Tensor):
            return coding_for(name, parts, soft_box, bumps)
    try:
        return Bijection(biject_to(fn.support), support)
    except (AttributeError, NotImplementedError):
        raise ValueError(
            f"the latent {name!r} has the support {support}, which cannot be mapped to the reals; "
            "reparameterise it with poutine.reparam, or sum it out"
        ) from None


class Bijection:
    def __init__(self, transform: Transform, support: Any) -> None:
        self.transform, self.support = transform, support

    def encode(self, value: Tensor) -> Tensor:
        return self.transform.inv(value)

    def decode(self, free: Tensor) -> tuple[Tensor, Tensor]:
        value = self.transform(free)
        terms = self.transform.log_abs_det_jacobian(free, value)
        limits = torch.finfo(value.dtype)
        low, high = (getattr(self.support, end, None) for end in ("lower_bound", "upper_bound"))
        if low is None and high is None:
            return value, terms
        # A value that rounds to a bound stays just inside. In float64 one may overflow, which ends
        # the density there: at a clamped value, the Jacobian alone would go on rising.
        margin, far = limits.tiny**0.5, math.inf if value.dtype == torch.float64 else limits.max
        low = -far if low is None else low + (abs(low) * limits.eps + margin)
        high = far if high is None else high - (abs(high) * limits.eps + margin)
        if isinstance(low, Tensor) != isinstance(high, Tensor):
            return value.clamp(min=low).clamp(max=high), terms
        value = value.clamp(low, high)
        return value, terms


class _ToBox(Transform):
    """Linear but for soft edges. Under a flat prior, the logistic would bend a simple posterior."""

    domain, codomain, bijective = constraints.real, constraints.real, True
    length = 12.0  # of the box, in units of the edges' softness

    def __init__(self, low: Tensor, high: Tensor) -> None:
        super().__init__()
        self.low, self.unit = low, (high - low) / self.length

    def _call(self, z: Tensor) -> Tensor:
        position = softplus(z) - softplus(z - self.length)
        return self.low + self.unit * position.clamp(0, self.length)

    def _inverse(self, y: Tensor) -> Tensor:
        t = ((y - self.low) / self.unit).clamp(1e-6, self.length - 1e-6)
        return t + (-(-t).expm1()).log() - (-(t - self.length).expm1()).log()

    def log_abs_det_jacobian(self, z: Tensor, y: Tensor) -> Tensor:
        height = self.unit * -math.expm1(-self.length)
        return height.log() + logsigmoid(z) + logsigmoid(self.length - z)


class _Circle:
    """The line wound around the circle, so that a posterior across ±π stays in one piece.

    The copies of an angle share its mass by the window `w(z) = σ((z + π)/s) − σ((z − π)/s)`,
    whose shifts by 2π sum to one.
    """

    softness = 0.25

    def encode(self, value: Tensor) -> Tensor:
        noise = self.softness * torch.rand_like(value).logit(1e-7)
        return value - math.tau * ((value + noise) / math.tau).round()

    def decode(self, free: Tensor) -> tuple[Tensor, Tensor]:
        edges = logsigmoid((math.pi + free) / self.softness)
        return wrap(free), edges + logsigmoid((math.pi - free) / self.softness)


def _integers(low: Any, high: Any, bumps: bool) -> Coding:
    is_plain = bumps and not isinstance(low, Tensor) and not isinstance(high, Tensor)
    return _Bumps(low, high) if is_plain and high - low < _Bumps.most else _Cells(low, high)


def _floats(value: Tensor) -> Tensor:
    return value if value.is_floating_point() else value.to(torch.get_default_dtype())


class _Bumps:
    """Gaussian dequantisation of a few integers, which a mixture's components can match exactly."""

    most, width = 8, 0.125

    def __init__(self, low: int, high: int) -> None:
        self.low, self.high = low, high

    def encode(self, value: Tensor) -> Tensor:
        return value + self.width * torch.randn_like(_floats(value)).clamp(-3.9, 3.9)

    def decode(self, free: Tensor) -> tuple[Tensor, Tensor]:
        value = free.round().clamp(self.low, self.high)
        noise = (free - value) / self.width
        return value, -0.5 * noise**2 - math.log(self.width) - LOG_SQRT_2PI


class _Cells:
    """Uniform dequantisation: in `[low, high + 1)`, each integer has the cell above it."""

    def __init__(self, low: Any, high: Any) -> None:
        self.high = high
        is_bounded = isinstance(high, Tensor) or high < math.inf
        cells = constraints.interval(low * 1.0, high + 1.0)
        self.transform = biject_to(cells if is_bounded else constraints.greater_than(low * 1.0))

    def encode(self, value: Tensor) -> Tensor:
        return self.transform.inv(value + torch.rand_like(_floats(value)).clamp(1e-3, 1 - 1e-3))

    def decode(self, free: Tensor) -> tuple[Tensor, Tensor]:
        value = self.transform(free.clamp(max=40))
        whole = value.floor().minimum(torch.as_tensor(self.high).to(value))
        return whole, self.transform.log_abs_det_jacobian(free, value)


class _OneHot:
    def __init__(self, size: int, bumps: bool) -> None:
        self.size, self.index = size, _integers(0, size - 1, bumps)

    def encode(self, value: Tensor) -> Tensor:
        return self.index.encode(value.argmax(-1))

    def decode(self, free: Tensor) -> tuple[Tensor, Tensor]:
        index, terms = self.index.decode(free)
        return index.unsqueeze(-1) == torch.arange(self.size, device=free.device), terms
