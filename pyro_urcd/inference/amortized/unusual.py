"""Tests for data that are unlike any simulation, at fewer than 1% false alarms."""

import torch
from torch import Tensor, nn

from ...transport.clusters import nearest
from .datasets import DataLayout
from .encoders import Data

UNUSUAL = "the data are unlike any that the model simulated"
_MAX_WHITENED = 512  # statistics


class Neighbourhood(nn.Module):
    """Where some points lie. Before it has any, nothing is far from it."""

    def __init__(self) -> None:
        super().__init__()
        self.known: Tensor = nn.Buffer(torch.zeros(0, 0))
        self.radius: Tensor = nn.Buffer(torch.zeros(()))

    def remember(self, points: Tensor) -> None:
        """Half of the points are kept. The other half show how far usual ones lie from them."""
        self.known, probes = points.chunk(2)
        self.radius = 1.5 * nearest(probes, self.known)[0].quantile(0.999)

    def is_far(self, points: Tensor) -> Tensor:
        if not len(self.known):
            return points.new_zeros(len(points), dtype=torch.bool)
        return nearest(points.to(self.known), self.known)[0] > self.radius


class UsualData(nn.Module):
    """Compares a data set with simulated ones, by its standardised statistics and by its rows.

    A nearest neighbour shows most departures. Further scores show those that the prior's wide
    scales would hide: a broken correlation, an outlier, a spike, or rows out of order.
    """

    def __init__(self, layout: DataLayout) -> None:
        super().__init__()
        self.is_ordered, self.near = layout.kind != "set", Neighbourhood()
        self.needs_entries = layout.kind == "flat" and layout.is_own  # its statistics lack them
        self.precision: Tensor = nn.Buffer(torch.zeros(0, 0))
        self.centre: Tensor = nn.Buffer(torch.zeros(0))
        self.limits: Tensor = nn.Buffer(torch.zeros(0))

    @torch.no_grad()
    def remember(self, statistics: Tensor, data: Data) -> None:
        statistics, half = statistics.nan_to_num(0), len(statistics) // 2
        self.near.remember(statistics)
        count = min(_MAX_WHITENED, half // 3)
        first = self._features(statistics[:half], data.take(slice(half)), count)
        covariance = first.T.cov().reshape(first.shape[1], -1)
        ridge = (1e-8 * covariance.diag()).where(covariance.diag() > 0, 1).diag()
        self.centre, self.precision = first.mean(0), (covariance + ridge).inverse()
        scores = self._scores(statistics[half:], data.take(slice(half, None)))
        # An exponential tail is carried on from the sample's to about one in 100,000.
        level = max(0.005, 2 / len(scores))
        low, high = scores.quantile(scores.new_tensor([1 - min(20 * level, 0.5), 1 - level]), 0)
        reach = torch.tensor(level / 1e-5).log() / torch.tensor(min(20, 0.5 / level)).log()
        self.limits = (high + reach * (high - low) / 2).maximum(scores.amax(0)) + 0.05

    def _features(self, statistics: Tensor, data: Data, most: int) -> Tensor:
        features = data.rows.flatten(1).nan_to_num(0) if self.needs_entries else statistics
        count = min(most, features.shape[1])
        return features[:, torch.arange(count) * features.shape[1] // count].double()

    def _scores(self, statistics: Tensor, data: Data) -> Tensor:
        offsets = self._features(statistics, data, len(self.centre)) - self.centre
        pulls = offsets @ self.precision
        residuals = (pulls / self.precision.diag().sqrt()).unsqueeze(-1)
        rows = data.rows[..., :32].double().where(data.known[..., :32], torch.nan)
        centred = rows - rows.nanmean(1, keepdim=True)
        scores = [(pulls * offsets).sum(1, keepdim=True).log1p(), _outlier(residuals)]
        scores.append(_outlier(centred))
        if self.is_ordered and rows.shape[1] > 8:
            steps = rows.diff(dim=1)
            roughness = (steps.abs().nanmean(1) / centred.abs().nanmean(1) + 0.01).log()
            scores += [_outlier(steps.diff(dim=1)), roughness, -roughness]
        return torch.cat(scores, 1).nan_to_num(0)

    @torch.no_grad()
    def forward(self, statistics: Tensor, data: Data) -> Tensor:
        """Which data sets are unusual."""
        statistics = statistics.nan_to_num(0)
        is_far = self.near.is_far(statistics)
        if not len(self.limits):
            return is_far
        return is_far | (self._scores(statistics, data) > self.limits).any(1)


def _outlier(values: Tensor) -> Tensor:
    """How much of the sum of squares along axis 1 is in the largest three, as in Grubbs's test."""
    squares = values.square().nan_to_num(0)
    count, total = (~values.isnan()).sum(1), squares.sum(1)
    rest = total - squares.topk(min(3, squares.shape[1]), 1).values.sum(1)
    ratio = total / rest.clamp(min=1e-12 * total)
    return ((count - 4).clamp(min=0) * ratio.log()).log1p()
