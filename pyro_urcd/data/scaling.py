"""Standardisation and the linear trend, both estimated from training data."""

import torch
from torch import Tensor, nn

from ..transport.line import sort
from .categories import MIN_ROWS

_SAMPLE = 200_000  # rows that are enough for any statistic here


def thin(values: Tensor, size: int = _SAMPLE) -> Tensor:
    """At most `size` rows, evenly spread."""
    return values[:: -(-len(values) // size)]


def median_and_spread(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's median, and a spread that outliers cannot inflate; zero only if constant.

    The median is the mean of the middle few values, so that it is no one row's. NaN is ignored.
    """
    ordered = sort(thin(values, 20_000).T.double())  # NaN comes last
    last = (~ordered.isnan()).sum(1, keepdim=True) - 1
    ranks = (ordered.new_tensor([0.1, 0.5, 0.9]) * last).round().long()
    low, median, high = ordered.gather(1, ranks.clamp(min=0)).nan_to_num(0).T
    near = (ranks[:, 1:2] + torch.arange(-2, 3, device=last.device)).minimum(last).clamp(min=0)
    spread = (high - low) / 2.563  # a normal's standard deviation
    offsets = ordered.gather(1, near).nan_to_num(0).T - median
    median = median + offsets.clamp(-spread, spread).mean(0)
    if (spread == 0).any():
        deviation = values.double().sub(median).square().nanmean(0).sqrt().nan_to_num(0)
        spread = torch.where(spread > 0, spread, deviation)
    return median, spread


class Standardize(nn.Module):
    """Gives each column mean 0 and variance 1, after `asinh` if it has far outliers. NaN stays."""

    centre: Tensor
    factor: Tensor
    is_heavy: Tensor
    mean: Tensor
    gain: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        for name, value in (("centre", 0.0), ("factor", 1.0), ("mean", 0.0), ("gain", 1.0)):
            self.register_buffer(name, torch.full((size,), value, dtype=torch.float64))
        self.register_buffer("is_heavy", torch.zeros(size, dtype=torch.bool))

    def calibrate(self, values: Tensor) -> None:
        if not values.shape[1]:
            return
        values = values if values.is_floating_point() else values.double()
        self.centre, spread = median_and_spread(values)
        gaps = thin(values, 20_000).isnan()
        is_scarce = gaps.any(0) & ((~gaps).sum(0) < MIN_ROWS)  # its centre would be someone's value
        self.centre, spread = self.centre * ~is_scarce, spread * ~is_scarce
        self.factor = torch.where(spread > 0, 1 / spread, 0)  # a constant column is ignored
        furthest = [
            (part - self.centre).abs().nan_to_num(0).amax(0) for part in values.split(2**14)
        ]
        self.is_heavy = torch.stack(furthest).amax(0) * self.factor > 30
        compressed = self._compress(thin(values))
        self.mean = compressed.nanmean(0).nan_to_num(0)
        deviation = (compressed - self.mean).square().nanmean(0).sqrt()
        self.gain = torch.where(deviation > 0, 1 / deviation, 1)

    def has_moved(self, values: Tensor) -> Tensor:
        """Where a column that is ignored for having been constant has another value."""
        differs = ~torch.isclose(values.double(), self.centre.double()) & ~values.isnan()
        return differs & (self.factor == 0)

    def _compress(self, values: Tensor) -> Tensor:
        z = (values.to(self.centre.dtype) - self.centre) * self.factor
        if z.is_cpu and not self.is_heavy.any():  # on a GPU, asking would mean waiting
            return z
        return torch.where(self.is_heavy, z.asinh(), z)

    def forward(self, values: Tensor) -> Tensor:
        return ((self._compress(values) - self.mean) * self.gain).clamp(-1e6, 1e6)


class Trend(nn.Module):
    """A ridge regression of the outcome on the features; the network learns the remainder."""

    weight: Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(in_features, out_features))

    def forward(self, features: Tensor) -> Tensor:
        return features[..., : len(self.weight)].nan_to_num(0) @ self.weight

    def calibrate(self, features: Tensor, targets: Tensor, groups: Tensor | None = None) -> Tensor:
        """Fit, and return for each row the trend of a fit without that row and its group.

        Training on those keeps the trend's own overfit out of the learned spread. Targets that
        are NaN are left out.
        """
        rows = thin(torch.arange(len(features), device=features.device))
        groups = rows if groups is None else groups[rows]
        is_known = ~targets[rows].isnan()
        is_whole = is_known.all(0)
        singles = list((~is_whole).nonzero())
        held_out = []
        for columns in [is_whole.nonzero()[:, 0], *singles] if len(self.weight) else ():
            used = is_known[:, columns].all(1)
            if len(columns) and used.sum() >= 4:
                x = features[rows[used], : len(self.weight)].nan_to_num(0).double()
                weight, own = _ridge(x, targets[rows[used]][:, columns].double(), groups[used])
                self.weight[:, columns] = weight.to(self.weight.dtype)
                held_out.append(((rows[used, None], columns), own))
        trend = self(features)
        for index, own in held_out:
            trend[index] = own.to(trend.dtype)
        return trend


def _ridge(x: Tensor, y: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """The weights with the least leave-one-out error, and those predictions less the intercept.

    Leaving out a group by its summed leverage is exact if its rows are copies of one another.
    """
    median, spread = median_and_spread(y)
    y = (y - median).clamp(-30 * spread, 30 * spread)
    y, x_mean = y - y.mean(0), x.mean(0)
    x = x - x_mean
    if len(x) >= x.shape[1]:
        power, axes = torch.linalg.eigh(x.T @ x)
    else:
        _, singular, rows = torch.linalg.svd(x, full_matrices=False)
        power, axes = singular**2, rows.T
    scores = x @ axes
    _, groups, sizes = groups.unique(return_inverse=True, return_counts=True)
    totals = scores.new_zeros(len(sizes), scores.shape[1]).index_add_(0, groups, scores)
    projected, products = scores.T @ y, totals[groups].mul_(scores)
    best, weight, held_out = y.abs().mean(0), x.new_zeros(x.shape[1], y.shape[1]), 0 * y
    for penalty in torch.logspace(1, -7, 17, dtype=torch.float64).tolist():
        shrink = 1 / (power.clamp(min=0) + penalty * len(x))
        coefficients = shrink.unsqueeze(1) * projected
        leverage = (products @ shrink + sizes[groups] / len(x)).unsqueeze(1)
        errors = (y - scores @ coefficients) / (1 - leverage).clamp(min=1e-9)
        better = errors.abs().mean(0) < best
        best = torch.where(better, errors.abs().mean(0), best)
        weight = torch.where(better, axes @ coefficients, weight)
        held_out = torch.where(better, y - errors, held_out)
    return weight, held_out + x_mean @ weight
