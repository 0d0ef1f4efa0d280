"""Posteriors with known answers, from easy to too hard. Each gives a model and exact draws.

The draws are those of the sites that are checked. A case may also give the log evidence.
"""

import functools
import math
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints

SIZE = 200_000


class Case(NamedTuple):
    model: object
    draws: dict
    log_evidence: float | None = None


def vector(name, size, scale=1.0):
    return pyro.sample(name, dist.Normal(0.0, scale).expand([size]).to_event(1))


def by_density(log_density, draws):
    """A flat prior and a factor, so that the model's structure gives no hint."""

    def model():
        z = pyro.sample("z", dist.ImproperUniform(constraints.real, (), draws.shape[1:]))
        pyro.factor("density", log_density(z))

    return Case(model, {"z": draws})


def on_grid(log_density, *axes):
    """Draws and the log of the integral, by quadrature."""
    grid = torch.cartesian_prod(*axes).double().reshape(-1, len(axes))
    values = torch.cat([log_density(*part.T) for part in grid.split(20_000)])
    cell = torch.tensor([float(axis[1] - axis[0]) for axis in axes])
    draws = grid[torch.multinomial(values.softmax(0), SIZE, True)]
    draws += (torch.rand(draws.shape) - 0.5) * cell
    return draws, float(values.logsumexp(0) + cell.log().sum())


def two_modes(size, second_scale=1.0, first=0.0):
    """Weights 0.2 and 0.8, at `first` and 40 deviations further, in a random direction."""
    direction = torch.nn.functional.normalize(torch.randn(size), dim=0)
    scales = torch.tensor([[1.0], [second_scale]])
    parts = dist.Normal(
        torch.stack([first * direction, (first + 40) * direction]), scales
    ).to_event(1)
    law = dist.MixtureSameFamily(dist.Categorical(torch.tensor([0.2, 0.8])), parts)
    return by_density(law.log_prob, law.sample((SIZE,)))


def regression(size):
    """Normal-inverse-gamma, with correlated inputs."""
    count = size - 1
    x = torch.randn(100, count) + torch.randn(100, 1)
    y = x @ torch.randn(count) + torch.randn(100)

    def model():
        variance = pyro.sample("variance", dist.InverseGamma(3.0, 2.0))
        w = vector("w", count, variance.sqrt())
        pyro.sample("y", dist.Normal(x @ w, variance.sqrt()).to_event(1), obs=y)

    wide, outcome = x.double(), y.double()
    covariance = torch.linalg.inv(torch.eye(count) + wide.T @ wide)
    mean = covariance @ wide.T @ outcome
    rate = 2 + (outcome @ outcome - outcome @ wide @ mean) / 2
    variance = dist.InverseGamma(torch.tensor(53.0).double(), rate).sample((SIZE,))
    noise = dist.MultivariateNormal(0 * mean, covariance).sample((SIZE,))
    factor = torch.linalg.cholesky(2 / 3 * (torch.eye(100) + wide @ wide.T))
    evidence = dist.MultivariateStudentT(torch.tensor(6.0).double(), 0 * outcome, factor)
    draws = {"variance": variance, "w": mean + variance.sqrt()[:, None] * noise}
    return Case(model, draws, float(evidence.log_prob(outcome)))


def counts(size):
    """Gamma-Poisson with few events, so that every coordinate is skewed."""
    y = torch.poisson(torch.full((size,), 2.0))

    def model():
        with pyro.plate("units", size):
            pyro.sample("y", dist.Poisson(pyro.sample("rate", dist.Gamma(1.0, 0.5))), obs=y)

    evidence = float(dist.GammaPoisson(1.0, 0.5).log_prob(y).sum())
    return Case(model, {"rate": dist.Gamma(1 + y, 1.5).sample((SIZE,))}, evidence)


def shares(size):
    y = dist.Multinomial(4 * size, torch.rand(size)).sample()

    def model():
        p = pyro.sample("p", dist.Dirichlet(torch.ones(size)))
        pyro.sample("y", dist.Multinomial(4 * size, p), obs=y)

    evidence = float(dist.DirichletMultinomial(torch.ones(size), 4 * size).log_prob(y))
    return Case(model, {"p": dist.Dirichlet(1 + y).sample((SIZE,))}, evidence)


