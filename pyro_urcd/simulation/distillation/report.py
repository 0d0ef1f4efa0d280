"""How close a distilled law is to its model."""

import statistics
from typing import Any, NamedTuple

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from ...transport import wasserstein

_FAR = 3  # times the floor


class DistillationReport(NamedTuple):
    """Mean distances to fresh draws of the model, at inputs that the law was not trained on.

    Attributes:
        distance: The law's distance to `4 * num_draws` of them.
        floor: The distance to those of `num_draws` more, which is Monte Carlo's own error.
        metric: "W1", "sliced W1" for vectors, or "total variation" for labels.
    """

    distance: float
    floor: float
    metric: str
    num_inputs: int
    num_draws: int

    @property
    def is_close(self) -> bool:
        """Whether the distance is at most three times the floor."""
        return self.distance <= _FAR * self.floor

    def __str__(self) -> str:
        return (
            f"{self.metric} to the model at {self.num_inputs} held-out inputs: {self.distance:.3g} "
            f"(Monte Carlo with {self.num_draws} draws: {self.floor:.3g})"
            + ". The law is far above that floor"
            * (not self.is_close)
        )


def measure(law: TorchDistribution, draws: Tensor, are_labels: bool) -> DistillationReport:
    """Compare a batch of laws with the model's draws `(rows, 5 * num_draws, *event)`."""
    size, event_dim = draws.shape[1] // 5, len(law.event_shape)
    is_vector = law.event_shape.numel() > 1
    draws = draws.double().movedim(1, 0)

    def shares(sample: Tensor) -> Tensor:
        hits = [(sample == atom).reshape(*sample.shape[:2], -1).all(-1) for atom in law.atoms[:, 0]]
        return torch.stack(hits, -1).double().mean(0)

    def distance(first: Any, sample: Tensor) -> float:
        if are_labels:
            probs = shares(first) if isinstance(first, Tensor) else first.probs
            return float((probs - shares(sample)).abs().sum(-1).mean() / 2)
        return float(
            wasserstein(first, sample, event_dim=event_dim, num_projections=16, seed=0).mean()
        )

    is_sampled = not are_labels and (is_vector or law.support.is_discrete)
    own = distance(law.sample((4 * size,)) if is_sampled else law, draws[size:])
    # Each fifth stands against the rest in turn, which steadies the floor.
    folds = [draws.roll(fold * size, 0) for fold in range(2 if is_vector else 5)]
    floor = statistics.fmean(distance(fold[:size], fold[size:]) for fold in folds)
    metric = "total variation" if are_labels else "sliced W1" if is_vector else "W1"
    return DistillationReport(own, floor, metric, draws.shape[1], size)
