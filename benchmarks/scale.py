"""Every public function at three sizes, beside its peer, with the peak memory of the largest.

Each case runs in a process of its own, so that peak memory is its own too.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from timing import race, row, seconds, table

import pyro_urcd as urcd

CASES = {}
LEVELS = torch.tensor([[0.05], [0.5], [0.95]])


def case(*sizes):
    """Register a function from a size to our call and, if there is one, the peer's."""
    return lambda build: CASES.setdefault(build.__name__, (build, sizes))


def same_family(logits, components):
    return dist.MixtureSameFamily(dist.Categorical(logits=logits), components)


def leaves(*shapes):
    return [torch.randn(shape).requires_grad_() for shape in shapes]


@case(1, 10_000, 100_000)
def scalar_log_prob(n):
    w, m, s = leaves((n, 8), (n, 8), (n, 8))
    laws = (
        lambda: urcd.GaussianMixture(w, m, s.exp()),
        lambda: same_family(w, dist.Normal(m, s.exp())),
    )
    return [
        lambda law=law: torch.autograd.grad(law().log_prob(torch.zeros(n)).sum(), (w, m, s))
        for law in laws
    ]


@case(1, 2000, 20_000)
def full_log_prob(n):
    w, m, s = leaves((n, 8), (n, 8, 5), (n, 8, 5, 5))
    laws = (
        lambda f: urcd.GaussianMixture(w, m, scale_tril=f),
        lambda f: same_family(w, dist.MultivariateNormal(m, scale_tril=f)),
    )
    return [
        lambda law=law: torch.autograd.grad(
            law(s.tril(-1) + torch.eye(5)).log_prob(torch.zeros(n, 5)).sum(), (w, m, s)
        )
        for law in laws
    ]


@case(1, 10_000, 100_000)
def shared_full_log_prob(n):
    m, factor, value = (
        torch.randn(16, 10),
        torch.randn(16, 10, 10).tril(-1) + 3 * torch.eye(10),
        torch.randn(n, 10),
    )
    laws = (
        urcd.GaussianMixture(torch.zeros(16), m, scale_tril=factor),
        same_family(torch.zeros(16), dist.MultivariateNormal(m, scale_tril=factor)),
    )
    return [lambda law=law: law.log_prob(value) for law in laws]


@case(1, 10_000, 100_000)
def full_sample(n):
    m, factor = torch.randn(16, 10), torch.randn(16, 10, 10).tril(-1) + 3 * torch.eye(10)
    laws = (
        urcd.GaussianMixture(torch.zeros(16), m, scale_tril=factor),
        same_family(torch.zeros(16), dist.MultivariateNormal(m, scale_tril=factor)),
    )
    return [lambda law=law: law.sample((n,)) for law in laws]


@case(1, 2000, 20_000)
def rsample_and_backward(n):
    w, m, s = leaves((8,), (8, 5), (8, 5))
    laws = (
        lambda: urcd.GaussianMixture(w, m, s.exp(), 1),
        lambda: dist.MixtureOfDiagNormals(m, s.exp(), w),
    )
    return [
        lambda law=law: torch.autograd.grad(law().rsample((n,)).square().sum(), (w, m, s))
        for law in laws
    ]


@case(1, 10_000, 100_000)
def icdf(n):
    law = urcd.GaussianMixture(torch.randn(n, 8), torch.randn(n, 8), torch.rand(n, 8) + 0.1)
    return [lambda: law.icdf(LEVELS)]


@case(1, 1000, 10_000)
def count_moments_and_icdf(n):
    x = torch.rand(500)
    law = urcd.fit(x, torch.poisson(20 * x), support=dist.constraints.nonnegative_integer, steps=5)(
        torch.rand(n)
    )
    return [lambda: (law.mean, law.icdf(LEVELS))]


@case(1, 10_000, 100_000)
def icdf_of_a_million_atoms(n):
    law = urcd.EmpiricalMixture(torch.randn(n, 1000), torch.randn(1000, 1000))
    return [lambda: law.icdf(LEVELS)]


@case(1, 1000, 10_000)
def scalar_wasserstein(n):
    import ot

    p, q = torch.randn(2, 1000, n)
    return [lambda: urcd.wasserstein(p, q, event_dim=0), lambda: ot.wasserstein_1d(p, q)]


@case(2, 300, 3000)
def vector_wasserstein(n):
    import ot

    p, q = np.random.randn(2, n, 3)
    return [
        lambda: urcd.wasserstein(p, q, event_dim=1),
        lambda: ot.emd2([], [], ot.dist(p, q, "euclidean"), numItermax=10**9),
    ]


