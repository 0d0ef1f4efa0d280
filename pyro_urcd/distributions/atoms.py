"""Exact masses, cdfs and quantiles of weighted atoms.

`probs` are component weights `(..., N)`; `atoms` and `weights` are `(..., N, Q)`.
"""

import math

import torch
from torch import Tensor

from ..internals import under_transform
from .tensors import PIECE, broadcast_shapes, row_numbers, search, take


def mass_by_component(atoms: Tensor, weights: Tensor, value: Tensor, event_dim: int) -> Tensor:
    """The mass `(..., N)` that each component puts on `value`."""
    cut = atoms.dim() - event_dim
    batch, event = value.shape[: value.dim() - event_dim], atoms.shape[cut:]
    shared = atoms.shape[: cut - 2].numel() == 1 == weights.shape[:-2].numel()
    if not shared or batch.numel() * atoms.numel() <= PIECE or under_transform():
        equal = atoms == value.reshape(*batch, 1, 1, *event)
        return (weights * (equal.all(-1) if event_dim else equal)).sum(-1)
    # Number the distinct points, and add each atom's weight to the values with its number.
    points = torch.cat([value.reshape(-1, *event), atoms.reshape(-1, *event)]).detach()
    ids = points.unique(dim=0 if event_dim else None, return_inverse=True)[1]
    asked, row = ids[: batch.numel()].unique(return_inverse=True)
    atom_ids, size = ids[batch.numel() :], weights.shape[-2]
    slot = torch.searchsorted(asked, atom_ids).clamp_(max=len(asked) - 1)
    owner = row_numbers(atom_ids.shape, ids.device) // weights.shape[-1]
    table = weights.new_zeros(len(asked), size).index_put(
        (slot, owner), weights.flatten() * (asked[slot] == atom_ids), accumulate=True
    )
    return table[row].reshape(*batch, size)


def cdf(probs: Tensor, atoms: Tensor, weights: Tensor, value: Tensor) -> Tensor:
    """The mass at or below `value`."""
    atoms, weights = torch.broadcast_tensors(atoms, weights)
    ordered, order = atoms.sort(-1)
    below = torch.nn.functional.pad(weights.gather(-1, order).double().cumsum(-1), (1, 0))
    dtype = torch.promote_types(atoms.dtype, value.dtype)
    count = search(ordered.to(dtype), value.to(dtype).unsqueeze(-1), right=True)
    total = (probs * take(below.to(probs.dtype), count)).sum(-1).clamp(max=1)
    return total.masked_fill(value.isnan(), math.nan)


def quantile(probs: Tensor, atoms: Tensor, weights: Tensor, q: Tensor) -> Tensor:
    """The smallest atom with mass whose cdf reaches `q`, up to rounding in the weights."""
    eps = max(torch.finfo(t.dtype).eps for t in (probs, q) if t.is_floating_point())
    level = (q.double() * (1 - 4 * eps)).clamp(min=torch.finfo(torch.float64).tiny)
    atoms, weights = torch.broadcast_tensors(atoms, weights)
    ordered, order = atoms.flatten(-2).sort(-1)
    probs, owner = probs.detach(), order // atoms.shape[-1]
    weights = weights.detach().flatten(-2).gather(-1, order).double()
    if ordered.shape[:-1].numel() == 1 and probs.numel() * atoms.shape[-1] > PIECE:
        return ordered.flatten()[_shared_rank(probs, owner.flatten(), weights.flatten(), level)]
    shape = broadcast_shapes(probs.shape[:-1], owner.shape[:-1])
    masses = probs.expand(*shape, -1).gather(-1, owner.expand(*shape, -1)) * weights
    cumulative = masses.cumsum(-1)
    return take(ordered, search(cumulative, level * cumulative[..., -1], right=False))


def _shared_rank(probs: Tensor, owner: Tensor, weights: Tensor, level: Tensor) -> Tensor:
    """The quantile's rank among sorted, shared atoms: first its block, then its place there."""
    size, width = probs.shape[-1], math.isqrt(len(owner)) + 1
    owner, weights = (
        torch.nn.functional.pad(t, (0, -len(t) % width)).reshape(-1, width)
        for t in (owner, weights)
    )
    table = weights.new_zeros(len(owner), size).scatter_add_(1, owner, weights).T
    shape = broadcast_shapes(probs.shape[:-1], level.shape)
    rows = row_numbers(probs.shape[:-1], probs.device).expand(shape).flatten()
    level, probs = level.expand(shape).reshape(-1, 1), probs.reshape(-1, size)
    rank = torch.empty_like(rows)
    for part in rows.argsort().split(max(PIECE // max(width, size), 1)):
        distinct, row = rows[part].unique_consecutive(return_inverse=True)
        own = probs[distinct].double()
        ends = torch.nn.functional.pad((own @ table).cumsum_(1), (1, 0))[row]
        target = level[part] * ends[:, -1:]
        block = (torch.searchsorted(ends, target) - 1).clamp_(min=0)
        within = own[row.unsqueeze(1), owner[block[:, 0]]].mul_(weights[block[:, 0]]).cumsum_(1)
        rest = torch.minimum(target - ends.gather(1, block), within[:, -1:])
        rank[part] = (block * width + torch.searchsorted(within, rest)).squeeze(1)
    return rank.reshape(shape)
