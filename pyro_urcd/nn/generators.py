"""Generator networks, and weights over them (the paper's Corollary 16)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ..data.scaling import median_and_spread, thin
from ..distributions import Pushforward, SoftmaxMixture
from ..transport.clusters import k_means
from .families import Family


def fast_tanh(values: Tensor) -> Tensor:
    """Torch's sigmoid is several times as fast as its tanh."""
    return 2 * (2 * values).sigmoid() - 1


class RandomFeatureGenerator(nn.Module):
    """`z ↦ centre + unit · Θ [tanh(W z + b), z, 1]`, in which only Θ is trained.

    It starts as `centre + unit · z`.
    """

    def __init__(self, event_shape: Sequence[int], num_features: int, sharpness: float) -> None:
        super().__init__()
        self.event_shape, size = torch.Size(event_shape), torch.Size(event_shape).numel()
        directions = nn.functional.normalize(torch.randn(size, num_features), dim=0)
        slopes = sharpness ** torch.rand(num_features)
        self.inner: Tensor = nn.Buffer(directions * slopes)
        self.offset: Tensor = nn.Buffer(torch.randn(num_features) * slopes)
        self.centre: Tensor = nn.Buffer(torch.zeros(size))
        self.unit: Tensor = nn.Buffer(torch.ones(size))
        outer = torch.cat([torch.zeros(num_features, size), torch.eye(size), torch.zeros(1, size)])
        self.outer = nn.Parameter(outer)

    def standardized(self, z: Tensor) -> Tensor:
        features = fast_tanh(torch.addmm(self.offset, z, self.inner)) / len(self.offset) ** 0.5
        return torch.cat([features, z, torch.ones_like(z[:, :1])], 1) @ self.outer

    def forward(self, z: Tensor) -> Tensor:
        return (self.centre + self.unit * self.standardized(z)).reshape(-1, *self.event_shape)


class Generators(Family):
    """Weights over generators that are trained along with them, by `objectives.energy`.

    The generators do not depend on the input. For ones that are trained already, use
    `FixedComponents(Pushforward.stack(laws))`.

    Args:
        num_components: The number of generators.
        event_shape: `()` for scalar outcomes, `(D,)` for vectors.
    """

    has_likelihood = can_pool = False

    def __init__(self, num_components: int = 8, event_shape: Sequence[int] = ()) -> None:
        super().__init__()
        self.num_outputs, self.event_shape = num_components, torch.Size(event_shape)
        self.generators = nn.ModuleList(
            RandomFeatureGenerator(event_shape, 64, 5.0) for _ in range(num_components)
        )

    def calibrate(self, draws: Tensor, shift: Tensor) -> None:
        points = thin(draws.reshape(-1, self.event_shape.numel()), 5000)
        centre, unit = median_and_spread(points)
        unit = torch.where(unit > 0, unit, 1)
        starts = k_means(((points - centre) / unit).clamp(-10, 10), self.num_outputs, iterations=5)[
            0
        ]
        for generator, start in zip(self.generators, starts, strict=True):
            generator.centre = (centre + unit * start).to(shift)
            generator.unit = (unit / self.num_outputs**0.5).to(shift)

    def mixture(self, logits: Tensor, *parameters: Tensor) -> Distribution:
        components = Pushforward(self.generators, self.event_shape.numel(), self.event_shape)
        return SoftmaxMixture(logits, components, validate_args=False)
