"""A posterior with two modes: `AutoNormal` keeps one, and `AutoMixture` both."""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

import pyro_urcd as urcd


def model(y):
    """Only the size of z is measured, and the prior leans to its positive sign."""
    z = pyro.sample("z", dist.Normal(0.35, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(z.abs(), 0.2), obs=y)


pyro.set_rng_seed(0)
y = 2 + 0.2 * torch.randn(20)
print(f"exact: P(z > 0) = {torch.sigmoid(0.7 * y.mean()):.3f}")
for kind in (AutoNormal, urcd.AutoMixture):
    pyro.clear_param_store()
    guide = kind(model)
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), Trace_ELBO())
    for _ in range(500):
        svi.step(y)
    z = urcd.simulate(model, y, guide=guide, num_samples=20_000)["z"]
    print(f"{kind.__name__}: P(z > 0) = {(z > 0).float().mean():.3f}")
