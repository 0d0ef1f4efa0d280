"""`amortize` on sets from NumPy black boxes, against posteriors from their exact likelihoods."""

import argparse
import itertools
import math
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from timing import row, seconds, table

import pyro_urcd as urcd


class GAndK:
    """The g-and-k law of Rayner and MacGillivray (2002), with the prior of Allingham et al."""

    prior, rows, sizes = dist.Uniform(torch.zeros(4), 10.0).to_event(1), 1000, [1000]
    truths = (3, 1, 2, 0.5), (7, 3, 0.8, 0.2), (2, 5, 4, 2), (5, 0.5, 1.5, 1), (8, 7, 3, 4)

    @staticmethod
    def quantile(z, a, b, g, k, tanh=np.tanh):
        return a + b * (1 + 0.8 * tanh(g * z / 2)) * (1 + z * z) ** k * z

    def simulate(self, theta, size):
        return self.quantile(np.random.randn(size), *theta)

    def log_likelihood(self, theta, x):
        """The quantile function is inverted by bisection."""
        theta = theta.T.unsqueeze(-1)
        low = torch.full((theta.shape[1], len(x)), -8.0, dtype=torch.float64)
        for width in 8 * 0.5 ** torch.arange(30.0):
            low = low + width * (self.quantile(low + width, *theta, torch.tanh) < x)
        ends = (self.quantile(low + step, *theta, torch.tanh) for step in (1e-5, -1e-5))
        return (-(low**2) / 2 - torch.sub(*ends).log()).sum(1)


class Diffusion:
    """Ratcliff's model of choices and reaction times: drift, boundary, start and delay."""

    low, high = torch.tensor([[-2, 0.5, 0.3, 0.2], [2, 2, 0.7, 0.8]])
    prior, rows, sizes = dist.Uniform(low, high).to_event(1), 200, [10, 50, 200]
    truths = (1, 1.2, 0.5, 0.3), (-0.5, 1.7, 0.6, 0.5), (0.2, 0.8, 0.4, 0.7), (-1.5, 1, 0.45, 0.4)

    @staticmethod
    def log_density(time, drift, boundary, start):
        """Of a passage through the lower boundary; the series of Navarro and Fuss (2009)."""
        u, k = (time / boundary**2).clamp(min=1e-9).unsqueeze(-1), torch.arange(-2, 3)
        w = start.unsqueeze(-1)
        short = ((w + 2 * k) * (-((w + 2 * k) ** 2) / (2 * u)).exp()) / (2 * math.pi * u**3) ** 0.5
        k = math.pi * (k + 3)
        long = k * (-(k**2) * u / 2).exp() * (k * w).sin()
        density = torch.where(u < 0.3, short, long).sum(-1).clamp(min=1e-300).log()
        return density - 2 * boundary.log() - drift * boundary * start - drift**2 * time / 2

    def log_terms(self, theta, time, is_upper):
        drift, boundary, start, delay = theta.T.unsqueeze(-1)
        drift, start = drift.where(~is_upper, -drift), start.where(~is_upper, 1 - start)
        return self.log_density(time - delay, drift, boundary, start)

    def simulate(self, theta, size):
        """Exact draws, by inverting the distribution function on a fine grid."""
        grid = theta[1] ** 2 * np.geomspace(1e-3, 4, 301)
        times = torch.tensor(theta[3] + (grid[1:] * grid[:-1]) ** 0.5).repeat(2)
        terms = self.log_terms(torch.tensor(theta)[None], times, torch.arange(600) >= 300)[0]
        masses = terms.exp().numpy() * np.tile(np.diff(grid), 2)
        choice, cell = np.divmod(np.random.choice(600, size, p=masses / masses.sum()), 300)
        return np.stack([theta[3] + np.random.uniform(grid[cell], grid[cell + 1]), choice], 1)

    def log_likelihood(self, theta, x):
        return self.log_terms(theta, x[:, 0], x[:, 1] > 0).sum(1)


def exact_moments(task, x, draws):
    """By importance sampling, from a wide Student's t that is refitted until it suits."""
    mean, covariance = draws.double().mean(0), draws.double().T.cov()
    for count in (2000, 2000, 2000, 6000, 6000, 20_000):
        proposal = dist.MultivariateStudentT(5.0, mean, torch.linalg.cholesky(1.5 * covariance))
        points = proposal.sample((count,))
        points = points[task.prior.support.check(points)]
        weights = (task.log_likelihood(points, x.double()) - proposal.log_prob(points)).softmax(0)
        size, mean = 1 / weights.square().sum(), weights @ points
        covariance = torch.lerp(covariance, points.T.cov(aweights=weights), size / (size + 10))
        if size > 1000:
            return mean, points.T.cov(aweights=weights).diag().sqrt()
    raise RuntimeError(f"the reference has an effective size of only {size:.0f}")


def measure(task, budget):
    def model(x):
        theta = pyro.sample("theta", task.prior).double().numpy()
        with pyro.plate("rows", task.rows):
            pyro.deterministic("x", torch.tensor(task.simulate(theta, task.rows)).float())

    example = torch.tensor(task.simulate(np.array(task.truths[0], float), task.rows)).float()
    guide, time = seconds(lambda: urcd.amortize(model, example, num_simulations=budget, seed=0))
    for size in task.sizes:
        errors, ratios = [], []
        for truth in task.truths:
            x = torch.tensor(task.simulate(np.array(truth, float), size)).float()
            draws = guide.posterior(x, seed=0).samples["theta"]
            mean, deviation = exact_moments(task, x, draws)
            errors.append((draws.mean(0) - mean).abs() / deviation)
            ratios.append(draws.std(0) / deviation)
        errors, ratios = torch.stack(errors), torch.stack(ratios)
        figures = errors.mean(), errors.max(), ratios.min(), ratios.max()
        row(f"{type(task).__name__}, {size}", budget, *map(float, figures), time)


if __name__ == "__main__":
    tasks = {task.__name__: task() for task in (GAndK, Diffusion)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=list(tasks), choices=tasks)
    parser.add_argument("--budgets", nargs="+", default=[20_000, 100_000], type=int)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("always")
    table("Rows", "Runs", "Mean error", "Worst", "Least deviation ratio", "Largest", "Seconds")
    for name, budget in itertools.product(options.tasks, options.budgets):
        pyro.set_rng_seed(0)
        measure(tasks[name], budget)
