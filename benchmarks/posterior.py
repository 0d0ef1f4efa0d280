"""`posterior` against reference draws and exact answers, and timed against three NUTS samplers.

Each timing is a fresh process. NumPyro and nutpie may live in another environment. Every run is
kept in the output folder, and is not made again.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import warnings
from pathlib import Path

import arviz as az
import numpy as np
import posterior_cases
import posterior_data
import posteriordb
import pyro
import radon
import torch
from timing import row, seconds, table

import pyro_urcd as urcd

CAP = 300  # seconds for a peer
PEERS = ["pyro", "numpyro", "nutpie"]


def sample(options, sampler, name, metric="diag", num_draws=2000, tag="", cap=CAP):
    """A sampler's draws and times, or None if it ran past the cap."""
    path = options.output / f"{sampler}_{name}_{metric}{tag}.npz"
    capped = path.with_suffix(".capped")
    if not path.exists() and not capped.exists():
        python = options.peer_python if sampler in PEERS[1:] else sys.executable
        script = Path(__file__).with_name(f"posterior_{sampler}.py")
        command = [python, script, options.data, name, metric, str(num_draws), path]
        try:
            settings = os.environ | {"OMP_NUM_THREADS": "1"}
            subprocess.run(command, check=True, timeout=cap, env=settings)
        except subprocess.TimeoutExpired:
            capped.touch()
    if capped.exists():
        return None
    draws = dict(np.load(path))
    return draws, json.loads(str(draws.pop("times")))


def smallest_ess(draws):
    columns = np.concatenate([own.reshape(len(own), -1) for own in draws.values()], 1)
    return min(az.ess(column[None]) for column in columns.T)


def peer_seconds(options, peer, name):
    """Seconds to an effective size of 1000 by the better metric, with and without compiling."""
    best = [CAP, CAP]
    is_large = name.endswith("1000") and peer != "nutpie"  # whose dense metric has a low rank
    for metric in ["diag"] if is_large else ["diag", "dense"]:
        if result := sample(options, peer, name, metric):
            draws, times = result
            running = times["warm-up"] + times["sampling"] * 1000 / smallest_ess(draws)
            best = [min(best[0], times["compiling"] + running), min(best[1], running)]
    return best


def speed(options):
    table("Posterior", "Ours", "Our ESS", "Pyro", "NumPyro", "nutpie")
    ratios = {peer: [] for peer in PEERS}
    for name in options.names:
        runs = [sample(options, "urcd", name, tag=f"_{seed}")[1] for seed in range(3)]
        ours = statistics.median(run["seconds"] for run in runs)
        cells = []
        for peer in PEERS:
            whole, running = peer_seconds(options, peer, name)
            ratios[peer].append((whole / ours, running / ours))
            cells.append("capped" if running == CAP else f"{whole:.3g} ({running:.2g})")
        row(name, ours, int(min(run["ess"] for run in runs)), *cells)
    means = [map(statistics.geometric_mean, zip(*ratios[peer], strict=True)) for peer in PEERS]
    row("Ratio, geometric mean", "", "", *("{:.3g} ({:.2g})".format(*pair) for pair in means))
    row("Ratio, least", "", "", *(f"{min(ratios[peer])[0]:.2g}" for peer in PEERS))


def reference(options, name):
    """posteriordb's draws by site; for the hierarchies, 20,000 of NumPyro's."""
    if name in posterior_data.SYNTHETIC:
        draws = sample(options, "numpyro", name, num_draws=20_000, tag="_long", cap=None)[0]
        return {site: torch.as_tensor(value) for site, value in draws.items()}
    frame = posteriordb.load(options.data, name)[2]
    sites = frame.columns.str.partition("[").get_level_values(0)
    return {site: torch.tensor(frame.loc[:, sites == site].to_numpy()) for site in sites.unique()}


def summarize(name, results):
    """One row for a list of (posterior, seconds, errors), with the reliable ones' errors."""
    vouched = [errors for post, _, errors in results if post.reliable]
    worst = [max(column) for column in zip(*vouched, strict=True)] or ["", "", ""]
    methods = " or ".join(sorted({post.method for post, *_ in results}))
    wrong = sum(mean > 0.1 or tail > 0.25 or total > 0.1 for mean, tail, total in vouched)
    time = statistics.median(time for _, time, _ in results)
    cells = (f"{own:.2f}" if own else "" for own in worst)
    row(name, methods, f"{len(vouched)} of {len(results)}", *cells, wrong, f"{time:.2g}")


def heading():
    table("Posterior", "Method", "Reliable", "Mean", "Quantile", "Log evidence", "Wrong", "Seconds")


def references(options):
    heading()
    for name in options.names:
        model, args = posteriordb.MODELS[name], posteriordb.arguments(options.data, name)
        exact, results = reference(options, name), []
        for seed in range(options.seeds):
            post, time = seconds(lambda: urcd.posterior(model, *args, seed=seed))  # noqa: B023
            results.append((post, time, (*posterior_cases.errors(post.samples, exact), 0)))
        summarize(name, results)


def exact(options):
    """Each seed has data of its own."""
    heading()
    for name, make in posterior_cases.CASES.items():
        results = []
        for seed in range(options.seeds):
            pyro.set_rng_seed(seed)
            case = make()
            post, time = seconds(lambda: urcd.posterior(case.model, max_time=options.max_time))  # noqa: B023
            errors = posterior_cases.errors(post.samples, case.draws)
            if not case.draws:
                errors = (
                    max(float((v.mean(0) / v.std(0)).abs().max()) for v in post.samples.values()),
                    0,
                )
            gap = (
                0
                if case.log_evidence is None
                else abs((post.log_evidence or math.inf) - case.log_evidence)
            )
            results.append((post, time, (*errors, 0 if gap == math.inf else gap)))
        summarize(name, results)


def others(options):
    """The other callers of the engine."""
    table("Call", "Seconds")
    for name in posteriordb.SMALL:
        guide = urcd.AutoMixture(posteriordb.MODELS[name])
        args = posteriordb.arguments(options.data, name)
        row(f"AutoMixture's first call, {name}", seconds(lambda: guide(*args))[1])  # noqa: B023
        pyro.clear_param_store()
    args = radon.data(919)
    row("AutoMixture's first call, radon", seconds(lambda: urcd.AutoMixture(radon.model)(*args))[1])
    guide = urcd.amortize(radon.model, *args, seed=0)
    times = [seconds(lambda: guide.posterior(*args))[1] for _ in range(5)]
    row("An amortized query, radon", statistics.median(times))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (references, exact, speed, others)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds posteriordb/")
    parser.add_argument("--output", type=Path, default=Path("build/posterior"))
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    parser.add_argument(
        "--names", nargs="+", default=posterior_data.NAMES, choices=posterior_data.NAMES
    )
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--max-time", type=float, default=10, help="for the exact cases")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "the posterior is unreliable")
    for name in options.parts:
        pyro.set_rng_seed(0)
        parts[name](options)
