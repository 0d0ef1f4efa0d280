"""One timed run of Pyro's NUTS, compiled by its jit option and in float64."""

import time

import posterior_data
import posteriordb
import pyro
import torch
from pyro.infer import MCMC, NUTS
from torch.distributions import biject_to, constraints


def garch(y, sigma1):
    """Pyro's NUTS keeps the first run's supports, so beta1 is written as a share of its range."""
    share = pyro.sample("share", pyro.distributions.Uniform(0.0, 1.0))
    alpha1 = pyro.sample("alpha1", pyro.distributions.Beta(1.0, 2.0))
    mu = pyro.sample("mu", posteriordb.flat(constraints.real))
    alpha0 = pyro.sample("alpha0", posteriordb.flat(constraints.positive))
    posteriordb.observe_garch(y, sigma1, mu, alpha0, alpha1, share * (1 - alpha1))


def uniform_start(site):
    """Pyro's default, which would first try to draw from a flat prior."""
    transform = biject_to(site["fn"].support)
    return transform(4 * torch.rand(transform.inverse_shape(site["fn"].shape())) - 2)


def run(name, data, dense, num_draws):
    torch.set_default_dtype(torch.float64)
    pyro.enable_validation(False)
    pyro.set_rng_seed(0)
    model = garch if name == "garch" else posteriordb.MODELS[name]
    options = {"jit_compile": True, "ignore_jit_warnings": True, "max_plate_nesting": 1}
    kernel = NUTS(model, full_mass=dense, init_strategy=uniform_start, **options)
    marks = [time.perf_counter()]
    mcmc = MCMC(
        kernel,
        num_draws // 2,
        posterior_data.WARM_UP,
        disable_progbar=True,
        hook_fn=lambda *_: marks.append(time.perf_counter()),
    )
    mcmc.run(*map(torch.as_tensor, data))
    first, middle = marks[1], marks[posterior_data.WARM_UP]
    times = {
        "compiling": first - marks[0],
        "warm-up": middle - first,
        "sampling": marks[-1] - middle,
    }
    return {name: value.numpy() for name, value in mcmc.get_samples().items()}, times


if __name__ == "__main__":
    posterior_data.serve(run)
