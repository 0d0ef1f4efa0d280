"""Nearest neighbours and k-means."""

import torch
from torch import Tensor

from ..distributions.tensors import PIECE


def nearest(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's distance to its nearest centre, and that centre's index."""
    origin = centres.mean(0)
    points, centres = points - origin, centres - origin
    norms = centres.square().sum(1)
    parts = points.split(max(PIECE // len(centres), 1))
    index = torch.cat(
        [torch.addmm(norms, part, centres.T, alpha=-2).min(1).indices for part in parts]
    )
    return (points - centres[index]).norm(dim=1), index


def spread_out(points: Tensor, count: int) -> Tensor:
    """Indices of k-means++ seeds: each is drawn by its squared distance to the earlier ones."""
    chosen = [torch.randint(len(points), (1,), device=points.device)]
    gaps = torch.full_like(points[:, 0], torch.inf)
    for _ in range(count - 1):
        gaps = torch.minimum(gaps, (points - points[chosen[-1]]).square().sum(1))
        chosen.append(torch.multinomial(gaps + torch.finfo(gaps.dtype).tiny, 1))
    return torch.cat(chosen)


def k_means(points: Tensor, count: int, iterations: int) -> tuple[Tensor, Tensor]:
    """Centres `(count, D)` and each point's cluster."""
    is_cheap = count * points.numel() < 2e9
    centres = points[spread_out(points, count) if is_cheap else torch.randperm(len(points))[:count]]
    for _ in range(iterations):
        index = nearest(points, centres)[1]
        sizes = index.bincount(minlength=count).unsqueeze(1)
        sums = torch.zeros_like(centres).index_add_(0, index, points)
        centres = torch.where(sizes > 0, sums / sizes.clamp(min=1), centres)
    return centres, nearest(points, centres)[1]


def k_medoids(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Indices of up to `count` distinct points that represent the rest, and each point's nearest.

    Each cluster of k-means is represented by its point closest to its centre.
    """
    centres, index = k_means(points, count, iterations=5 if count * len(points) < 10**9 else 1)
    distance = (points - centres[index]).norm(dim=1)
    order = distance.argsort()
    first = order.new_full((count,), len(points)).scatter_reduce_(
        0, index[order], torch.arange(len(points), device=points.device), "amin"
    )
    medoids = order[first[first < len(points)]]
    return medoids, nearest(points, points[medoids])[1]
