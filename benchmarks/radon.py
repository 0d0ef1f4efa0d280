"""A radon-like hierarchical regression with 85 counties, and synthetic data for it."""

import pyro
import pyro.distributions as dist
import torch

COUNTIES = 85


def model(county, floor, y=None):
    mu, slope = (pyro.sample(name, dist.Normal(0.0, 5.0)) for name in ("mu", "slope"))
    tau, sigma = (pyro.sample(name, dist.HalfNormal(1.0)) for name in ("tau", "sigma"))
    with pyro.plate("counties", COUNTIES):
        alpha = pyro.sample("alpha", dist.Normal(mu, tau))
    with pyro.plate("homes", len(county)):
        pyro.sample("y", dist.Normal(alpha[county] + slope * floor, sigma), obs=y)


def data(size):
    """The model's arguments for `size` homes. The last rows hold one home of each county."""
    uneven = torch.multinomial(torch.randn(COUNTIES).exp(), size - COUNTIES, True)
    county = torch.cat([uneven, torch.arange(COUNTIES)])
    floor = (torch.rand(size) < 0.17).float()
    y = 1.5 + 0.35 * torch.randn(COUNTIES)[county] - 0.7 * floor + 0.75 * torch.randn(size)
    return county, floor, y
