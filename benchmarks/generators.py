"""`fit_generator` on the appendix's three targets, and its loss landscapes. Saves two pictures."""

import math

import matplotlib.pyplot as plt
import pyro.distributions as dist
import torch
from timing import row, seconds, table

import pyro_urcd as urcd
from pyro_urcd.nn.generators import RandomFeatureGenerator
from pyro_urcd.training.adversarial import Discriminator


def polar(radii, turns):
    return torch.view_as_real(torch.polar(radii, 2 * math.pi * turns))


TARGETS = {
    "ring of 8": polar(torch.full((8,), 2**0.5), torch.arange(8) / 8),
    "grid of 9": torch.cartesian_prod(*[torch.tensor([-1.0, 0, 1])] * 2),
    "spiral of 20": polar(torch.arange(20) / 20, torch.arange(20) / 20),
}


def targets():
    table("Target", "Modes found", "W1", "Floor", "Ratio (2)", "Seconds (60)")
    figure, grid = plt.subplots(
        2, 3, figsize=(9, 6), sharex="col", sharey="col", layout="constrained"
    )
    for (name, means), axes in zip(TARGETS.items(), grid.T, strict=True):
        truth = urcd.GaussianMixture(torch.zeros(len(means)), means, 0.1, 1)
        law, time = seconds(lambda truth=truth: urcd.fit_generator(truth.sample((20_000,)), seed=0))
        # A mode is found if the mass within two deviations of it is at least half of the true mass.
        own, true = ((torch.cdist(d.sample((20_000,)), means) < 0.2).sum(0) for d in (law, truth))
        distance, floor = (
            sum(
                urcd.wasserstein(d.sample((2000,)), truth.sample((2000,)), event_dim=1).item()
                for _ in range(5)
            )
            / 5
            for d in (law, truth)
        )
        row(
            name,
            f"{int((own > true / 2).sum())} of {len(means)}",
            distance,
            floor,
            distance / floor,
            time,
        )
        for own_axes, source, title in zip(axes, (truth, law), (name, "generated"), strict=True):
            own_axes.scatter(*source.sample((3000,)).T, s=1, alpha=0.5)
            own_axes.set(title=title, aspect="equal")
    figure.savefig("generators.png", dpi=80)


@torch.no_grad()
def landscapes():
    """J over a plane of outer weights, for two Gaussians and eight discriminator features."""
    truth = dist.Normal(torch.tensor([[0.0, -2], [0, 2]]), 0.5).sample((2000,)).flatten(0, 1)
    discriminator, z, axis = (
        Discriminator(truth, 8),
        torch.randn(1000, 2),
        torch.linspace(-10, 10, 41),
    )
    target = discriminator(truth)
    figure, panels = plt.subplots(1, 5, figsize=(13, 2.9), sharey=True, layout="constrained")
    for size, axes in zip((2, 3, 5, 10, 100), panels, strict=True):
        generator, directions = RandomFeatureGenerator((2,), size, 3.0), torch.randn(size, 2, 2)
        generator.outer.zero_()
        losses = []
        for point in torch.cartesian_prod(axis, axis):
            generator.outer[:size] = directions @ point
            losses.append((discriminator(generator(z)) - target).square().sum() / 2)
        figure.colorbar(
            axes.contourf(axis, axis, torch.stack(losses).reshape(41, 41).T, 20), format="%.1f"
        )
        axes.set(title=f"J with {size} features")
    figure.savefig("landscapes.png", dpi=80)


if __name__ == "__main__":
    torch.manual_seed(0)
    targets()
    landscapes()
