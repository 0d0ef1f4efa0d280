"""`LatentSpace`: latent sites as one unconstrained vector."""

from collections.abc import Iterable
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from ..execution.vmap import Values
from ..seeding import seeded
from .bound import BoundModel
from .codings import coding_for


class LatentSpace:
    """Lays sites end to end, each through its `Coding`.

    Args:
        names: The sites, in order.
        soft_box: Whether uniform priors are coded almost linearly, rather than by the logistic.
        row_dims: How many leading dimensions of each site count rows, and stay outside the vector.

    Attributes:
        shapes: The shape of each encoded site.
        is_static: Whether the supports are the same in every run. If not, `LogJoint` has to do
            the coding, as it runs the model.
    """

    def __init__(
        self, model: BoundModel, names: Iterable[str], soft_box: bool = False, row_dims: int = 0
    ) -> None:
        self.sites = {name: model.structure.sites[name] for name in names}
        self.soft_box = soft_box
        self.codings = {name: coding_for(name, model.laws[name], soft_box) for name in self.sites}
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
        return self._coding(name, fn).encode(value)

    def decode_site(self, name: str, free: Tensor, fn: Any = None) -> tuple[Tensor, Tensor]:
        dtype = self.dtypes[name]
        value, terms = self._coding(name, fn).decode(
            free.to(dtype) if dtype.is_floating_point else free
        )
        rank = value.dim() - self.sites[name].event_dim
        return value.to(dtype), terms.flatten(rank).sum(-1) if terms.dim() > rank else terms

    def _coding(self, name: str, fn: TorchDistribution) -> Any:
        is_same = fn is None or not self.sites[name].bounds_from
        return self.codings[name] if is_same else coding_for(name, fn, self.soft_box)
