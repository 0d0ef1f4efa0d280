"""`fit(x, draws=)` and `distill` on the paper's tasks, and a distilled network's query speed."""

import sys

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from tasks import paper_tasks
from timing import race, row, seconds, table

import pyro_urcd as urcd


def accuracy(title, learn, targets, seed):
    """Mean W1 to the true law at 200 fresh inputs, over that of 1000 fresh draws."""
    table(title, "W1", "1000 draws", "Ratio", "Target", "Seconds")
    for task, target in zip(paper_tasks(seed), targets, strict=True):
        torch.manual_seed(seed + 1)
        law, time = learn(task)
        x = task.inputs(200)
        reference = task.reference(x)
        own = urcd.wasserstein(law(x), reference, num_samples=10_000).mean().item()
        oracle = urcd.wasserstein(task.draws(x, 1000), reference, event_dim=0).mean().item()
        row(task.name, own, oracle, own / oracle, target, time)


def fitted(task):
    x = task.inputs(1000)
    draws = task.draws(x, 1000).T
    return seconds(lambda: urcd.fit(x, draws=draws))


def distilled(task):
    return seconds(lambda: urcd.distill(task, task.inputs, site="y"))


def network(x, y=None):
    """Two layers of 50, written so that Predictive can vectorise it."""
    hidden = x
    for layer, (rows, columns) in enumerate([(x.shape[1], 50), (50, 50), (50, 1)]):
        weight = pyro.sample(
            f"w{layer}", dist.Normal(0.0, rows**-0.5).expand([rows, columns]).to_event(2)
        )
        bias = pyro.sample(f"b{layer}", dist.Normal(0.0, 1.0).expand([1, columns]).to_event(2))
        hidden = hidden @ weight + bias
        hidden = hidden.tanh() if layer < 2 else hidden.squeeze(-1)
    sigma = pyro.sample("sigma", dist.LogNormal(-1.0, 1.0))
    hidden = hidden.squeeze(-2) if hidden.dim() > 2 else hidden
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(hidden, sigma), obs=y)


def query_speed():
    x = torch.rand(500, 4) * 4 - 2
    y = x[:, 0].sin() + x[:, 1] * x[:, 2] / 2 + 0.2 * torch.randn(500)
    guide = AutoNormal(network, init_scale=0.01)
    svi = SVI(network, guide, pyro.optim.Adam({"lr": 0.01}), Trace_ELBO())
    for _ in range(1500):
        svi.step(x, y)
    law = urcd.distill(network, x, site="y", guide=guide)
    new, levels = torch.rand(10_000, 4) * 4 - 2, torch.tensor([0.05, 0.5, 0.95])

    def predictive(parallel):
        draws = Predictive(
            network, guide=guide, num_samples=1000, return_sites=["y"], parallel=parallel
        )
        return draws(new)["y"].reshape(1000, -1).quantile(levels, 0)

    own, *peers = race(
        lambda: law(new).icdf(levels[:, None]), lambda: predictive(False), lambda: predictive(True)
    )
    gap = (law(new).icdf(levels[:, None]) - predictive(False)).abs().mean().item()
    table("Ours, ms", "Predictive, s", "Parallel, s", "Speed-up (100)", "Mean gap in quantiles")
    row(own * 1e3, *peers, min(peers) / own, gap)
    print(law.report)


if __name__ == "__main__":
    seed = int(sys.argv[1]) if sys.argv[1:] else 0
    accuracy("fit", fitted, [0.67, 4.1, 0.9, 1.3], seed)
    accuracy("distill", distilled, [0.5, 2, 0.5, 1], seed)
    query_speed()
