"""A simulator's likelihood is learned once, and then used inside a hierarchical model."""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

import pyro_urcd as urcd


def longest_wait(log_load):
    """The longest of ten customers' waits in a queue, for which no density is at hand."""
    wait = longest = torch.zeros_like(log_load)
    for _ in range(10):
        service, gap = dist.Exponential(1.0).sample((2, *log_load.shape))
        longest = longest.maximum(wait + log_load.exp() * service)
        wait = (wait + log_load.exp() * service - gap).relu()
    return longest


def simulator():
    return longest_wait(pyro.sample("log_load", dist.Uniform(-3.0, 2.0)))


pyro.set_rng_seed(0)
law = urcd.distill(
    simulator,
    given=["log_load"],
    support=dist.constraints.positive,
    num_simulations=100_000,
    steps=800,
)
print(law.report)


def model(waits):
    centre = pyro.sample("centre", dist.Normal(-0.5, 0.5))
    with pyro.plate("shops", waits.shape[1]):
        log_load = pyro.sample("log_load", dist.Normal(centre, 0.5))
        with pyro.plate("days", len(waits)):
            pyro.sample("wait", law(log_load), obs=waits)


truth = torch.tensor([-1.5, -0.7, 0.0, 0.4])
waits, guide = longest_wait(truth.expand(60, -1)), AutoNormal(model)
svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.02}), Trace_ELBO())
for _ in range(400):
    svi.step(waits)
for true, (low, high) in zip(truth, guide.quantiles([0.025, 0.975])["log_load"].T, strict=True):
    print(f"log load {true:5.2f}, inferred between {low:5.2f} and {high:5.2f}")
