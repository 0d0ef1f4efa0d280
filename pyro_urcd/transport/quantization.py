"""Compressing empirical measures to a few weighted atoms (the paper's Example 7)."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..distributions import EmpiricalMixture
from ..distributions.tensors import PIECE, row_numbers
from ..seeding import seeded
from .clusters import k_means, nearest
from .measures import is_atomic


class Quantized(NamedTuple):
    """The compressed `mixture`, and each component's W1 `cost` `(..., N)`.

    The mixtures are at most the weighted mean of the costs apart.
    """

    mixture: EmpiricalMixture
    cost: Tensor


def quantize(mixture: EmpiricalMixture, num_atoms: int, *, seed: int | None = 0) -> Quantized:
    """Replace each component by the `num_atoms` weighted atoms that are nearest to it in W1.

    For scalars they are the optimum. For vectors they are a local one, from k-medians.
    """
    if not is_atomic(mixture):
        raise TypeError("mixture must be an EmpiricalMixture of bare atoms")
    if not isinstance(num_atoms, int) or num_atoms < 1:
        raise ValueError(f"num_atoms must be a positive integer, got {num_atoms!r}")
    atoms = mixture.atoms.detach() if mixture.event_shape else mixture.atoms.detach().unsqueeze(-1)
    atoms, weights = torch.broadcast_tensors(
        atoms.double(), mixture.weights.detach().double().unsqueeze(-1)
    )
    batch, (size, dim) = atoms.shape[:-2], atoms.shape[-2:]
    points, masses, count = (
        atoms.reshape(-1, size, dim),
        weights[..., 0].reshape(-1, size),
        min(num_atoms, size),
    )
    if dim == 1:
        step = max(PIECE // (size * count), 1)
        parts = [
            _on_the_line(p[..., 0], m, count)
            for p, m in zip(points.split(step), masses.split(step), strict=True)
        ]
    else:
        with seeded(seed):
            parts = [_k_medians(p, m, count) for p, m in zip(points, masses, strict=True)]
    centres, shares, cost = (
        torch.cat(part).to(mixture.logits.dtype) for part in zip(*parts, strict=True)
    )
    centres = centres.reshape(*batch, count, *mixture.event_shape)
    compressed = EmpiricalMixture(
        mixture.logits, centres, mixture.event_dim, weights=shares.reshape(*batch, count)
    )
    return Quantized(compressed.expand(mixture.batch_shape), cost.reshape(batch))


def _on_the_line(points: Tensor, masses: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Dynamic programming over runs of sorted points, each of which moves to its median."""
    (rows, size), device = points.shape, points.device
    points, order = points.sort(1)
    masses, centred = masses.gather(1, order), points - points[:, :1]
    starts = torch.arange(rows, device=device) * (size + 1)
    # Flat prefix sums. Row r's masses span [2r, 2r + 1], so one search serves all rows.
    mass = (
        torch.nn.functional.pad(masses.cumsum(1), (1, 0))
        + 2 * torch.arange(rows, device=device)[:, None]
    ).flatten()
    moment = torch.nn.functional.pad((masses * centred).cumsum(1), (1, 0)).flatten()
    place = torch.nn.functional.pad(centred, (1, 0)).flatten()

    def median_and_cost(first: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
        middle = (
            torch.searchsorted(mass, (mass[first] + mass[last]) / 2)
            .clamp(first + 1, last)
            .maximum(first)
        )
        balance = 2 * mass[middle] - mass[first] - mass[last]
        return middle, moment[first] + moment[last] - 2 * moment[middle] + place[middle] * balance

    ends = row_numbers((rows, size + 1), device).flatten()
    best, splits = median_and_cost(starts.repeat_interleave(size + 1), ends)[1], []
    for _ in range(count - 1):
        # The best split only moves right as the end does, so each level of halving scans once.
        split, improved, stride = ends.clone(), best.clone(), 1 << size.bit_length()
        while stride := stride // 2:
            own = torch.arange(stride, size + 1, 2 * stride, device=device)
            end = (starts[:, None] + own).flatten()
            low = split[end - stride]
            high = torch.where(
                (own + stride <= size).repeat(rows),
                split[(end + stride).clamp(max=len(split) - 1)],
                end,
            )
            lengths = high.minimum(end).maximum(low) - low + 1
            owner = torch.repeat_interleave(lengths)
            candidate = (
                row_numbers(owner.shape, device) - (lengths.cumsum(0) - lengths - low)[owner]
            )
            total = best[candidate] + median_and_cost(candidate, end[owner])[1]
            improved[end] = least = total.new_zeros(len(end)).scatter_reduce_(
                0, owner, total, "amin", include_self=False
            )
            winners = candidate.masked_fill(
                total > least[owner] + 1e-13 * least[owner].abs(), len(split)
            )
            split[end] = end.scatter_reduce(0, owner, winners, "amin")
        best = improved
        splits.append(split)
    edges = [starts + size]
    for split in reversed(splits):
        edges.append(split[edges[-1]])
    bounds = torch.stack([starts, *reversed(edges)], 1)
    middle = median_and_cost(bounds[:, :-1], bounds[:, 1:])[0]
    return (
        points.gather(1, (middle - starts[:, None] - 1).clamp(min=0)),
        mass[bounds].diff(),
        best[starts + size].clamp(min=0),
    )


def _k_medians(points: Tensor, masses: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Lloyd's iteration with Weiszfeld steps. Points go to the nearest atom: the cost is W1."""
    points, masses = points[masses > 0], masses[masses > 0]
    centres = k_means(points, count, iterations=3)[0]
    for _ in range(20):
        distance, index = nearest(points, centres)
        pull = masses / (distance + 1e-6 * distance.mean() + 1e-300)
        total = pull.new_zeros(count).index_add_(0, index, pull).unsqueeze(1)
        moves = torch.zeros_like(centres).index_add_(
            0, index, (points - centres[index]) * pull.unsqueeze(1)
        )
        centres = centres + moves / total.clamp(min=1e-300)
    distance, index = nearest(points, centres)
    return (
        centres[None],
        masses.new_zeros(count).index_add_(0, index, masses)[None],
        (masses @ distance)[None],
    )
