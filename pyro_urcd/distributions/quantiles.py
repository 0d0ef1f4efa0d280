"""Quantiles by root finding."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .kernels import LOG2_E
from .tensors import broadcast_shapes, row_numbers


def bisect(cdf: Callable[[Tensor], Tensor], q: Tensor) -> Tensor:
    """The smallest float at which `cdf` reaches `q`.

    Floats are ordered like their bit patterns, so one step a bit finds it at any scale.
    """
    bits, integer = (64, torch.int64) if q.dtype == torch.float64 else (32, torch.int32)

    def decode(rank: Tensor) -> Tensor:
        return rank.abs().view(q.dtype) * rank.sign()

    high = torch.full_like(q, torch.finfo(q.dtype).max).view(integer)
    low = -high
    for _ in range(bits):
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        reached = cdf(decode(middle)) >= q
        low, high = torch.where(reached, low, middle), torch.where(reached, middle, high)
    return decode(high)


def gaussian_quantile(probs: Tensor, loc: Tensor, scale: Tensor, q: Tensor) -> Tensor:
    """Quantiles of scalar Gaussian mixtures with parameters (..., N), without gradients."""
    batch = broadcast_shapes(probs.shape[:-1], loc.shape[:-1], scale.shape[:-1])
    shape, size = broadcast_shapes(batch, q.shape), probs.shape[-1]
    q = q.expand(shape).flatten()
    tables = [
        (p.reshape(-1, size), row_numbers(p.shape[:-1], p.device).expand(shape).flatten())
        for p in (probs, loc, scale)
    ]
    result, step = torch.empty_like(q), max(2**18 // size, 1)
    for start in range(0, len(q), step):
        part = slice(start, start + step)
        weights, centres, widths = (t.index_select(0, r[part]).T.contiguous() for t, r in tables)
        # Upper quantiles are solved as lower ones of the mirror image, where the cdf is precise.
        sign = 1 - 2 * (q[part] > 0.5).to(q.dtype)
        level = torch.minimum(q[part], 1 - q[part])
        result[part] = sign * _newton(weights, centres * sign, widths, level)
    return result.reshape(shape)


def _newton(probs: Tensor, loc: Tensor, scale: Tensor, q: Tensor) -> Tensor:
    """Bracketed Newton steps on the probit of the cdf. Parameters are (N, len(q))."""
    eps = torch.finfo(q.dtype).eps
    target = torch.special.ndtri(q.clamp(min=torch.finfo(q.dtype).tiny))
    own = torch.addcmul(loc, scale, target)
    low, high, x = own.amin(0), own.amax(0), (probs * own).sum(0)
    slope = (scale * math.sqrt(2)).reciprocal_()
    heights = probs * slope
    result, rows = torch.empty_like(q), torch.arange(len(q), device=q.device)
    limit = math.sqrt(-math.log(torch.finfo(q.dtype).tiny)) - 1  # denormal numbers are slow
    for iteration in range(200):
        z = (loc - x).mul_(slope).clamp_(-limit, limit)
        probit = torch.special.ndtri(z.erfc().mul_(probs).sum(0).mul_(0.5).clamp_(max=1 - eps))
        density = z.square_().mul_(-LOG2_E).exp2_().mul_(heights).sum(0) * math.sqrt(2)
        error = probit - target
        low, high = torch.where(error < 0, x, low), torch.where(error < 0, high, x)
        newton = x - error * torch.exp(-0.5 * probit.square()) / density
        trusted = (newton >= low) & (newton <= high)
        done = error.abs() < 8 * eps
        done |= high - low <= eps * x.abs()
        if iteration > 8 and iteration % 2:  # Newton steps can cycle between far modes
            trusted &= done
        x = torch.where(trusted, newton, torch.where(done, x, (low + high) / 2))
        done |= ~error.isfinite() | (trusted & (error.abs() < 0.1 * eps**0.5))
        result[rows] = x
        left = (~done).nonzero().squeeze(1)
        if not len(left):
            break
        if len(left) < len(x) // 2:
            probs, loc, slope, heights = (t[:, left] for t in (probs, loc, slope, heights))
            x, low, high, target, rows = (t[left] for t in (x, low, high, target, rows))
    return result.masked_fill_(q == 0, -math.inf)
