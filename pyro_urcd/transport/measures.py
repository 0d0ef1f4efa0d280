"""Samples and distributions as batches of weighted points."""

import contextlib
import math
import warnings
from typing import Any, NamedTuple

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution

from .. import frames
from ..distributions import EmpiricalMixture
from ..distributions.tensors import as_floats


class Measure(NamedTuple):
    """Points `(..., S, D)` with weights `(..., S)` that sum to one; None means equal weights."""

    points: Tensor
    weights: Tensor | None

    @property
    def batch_shape(self) -> torch.Size:
        if self.weights is None:
            return self.points.shape[:-2]
        return torch.broadcast_tensors(self.points[..., 0], self.weights)[0].shape[:-1]

    @property
    def masses(self) -> Tensor:
        size = self.points.shape[-2]
        return self.points.new_full((size,), 1 / size) if self.weights is None else self.weights


def is_atomic(law: Any) -> bool:
    return isinstance(law, EmpiricalMixture) and law.bandwidth is None


def from_atoms(law: EmpiricalMixture) -> Measure:
    atoms = law.atoms.to(law.logits.dtype)
    points = (atoms if law.event_shape else atoms.unsqueeze(-1)).flatten(-3, -2)
    return Measure(points, (law.probs.unsqueeze(-1) * law.weights).flatten(-2))


def from_samples(name: str, samples: Any, weights: Any, event_dim: int) -> Measure:
    """Check samples `(S, ..., *event)` and their weights `(S, ...)`."""
    for column in frames.series_of(name, samples) or ():
        if not column.dtype.is_numeric() and str(column.dtype) != "Boolean":
            raise ValueError(
                f"{name} must hold numbers, but column {column.name!r} is {column.dtype}"
            )
    (points,) = as_floats(samples if isinstance(samples, Tensor) else np.array(samples, float))
    if points.dim() <= event_dim or not len(points):
        raise ValueError(f"{name} must hold at least one draw, got shape {tuple(points.shape)}")
    if not points.detach().sum().isfinite() and not points.isfinite().all():
        raise ValueError(
            f"{name} holds NaN or inf in draw {int((~points.isfinite()).nonzero()[0, 0])}"
        )
    points = (points if event_dim else points.unsqueeze(-1)).movedim(0, -2)
    if weights is None:
        return Measure(points, None)
    weights = as_floats(points, weights)[1].to(points)
    if weights.dim() == 0 or len(weights) != points.shape[-2]:
        raise ValueError(f"{name}_weights must have one entry for each draw of {name}")
    if not (weights.isfinite().all() and (weights >= 0).all() and (weights.sum(0) > 0).all()):
        raise ValueError(f"{name}_weights must be finite, non-negative and not all zero")
    return Measure(points, (weights / weights.sum(0)).movedim(0, -1))


def from_distribution(name: str, law: Distribution, size: int, sliced: bool) -> Measure:
    """Finite laws exactly; a scalar law by `size` evenly spaced quantiles; any other by draws."""
    if isinstance(law, EmpiricalMixture) and is_atomic(law):
        return from_atoms(law)
    event_dim = len(law.event_shape)
    if event_dim > 1:
        raise ValueError(f"{name} must have scalar or vector events, not {tuple(law.event_shape)}")
    if isinstance(law, dist.Empirical) and not law.batch_shape:
        return from_samples(name, law.enumerate_support(), law.log_weights.softmax(0), event_dim)
    if law.has_enumerate_support:
        values = law.enumerate_support()
        return from_samples(name, values, law.log_prob(values).exp(), event_dim)
    if law.event_shape.numel() == 1:
        with contextlib.suppress(NotImplementedError):
            return _from_quantiles(name, law, size)
    if event_dim and law.event_shape.numel() > 1 and not sliced:
        warnings.warn(
            f"{name} is represented by {size} draws, and exact W1 between samples of vectors is "
            "far above that between their laws; compare it with a floor, or pass num_projections=",
            stacklevel=4,
        )
    draw = law.rsample if law.has_rsample else law.sample
    return from_samples(name, draw((size,)), None, event_dim)


def _from_quantiles(name: str, law: Distribution, size: int) -> Measure:
    """Evenly spaced quantiles, and ever finer ones in the tails, which may hold far-off mass."""
    tail = torch.logspace(-7, math.log10(1 / size), 25, dtype=torch.float64)[:-1]
    inner = torch.linspace(0, 1, size + 1, dtype=torch.float64)
    edges = torch.cat([inner, tail, 1 - tail]).sort().values
    levels = ((edges[1:] + edges[:-1]) / 2).clamp(1e-7, 1 - 1e-7).to(torch.get_default_dtype())
    quantiles = law.icdf(levels.reshape(-1, *(1 for _ in law.batch_shape)).to(_device(law)))
    return from_samples(name, quantiles, edges.diff(), len(law.event_shape))


def _device(law: Any) -> torch.device | None:
    own = next((v.device for v in vars(law).values() if isinstance(v, Tensor)), None)
    return own or (_device(law.base_dist) if hasattr(law, "base_dist") else None)
