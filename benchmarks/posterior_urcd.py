"""One timed run of `posterior`, with its defaults."""

import posterior_data
import posteriordb
from timing import seconds

import pyro_urcd as urcd


def run(name, data, dense, num_draws):
    args = posteriordb.as_tensors(data)
    post, time = seconds(lambda: urcd.posterior(posteriordb.MODELS[name], *args))
    size = len(next(iter(post.samples.values())))
    ess = (
        1 / (1 / post.ess + 1 / size) if post.method == "weights" else post.ess
    )  # after resampling
    if not post.reliable or ess < 1000:
        raise RuntimeError(f"{name} did not reach the goal: {post}")
    return {}, {"seconds": time, "ess": ess}


if __name__ == "__main__":
    posterior_data.serve(run)
