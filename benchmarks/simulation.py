"""`simulate` against sequential Predictive and hand-vectorised code, at 10⁵ draws.

`Predictive(parallel=True)` gets each of these models wrong or refuses it.
"""

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import Predictive
from timing import race, row, seconds, table

import pyro_urcd as urcd

DRAWS = 100_000
X = torch.randn(20, 5, generator=torch.Generator().manual_seed(0))


def regression(batch=()):
    w = pyro.sample("w", dist.Normal(torch.zeros(*batch, 5), 1.0).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfNormal(torch.ones(batch)))
    if batch:
        return pyro.sample("y", dist.Normal(w @ X.T, sigma[:, None] + 1e-9))
    pyro.sample("y", dist.Normal(X @ w, sigma))


def shares(batch=()):
    p = pyro.sample("p", dist.Dirichlet(torch.ones(*batch, 4)))
    rate = pyro.sample("rate", dist.Beta(torch.full(batch, 2.0), 3.0))
    pyro.sample("y", dist.Binomial(50, rate * (p[:, 0] if batch else p[0])))


def correlated(batch=()):
    factor = pyro.sample("factor", dist.LKJCholesky(3, torch.full(batch, 2.0)))
    # About one in 10⁷ of torch's LKJ draws holds a NaN, which validation would refuse.
    normal = dist.MultivariateNormal(torch.zeros(3), scale_tril=factor, validate_args=False)
    z = pyro.sample("z", normal)
    pyro.sample("y", dist.Normal(z.sum(-1) if batch else z.sum(), 1.0, validate_args=False))


def walk(batch=()):
    steps = pyro.sample("steps", dist.StudentT(4.0, torch.zeros(*batch, 30), 0.1).to_event(1))
    pyro.sample("y", dist.Poisson(steps.cumsum(-1 if batch else 0).sigmoid()))


if __name__ == "__main__":
    table("Model", "Ours, ms", "By hand, ms", "Predictive, s", "Speed-up (100)", "Over by hand (2)")
    for model in (regression, shares, correlated, walk):
        assert urcd.simulate(model, num_samples=2).vectorized
        own, by_hand = race(
            lambda m=model: urcd.simulate(m, num_samples=DRAWS), lambda m=model: m((DRAWS,))
        )
        peer = seconds(Predictive(model, num_samples=DRAWS))[1]
        row(model.__name__, own * 1e3, by_hand * 1e3, peer, peer / own, own / by_hand)