def banana():
    """That of Pyro's NeuTra example."""
    law = dist.MultivariateNormal(torch.zeros(2), torch.tensor([[1.0, 0.9], [0.9, 1.0]]))
    a, b, u = 1.15, 1.0, law.sample((SIZE,))

    def log_density(z):
        return law.log_prob(torch.stack([z[0] / a, a * (z[1] - b * ((z[0] / a) ** 2 + a**2))]))

    return by_density(
        log_density, torch.stack([a * u[:, 0], u[:, 1] / a + b * (u[:, 0] ** 2 + a**2)], 1)
    )


def funnel(size):
    v = 3 * torch.randn(SIZE, 1)

    def log_density(z):
        return -(z[0] ** 2) / 18 + dist.Normal(0.0, (z[0] / 2).exp()).log_prob(z[1:]).sum()

    return by_density(log_density, torch.cat([v, (v / 2).exp() * torch.randn(SIZE, size - 1)], 1))


def ring(size):
    radii = on_grid(lambda r: (size - 1) * r.log() - 200 * (r - 2) ** 2, torch.linspace(1, 3, 2000))
    directions = torch.nn.functional.normalize(torch.randn(SIZE, size), dim=1)
    return by_density(lambda z: -200 * (z.norm() - 2) ** 2, radii[0] * directions)


def heavy_tails(size):
    law = dist.StudentT(3.0).expand([size]).to_event(1)
    return by_density(law.log_prob, law.sample((SIZE,)))


def spike_and_slab():
    law = dist.MixtureSameFamily(
        dist.Categorical(torch.ones(2)),
        dist.Normal(torch.zeros(2, 4), torch.tensor([[0.05], [1.0]])).to_event(1),
    )
    return by_density(law.log_prob, law.sample((SIZE,)))


def signs(size):
    """2 ** size modes."""
    one = on_grid(lambda z: -(z**2) / 2 - 50 * (z**2 - 1) ** 2, torch.linspace(-2, 2, 4000))

    def model():
        pyro.sample("y", dist.Normal(vector("z", size) ** 2, 0.1).to_event(1), obs=torch.ones(size))

    return Case(model, {"z": one[0][torch.randint(SIZE, (SIZE, size)), 0]})


def frequency():
    """One tall and narrow mode among hundreds."""
    t = 30 * torch.rand(60)
    y = torch.sin(7.3 * t + 1) + 0.5 * torch.randn(60)

    def model():
        omega, phase = (
            pyro.sample(n, dist.Uniform(0.0, top)) for n, top in [("omega", 20), ("phase", 3)]
        )
        pyro.sample("y", dist.Normal(torch.sin(omega * t + phase), 0.5).to_event(1), obs=y)

    def log_density(omega, phase):
        return dist.Normal(torch.sin(omega[:, None] * t + phase[:, None]), 0.5).log_prob(y).sum(1)

    draws, total = on_grid(log_density, torch.linspace(7.2, 7.4, 400), torch.linspace(0, 3, 400))
    return Case(model, {"omega": draws[:, 0], "phase": draws[:, 1]}, total - math.log(60))


def change_point():
    """The density has a step at every day."""
    days = torch.arange(70.0)
    y = torch.poisson(torch.where(days < 44, 18.0, 22.0))

    def model():
        rates = pyro.sample("rates", dist.Exponential(0.05).expand([2]).to_event(1))
        day = pyro.sample("day", dist.Uniform(0.0, 70.0))
        pyro.sample("y", dist.Poisson(torch.where(days < day, *rates)).to_event(1), obs=y)

    before = torch.arange(1.0, 71.0)
    shape = 1 + torch.stack([y.cumsum(0), y.sum() - y.cumsum(0)], 1).double()
    rate = 0.05 + torch.stack([before, 70 - before], 1).double()
    cell = torch.multinomial((shape.lgamma() - shape * rate.log()).sum(1).softmax(0), SIZE, True)
    return Case(
        model,
        {"day": cell + torch.rand(SIZE), "rates": dist.Gamma(shape[cell], rate[cell]).sample()},
    )


def population():
    """An unbounded count as a latent."""
    y = torch.tensor([18.0, 25, 21, 16, 22])

    def model():
        total, p = pyro.sample("total", dist.Poisson(60.0)), pyro.sample("p", dist.Beta(2.0, 2.0))
        pyro.sample("y", dist.Binomial(total, p).expand([5]).to_event(1), obs=y)

    totals = torch.arange(25.0, 200).double()
    a, b = 2 + y.sum(), 2 + 5 * totals - y.sum()
    ways = (totals[:, None] + 1).lgamma() - (totals[:, None] - y + 1).lgamma()
    weights = dist.Poisson(60.0).log_prob(totals) + ways.sum(1) + b.lgamma() - (a + b).lgamma()
    pick = torch.multinomial(weights.softmax(0), SIZE, True)
    return Case(model, {"total": totals[pick], "p": dist.Beta(a, b[pick]).sample()})


