"""The data of the benchmark posteriors, in NumPy, so that every peer reads the same."""

import json
import sys
from pathlib import Path

import numpy as np

KEYS = {
    "eight_schools": ["sigma", "y"],
    "kidiq": ["mom_iq", "kid_score"],
    "arK": ["y"],
    "low_dim_gauss_mix": ["y"],
    "earnings": ["height", "earn"],
    "diamonds": ["X", "Y"],
    "gp_pois": ["x", "k"],
    "garch": ["y", "sigma1"],
    "hmm": ["y"],
}
SYNTHETIC = ["groups_150", "groups_1000", "binary_150", "binary_1000"]
NAMES = [*KEYS, "centred_schools", *SYNTHETIC]
WARM_UP = 400  # nutpie's default, and less than the others'


def source(name):
    return "eight_schools" if name == "centred_schools" else name


def read(folder, name):
    """A posterior's arguments."""
    if name in SYNTHETIC:
        return hierarchy(*name.split("_"))
    data = json.loads((folder / "posteriordb" / f"{source(name)}_data.json").read_text())
    arrays = [np.array(data[key], dtype=float) for key in KEYS[source(name)]]
    if name == "diamonds":
        arrays[0] = arrays[0][:, 1:] - arrays[0][:, 1:].mean(0)
    return arrays


def hierarchy(kind, count):
    """Groups of uneven size, with eight rows on average and at least one."""
    count, random = int(count), np.random.default_rng(0)
    shares = np.exp(random.normal(size=count))
    group = np.append(random.choice(count, 7 * count, p=shares / shares.sum()), np.arange(count))
    x = random.normal(size=len(group))
    centre = 0.5 + 0.6 * random.normal(size=count)[group] - 0.7 * x
    if kind == "binary":
        return [group, x, 1.0 * (random.logistic(size=len(x)) < centre)]
    return [group, x, centre + random.normal(size=len(x))]


def kind(name):
    return name.partition("_")[0] if name in SYNTHETIC else name


def lags(y):
    return np.stack([y[5 - lag : -lag] for lag in range(1, 6)], 1)


def serve(run):
    """The command line of a peer: folder, posterior, metric, draws, and the file to write."""
    folder, name, metric, num_draws, path = sys.argv[1:]
    draws, times = run(name, read(Path(folder), name), metric == "dense", int(num_draws))
    np.savez(path, times=json.dumps(times), **draws)
