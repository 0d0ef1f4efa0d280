"""`LatentSpace`: latent sites as one unconstrained vector."""

import copy
import functools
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
from .codings import coding_for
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
            normal = _per_entry(-0.5 * free**2 - LOG_SQRT_2PI, rank)
            log_jacobian = torch.where(self.unused[name], normal, log_jacobian)
        return value.to(dtype), log_jacobian

    def coding(self, name: str, fn: TorchDistribution) -> Any:
        is_same = fn is None or not self.sites[name].bounds_from
        return self.codings[name] if is_same else coding_for(name, fn, self.soft_box, self.bumps)

    def in_float64(self) -> Self:
        other = copy.copy(self)
        other.dtypes = {
            name: torch.float64 if dtype.is_floating_point else dtype
            for name, dtype in self.dtypes.items()
        }
        return other


def _per_entry(terms: Tensor, rank: int) -> Tensor:
    return terms.flatten(rank).sum(-1) if terms.dim() > rank else terms


def _unused_entries(model: BoundModel, sites: Mapping[str, Site]) -> Values:
    """Redraw each site's masked entries, and see whether any term of the density notices."""
    masked = [name for name, site in sites.items() if site.is_masked and not site.is_improper]
    if not masked:
        return {}
    latents = {name: model.example[name] for name in model.structure.names("latent")}
    found = {}
    with model.running(), seeded(0):
        first = model.run(latents, scored=None)
        for name in masked:
            masks = first.terms[name].mask, internals.own_mask(first.laws[name])
            if not (tensors := [mask for mask in masks if isinstance(mask, Tensor)]):
                continue
            hidden = ~functools.reduce(torch.logical_and, tensors).expand(sites[name].batch_shape)
            rows = hidden[(..., *[None] * sites[name].event_dim)]
            moved = torch.where(rows, first.laws[name].sample(), latents[name])
            terms = model.run(latents | {name: moved}, scored=None).terms
            if all(
                are_equal(terms[k].weighted(), own.weighted()) for k, own in first.terms.items()
            ):
                found[name] = hidden
    return found
