"""Two kinds of uncertainty: noise that grows to the right, and a gap in the data."""

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoMultivariateNormal

import pyro_urcd as urcd


def model(x, y=None):
    bumps = (-2 * (x[:, None] - torch.linspace(-3, 3, 13)) ** 2).exp()
    weights = pyro.sample("weights", dist.Normal(0.0, 1.0).expand([13]).to_event(1))
    noise = pyro.sample("noise", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(bumps @ weights, (noise[0] + noise[1] * x).exp()), obs=y)


pyro.set_rng_seed(0)
x = torch.cat([torch.rand(80) * 2 - 3, torch.rand(80) * 2 + 1])
y = x.sin() + 0.25 * (0.4 * x).exp() * torch.randn(160)
guide = AutoMultivariateNormal(model)
svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.03, "lrd": 0.999}), Trace_ELBO())
for _ in range(2000):
    svi.step(x, y)

grid = torch.linspace(-3, 3, 300)
law = urcd.distill(
    model, grid, site="y", guide=guide, uncertainty=True, num_simulations=200_000, steps=800, seed=0
)
parts = law.uncertainty(grid)
print(law.report)

_, (top, bottom) = plt.subplots(2, figsize=(7, 5.5), sharex=True, layout="constrained")
levels = torch.tensor([[0.05], [0.95]])
top.fill_between(grid, *law(grid).icdf(levels), color="C0", alpha=0.3, lw=0, label="y, 90%")
top.fill_between(
    grid, *law.mean_law(grid).icdf(levels), color="C1", alpha=0.6, lw=0, label="its mean, 90%"
)
top.scatter(x, y, s=5, color="0.2")
top.set(ylabel="y")
top.legend()
bottom.stackplot(
    grid, parts.aleatoric, parts.epistemic, labels=["aleatoric", "epistemic"], alpha=0.6
)
bottom.set(xlabel="x", ylabel="Variance")
bottom.legend(loc="upper left")
plt.savefig("uncertainty.png", dpi=100)
