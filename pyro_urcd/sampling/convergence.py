"""Effective sizes and R-hat for many short chains.

See Vehtari et al., "Rank-normalization, folding, and localization" (2021), and Margossian et al.,
"Nested R-hat" (2024).
"""

from typing import NamedTuple

import torch
from torch import Tensor

_NUM_SUSPECTS = 16  # coordinates for each of the two quick tests


class Convergence(NamedTuple):
    """The smallest bulk or tail effective size and the largest R-hat, over all coordinates."""

    ess: float
    r_hat: float


def convergence(draws: Tensor, num_groups: int) -> Convergence:
    """Check draws `(chains, steps, D)`. Each group of consecutive chains had one start."""
    draws = _suspects(draws).permute(2, 0, 1)
    count = draws[0].numel()
    levels = (torch.arange(count).to(draws) + 0.5) / count
    order = draws.flatten(1).argsort(dim=1, stable=True)
    ranks = torch.empty_like(order, dtype=draws.dtype).scatter_(1, order, levels.expand_as(order))
    ranks = ranks.reshape(draws.shape)
    bulk, folded = torch.special.ndtri(ranks), (ranks - 0.5).abs()
    tails = torch.cat([ranks < 0.05, ranks > 0.95]).to(ranks)
    ess = effective_sizes(torch.cat([bulk, folded, tails])).min()
    return Convergence(
        float(ess), float(_nested_r_hat(torch.cat([bulk, folded]), num_groups).max())
    )


def _suspects(draws: Tensor) -> Tensor:
    """The coordinates whose chains differ most in mean or in spread. Ranking all would be slow."""
    if draws.shape[2] <= 2 * _NUM_SUSPECTS:
        return draws
    centred = (draws - draws[0, 0]).float()
    centred -= centred.mean((0, 1))
    chosen = []
    for values in (centred, centred.abs()):
        halves = torch.cat([half.mean(1) for half in values.chunk(2, 1)])
        total = values.square().mean((0, 1)) - values.mean((0, 1)).square()
        chosen.append((halves.var(0) / total).nan_to_num(torch.inf).topk(_NUM_SUSPECTS).indices)
    return draws[..., torch.cat(chosen).unique()]


def effective_sizes(series: Tensor) -> Tensor:
    """Geyer's initial monotone estimate from split chains, for series `(n, chains, steps)`."""
    length = series.shape[2] // 2
    series = torch.cat([series[..., :length], series[..., -length:]], 1)
    means = series.mean(2, keepdim=True)
    spectrum = torch.view_as_real(torch.fft.rfft(series - means, 2 * length)).square().sum(1)
    covariances = torch.fft.irfft(spectrum.sum(-1))[:, :length] / series[0].numel()
    within = covariances[:, :1] * length / (length - 1)
    correlations = 1 - (within - covariances) / (covariances[:, :1] + means.var(1))
    correlations[:, 0] = 1
    pairs = correlations[:, : length // 2 * 2].unflatten(1, (-1, 2)).sum(2)
    time = 2 * pairs.cummin(1).values.clamp(min=0).sum(1) - 1
    return (series[0].numel() / time.clamp(min=1)).nan_to_num(0)


def _nested_r_hat(series: Tensor, num_groups: int) -> Tensor:
    groups = series.reshape(len(series), num_groups, -1)
    return (1 + groups.mean(2).var(1) / groups.var(2).mean(1)).sqrt().nan_to_num(torch.inf)
