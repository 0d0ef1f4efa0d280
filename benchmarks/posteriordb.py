"""Four posteriors with reference draws from posteriordb, as Pyro models."""

import json

import pandas as pd
import pyro
import pyro.distributions as dist
import torch


def eight_schools(sigma, y):
    mu, tau = pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", 8):
        effect = mu + tau * pyro.sample("e", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(pyro.deterministic("theta", effect, 0), sigma), obs=y)


def kidiq(mom_iq, kid_score, prior_scale=None):
    prior = dist.Normal(0.0, prior_scale or 1.0).expand([2]).to_event(1)
    beta = pyro.sample("beta", prior if prior_scale else prior.mask(False))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    with pyro.plate("kids", len(mom_iq)):
        pyro.sample("y", dist.Normal(beta[..., 0] + beta[..., 1] * mom_iq, sigma), obs=kid_score)


def ark(y):
    alpha = pyro.sample("alpha", dist.Normal(0.0, 10.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([5]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    lags = y[:-1].unfold(0, 5, 1).flip(1)
    with pyro.plate("times", len(lags)):
        pyro.sample("y", dist.Normal(alpha + (lags * beta).sum(-1), sigma), obs=y[5:])


def low_dim_gauss_mix(y):
    ordered = dist.TransformedDistribution(
        dist.Normal(torch.zeros(2), 1.0), dist.transforms.OrderedTransform()
    )
    mu = pyro.sample("mu", ordered.mask(False))
    pyro.factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum(-1))
    sigma = pyro.sample("sigma", dist.HalfNormal(2.0).expand([2]).to_event(1))
    theta = pyro.sample("theta", dist.Beta(5.0, 5.0))
    weights = dist.Categorical(torch.stack([theta, 1 - theta], -1))
    with pyro.plate("points", len(y)):
        pyro.sample("y", dist.MixtureSameFamily(weights, dist.Normal(mu, sigma)), obs=y)


MODELS = {
    "eight_schools": (eight_schools, ["sigma", "y"]),
    "kidiq": (kidiq, ["mom_iq", "kid_score"]),
    "arK": (ark, ["y"]),
    "low_dim_gauss_mix": (low_dim_gauss_mix, ["y"]),
}


def load(folder, name):
    """The model, its arguments and the reference draws."""
    model, keys = MODELS[name]
    data = json.loads((folder / "posteriordb" / f"{name}_data.json").read_text())
    reference = pd.read_csv(folder / "posteriordb" / f"{name}_reference.csv.gz")
    return model, [torch.tensor(data[key], dtype=torch.float32) for key in keys], reference


def errors(draws, reference):
    """The worst error of a mean, in reference deviations, and of a deviation, as a share."""
    means, deviations = [], []
    for column in reference:
        name, _, index = column.rstrip("]").partition("[")
        own = draws[name].reshape(len(draws[name]), -1)[:, int(index or 1) - 1]
        means.append(abs(own.mean().item() - reference[column].mean()) / reference[column].std())
        deviations.append(abs(own.std().item() / reference[column].std() - 1))
    return float(max(means)), float(max(deviations))
