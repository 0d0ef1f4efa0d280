"""`LatentSpace`: latent sites as one unconstrained vector."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from .. import internals
from ..distributions.kernels import LOG_SQRT_2PI
from ..execution.vmap import Values
from ..seeding import seeded
from .bound import BoundModel
from .call import are_equal
from .codings import Bijection, coding_for
from .handler import base_of
from .structure import Site


class LatentSpace:
    """Lays sites end to end, each through its `Coding`.

    Args:
        names: The sites, in order.
        soft_box: Whether uniform priors are coded almost linearly, rather than by the logistic.
        bumps: Whether a few integers are coded as far-apart Gaussians, which suit a mixture,
            rather than as adjacent cells, which suit a chain.
        row_dims: How many leading dimensions of each site count rows, and stay outside the vector.

    Attributes:
        shapes: The shape of each encoded site.
        unused: For masked latents, the entries that have no prior and reach nothing, as those of
            `obs_mask` where data exist. They get a standard normal density in place of a Jacobian.
        is_static: Whether the supports are the same in every run. If not, `LogJoint` has to do
            the coding, as it runs the model.
    """

    def __init__(
        self,
        model: BoundModel,
        names: Iterable[str],
        soft_box: bool = False,
        bumps: bool = True,
        row_dims: int = 0,
    ) -> None:
        self.sites = {name: model.structure.sites[name] for name in names}
        self.soft_box, self.bumps = soft_box, bumps
        self.codings = {n: coding_for(n, model.laws[n], soft_box, bumps) for n in self.sites}
        self.unused = {} if row_dims else _unused_entries(model, self.sites)
        self.dtypes = {name: model.example[name].dtype for name in self.sites}
        with seeded(0):
            self.example = {n: c.encode(model.example[n]) for n, c in self.codings.items()}
        self.shapes = {name: free.shape[row_dims:] for name, free in self.example.items()}
        self.sizes = [shape.numel() for shape in self.shapes.values()]
        self.size = sum(self.sizes)
        self.is_static = not any(site.bounds_from for site in self.sites.values())

    def join(self, parts: Values) -> Tensor:
        """Encoded sites with one leading dimension as vectors `(K, size)`."""
        return torch.cat([parts[name].reshape(len(parts[name]), -1) for name in self.sites], 1)

    def split(self, vectors: Tensor, overlap: bool = False) -> Values:
        """Vectors `(*batch, size)` as encoded sites.

        With `overlap`, the batch shape already has a 1 for each of the sites' plates, as under
        an outer plate of particles.
        """
        parts, batch = {}, vectors.shape[:-1]
        for name, part in zip(self.sites, vectors.split(self.sizes, -1), strict=True):
            rank = max(len(batch) - overlap * len(self.sites[name].batch_shape), 0)
            parts[name] = part.reshape(batch[:rank] + self.shapes[name])
        return parts

    def encode(self, values: Values) -> Tensor:
        return self.join({name: own.encode(values[name]) for name, own in self.codings.items()})

    def decode(self, vectors: Tensor, overlap: bool = False) -> tuple[Values, Values]:
        """Each site's value, and its log-Jacobian in the site's batch shape."""
        values, log_jacobians = {}, {}
        for name, free in self.split(vectors, overlap).items():
            values[name], log_jacobians[name] = self.decode_site(name, free)
        return values, log_jacobians

    def encode_site(self, name: str, value: Tensor, fn: TorchDistribution) -> Tensor:
        """One site's value, for the distribution `fn` that it has in this run."""
        return self.coding(name, fn).encode(value)

    def decode_site(self, name: str, free: Tensor, fn: Any = None) -> tuple[Tensor, Tensor]:
        dtype = self.dtypes[name]
        value, terms = self.coding(name, fn).decode(
            free.to(dtype) if dtype.is_floating_point else free
        )
        rank = value.dim() - self.sites[name].event_dim
        log_jacobian = _per_entry(terms, rank)
        if name in self.unused:
            hidden = self.unused[name].expand(*value.shape[:rank], *[-1] * (value.dim() - rank))
            whole = _per_entry(~hidden, rank) == 0
            hidden = hidden.reshape(hidden.shape[: free.dim()])
            normal = _per_entry(torch.where(hidden, -0.5 * free**2 - LOG_SQRT_2PI, 0), rank)
            log_jacobian = torch.where(whole, 0, log_jacobian) + normal
        return value.to(dtype), log_jacobian

    def coding(self, name: str, fn: TorchDistribution) -> Any:
        is_same = fn is None or not self.sites[name].bounds_from
        return self.codings[name] if is_same else coding_for(name, fn, self.soft_box, self.bumps)

    @property
    def is_proper(self) -> bool:
        """Whether no latent has a flat prior, be it only in its masked entries."""
        return not any(
            site.is_improper or (site.is_masked and name not in self.unused)
            for name, site in self.sites.items()
        )

    def rounded_off(self, vectors: Tensor) -> list[str]:
        """The sites of which over one draw in a thousand is too near a bound for its precision."""
        found = []
        for name, free in self.split(vectors).items():
            coding, site = self.codings[name], self.sites[name]
            if isinstance(coding, Bijection) and site.support != "real" and not site.bounds_from:
                is_same = (coding.encode(coding.decode(free)[0]) - free).abs() < 0.05
                found += [name] * bool(is_same.double().mean(0).min() < 0.999)
        return found

    def in_float64(self) -> Self:
        other = copy.copy(self)
        other.dtypes = {
            name: torch.float64 if dtype.is_floating_point else dtype
            for name, dtype in self.dtypes.items()
        }
        return other


def _per_entry(terms: Tensor, rank: int) -> Tensor:
    return terms.flatten(rank).sum(-1) if terms.dim() > rank else terms


def hidden_entries(mask: Tensor | bool | None, fn: TorchDistribution) -> Tensor:
    """Where a tensor masks a site, in as many dimensions as its value has."""
    counted = torch.tensor(True)
    for own, law in ((mask, fn), (internals.own_mask(fn), base_of(fn))):
        if isinstance(own, Tensor):
            counted = counted & own[(..., *[None] * law.event_dim)]
    return ~counted & torch.ones(fn.batch_shape + (1,) * fn.event_dim, dtype=torch.bool).to(counted)


def _unused_entries(model: BoundModel, sites: Mapping[str, Site]) -> Values:
    """Redraw each site's masked entries, and see whether any term of the density notices."""
    masked = [name for name, site in sites.items() if site.is_masked and not site.is_improper]
    if not masked:
        return {}
    latents = model.latents
    found = {}
    with model.running(), seeded(0):
        first = model.run(latents, scored=None)
        for name in masked:
            hidden = hidden_entries(first.terms[name].mask, first.laws[name])
            is_partial = hidden.shape[len(sites[name].batch_shape) :].numel() > 1
            if not hidden.any() or (is_partial and sites[name].support != "real"):
                continue
            # Twice, since the example may have had the same seed.
            moved = (
                torch.where(hidden, first.laws[name].sample(), latents[name]) for _ in range(2)
            )
            runs = [model.run(latents | {name: value}, scored=None).terms for value in moved]
            pairs = ((terms[key], own) for terms in runs for key, own in first.terms.items())
            if all(are_equal(new.weighted(), old.weighted()) for new, old in pairs):
                found[name] = hidden
    return found
