"""From a model to its posterior to a distilled law, on Engel's 1857 data on food and income."""

import time

import matplotlib.pyplot as plt
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import Predictive
from statsmodels.datasets import engel

import pyro_urcd as urcd


def model(income, food=None):
    """Smooth curves, each a line plus bumps, give the location and the spread of log spending."""
    lines = pyro.sample("lines", dist.Normal(0.0, 1.0).expand([2, 2]).to_event(2))
    roughness = pyro.sample("roughness", dist.HalfNormal(0.2).expand([2]).to_event(1))
    heights = pyro.sample("heights", dist.Normal(0.0, roughness).expand([10, 2]).to_event(2))
    size = (income[:, None] / 1000).log()
    bumps = torch.exp(-(((size - torch.linspace(-1, 1.6, 10)) / 0.3) ** 2))
    shift, log_spread = (lines[0] + lines[1] * size + bumps @ heights).T
    with pyro.plate("households", len(income)):
        law = dist.LogNormal(6.4 + shift, 0.15 * log_spread.exp())
        pyro.sample("food", law, obs=food)


def timed(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


pyro.set_rng_seed(0)
data = torch.tensor(engel.load_pandas().data[["income", "foodexp"]].to_numpy(), dtype=torch.float32)
held_out, train = data[torch.randperm(len(data))].split([60, len(data) - 60])

post, seconds = timed(lambda: urcd.posterior(model, *train.T, seed=0))
print(f"Inferred in {seconds:.1f} s. {post}")

law, seconds = timed(
    lambda: urcd.distill(model, data[:, 0], site="food", posterior_samples=post, seed=0)
)
print(f"Distilled in {seconds:.0f} s. {law.report}")

levels = torch.tensor([0.05, 0.25, 0.5, 0.75, 0.95])
low, high = law(held_out[:, 0]).icdf(levels[[0, -1], None])
covered = ((low <= held_out[:, 1]) & (held_out[:, 1] <= high)).float().mean()
print(f"90% intervals cover {covered:.0%} of {len(held_out)} held-out households")

grid = torch.linspace(train[:, 0].min(), train[:, 0].max(), 1000)
draws = {name: value[::4] for name, value in post.samples.items()}
predictive = Predictive(model, draws, return_sites=["food"])
slow, slow_seconds = timed(lambda: predictive(grid)["food"].quantile(levels, 0))
bands, seconds = timed(lambda: law(grid).icdf(levels[:, None]))
print(f"Quantiles at 1000 incomes: {slow_seconds / seconds:.0f} times faster than Predictive")

_, axes = plt.subplots(figsize=(7, 4.5), layout="constrained")
axes.fill_between(grid, bands[0], bands[4], color="C0", alpha=0.2, lw=0, label="law, 90%")
axes.fill_between(grid, bands[1], bands[3], color="C0", alpha=0.4, lw=0, label="law, 50%")
axes.plot(grid, bands[2], color="C0", label="law, median")
axes.plot(grid[::25], slow[[0, 4], ::25].T, "k_", label=["Predictive, 90%", "_"])
axes.scatter(*train.T, s=6, color="0.3", label="training")
axes.scatter(*held_out.T, s=10, color="C1", label="held out")
axes.set(xlabel="Household income (francs)", ylabel="Spending on food (francs)")
axes.legend()
plt.savefig("demo.png", dpi=130)
print("Saved demo.png")
