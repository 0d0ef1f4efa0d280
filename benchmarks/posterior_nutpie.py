"""One timed run of nutpie on a PyMC model. It needs no part of this package."""

import time

import numpy as np
import nutpie
import posterior_data
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions import transforms


def eight_schools(sigma, y):
    effects = pm.HalfCauchy("tau", 5) * pm.Normal("e", shape=8)
    pm.Normal("y", pm.Normal("mu", 0, 5) + effects, sigma, observed=y)


def centred_schools(sigma, y):
    theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), shape=8)
    pm.Normal("y", theta, sigma, observed=y)


def line(x, y, sigma):
    beta = pm.Flat("beta", shape=2)
    pm.Normal("y", beta[0] + beta[1] * x, sigma, observed=y)


def kidiq(x, y):
    line(x, y, pm.HalfCauchy("sigma", 2.5))


def earnings(x, y):
    line(x, y, pm.HalfFlat("sigma"))


def arK(y):
    centre = pm.Normal("alpha", 0, 10) + posterior_data.lags(y) @ pm.Normal("beta", 0, 10, shape=5)
    pm.Normal("y", centre, pm.HalfCauchy("sigma", 2.5), observed=y[5:])


def low_dim_gauss_mix(y):
    mu = pm.Normal("mu", 0, 2, shape=2, transform=transforms.ordered, initval=[-1.0, 1.0])
    theta, sigma = pm.Beta("theta", 5, 5), pm.HalfNormal("sigma", 2, shape=2)
    pm.NormalMixture("y", pt.stack([theta, 1 - theta]), mu, sigma, observed=y)


def diamonds(x, y):
    centre = pm.StudentT("Intercept", nu=3, mu=8, sigma=10) + x @ pm.Normal("b", shape=x.shape[1])
    pm.Normal("y", centre, pm.HalfStudentT("sigma", nu=3, sigma=10), observed=y)


def gp_pois(x, k):
    rho, alpha = pm.Gamma("rho", 25, 4), pm.HalfNormal("alpha", 2)
    kernel = alpha**2 * pt.exp(-((x[:, None] - x) ** 2) / (2 * rho**2)) + 1e-10 * np.eye(len(x))
    pm.Poisson("k", pt.exp(pt.linalg.cholesky(kernel) @ pm.Normal("e", shape=len(x))), observed=k)


def scan(step, inputs, first, constant):
    return pytensor.scan(step, [inputs], [first], [constant], return_updates=False)


def garch(y, sigma1):
    mu, alpha0, alpha1 = pm.Flat("mu"), pm.HalfFlat("alpha0"), pm.Uniform("alpha1")
    beta1 = pm.Uniform("beta1", 0, 1 - alpha1)
    pm.Potential("flat", pt.log(1 - alpha1))
    shocks, first = alpha0 + alpha1 * (y[:-1] - mu) ** 2, pt.constant(sigma1**2, dtype="float64")
    later = scan(lambda shock, last, beta: shock + beta * last, shocks, first, beta1)
    pm.Normal("y", mu, pt.sqrt(pt.concatenate([first[None], later])), observed=y)


def hmm(y):
    moves = pt.log(pm.Dirichlet("theta", np.ones((2, 2))))
    centres = np.array([3.0, 10.0])
    order = transforms.Ordered(positive=True)
    mu = pm.Normal("mu", centres, 1, transform=order, initval=centres)
    emissions = pm.logp(pm.Normal.dist(mu, 1), y[:, None])

    def step(emission, forward, moves):
        return pt.logsumexp(forward[:, None] + moves, 0) + emission

    pm.Potential("y", pt.logsumexp(scan(step, emissions[1:], emissions[0], moves)[-1]))


def groups(group, x, y):
    alpha = pm.Normal("alpha", pm.Normal("mu", 0, 5), pm.HalfNormal("tau"), shape=len(set(group)))
    pm.Normal("y", alpha[group] + pm.Normal("slope", 0, 5) * x, pm.HalfNormal("sigma"), observed=y)


def binary(group, x, y):
    alpha = pm.Normal("mu", 0, 5) + pm.HalfNormal("tau") * pm.Normal("e", shape=len(set(group)))
    pm.Bernoulli("y", logit_p=alpha[group] + pm.Normal("slope", 0, 5) * x, observed=y)


def run(name, data, dense, num_draws):
    start = time.perf_counter()
    with pm.Model() as model:
        globals()[posterior_data.kind(name)](*data)
    compiled = nutpie.compile_pymc_model(model)
    middle = time.perf_counter()
    trace = nutpie.sample(
        compiled,
        draws=num_draws,
        tune=posterior_data.WARM_UP,
        chains=1,
        seed=0,
        progress_bar=False,
        adaptation="low_rank" if dense else "diag",
    )
    rest = time.perf_counter() - middle
    steps = [float(trace[key]["n_steps"].sum()) for key in ("warmup_sample_stats", "sample_stats")]
    draws = {own.name: trace["posterior"][own.name].values[0] for own in model.free_RVs}
    shares = dict(zip(("warm-up", "sampling"), rest * np.array(steps) / sum(steps), strict=True))
    return draws, {"compiling": middle - start, **shares}


if __name__ == "__main__":
    posterior_data.serve(run)
