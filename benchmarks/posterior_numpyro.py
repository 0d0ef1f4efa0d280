"""One timed run of NumPyro's NUTS. It needs no part of this package."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import posterior_data
from numpyro import factor, sample
from numpyro.distributions import constraints
from numpyro.infer import MCMC, NUTS

numpyro.enable_x64()


def flat(support, *shape):
    return dist.ImproperUniform(support, (), shape)


def normal(name, scale, *shape):
    return sample(name, dist.Normal(0, scale).expand(shape))


def eight_schools(sigma, y):
    mu, tau = normal("mu", 5), sample("tau", dist.HalfCauchy(5))
    sample("y", dist.Normal(mu + tau * normal("e", 1, 8), sigma), obs=y)


def centred_schools(sigma, y):
    mu, tau = normal("mu", 5), sample("tau", dist.HalfCauchy(5))
    sample("y", dist.Normal(sample("theta", dist.Normal(mu, tau).expand([8])), sigma), obs=y)


def line(x, y, noise):
    beta = sample("beta", flat(constraints.real, 2))
    sample("y", dist.Normal(beta[0] + beta[1] * x, sample("sigma", noise)), obs=y)


def kidiq(x, y):
    line(x, y, dist.HalfCauchy(2.5))


def earnings(x, y):
    line(x, y, flat(constraints.positive))


def arK(y):
    centre = normal("alpha", 10) + posterior_data.lags(y) @ normal("beta", 10, 5)
    sample("y", dist.Normal(centre, sample("sigma", dist.HalfCauchy(2.5))), obs=y[5:])


def low_dim_gauss_mix(y):
    mu = sample("mu", flat(constraints.ordered_vector, 2))
    factor("mu_prior", dist.Normal(0, 2).log_prob(mu).sum())
    sigma, theta = sample("sigma", dist.HalfNormal(2).expand([2])), sample("theta", dist.Beta(5, 5))
    weights = dist.Categorical(jnp.stack([theta, 1 - theta]))
    sample("y", dist.MixtureSameFamily(weights, dist.Normal(mu, sigma)), obs=y)


def diamonds(x, y):
    centre = sample("Intercept", dist.StudentT(3, 8, 10)) + x @ normal("b", 1, x.shape[1])
    sigma = sample("sigma", dist.FoldedDistribution(dist.StudentT(3, 0, 10)))
    sample("y", dist.Normal(centre, sigma), obs=y)


def gp_pois(x, k):
    rho, alpha = sample("rho", dist.Gamma(25, 4)), sample("alpha", dist.HalfNormal(2))
    kernel = alpha**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2)) + 1e-10 * np.eye(len(x))
    sample("k", dist.Poisson(jnp.exp(jnp.linalg.cholesky(kernel) @ normal("e", 1, len(x)))), obs=k)


def garch(y, sigma1):
    mu, alpha0 = sample("mu", flat(constraints.real)), sample("alpha0", flat(constraints.positive))
    alpha1 = sample("alpha1", flat(constraints.unit_interval))
    beta1 = sample("beta1", flat(constraints.interval(0, 1 - alpha1)))
    shocks, first = alpha0 + alpha1 * (y[:-1] - mu) ** 2, jnp.asarray(sigma1**2)
    later = jax.lax.scan(lambda last, shock: (shock + beta1 * last,) * 2, first, shocks)[1]
    sample("y", dist.Normal(mu, jnp.sqrt(jnp.append(first, later))), obs=y)


def hmm(y):
    moves = jnp.log(sample("theta", dist.Dirichlet(np.ones((2, 2)))))
    mu = sample("mu", flat(constraints.positive_ordered_vector, 2))
    factor("mu_prior", dist.Normal(np.array([3.0, 10.0]), 1).log_prob(mu).sum())
    emissions = dist.Normal(mu, 1).log_prob(y[:, None])

    def step(forward, emission):
        return jax.nn.logsumexp(forward[:, None] + moves, 0) + emission, None

    factor("y", jax.nn.logsumexp(jax.lax.scan(step, emissions[0], emissions[1:])[0]))


def groups(group, x, y):
    tau, sigma = (sample(name, dist.HalfNormal(1)) for name in ("tau", "sigma"))
    alpha = sample("alpha", dist.Normal(normal("mu", 5), tau).expand([group.max() + 1]))
    sample("y", dist.Normal(alpha[group] + normal("slope", 5) * x, sigma), obs=y)


def binary(group, x, y):
    alpha = normal("mu", 5) + sample("tau", dist.HalfNormal(1)) * normal("e", 1, group.max() + 1)
    sample("y", dist.Bernoulli(logits=alpha[group] + normal("slope", 5) * x), obs=y)


def run(name, data, dense, num_draws):
    """The usual call; then its two loops again, compiled beforehand, to see what they cost."""

    def model():
        globals()[posterior_data.kind(name)](*data)

    start, warm_up = time.perf_counter(), posterior_data.WARM_UP
    kernel = NUTS(model, dense_mass=dense)
    mcmc = MCMC(kernel, num_warmup=warm_up, num_samples=num_draws, progress_bar=False)
    mcmc.run(jax.random.key(0))
    draws = {site: np.asarray(value) for site, value in mcmc.get_samples().items()}
    total, times = time.perf_counter() - start, {}

    def advance(state, count):
        return jax.lax.fori_loop(0, count, lambda _, own: kernel.sample(own, (), {}), state)

    state = kernel.init(jax.random.key(0), warm_up, None, (), {})
    loop = jax.jit(advance).lower(state, 1).compile()
    for stage, count in (("warm-up", warm_up), ("sampling", num_draws)):
        start = time.perf_counter()
        state = jax.block_until_ready(loop(state, count))
        times[stage] = time.perf_counter() - start
    return draws, {"compiling": total - sum(times.values()), **times}


if __name__ == "__main__":
    posterior_data.serve(run)
