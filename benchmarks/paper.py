"""The paper's experiments as Pyro models, with true W1 at near and at fresh inputs."""

import argparse
import functools
import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from paper_baselines import BASELINES
from scipy import stats
from tasks import paper_tasks
from timing import row, seconds, table

import pyro_urcd as urcd


class Synthetic:
    """A task with 1000 training inputs of 1000 draws each."""

    def split(self):
        return self.inputs(1000), self.inputs(100)

    def draws(self, x, size):
        return urcd.simulate(self, x, num_samples=size, sites="y")["y"]


class Borrowed(Synthetic):
    def __init__(self, task):
        self.name, self.inputs, self.draws = task.name, task.inputs, task.draws
        self.oracle, self.reference = functools.partial(Synthetic.draws, task), task.reference


class Diffusion(Synthetic):
    """Example 4 for dX = -X dt + 0.7 dB, in 50 Euler steps. An input is (t, X₀)."""

    name = "diffusion"

    def inputs(self, n):
        return torch.rand(n, 2) * torch.tensor([1.9, 4]) + torch.tensor([0.1, -2])

    def __call__(self, x):
        step, state = x[:, 0] / 50, x[:, 1]
        for _ in range(50):
            state = state * (1 - step + step**2 / 2) + 0.7 * (step - step**2).sqrt() * torch.randn(
                len(x)
            )
        pyro.deterministic("y", state)

    def reference(self, x):
        """The Ornstein-Uhlenbeck process's closed form."""
        law = dist.Normal(x[:, 1] * (-x[:, 0]).exp(), 0.7 * (-(-2 * x[:, 0]).expm1() / 2).sqrt())
        return law.icdf((torch.arange(20_000).unsqueeze(1) + 0.5) / 20_000)


class Arcs(Synthetic):
    """Two outputs on an arc whose place, radius and length depend on three inputs."""

    name = "two outputs"

    def inputs(self, n):
        return torch.rand(n, 3)

    def __call__(self, x):
        with pyro.plate("rows", len(x)):
            angle = pyro.sample("angle", dist.Normal(4 * x[:, 0], 0.3 + x[:, 1]))
            point = (1 + x[:, 2:]) * torch.stack([angle.cos(), angle.sin()], -1)
            pyro.sample("y", dist.Normal(point, 0.1).to_event(1))


class ExtremeLearningMachine(Synthetic):
    """Eq. 17: ridge regression of AAPL's next return on random features of eleven other prices.

    The prices are skfolio's, so the other tickers differ from the paper's. The last fifth of 600
    days are the fresh inputs.
    """

    def __init__(self, depth, width):
        from skfolio.datasets import load_sp500_dataset

        prices = load_sp500_dataset().iloc[-601:]
        x = torch.tensor(prices.drop(columns="AAPL").iloc[:-1, :11].to_numpy(), dtype=torch.float32)
        self.x = (x - x[:480].mean(0)) / x[:480].std(0)
        self.y = 100 * torch.tensor(
            prices["AAPL"].pct_change().iloc[1:481].to_numpy(), dtype=torch.float32
        )
        self.depth, self.width, self.name = depth, width, f"ELM, depth {depth}, width {width}"

    def split(self):
        return self.x[:480], self.x[480:]

    def __call__(self, x):
        hidden = torch.cat([self.x[:480], x])
        for layer in range(self.depth):
            shape = hidden.shape[1] + 1, self.width
            weights = pyro.sample(
                f"weights_{layer}", dist.Uniform(-1.0, 1.0).expand(shape).to_event(2)
            )
            weights = weights * (torch.rand(shape) < 0.25)
            hidden = (hidden @ weights[1:] + weights[0]).sigmoid()
        known, new = hidden[:480], hidden[480:]
        if self.width < 480:
            outer = torch.linalg.solve(known.T @ known + torch.eye(self.width), known.T @ self.y)
        else:
            outer = known.T @ torch.linalg.solve(known @ known.T + torch.eye(480), self.y)
        pyro.deterministic("y", new @ outer)


def mixture(learn):
    def method(x, draws):
        law = learn(x, draws)
        return law, sum(p.numel() for p in law.parameters())

    return method


