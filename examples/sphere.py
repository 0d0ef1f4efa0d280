"""Other spaces: inputs on a sphere through a feature map, and outcomes on a circle."""

import math

import pyro.distributions as dist
import torch
from torch import nn

import pyro_urcd as urcd


class OnSphere(nn.Module):
    """Latitude and longitude as a point in space, which has no seam at the date line."""

    def forward(self, x):
        latitude, longitude = x.unbind(-1)
        return torch.stack(
            [latitude.cos() * longitude.cos(), latitude.cos() * longitude.sin(), latitude.sin()], -1
        )


def places(n):
    return torch.stack([(2 * torch.rand(n) - 1).asin(), 2 * math.pi * torch.rand(n)], 1)


def wind(x):
    """The direction of the wind: it turns with the place, and is steadier in the north."""
    point = OnSphere()(x)
    return dist.VonMises(3 * point[:, 0] + point[:, 1], 6 + 4 * point[:, 2])


def arc(a, b):
    """The distance along the circle, between each pair of angles."""
    return math.pi - ((a - b.T).abs() % (2 * math.pi) - math.pi).abs()


torch.manual_seed(0)
x, new = places(2000), places(20)
angles = wind(x).sample((16,)).T
# The circle, too, is learned as points in space, and read back as angles.
law = urcd.fit(
    x,
    draws=torch.stack([angles.cos(), angles.sin()], -1),
    feature_map=OnSphere(),
    steps=400,
    seed=0,
)
cosines, sines = law(new).sample((300,)).unbind(-1)

reference = wind(new).sample((300,))
for name, draws in (("law", sines.atan2(cosines)), ("model", wind(new).sample((300,)))):
    distance = urcd.wasserstein(draws, reference, event_dim=0, metric=arc).mean()
    print(f"W1 on the circle, 300 draws of the {name} to 300 of the model: {distance:.3f}")
