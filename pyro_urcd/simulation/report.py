"""How close a distilled law is to its model."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..transport import wasserstein


class Report(NamedTuple):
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

    def __str__(self) -> str:
        return (
            f"{self.metric} to the model at {self.num_inputs} held-out inputs: {self.distance:.3g} "
            f"(Monte Carlo with {self.num_draws} draws: {self.floor:.3g})"
        )


def measure(law: Any, draws: Tensor, are_labels: bool) -> Report:
    """Compare a batch of laws with the model's draws `(rows, 5 * num_draws, *event)`."""
    size = draws.shape[1] // 5
    rival, reference = draws.double().movedim(1, 0).split([size, 4 * size])
    if are_labels:
        metric, values = "total variation", law.atoms[:, 0].double()

        def shares(sample: Tensor) -> Tensor:
            return torch.stack(
                [
                    (sample == v).reshape(*sample.shape[:2], -1).all(-1).double().mean(0)
                    for v in values
                ],
                -1,
            )

        distances = [(p - shares(reference)).abs().sum(-1) / 2 for p in (law.probs, shares(rival))]
    else:
        is_vector = law.event_shape.numel() > 1
        metric = "sliced W1" if is_vector else "W1"
        options: dict[str, Any] = {
            "event_dim": len(law.event_shape),
            "num_projections": 16,
            "seed": 0,
        }
        own = law.sample((4 * size,)) if is_vector or law.support.is_discrete else law
        distances = [wasserstein(p, reference, **options) for p in (own, rival)]
    return Report(float(distances[0].mean()), float(distances[1].mean()), metric, len(draws), size)
