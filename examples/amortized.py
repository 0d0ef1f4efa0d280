"""The eight schools (Rubin, 1981): train once, then answer the real data and a hundred others."""

import time

import pyro
import pyro.distributions as dist
import torch

import pyro_urcd as urcd


def model(sigma, y):
    mu, tau = pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", 8):
        effect = pyro.deterministic("effect", mu + tau * pyro.sample("e", dist.Normal(0.0, 1.0)), 0)
        pyro.sample("y", dist.Normal(effect, sigma), obs=y)


pyro.set_rng_seed(0)
sigma = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18])
y = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])
guide = urcd.amortize(model, sigma, y, steps=400)

post = guide.posterior(sigma, y)
print(post)
print("Effects:", post.samples["effect"].mean(0).round(decimals=1))

start = time.perf_counter()
others = guide.posteriors([(sigma, 5 + sigma * torch.randn(8)) for _ in range(100)])
print(
    f"{sum(p.reliable for p in others)} reliable posteriors in {time.perf_counter() - start:.1f} s"
)
