"""How far inputs lie from a law's training set (the paper's Definition 10)."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..transport.clusters import nearest

MAX_ROWS, _MAX_NUMBERS = 20_000, 1_000_000


class Localization(NamedTuple):
    """Each input's `distance` to the nearest training input, in standardised features.

    It is `inside` if that is at most `radius`. An unseen category, or another value in a column
    that was constant, is infinitely far.
    """

    distance: Tensor
    inside: Tensor
    radius: float


class TrainingInputs(nn.Module):
    """The training set's features, or a random part of a large one.

    The radius is the distance within which 99% of them have another, as held-out rows did.
    """

    def __init__(self) -> None:
        super().__init__()
        self.rows: Tensor = nn.Buffer(torch.zeros(0, 0))
        self.radius: Tensor = nn.Buffer(torch.zeros(()))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: object) -> None:
        self.rows = self.rows.new_empty(state.get(prefix + "rows", self.rows).shape)
        super()._load_from_state_dict(state, prefix, *args)

    def remember(self, features: Tensor) -> None:
        size = max(_MAX_NUMBERS // max(features.shape[1], 1), 1000)
        self.rows = features[torch.randperm(len(features))[:size]].clone()
        if not features.shape[1]:
            return
        probes = self.rows[:1000].double()
        distances = torch.cdist(probes, self.rows.double()).fill_diagonal_(torch.inf)
        self.radius = distances.amin(1).quantile(0.99).to(features)

    def forward(self, features: Tensor, is_new: Tensor, radius: float | None) -> Localization:
        if not len(self.rows):
            raise ValueError("the law has no training set yet; fit it first")
        radius = float(self.radius) if radius is None else radius
        flat = features.reshape(is_new.numel(), self.rows.shape[1]).double()
        distance = nearest(flat, self.rows.double())[0].to(features).reshape(is_new.shape)
        distance = distance.masked_fill(is_new, torch.inf)
        return Localization(distance, distance <= radius + 1e-5, radius)
