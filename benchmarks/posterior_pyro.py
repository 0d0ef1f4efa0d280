"""One timed run of Pyro's NUTS, compiled by its jit option and in float64."""

import time

import posterior_data
import posteriordb
import pyro
import torch
from pyro.infer import MCMC, NUTS


def run(name, data, dense, num_draws):
    torch.set_default_dtype(torch.float64)
    pyro.enable_validation(False)
    pyro.set_rng_seed(0)
    kernel = NUTS(
        posteriordb.MODELS[name], full_mass=dense, jit_compile=True, ignore_jit_warnings=True
    )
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
    times = {"compiling": first - marks[0], "warm-up": middle - first, "sampling": marks[-1] - middle}
    return {name: value.numpy() for name, value in mcmc.get_samples().items()}, times


if __name__ == "__main__":
    posterior_data.serve(run)
