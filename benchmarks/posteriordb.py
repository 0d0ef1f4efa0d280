"""Nine posteriors from posteriordb, and three kinds of hierarchy, as Pyro models."""

import pandas as pd
import posterior_data
import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints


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


def centred_schools(sigma, y):
    mu, tau = pyro.sample("mu", dist.Normal(0.0, 5.0)), pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", 8):
        pyro.sample("y", dist.Normal(pyro.sample("theta", dist.Normal(mu, tau)), sigma), obs=y)


def flat(support, *shape):
    return dist.ImproperUniform(support, (), shape)


def earnings(height, earn):
    beta = pyro.sample("beta", flat(constraints.real, 2))
    sigma = pyro.sample("sigma", flat(constraints.positive))
    with pyro.plate("people", len(height)):
        pyro.sample("y", dist.Normal(beta[0] + beta[1] * height, sigma), obs=earn)


def diamonds(x, y):
    b = pyro.sample("b", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    intercept = pyro.sample("Intercept", dist.StudentT(3.0, 8.0, 10.0))
    sigma = pyro.sample("sigma", dist.FoldedDistribution(dist.StudentT(3.0, 0.0, 10.0)))
    with pyro.plate("stones", len(x)):
        pyro.sample("y", dist.Normal(intercept + x @ b, sigma), obs=y)


def gp_pois(x, k):
    rho = pyro.sample("rho", dist.Gamma(25.0, 4.0))
    alpha = pyro.sample("alpha", dist.HalfNormal(2.0))
    e = pyro.sample("e", dist.Normal(0.0, 1.0).expand([len(x)]).to_event(1))
    kernel = alpha**2 * torch.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))
    f = pyro.deterministic("f", torch.linalg.cholesky(kernel + 1e-10 * torch.eye(len(x))) @ e)
    with pyro.plate("counts", len(x)):
        pyro.sample("k", dist.Poisson(f.exp()), obs=k)


def garch(y, sigma1):
    mu = pyro.sample("mu", flat(constraints.real))
    alpha0 = pyro.sample("alpha0", flat(constraints.positive))
    alpha1 = pyro.sample("alpha1", flat(constraints.unit_interval))
    beta1 = pyro.sample("beta1", flat(constraints.interval(0.0, 1 - alpha1)))
    observe_garch(y, sigma1, mu, alpha0, alpha1, beta1)


def observe_garch(y, sigma1, mu, alpha0, alpha1, beta1):
    variances = [sigma1**2]
    for shock in alpha0 + alpha1 * (y[:-1] - mu) ** 2:
        variances.append(shock + beta1 * variances[-1])
    with pyro.plate("times", len(y)):
        pyro.sample("y", dist.Normal(mu, torch.stack(variances).sqrt()), obs=y)


def hmm(y):
    rows = [pyro.sample(name, dist.Dirichlet(torch.ones(2))) for name in ("theta1", "theta2")]
    mu = pyro.sample("mu", flat(constraints.positive_ordered_vector, 2))
    pyro.factor("mu_prior", dist.Normal(torch.tensor([3.0, 10.0]), 1.0).log_prob(mu).sum())
    moves, emissions = torch.stack(rows).log(), dist.Normal(mu, 1.0).log_prob(y[:, None])
    forward = emissions[0]
    for emission in emissions[1:]:
        forward = (forward[:, None] + moves).logsumexp(0) + emission
    pyro.factor("y", forward.logsumexp(0))


def groups(group, x, y):
    """A centred hierarchy with Gaussian outcomes."""
    mu, slope = (pyro.sample(name, dist.Normal(0.0, 5.0)) for name in ("mu", "slope"))
    tau, sigma = (pyro.sample(name, dist.HalfNormal(1.0)) for name in ("tau", "sigma"))
    with pyro.plate("groups", int(group.max()) + 1):
        alpha = pyro.sample("alpha", dist.Normal(mu, tau))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(alpha[group] + slope * x, sigma), obs=y)


def binary_groups(group, x, y):
    """A non-centred hierarchy with binary outcomes."""
    mu, slope = (pyro.sample(name, dist.Normal(0.0, 5.0)) for name in ("mu", "slope"))
    tau = pyro.sample("tau", dist.HalfNormal(1.0))
    with pyro.plate("groups", int(group.max()) + 1):
        alpha = mu + tau * pyro.sample("e", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Bernoulli(logits=alpha[group] + slope * x), obs=y)


MODELS = {
    "eight_schools": eight_schools,
    "kidiq": kidiq,
    "arK": ark,
    "low_dim_gauss_mix": low_dim_gauss_mix,
    "earnings": earnings,
    "diamonds": diamonds,
    "gp_pois": gp_pois,
    "garch": garch,
    "hmm": hmm,
    "centred_schools": centred_schools,
    "groups_150": groups,
    "groups_1000": groups,
    "binary_150": binary_groups,
    "binary_1000": binary_groups,
}
SMALL = list(MODELS)[:4]


def as_tensors(arrays):
    tensors = map(torch.as_tensor, arrays)
    return [own.float() if own.is_floating_point() else own for own in tensors]


def arguments(folder, name):
    return as_tensors(posterior_data.read(folder, name))


def load(folder, name):
    """The model, its arguments and posteriordb's reference draws."""
    path = folder / "posteriordb" / f"{posterior_data.source(name)}_reference.csv.gz"
    return MODELS[name], arguments(folder, name), pd.read_csv(path)


def errors(draws, reference):
    """The worst error of a mean, in reference deviations, and of a deviation, as a share."""
    means, deviations = [], []
    for column in reference:
        name, _, index = column.rstrip("]").partition("[")
        own = draws[name].reshape(len(draws[name]), -1)[:, int(index or 1) - 1]
        means.append(abs(own.mean().item() - reference[column].mean()) / reference[column].std())
        deviations.append(abs(own.std().item() / reference[column].std() - 1))
    return float(max(means)), float(max(deviations))
