"""`fit_generator`: a Wasserstein GAN in which both players have fixed random features."""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from ..data.arrays import as_numbers, narrow, require_finite
from ..data.scaling import median_and_spread, thin
from ..distributions import Pushforward
from ..nn.generators import RandomFeatureGenerator, fast_tanh
from ..seeding import seeded
from .loop import Schedule, train

_BATCH = 512


class Discriminator(nn.Module):
    """Features `Ψ(x) = tanh(aᵀx + b)`: steps of many widths, each through one of the points."""

    def __init__(self, points: Tensor, num_features: int) -> None:
        super().__init__()
        directions = nn.functional.normalize(torch.randn(points.shape[1], num_features), dim=0)
        self.slopes: Tensor = nn.Buffer((directions * 20 ** torch.rand(num_features)).to(points))
        through = points[torch.randint(len(points), (num_features,))]
        self.offset: Tensor = nn.Buffer(-(through * self.slopes.T).sum(1))

    def forward(self, points: Tensor) -> Tensor:
        """The features' means."""
        parts = [
            fast_tanh(torch.addmm(self.offset, p, self.slopes)).sum(0) for p in points.split(4096)
        ]
        return torch.stack(parts).sum(0) / len(points)


def fit_generator(
    samples: Any,
    *,
    num_features: int = 500,
    num_discriminator_features: int = 1000,
    steps: int = 3000,
    progress: bool | None = None,
    seed: int | None = None,
) -> Pushforward:
    """Fit the outer weights of a random-feature generator to samples.

    A ridge penalty on the discriminator's weights gives its best response in closed form, which
    leaves `J = ½ ‖E Ψ(X) - E Ψ(g(Z))‖²`. One batch of Z gives that response and another the
    generator's step, so the gradient is unbiased.

    Args:
        samples: `(n,)` or `(n, D)`, of any location and scale.
        num_features: The generator's random features.
        num_discriminator_features: The discriminator's.
        steps: The number of gradient steps.
        progress: Whether to show a bar. By default, on terminals and in notebooks.
        seed: Makes the fit repeatable, and leaves the global random state alone.
    """
    data = as_numbers("samples", samples).detach().double()
    if data.dim() not in (1, 2) or len(data) < 2 or not data.numel():
        raise ValueError(
            f"samples must have shape (n,) or (n, D) with n > 1, got {tuple(data.shape)}"
        )
    if min(num_features, num_discriminator_features) < 1:
        raise ValueError("num_features and num_discriminator_features must be positive")
    require_finite(data, "samples")
    flat = data.reshape(len(data), -1)
    centre, unit = median_and_spread(flat)
    points = thin((flat - centre) / torch.where(unit > 0, unit, 1)).to(torch.get_default_dtype())
    with seeded(seed):
        generator = RandomFeatureGenerator(data.shape[1:], num_features, 30.0).to(points.device)
        generator.centre, generator.unit = narrow(centre, 1e-4 * unit), unit.to(points)
        discriminator = Discriminator(points, num_discriminator_features)
        target, sobol = (
            discriminator(points),
            torch.quasirandom.SobolEngine(points.shape[1], True, int(torch.randint(2**31, ()))),
        )
        grid = sobol.draw(16 * _BATCH).to(points)

        def gap(size: int, shifted: bool = True) -> Tensor:
            # A randomly shifted Sobol set is as unbiased as random points, with far less noise.
            uniform = (grid[:size] + shifted * torch.rand_like(grid[0])) % 1
            return (
                discriminator(
                    generator.standardized(torch.special.ndtri(uniform.clamp(1e-6, 1 - 1e-6)))
                )
                - target
            )

        def loss(_: None) -> Tensor:
            with torch.no_grad():
                response = gap(_BATCH)
            return (response * gap(_BATCH)).sum() / 2

        schedule = Schedule(steps, learning_rate=0.03, check_every=100)
        train(
            generator,
            itertools.repeat(None),
            loss,
            lambda: gap(len(grid), False).square().sum() / 2,
            schedule,
            progress,
        )
    return Pushforward(generator.requires_grad_(False), points.shape[1], data.shape[1:])