@case(2, 10_000, 100_000)
def sliced_wasserstein(n):
    import ot

    p, q = torch.randn(2, n, 5)
    return [
        lambda: urcd.wasserstein(p, q, num_projections=50),
        lambda: ot.sliced_wasserstein_distance(p, q, n_projections=50, p=1),
    ]


@case(1, 30, 300)
def quantize(n):
    law = urcd.EmpiricalMixture(torch.zeros(n), torch.randn(n, 1000))
    return [lambda: urcd.quantize(law, 16)]


@case(1, 50, 500)
def project(n):
    law, target = urcd.EmpiricalMixture(torch.zeros(n), torch.randn(n, 16)), torch.randn(500)
    return [lambda: urcd.project(law, target)]


def trained():
    x = torch.rand(500, 5)
    return urcd.fit(x, x.sum(1) + torch.randn(500), steps=5)


@case(1, 10_000, 100_000)
def predict_interval(n):
    law, x = trained(), torch.rand(n, 5)
    return [lambda: law.interval(x)]


@case(1, 1000, 10_000)
def region(n):
    law, x = trained(), torch.rand(n, 5)
    return [lambda: law.region(x)]


@case(1, 10_000, 100_000)
def localize(n):
    law, x = trained(), torch.rand(n, 5)
    return [lambda: law.localize(x)]


@case(2, 1000, 10_000)
def check_law(n):
    law, x = trained(), torch.rand(n, 5)
    return [lambda: urcd.diagnostics.check_law(law, x, x.sum(1))]


@case(50, 500, 5000)
def check_posteriors(n):
    return [
        lambda: urcd.diagnostics.check_posteriors(
            torch.randn(n, 3), torch.randn(100, n, 3), torch.randn(n, 5)
        )
    ]


@case(10, 10_000, 100_000)
def fit_medoids(n):
    x, draws = torch.rand(n, 5), torch.randn(n, 50)
    return [lambda: urcd.fit_medoids(x, draws, min(n, 500))]


def line(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(w * x, 1.0), obs=y)


@case(1, 10_000, 100_000)
def simulate(n):
    x = torch.rand(100)
    return [
        lambda: urcd.simulate(line, x, num_samples=n),
        lambda: pyro.infer.Predictive(line, num_samples=n, parallel=True)(x),
    ]


@case(1, 10_000, 100_000)
def posterior(n):
    x = torch.rand(20)
    guide = urcd.amortize(line, x, x, steps=100)
    return [lambda: guide.posterior(x, x, num_samples=n)]


@case(1, 1000, 10_000)
def to_arviz(n):
    draws = urcd.simulate(
        line, torch.rand(100), torch.rand(100), posterior_samples={"w": torch.randn(n)}
    )
    return [lambda: urcd.to_arviz(draws)]


@case(1)
def save_and_load(_):
    law = trained()

    def round_trip():
        with tempfile.TemporaryDirectory() as folder:
            urcd.save(law, os.path.join(folder, "law"))
            urcd.load(os.path.join(folder, "law"))

    return [round_trip]


def measure(name):
    build, sizes = CASES[name]
    cells = []
    for size in sizes:
        calls = build(size)
        times = [seconds(call)[1] for call in calls[:1]]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        times = (
            race(*calls, budget=0.3)
            if times[0] < 0.5
            else times + [seconds(call)[1] for call in calls[1:]]
        )
        cells.append(
            f"{size}: {1e3 * times[0]:.3g}"
            + "".join(f" ({peer / times[0]:.2g}×)" for peer in times[1:])
        )
    row(name.replace("_", " "), *cells, *[""] * (3 - len(cells)), peak)


def busy():
    """A simulator that computes for 10 ms."""
    end = time.process_time() + 0.01
    while time.process_time() < end:
        pass
    return np.random.rand()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*CASES, "workers"])
    parser.add_argument("--here", action="store_true", help="measure in this process")
    options = parser.parse_args()
    if not options.here:
        table("Size: ms (speed-up over the peer)", "Small", "Usual", "Large", "Peak GB")
    for name in options.cases:
        if name == "workers":
            one, two = (
                seconds(lambda n=n: urcd.simulate(busy, num_samples=3000, n_jobs=n))[1]
                for n in (1, 2)
            )
            print(
                f"\n3000 runs of 10 ms: {one:.1f} s, and {two:.1f} s on two workers, start-up "
                f"included: {one / two:.2f}× (1.7)"
            )
        elif options.here:
            measure(name)
        else:
            subprocess.run([sys.executable, __file__, "--here", name], check=True)
