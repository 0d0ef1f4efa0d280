"""Five tasks of the Simulation-Based Inference Benchmark, as Pyro models of one argument."""

import math

import pandas as pd
import pyro
import pyro.distributions as dist
import torch


def box(half_width, size):
    return dist.Uniform(-half_width, half_width).expand([size]).to_event(1)


def two_moons(x):
    """Written as a black box, without a density."""
    theta = pyro.sample("theta", box(1.0, 2))
    angle, radius = (torch.rand(()) - 0.5) * math.pi, 0.1 + 0.01 * torch.randn(())
    first = radius * angle.cos() + 0.25 - theta.sum().abs() / 2**0.5
    pyro.deterministic(
        "x", torch.stack([first, radius * angle.sin() + (theta[1] - theta[0]) / 2**0.5])
    )


def gaussian_mixture(x):
    theta = pyro.sample("theta", box(10.0, 2))
    components = dist.Normal(theta, torch.tensor([[1.0], [0.1]])).to_event(1)
    pyro.sample("x", dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), components), obs=x)


def slcp(x):
    theta = pyro.sample("theta", box(3.0, 5))
    scales, correlation = theta[2:4] ** 2, theta[4].tanh()
    variances, cross = scales**2 + 1e-6, correlation * scales.prod()
    first = variances[0].sqrt()
    last = (variances[1] - cross**2 / variances[0]).sqrt()
    factor = torch.stack([first, 0 * first, cross / first, last]).reshape(2, 2)
    with pyro.plate("points", 4):
        pyro.sample("x", dist.MultivariateNormal(theta[:2], scale_tril=factor), obs=x)


def bernoulli_glm(design):
    difference = torch.eye(9) - torch.eye(9).roll(1, 0).tril()
    smooth = difference @ difference + (torch.arange(9) / 9).sqrt().diag()
    prior = dist.MultivariateNormal(
        torch.zeros(10), precision_matrix=torch.block_diag(torch.tensor([[0.5]]), smooth.T @ smooth)
    )

    def model(x):
        pyro.sample(
            "x", dist.Bernoulli(logits=design @ pyro.sample("theta", prior)).to_event(1), obs=x
        )

    def summarized(x):
        y = dist.Bernoulli(logits=design @ pyro.sample("theta", prior)).sample()
        pyro.deterministic("x", y @ design)

    return model, summarized


def sir(x):
    theta = pyro.sample(
        "theta",
        dist.LogNormal(torch.tensor([0.4, 0.125]).log(), torch.tensor([0.5, 0.2])).to_event(1),
    )
    beta, gamma = theta.unbind()

    def slopes(s, i):
        infections = beta * s * i
        return -infections, infections - gamma * i

    s, i = torch.ones_like(beta) - 1e-6, torch.full_like(beta, 1e-6)
    shares = [i]
    for day in range(1, 154):
        a = slopes(s, i)
        b = slopes(s.add(a[0], alpha=0.5), i.add(a[1], alpha=0.5))
        c = slopes(s.add(b[0], alpha=0.5), i.add(b[1], alpha=0.5))
        d = slopes(s + c[0], i + c[1])
        s, i = (
            v.add(a[k] + d[k], alpha=1 / 6).add(b[k] + c[k], alpha=1 / 3)
            for k, v in enumerate((s, i))
        )
        shares += [i] * (day % 17 == 0)
    pyro.sample("x", dist.Binomial(1000, torch.stack(shares).clamp(0, 1)).to_event(1), obs=x)


NAMES = ["two_moons", "gaussian_mixture", "slcp", "bernoulli_glm", "sir"]


def load(folder, name, published):
    """The model, five observations and their reference draws.

    `published` gives the GLM the ten statistics that the benchmark's networks see; otherwise it
    has the raw outcomes, and so a density.
    """

    def read(file, header=0):
        return torch.tensor(
            pd.read_csv(folder / "sbibm" / name / file, header=header).to_numpy(),
            dtype=torch.float32,
        )

    observations, references = (
        read("observations.csv"),
        [read(f"reference_{k}.csv.bz2") for k in range(1, 6)],
    )
    if name == "bernoulli_glm":
        model = bernoulli_glm(read("design_matrix.csv", None))[published]
        return model, observations if published else read("observations_raw.csv"), references
    return (
        globals()[name],
        observations.reshape(5, 4, 2) if name == "slcp" else observations,
        references,
    )
