"""Latent sites as one unconstrained vector."""

from collections.abc import Mapping
from typing import Any

import torch
from pyro.infer.autoguide.utils import helpful_support_errors
from torch import Tensor
from torch.distributions import Transform, biject_to

from ..simulation.runner import Values


class Packing:
    """Lays sites end to end, each through the bijection onto its support.

    Args:
        sites: Messages from a trace.
        keep: How many leading dimensions of each site count rows, and stay outside the vector.
    """

    def __init__(self, sites: Mapping[str, Any], keep: int = 0) -> None:
        self.transforms: dict[str, Transform] = {}
        self.shapes, self.event_dims = {}, {}
        for name, site in sites.items():
            with helpful_support_errors(site):
                transform = self.transforms[name] = biject_to(site["fn"].support)
            self.shapes[name] = torch.Size(transform.inverse_shape(site["value"].shape))[keep:]
            self.event_dims[name] = site["fn"].event_dim
        self.sizes = [shape.numel() for shape in self.shapes.values()]
        self.size = sum(self.sizes)

    def pack(self, values: Values) -> Tensor:
        """Values with one leading dimension as `(K, size)`."""
        parts = [transform.inv(values[name]) for name, transform in self.transforms.items()]
        return torch.cat([part.reshape(len(part), -1) for part in parts], 1)

    def unpack(self, vectors: Tensor, overlap: bool = False) -> tuple[Values, Values]:
        """Each site's value and its log-Jacobian, which has the site's batch shape.

        With `overlap`, the vectors' batch shape already has a 1 for each of the sites' plates,
        as under an outer plate of particles.
        """
        values, log_jacobians = {}, {}
        for (name, shape), part in zip(
            self.shapes.items(), vectors.split(self.sizes, -1), strict=True
        ):
            transform, batch = self.transforms[name], vectors.shape[:-1]
            free_dim = (
                self.event_dims[name] - transform.codomain.event_dim + transform.domain.event_dim
            )
            if overlap:
                batch = batch[: max(len(batch) - (len(shape) - free_dim), 0)]
            free = part.reshape(batch + shape)
            values[name] = transform(free)
            log_jacobian = transform.log_abs_det_jacobian(free, values[name])
            extra = self.event_dims[name] - transform.codomain.event_dim
            log_jacobians[name] = log_jacobian.flatten(-extra).sum(-1) if extra else log_jacobian
        return values, log_jacobians
