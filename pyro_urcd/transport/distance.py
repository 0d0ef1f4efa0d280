"""The Wasserstein-1 distance."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from .. import frames
from ..distributions.tensors import PIECE, broadcast_shapes
from ..seeding import seeded
from . import line
from .measures import Measure, from_distribution, from_samples

Metric = Callable[[Tensor, Tensor], Tensor]
MAX_PAIRS = 10**8  # the exact solver needs about 40 bytes for each pair of points


def wasserstein(
    p: Any,
    q: Any,
    *,
    event_dim: int | None = None,
    p_weights: Any = None,
    q_weights: Any = None,
    metric: Metric | None = None,
    num_projections: int | None = None,
    num_samples: int = 2000,
    seed: int | None = None,
) -> Tensor:
    """W1, the least mean Euclidean distance over which `p`'s mass must move to become `q`.

    It is exact for samples and for bare atoms, and differentiable in points and weights.
    Batch shapes broadcast.

    Args:
        p: A distribution, or samples laid out as `sample` returns them: `(S, *batch, *event)`.
        q: The same, with any number of samples. Frames' columns are matched by name.
        event_dim: 0 for scalar events, 1 for vectors. Samples `(S, k)` on both sides need it:
            they could be k-vectors, or a batch of k scalars such as the rows of a simulated site.
            A distribution supplies it. Frames and `num_projections` imply vectors.
        p_weights: Weights of `p`'s samples, `(S,)` or `(S, *batch)`; normalised here.
        q_weights: Weights of `q`'s samples.
        metric: A ground metric in place of the Euclidean one: from points `(n, D)` and `(m, D)`
            to distances `(n, m)`. Scalars come with D = 1.
        num_projections: Gives sliced W1 for vectors: the mean over this many random directions,
            scaled so that a shift by v measures ‖v‖. Exact W1 is limited to 10⁸ pairs of points.
        num_samples: How many points stand for a distribution with infinitely many values: evenly
            spaced quantiles where it has `icdf`, otherwise draws.
        seed: Seeds those draws and the directions.

    Returns:
        The distances, with the broadcast batch shape.
    """
    for name, count in (("num_projections", num_projections), ("num_samples", num_samples)):
        if count is not None and count < 1:
            raise ValueError(f"{name} must be positive, got {count}")
    names = [_coordinate_names(name, value) for name, value in (("p", p), ("q", q))]
    if names[0] and names[1]:
        if set(names[0]) != set(names[1]):
            raise ValueError(f"p has the columns {names[0]}, but q has {names[1]}")
        order = names[1] if isinstance(q, Distribution) else names[0]
        p, q = frames.select("p", p, order), frames.select("q", q, order)
    event_dim = _event_dim(p, q, event_dim, any(names) or bool(num_projections))
    with seeded(seed):
        first = as_measure("p", p, p_weights, event_dim, num_samples, bool(num_projections))
        second = as_measure("q", q, q_weights, event_dim, num_samples, bool(num_projections))
        return between(first, second, num_projections, metric)


def _coordinate_names(name: str, value: Any) -> list[str] | None:
    """A frame's columns, or those that a fitted law was trained on."""
    if isinstance(value, Distribution):
        return getattr(getattr(value, "reader", None), "columns", None)
    return frames.column_names(name, value)


def _event_dim(p: Any, q: Any, given: int | None, suggests_vectors: bool) -> int:
    known = {len(law.event_shape) for law in (p, q) if isinstance(law, Distribution)}
    known |= set() if given is None else {given}
    if not known:
        shapes = tuple(np.shape(p)), tuple(np.shape(q))
        if min(map(len, shapes)) < 2:
            return 0
        if suggests_vectors or shapes[0][-1] == shapes[1][-1] == 1:
            return 1
        raise ValueError(
            f"samples of shapes {shapes[0]} and {shapes[1]} could be vectors, or a batch of "
            "scalars. Pass event_dim=1 for one distance between vectors, or event_dim=0 for one "
            "for each column"
        )
    if known not in ({0}, {1}):
        raise ValueError(f"p, q and event_dim must agree on 0 or 1 event dimensions, got {known}")
    return known.pop()


