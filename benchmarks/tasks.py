"""The paper's synthetic tasks, as Pyro models on the unit cube."""

import pyro
import pyro.distributions as dist
import torch


class Heteroscedastic:
    """One ReLU layer of 100 with weights U(-½, ½), plus Laplace noise of variance ‖x‖."""

    def __init__(self, dim, seed=0):
        generator = torch.Generator().manual_seed(seed)
        shapes = (dim, 100), (100,), (100,), ()
        self.weights = [torch.rand(shape, generator=generator) - 0.5 for shape in shapes]
        self.dim, self.name = dim, f"heteroscedastic, d={dim}"

    def inputs(self, n):
        return torch.rand(n, self.dim)

    def law(self, x):
        first, bias, second, offset = self.weights
        return dist.Laplace(
            (x @ first + bias).relu() @ second + offset, (x.norm(dim=-1) / 2).sqrt()
        )

    def __call__(self, x):
        with pyro.plate("rows", len(x)):
            return pyro.sample("y", self.law(x))

    def draws(self, x, size):
        """Draws `(size, n)`, independent across rows."""
        return self.law(x).sample((size,))

    def reference(self, x, size=100_000):
        """Exact quantiles."""
        return self.law(x).icdf((torch.arange(size).unsqueeze(1) + 0.5) / size)


class Dropout:
    """A linear network of width 5 with N(0, 1) weights, each dropped with probability 0.1."""

    def __init__(self, dim, seed=0):
        generator = torch.Generator().manual_seed(seed)
        shapes = (dim, 5), (5,), (5,), ()
        self.weights = [torch.randn(shape, generator=generator) for shape in shapes]
        self.dim, self.name = dim, f"dropout, d={dim}"

    def inputs(self, n):
        return torch.rand(n, self.dim)

    def __call__(self, x):
        first, bias, second, offset = self.weights
        keep = dist.Bernoulli(0.9)
        first = first * pyro.sample("first", keep.expand(first.shape).to_event(2))
        second = second * pyro.sample("second", keep.expand(second.shape).to_event(1))
        return pyro.deterministic("y", (x @ first + bias) @ second + offset, event_dim=0)

    def _shared(self, x, size):
        first, bias, second, offset = self.weights
        second = second * (torch.rand(size, 5) < 0.9)
        slopes = (first * (torch.rand(size, *first.shape) < 0.9)) @ second.unsqueeze(-1)
        return slopes.squeeze(-1) @ x.T + (second @ bias + offset).unsqueeze(1)

    def draws(self, x, size):
        """Draws `(size, n)`, independent across rows."""
        return torch.cat([self._shared(row, size) for row in x.split(1)], 1)

    def reference(self, x, size=100_000):
        return torch.cat([self._shared(x, 5000) for _ in range(size // 5000)])


def paper_tasks(seed=0):
    return [
        Heteroscedastic(5, seed),
        Heteroscedastic(100, seed),
        Dropout(10, seed),
        Dropout(500, seed),
    ]
