"""`amortize` against sbi's neural spline flow, against NUTS, and against reference posteriors."""

import argparse
import contextlib
import io
import tempfile
import warnings
from pathlib import Path

import posteriordb
import pyro
import pyro.distributions as dist
import radon
import sbibm
import torch
from pyro.infer import MCMC, NUTS
from pyro.ops.stats import effective_sample_size
from timing import race, row, seconds, table

import pyro_urcd as urcd
from pyro_urcd.diagnostics import c2st


def mean_c2st(sample, observations, references, count):
    return (
        sum(
            c2st(reference, sample(x))
            for x, reference in zip(observations[:count], references, strict=False)
        )
        / count
    )


def train_sbi(model, example, simulations):
    from sbi.inference import NPE

    prior = pyro.poutine.trace(model).get_trace(example).nodes["theta"]["fn"]
    prior = prior if prior.event_shape else prior.to_event(1)
    # sbi writes logs to the working directory, and prints each epoch.
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        trainer = NPE(prior, "nsf", show_progress_bars=False)
        trainer.append_simulations(simulations["theta"], simulations["x"].flatten(1)).train()
        posterior = trainer.build_posterior()
    return lambda x: posterior.sample((10_000,), x.flatten(), show_progress_bars=False)


def network(options):
    table(
        "10⁴ simulations", "Family", "C2ST", "sbi", "Training, s", "sbi", "10,000 draws, ms", "sbi"
    )
    for name in options.tasks:
        model, observations, references = sbibm.load(options.data, name, published=True)
        simulations = urcd.simulate(model, observations[0], num_samples=10_000, seed=0)
        guide, own_time = seconds(
            lambda m=model, x=observations[0], s=simulations: urcd.amortize(
                m, x, simulations=s, seed=0
            )
        )
        peer, peer_time = seconds(
            lambda m=model, x=observations[0], s=simulations: train_sbi(m, x, s)
        )
        samplers = [
            lambda x, guide=guide: guide.posterior(data={"x": x}, correct=False).samples["theta"],
            peer,
        ]
        scores = [
            mean_c2st(sample, observations, references, options.observations) for sample in samplers
        ]
        times = race(*(lambda s=sample, x=observations[0]: s(x) for sample in samplers), budget=1)
        row(name, guide.family, *scores, own_time, peer_time, *(1e3 * time for time in times))


def defaults(options):
    table(
        "Defaults",
        "Family",
        "Corrected",
        "C2ST (0.52)",
        "Training, s (120)",
        "Slowest posterior, s (0.5)",
        "Least ESS",
    )
    for name in options.tasks:
        model, observations, references = sbibm.load(options.data, name, published=False)
        guide, time = seconds(lambda m=model, x=observations[0]: urcd.amortize(m, x, seed=0))
        guide.posterior(observations[0])
        posts, times = zip(
            *(seconds(lambda x=x, guide=guide: guide.posterior(x)) for x in observations),
            strict=True,
        )
        score = mean_c2st(
            lambda post: post.samples["theta"], posts, references, options.observations
        )
        row(
            name,
            guide.family,
            all(p.corrected for p in posts),
            score,
            time,
            max(times),
            int(min(p.ess or 0 for p in posts)),
        )


def nuts(model, *args, size=1000):
    """Draws, seconds with warm-up, and the least effective sample size."""
    mcmc = MCMC(NUTS(model), size, 300, disable_progbar=True)
    time = seconds(lambda: mcmc.run(*args))[1]
    draws = mcmc.get_samples()
    return (
        draws,
        time,
        min(effective_sample_size(value[None]).min().item() for value in draws.values()),
    )


def conjugate(x, y):
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
    pyro.sample("y", dist.Normal(x @ w, 1.0).to_event(1), obs=y)


def answer(model, *args, size=10_000):
    guide, training = seconds(lambda: urcd.amortize(model, *args, seed=0))
    post, query = seconds(lambda: guide.posterior(*args, num_samples=size, seed=0))
    return post, training, query


def bayesian(options):
    table(
        "Model",
        "Worst error",
        "Pareto k",
        "ESS",
        "Training, s",
        "Query, s",
        "ESS a second over NUTS's",
        "Pays off after",
    )

    def report(name, error, post, training, query, peer=None):
        gain = ["", ""]
        if peer:  # at NUTS's own effective size, each data set saves nearly all of its time
            gain = [
                post.ess / query / (peer[2] / peer[1]),
                f"{training / (peer[1] - query):.1f} data sets",
            ]
        row(name, error, post.pareto_k, int(post.ess), training, query, *gain)

    for name, extra in (("eight_schools", []), ("kidiq", [100.0])):
        model, args, reference = posteriordb.load(options.data, name)
        post, *times = answer(model, *args, *extra, size=100_000 if extra else 10_000)
        report(
            name,
            posteriordb.errors(post.samples, reference)[0],
            post,
            *times,
            None if extra else nuts(model, *args),
        )
    args = radon.data(919)
    (post, *times), peer = answer(radon.model, *args), nuts(radon.model, *args, size=5000)
    error = max(
        ((post.samples[n].mean(0) - v.mean(0)).abs() / v.std(0)).max().item()
        for n, v in peer[0].items()
    )
    report("radon, 85 groups", error, post, *times, peer)
    for size, rows in ((2, 10), (10, 100)):
        x = torch.randn(rows, size)
        evidence = dist.MultivariateNormal(torch.zeros(rows), x @ x.T + torch.eye(rows))
        post, *times = answer(conjugate, x, y := evidence.sample())
        report(
            f"log evidence, {size}-D, {rows} rows",
            abs(post.log_evidence - evidence.log_prob(y).item()),
            post,
            *times,
        )
    try:
        model, args, _ = posteriordb.load(options.data, "arK")
        urcd.amortize(model, *args)
    except ValueError as error:
        print(f"\narK is refused: {error}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (network, defaults, bayesian)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds sbibm/ and posteriordb/")
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    parser.add_argument("--tasks", nargs="+", default=sbibm.NAMES, choices=sbibm.NAMES)
    parser.add_argument("--observations", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="sbi|nflows")
    warnings.filterwarnings("ignore", category=FutureWarning)
    for name in options.parts:
        pyro.set_rng_seed(0)
        parts[name](options)
