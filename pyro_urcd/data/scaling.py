"""Standardisation and the linear trend, both estimated from training data."""

import torch
from torch import Tensor, nn

from ..transport.line import sort

_SAMPLE = 200_000  # rows that are enough for any statistic here


def thin(values: Tensor, size: int = _SAMPLE) -> Tensor:
    """At most `size` rows, evenly spread."""
    return values[:: -(-len(values) // size)]


def median_and_spread(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's median, and a spread that outliers cannot inflate; zero only if constant."""
    ordered = sort(thin(values, 20_000).T.double())
    low, median, high = (ordered[:, round(q * (ordered.shape[1] - 1))] for q in (0.1, 0.5, 0.9))
    spread = (high - low) / 2.563  # a normal's standard deviation
    if (spread == 0).any():
        spread = torch.where(
            spread > 0, spread, values.double().sub(median).square().mean(0).sqrt()
        )
    return median, spread


class Standardize(nn.Module):
    """Gives each column mean 0 and variance 1, after compressing any with wild outliers."""

    centre: Tensor
    factor: Tensor
    wild: Tensor
    mean: Tensor
    gain: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        for name, value in (("centre", 0.0), ("factor", 1.0), ("mean", 0.0), ("gain", 1.0)):
            self.register_buffer(name, torch.full((size,), value, dtype=torch.float64))
        self.register_buffer("wild", torch.zeros(size, dtype=torch.bool))

    def calibrate(self, values: Tensor) -> None:
        if not values.shape[1]:
            return
        values = values if values.is_floating_point() else values.double()
        self.centre, spread = median_and_spread(values)
        self.factor = torch.where(spread > 0, 1 / spread, 0)  # a constant column is ignored
        reach = torch.maximum(values.amax(0) - self.centre, self.centre - values.amin(0))
        self.wild = reach * self.factor > 30
        deviation, self.mean = torch.std_mean(self._compress(thin(values)), 0, correction=0)
        self.gain = torch.where(deviation > 0, 1 / deviation, 1)

    def _compress(self, values: Tensor) -> Tensor:
        z = (values.to(self.centre.dtype) - self.centre) * self.factor
        return (
            torch.where(self.wild, z.asinh(), z) if not z.is_cpu or self.wild.any() else z
        )  # no GPU waits

    def forward(self, values: Tensor) -> Tensor:
        return ((self._compress(values) - self.mean) * self.gain).clamp(-1e6, 1e6)


class Trend(nn.Module):
    """A ridge regression of the outcome on the features; the network learns the remainder."""

    weight: Tensor

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(in_features, out_features))

    def forward(self, features: Tensor) -> Tensor:
        return features[..., : len(self.weight)] @ self.weight

    def calibrate(self, features: Tensor, targets: Tensor) -> Tensor:
        """Fit, and return for each row the trend of a fit without that row.

        Training on those keeps the trend's own overfit out of the learned spread.
        """
        if not len(self.weight) or len(features) < 4:
            return self(features)
        stride = -(-len(features) // _SAMPLE)
        x, y = features[::stride, : len(self.weight)].double(), targets[::stride].double()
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
        projected, squares = scores.T @ y, scores.square()
        best, weight, held_out = y.abs().mean(0), x.new_zeros(self.weight.shape), 0 * y
        for penalty in torch.logspace(1, -7, 17, dtype=torch.float64).tolist():
            shrink = 1 / (power.clamp(min=0) + penalty * len(x))
            coefficients = shrink.unsqueeze(1) * projected
            leverage = (squares @ shrink + 1 / len(x)).unsqueeze(1)
            errors = (y - scores @ coefficients) / (1 - leverage).clamp(min=1e-9)
            better = errors.abs().mean(0) < best
            best = torch.where(better, errors.abs().mean(0), best)
            weight = torch.where(better, axes @ coefficients, weight)
            held_out = torch.where(better, y - errors, held_out)
        self.weight = weight.to(self.weight.dtype).contiguous()
        trend = self(features)
        trend[::stride] = (held_out + x_mean @ weight).to(trend.dtype)
        return trend
