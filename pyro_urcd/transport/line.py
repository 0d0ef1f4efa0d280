"""Exact W1 on the real line, batched and differentiable."""

import math

import numpy as np
import torch
from torch import Tensor

from ..distributions.tensors import broadcast_shapes


def sort(values: Tensor) -> Tensor:
    """Sort along the last axis; on the CPU, NumPy does it many times faster than torch."""
    if values.device.type != "cpu":
        return values.sort(-1).values
    if values.requires_grad:
        return values.gather(-1, argsort(values))
    return torch.from_numpy(np.sort(values.contiguous().numpy(), -1))


def argsort(values: Tensor) -> Tensor:
    if values.device.type != "cpu":
        return values.argsort(-1)
    return torch.from_numpy(np.argsort(values.detach().contiguous().numpy(), -1))


def w1(x: Tensor, a: Tensor | None, y: Tensor, b: Tensor | None) -> Tensor:
    """W1 between points x `(..., n)` and y `(..., m)` with weights a and b, or equal ones."""
    n, m = x.shape[-1], y.shape[-1]
    if a is None and b is None:
        x, y = sort(x), sort(y)
        if n == m:
            return (x - y).abs().mean(-1)
        # Both quantile functions are constant between multiples of 1/n and of 1/m.
        steps = np.union1d(np.arange(n + 1) * m, np.arange(m + 1) * n)
        edges = torch.as_tensor(steps, device=x.device)
        gaps = x[..., edges[:-1] // m] - y[..., edges[:-1] // n]
        return gaps.abs() @ (edges.diff().double() / (n * m)).to(gaps.dtype)
    a = x.new_full((n,), 1 / n) if a is None else a
    b = y.new_full((m,), 1 / m) if b is None else b
    batch = broadcast_shapes(*(t.shape[:-1] for t in (x, a, y, b)))
    points = torch.cat([x.expand(*batch, n), y.expand(*batch, m)], -1)
    masses = torch.cat([a.expand(*batch, n), -b.expand(*batch, m)], -1)
    order = argsort(points)
    excess = masses.gather(-1, order).cumsum(-1, dtype=torch.float64)[..., :-1]
    return (excess.abs().to(points.dtype) * points.gather(-1, order).diff()).sum(-1)


def mean_projection(size: int) -> float:
    """The mean length of a unit vector's projection on a random direction."""
    return math.exp(math.lgamma(size / 2) - math.lgamma((size + 1) / 2)) / math.sqrt(math.pi)