def as_measure(
    name: str, law: Any, weights: Any, event_dim: int, size: int, sliced: bool
) -> Measure:
    if not isinstance(law, Distribution):
        return from_samples(name, law, weights, event_dim)
    if weights is not None:
        raise ValueError(f"{name}_weights applies to samples, but {name} is a distribution")
    return from_distribution(name, law, size, sliced)


def between(
    p: Measure, q: Measure, num_projections: int | None = None, metric: Metric | None = None
) -> Tensor:
    """W1 between two batches of measures."""
    size = p.points.shape[-1]
    if size != q.points.shape[-1]:
        raise ValueError(f"p has {size} coordinates but q has {q.points.shape[-1]}")
    try:
        batch = broadcast_shapes(p.batch_shape, q.batch_shape)
    except ValueError:
        raise ValueError(
            f"p has batch shape {tuple(p.batch_shape)} but q has {tuple(q.batch_shape)}"
        ) from None
    dtype = torch.promote_types(p.points.dtype, q.points.dtype)
    p, q = (
        Measure(m.points.to(dtype), None if m.weights is None else m.weights.to(dtype))
        for m in (p, q)
    )
    if metric is not None:
        if num_projections:
            raise ValueError(
                "num_projections slices the Euclidean metric, so it cannot go with metric"
            )
        return _exact(p, q, batch, metric)
    if size == 1:
        return line.w1(p.points[..., 0], p.weights, q.points[..., 0], q.weights)
    return (
        _sliced(p, q, batch, num_projections)
        if num_projections
        else _exact(p, q, batch, _euclidean)
    )


def _sliced(p: Measure, q: Measure, batch: torch.Size, count: int) -> Tensor:
    size = p.points.shape[-1]
    # Orthogonal frames vary less than independent directions.
    frames = torch.randn(
        -(-count // size), size, min(size, count), dtype=p.points.dtype, device=p.points.device
    )
    directions = torch.linalg.qr(frames).Q.mT.reshape(-1, size)[:count]
    centre = p.points.detach().mean(-2, keepdim=True) if p.batch_shape == q.batch_shape else 0
    x, y = (p.points - centre).mT, (q.points - centre).mT
    a, b = (None if m.weights is None else m.weights.unsqueeze(-2) for m in (p, q))
    step = max(PIECE // max(batch.numel() * (x.shape[-1] + y.shape[-1]), 1), 1)
    sums = [line.w1(part @ x, a, part @ y, b).sum(-1) for part in directions.split(step)]
    return torch.stack(sums).sum(0) / (count * line.mean_projection(size))


def _exact(p: Measure, q: Measure, batch: torch.Size, metric: Metric) -> Tensor:
    n, m = p.points.shape[-2], q.points.shape[-2]
    if n * m > MAX_PAIRS:
        raise ValueError(
            f"exact W1 between {n} and {m} vectors exceeds the limit of {MAX_PAIRS:.0e} pairs; "
            "pass num_projections= for sliced W1"
        )
    x, y = (t.expand(*batch, -1, -1).reshape(-1, *t.shape[-2:]) for t in (p.points, q.points))
    a, b = (t.expand(*batch, -1).reshape(-1, t.shape[-1]) for t in (p.masses, q.masses))
    costs = [_solve(*problem, metric) for problem in zip(x, a, y, b, strict=True)]
    return torch.stack(costs).to(x.dtype).reshape(batch) if costs else x.new_empty(batch)


def _euclidean(x: Tensor, y: Tensor) -> Tensor:
    return torch.cdist(x.double(), y.double(), compute_mode="donot_use_mm_for_euclid_dist")


def _solve(x: Tensor, a: Tensor, y: Tensor, b: Tensor, metric: Metric) -> Tensor:
    import ot  # over a second to import

    cost = torch.as_tensor(metric(x, y)).double()
    if cost.shape != (len(x), len(y)) or not (cost.isfinite() & (cost >= 0)).all():
        raise ValueError(
            f"metric must give finite, non-negative distances of shape {len(x), len(y)}"
        )
    unit = cost.detach().max().clamp(min=1e-300)  # the solver's tolerances are absolute
    a, b = (t.double() / t.double().sum() for t in (a, b))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        value, log = ot.emd2(a, b, cost / unit, numItermax=2**31 - 1, log=True)
    if log["result_code"] != 1:
        raise RuntimeError(f"the transport solver stopped early: {log['warning']}")
    return value * unit
