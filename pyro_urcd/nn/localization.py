"""How far inputs lie from a law's training set (the paper's Definition 10)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..data.categories import MIN_ROWS
from ..transport.clusters import k_means, nearest

MAX_ROWS = 20_000
_MAX_CENTRES, _MAX_PROBES = 256, 2000


class Localization(NamedTuple):
    """Each input's `distance` to the nearest cluster of training inputs, in standardised features.

    It is `inside` if that is at most `radius`. Another value in a column that was constant is
    infinitely far. So is a gap or an unknown category, unless that column had them in training.
    """

    distance: Tensor
    inside: Tensor
    radius: float


class InputSummary(nn.Module):
    """The means of clusters of training inputs, each of several rows: a microaggregation.

    Attributes:
        radius: The distance to them within which 99% of other training inputs lie.
        has_gaps: Which columns had missing or unknown values in several rows.
    """

    def __init__(self) -> None:
        super().__init__()
        self.centres: Tensor = nn.Buffer(torch.zeros(0, 0))
        self.radius: Tensor = nn.Buffer(torch.zeros(()))
        self.has_gaps: Tensor = nn.Buffer(torch.zeros(0, dtype=torch.bool))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: object) -> None:
        for name, own in list(self.named_buffers()):
            setattr(self, name, own.new_empty(state.get(prefix + name, own).shape))
        super()._load_from_state_dict(state, prefix, *args)

    def remember(self, features: Tensor, gaps: Tensor) -> None:
        """Summarise distinct rows, in random order."""
        self.has_gaps = gaps.sum(0) >= MIN_ROWS
        features = features.nan_to_num(0)
        num_probes = min(len(features) // 4, _MAX_PROBES)
        probes, points = features.double().tensor_split([num_probes])
        count = min(max(len(points) // (2 * MIN_ROWS), 1), _MAX_CENTRES)
        centres = points.mean(0, keepdim=True)
        if features.shape[1] and count > 1:
            centres, index = k_means(points[: 20 * count], count, iterations=2)
            centres = centres[index.bincount(minlength=count) >= MIN_ROWS]
        self.centres = centres.to(features)
        distances = nearest(probes if len(probes) >= 100 else features.double(), centres)[0]
        self.radius = distances.quantile(0.99, interpolation="higher").to(features)

    def forward(
        self, features: Tensor, gaps: Tensor, is_new: Tensor, radius: float | None
    ) -> Localization:
        if not len(self.centres):
            raise ValueError("the law has no training set yet; fit it first")
        radius = float(self.radius) if radius is None else radius
        flat = features.nan_to_num(0).reshape(is_new.numel(), self.centres.shape[1]).double()
        distance = nearest(flat, self.centres.double())[0].to(features).reshape(is_new.shape)
        distance = distance.masked_fill(is_new | (gaps & ~self.has_gaps).any(-1), torch.inf)
        return Localization(distance, distance <= radius + 1e-5, radius)
