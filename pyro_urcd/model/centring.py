"""Coordinates in which a hierarchy has no funnel, however it was written.

A latent θ whose prior has a location and a scale from other latents is coded as `θ = m + s z`.
Here `m` and `s` are its mean and deviation given those latents, if the data acted on it as the
Gaussian factor `exp(h θ − p θ² / 2)`. With p = 0 that is the non-centred form, and with a large p
the centred one. See Kleppe, "Dynamically rescaled Hamiltonian Monte Carlo" (2019).
"""

from collections.abc import Collection, Iterable
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Cauchy, Laplace, LogNormal, MultivariateNormal, Normal, StudentT
from torch.linalg import solve_triangular

from ..execution.vmap import Values
from .bound import BoundModel
from .handler import base_of
from .joint import LogJoint
from .latents import LatentSpace

_FAMILIES = Normal, LogNormal, StudentT, Cauchy, Laplace, dist.Logistic, MultivariateNormal


def _resolved_log(scale: Tensor, loc: Tensor) -> Tensor:
    """Where `m + s z` rounds to m, the prior no longer sees z, which would make a false mode."""
    return scale.log().where(scale > 1e-13 * loc.abs(), -torch.inf)


class _Rescaled:
    """The coding of a site whose elements are independent given its parents."""

    def __init__(self, prior: Any, precision: Tensor, shift: Tensor) -> None:
        self.is_positive = isinstance(prior, LogNormal)
        self.scale = prior.scale * (1 + precision * prior.scale**2).rsqrt()
        self.loc = prior.loc + self.scale**2 * (shift - precision * prior.loc)

    def encode(self, value: Tensor) -> Tensor:
        return ((value.log() if self.is_positive else value) - self.loc) / self.scale

    def decode(self, free: Tensor) -> tuple[Tensor, Tensor]:
        value, terms = (
            self.loc + self.scale * free,
            _resolved_log(self.scale, self.loc).expand(free.shape),
        )
        return (value.exp(), terms + value) if self.is_positive else (value, terms)

    def residual(self, free: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """θ, and the part of the data's gradient there that the Gaussian factor lacks."""
        return self.loc + self.scale * free, (scores + free) / self.scale


class _RescaledVector:
    """The same for a multivariate normal: `θ = m + L R⁻ᵀ z`, with `R Rᵀ = I + Lᵀ diag(p) L`."""

    def __init__(self, prior: MultivariateNormal, precision: Tensor, shift: Tensor) -> None:
        self.outer = prior.scale_tril
        identity = torch.eye(precision.shape[-1]).to(precision)
        gram = self.outer.mT @ (precision.unsqueeze(-1) * self.outer)
        self.inner = torch.linalg.cholesky(identity + gram)
        pull = self.outer.mT @ (shift - precision * prior.loc).unsqueeze(-1)
        self.loc = prior.loc + self._stretch(solve_triangular(self.inner, pull, upper=False))

    def _stretch(self, columns: Tensor) -> Tensor:
        return (self.outer @ solve_triangular(self.inner.mT, columns, upper=True))[..., 0]

    def encode(self, value: Tensor) -> Tensor:
        offsets = (value - self.loc).unsqueeze(-1)
        return (self.inner.mT @ solve_triangular(self.outer, offsets, upper=False))[..., 0]

    def decode(self, free: Tensor) -> tuple[Tensor, Tensor]:
        ratios = self.outer.diagonal(dim1=-2, dim2=-1) / self.inner.diagonal(dim1=-2, dim2=-1)
        return self.loc + self._stretch(free.unsqueeze(-1)), _resolved_log(ratios, self.loc)

    def residual(self, free: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        pull = self.inner @ (scores + free).unsqueeze(-1)
        return self.decode(free)[0], solve_triangular(self.outer.mT, pull, upper=True)[..., 0]


class RescaledSpace(LatentSpace):
    """A space in which every latent with such a prior is coded so.

    Args:
        summed: The discrete latents that are summed out. Their children are coded as usual.

    Attributes:
        factors: For each rescaled site, `p` and `h`. They are changed in place.
    """

    def __init__(self, model: BoundModel, names: Iterable[str], summed: Collection[str]) -> None:
        super().__init__(model, names, bumps=False)
        self.factors: dict[str, tuple[Tensor, Tensor]] = {}
        for name, site in self.sites.items():
            parents = set(site.parents)
            is_child = parents & self.sites.keys() and not parents & set(summed)
            is_plain = not site.is_improper and not site.is_masked
            if is_child and is_plain and isinstance(base_of(model.laws[name]), _FAMILIES):
                zeros = torch.zeros_like(self.example[name], dtype=torch.float64)
                self.factors[name] = zeros, zeros.clone()
        self.is_static = self.is_static and not self.factors

    def coding(self, name: str, fn: TorchDistribution) -> Any:
        if name not in self.factors:
            return super().coding(name, fn)
        prior = base_of(fn)
        kind = _RescaledVector if isinstance(prior, MultivariateNormal) else _Rescaled
        return kind(prior, *self.factors[name])

    def learn(self, joint: LogJoint, points: Tensor, scores: Tensor) -> Values:
        """Regress the data's gradient on each θ, to mend its factor. Returns the latents."""
        slopes = {(name, "scores"): own for name, own in self.split(scores).items()}

        def convert(name: str, fn: TorchDistribution, inputs: Values, result: Values) -> Tensor:
            result[name] = self.decode_site(name, inputs[name], fn)[0]
            if name in self.factors:
                found = self.coding(name, fn).residual(inputs[name], inputs[name, "scores"])
                result[name, "theta"], result[name, "residual"] = found
            return result[name]

        found = joint.through_model("learn", self.split(points) | slopes, convert)
        for name, (precision, shift) in self.factors.items():
            theta, residual = found[name, "theta"], found[name, "residual"]
            centre = theta.nanmean(0)
            slope = ((theta - centre) * residual).nanmean(0) / (theta - centre).square().nanmean(0)
            pull = shift - precision * centre + residual.nanmean(0)
            precision.copy_((precision - slope).nan_to_num(0, 0, 0).clamp(min=0))
            shift.copy_((pull + precision * centre).nan_to_num(0, 0, 0) * (precision > 0))
        return {name: found[name] for name in self.sites}