METHODS = {
    "ours": mixture(lambda x, draws: urcd.fit(x, draws=draws)),
    "Algorithm 1": mixture(lambda x, draws: urcd.fit_medoids(x, draws, len(x) * 3 // 4)),
    **BASELINES,
}


def evaluate(task):
    """For each method: W1 at near and at fresh inputs, error of the mean, size and times."""
    train, fresh = task.split()
    x = torch.cat(
        [
            train[torch.randperm(len(train))[: len(fresh)]]
            + 0.01 * train.std(0) * torch.randn(fresh.shape),
            fresh,
        ]
    )
    is_costly = isinstance(task, ExtremeLearningMachine)
    size = 300 if is_costly else 1000
    draws = task.draws(train, size).movedim(0, 1)
    oracle, oracle_time = seconds(lambda: getattr(task, "oracle", task.draws)(x, size))
    is_vector = oracle.dim() == 3
    if hasattr(task, "reference"):
        reference, floor = task.reference(x)[::5], torch.zeros(len(x))
    else:
        reference, twin = task.draws(x, 2 * (300 if is_vector else 3 * size)).chunk(2)
        # An exact scalar law lies 1/√2 as far from a sample as another sample does.
        floor = urcd.wasserstein(twin, reference, event_dim=int(is_vector)) / (
            1 if is_vector else 2**0.5
        )

    def score(prediction):
        is_law = isinstance(prediction, torch.distributions.Distribution)
        mean = prediction.mean if is_law else prediction.mean(0)
        if is_law and (is_vector or isinstance(prediction, urcd.EmpiricalMixture)):
            prediction = (
                prediction.sample((len(reference),))
                if is_vector
                else prediction.icdf((torch.arange(2000)[:, None] + 0.5) / 2000)
            )
        points = prediction[: len(reference)] if is_vector else prediction
        distance = urcd.wasserstein(points, reference, event_dim=int(is_vector), num_samples=500)
        error = (mean - reference.mean(0)).abs().reshape(len(x), -1).norm(dim=1)
        return *distance.chunk(2), error[len(fresh) :], floor[len(fresh) :]

    results = {"MC oracle": (*score(oracle), 0, 0.0, 1.0)}
    for name, method in METHODS.items():
        (predict, parameters), training = seconds(lambda method=method: method(train, draws))
        with torch.no_grad():
            prediction, time = seconds(lambda predict=predict: predict(x))
            results[name] = (*score(prediction), parameters, training, time / oracle_time)
    return results


def interval(values):
    low, high = stats.bootstrap(
        [values], np.mean, n_resamples=2000, method="BCa", rng=0
    ).confidence_interval
    return f"{values.mean():.3g} ({low:.3g}, {high:.3g})"


def tasks(seed):
    """Each task is built only if it is asked for."""
    borrowed = {task.name: functools.partial(Borrowed, task) for task in paper_tasks(seed)}
    machines = {
        "wide ELM": lambda: ExtremeLearningMachine(2, 1000),
        "deep ELM": lambda: ExtremeLearningMachine(100, 10),
    }
    return {**borrowed, "diffusion": Diffusion, "two outputs": Arcs, **machines}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=list(tasks(0)), choices=tasks(0))
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="sklearn")
    for name in options.tasks:
        runs = []
        for seed in range(options.seeds):
            pyro.set_rng_seed(100 + seed)
            runs.append(evaluate(tasks(seed)[name]()))
        table(
            name,
            "W1 near",
            "W1 fresh",
            "Over the floor",
            "Error of the mean",
            "Parameters",
            "Training, s",
            "Prediction / oracle",
        )
        for method in runs[0]:
            columns = list(zip(*(run[method] for run in runs), strict=True))
            near, fresh, error, floor = (
                torch.cat(column).double().numpy() for column in columns[:4]
            )
            row(
                method,
                interval(near),
                interval(fresh),
                float((fresh - floor).mean()),
                interval(error),
                int(np.mean(columns[4])),
                *(float(np.mean(c)) for c in columns[5:]),
            )