def random_walk(length):
    """A centred state-space model, as one site for each step."""
    y = 0.3 * torch.randn(length).cumsum(0) + 0.5 * torch.randn(length)

    def model():
        scale, level = pyro.sample("scale", dist.HalfNormal(1.0)), 0.0
        for t in range(length):
            level = pyro.sample(f"level_{t}", dist.Normal(level, scale))
            pyro.sample(f"y_{t}", dist.Normal(level, 0.5), obs=y[t])

    steps = torch.arange(1, length + 1).double()
    variances, axes = torch.linalg.eigh(steps.minimum(steps[:, None]))

    def log_density(scale):
        noise = dist.Normal(0, (scale[:, None] ** 2 * variances + 0.25).sqrt())
        return dist.HalfNormal(1.0).log_prob(scale) + noise.log_prob(y.double() @ axes).sum(1)

    draws, total = on_grid(log_density, torch.linspace(0.001, 2, 4000))
    return Case(model, {"scale": draws[:, 0]}, total)


def few_groups(count, noise, centred):
    """A Gaussian hierarchy. Little noise makes a funnel of the non-centred form."""
    y = 1 + 0.7 * torch.randn(count) + noise * torch.randn(count)

    def model():
        mu, tau = pyro.sample("mu", dist.Normal(0.0, 3.0)), pyro.sample("tau", dist.HalfNormal(1.0))
        with pyro.plate("groups", count):
            if centred:
                theta = pyro.sample("theta", dist.Normal(mu, tau))
            else:
                theta = mu + tau * pyro.sample("e", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(theta, noise), obs=y)

    def log_density(mu, tau):
        data = dist.Normal(mu[:, None], (tau[:, None] ** 2 + noise**2).sqrt()).log_prob(y).sum(1)
        return data + dist.Normal(0, 3.0).log_prob(mu) + dist.HalfNormal(1.0).log_prob(tau)

    draws, total = on_grid(
        log_density, torch.linspace(-3, 5, 600), torch.linspace(0.0025, 3.9975, 800)
    )
    return Case(model, {"mu": draws[:, 0], "tau": draws[:, 1]}, total)


def network(hidden):
    """A Bayesian network. Its weights are symmetric about zero, so their means are known."""
    x = torch.linspace(-2, 2, 60)
    y = torch.sin(2 * x) + 0.1 * torch.randn(60)

    def model():
        a, b, c = (vector(name, hidden, 2.0) for name in "abc")
        pyro.sample("y", dist.Normal((x[:, None] * a + b).tanh() @ c, 0.1).to_event(1), obs=y)

    return Case(model, {})


def partial(function, *args):
    return f"{function.__name__} {' '.join(map(str, args))}".strip(), functools.partial(
        function, *args
    )


CASES = dict(
    [
        *(partial(two_modes, size) for size in (1, 5, 20)),
        partial(two_modes, 20, 0.3, -20),
        *(partial(kind, size) for kind in (regression, counts, shares) for size in (5, 50)),
        partial(banana),
        *(partial(kind, size) for kind in (funnel, ring, heavy_tails) for size in (2, 10)),
        partial(spike_and_slab),
        *(partial(signs, size) for size in (4, 10)),
        partial(frequency),
        partial(change_point),
        partial(population),
        partial(random_walk, 60),
        *(
            partial(few_groups, *own, centred)
            for own in [(8, 0.05), (100, 0.05), (100, 2.0)]
            for centred in (True, False)
        ),
        *(partial(network, hidden) for hidden in (2, 8)),
    ]
)


def errors(samples, draws):
    """The worst error of a mean, and of a 5% or 95% quantile, in the exact deviations."""
    means, quantiles, levels = [0.0], [0.0], torch.tensor([0.05, 0.95]).double()
    for name, exact in draws.items():
        own, exact = samples[name].double().reshape(len(samples[name]), -1), exact.double()
        exact = exact.reshape(len(exact), -1)[:50_000]
        means.append(float(((own.mean(0) - exact.mean(0)).abs() / exact.std(0)).max()))
        gaps = own.quantile(levels, 0) - exact.quantile(levels, 0)
        quantiles.append(float((gaps.abs() / exact.std(0)).max()))
    return max(means), max(quantiles)
