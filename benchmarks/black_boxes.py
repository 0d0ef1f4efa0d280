"""Simulators in plain NumPy, whose runs are counted. Five are sbibm's; see `sbibm.py`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import sbibm
import torch


@dataclass
class Task:
    """A prior, and a simulator of one run. With `rows`, a plate declares independent rows."""

    prior: dist.TorchDistribution
    simulator: Callable
    rows: int = 0
    runs: int = 0

    def simulate(self, theta):
        self.runs += 1
        return torch.as_tensor(self.simulator(theta.double().numpy()), dtype=torch.float32)

    def model(self, x):
        value = self.simulate(pyro.sample("theta", self.prior))
        if not self.rows:
            return pyro.deterministic("x", value)
        with pyro.plate("rows", self.rows):
            return pyro.deterministic("x", value)


def two_moons(theta):
    angle, radius = np.random.uniform(-np.pi / 2, np.pi / 2), np.random.normal(0.1, 0.01)
    shift = np.array([-abs(theta.sum()), theta[1] - theta[0]]) / 2**0.5
    return shift + np.array([radius * np.cos(angle) + 0.25, radius * np.sin(angle)])


def gaussian_mixture(theta):
    return np.random.normal(theta, np.random.choice([1.0, 0.1]))


def slcp(theta):
    scales, correlation = theta[2:4] ** 2, np.tanh(theta[4])
    covariance = np.outer(scales, scales) * [[1, correlation], [correlation, 1]] + 1e-6 * np.eye(2)
    return theta[:2] + np.random.randn(4, 2) @ np.linalg.cholesky(covariance).T


def runge_kutta(slopes, state, step, count):
    """The states after 0 to `count` steps."""
    states = [np.array(state)]
    for _ in range(count):
        a = slopes(*states[-1])
        b = slopes(*(states[-1] + step / 2 * a))
        c = slopes(*(states[-1] + step / 2 * b))
        d = slopes(*(states[-1] + step * c))
        states.append(states[-1] + step / 6 * (a + 2 * b + 2 * c + d))
    return np.stack(states)


def sir(theta):
    beta, gamma = theta

    def slopes(s, i):
        return np.array([-beta * s * i, (beta * s - gamma) * i])

    shares = runge_kutta(slopes, [1 - 1e-6, 1e-6], 1, 153)[::17, 1]
    return np.random.binomial(1000, shares.clip(0, 1))


def glm(design):
    return lambda theta: (np.random.rand(len(design)) < 1 / (1 + np.exp(-design @ theta))) @ design


NAMES = ["two_moons", "gaussian_mixture", "sir", "slcp", "slcp_flat", "bernoulli_glm"]


def load(folder, name):
    """The task, five observations and their reference draws."""
    model, observations, references = sbibm.load(folder, name.removesuffix("_flat"), published=True)
    prior = pyro.poutine.trace(model).get_trace(observations[0]).nodes["theta"]["fn"]
    if name == "bernoulli_glm":
        design = pd.read_csv(folder / "sbibm" / name / "design_matrix.csv", header=None)
        task = Task(prior, glm(design.to_numpy()))
    elif name == "slcp_flat":
        task, observations = Task(prior, lambda theta: slcp(theta).ravel()), observations.flatten(1)
    else:
        task = Task(prior, globals()[name], rows=4 * (name == "slcp"))
    return task, observations, references
