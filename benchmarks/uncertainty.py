"""`distill` with default settings on the models that people write, against 1000 fresh draws."""

import sys

import pyro
import pyro.distributions as dist
import radon
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal
from timing import row, seconds, table
from torch import nn

import pyro_urcd as urcd

HELD_OUT = 200


def trained(model, kind, *args):
    pyro.clear_param_store()
    guide = kind(model)
    svi = SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.05, "lrd": 0.998}), Trace_ELBO())
    for _ in range(1500):
        svi.step(*args)
    return guide


def split(*columns):
    return [c[HELD_OUT:] for c in columns], [c[:HELD_OUT] for c in columns[:-1]]


def regression():
    def model(is_cont_africa, ruggedness, log_gdp=None):
        b = pyro.sample("b", dist.Normal(0.0, 10.0).expand([4]).to_event(1))
        sigma = pyro.sample("sigma", dist.Uniform(0.0, 10.0))
        mean = b[0] + b[1] * is_cont_africa + (b[2] + b[3] * is_cont_africa) * ruggedness
        with pyro.plate("data", len(ruggedness)):
            pyro.sample("y", dist.Normal(mean, sigma), obs=log_gdp)

    africa, rugged = (torch.rand(370) < 0.3).float(), dist.Gamma(1.4, 1.0).sample((370,))
    train, test = split(
        africa, rugged, 9 - 2 * africa + (0.4 * africa - 0.2) * rugged + torch.randn(370)
    )
    return model, train, test, {"guide": trained(model, AutoMultivariateNormal, *train)}


def hierarchical():
    train, test = split(*radon.data(1119))
    return radon.model, train, test, {"guide": trained(radon.model, AutoNormal, *train)}


def classifier():
    def model(x, label=None):
        first = pyro.sample("first", dist.Normal(0.0, 1.0).expand([4, 16]).to_event(2))
        second = pyro.sample("second", dist.Normal(0.0, 1.0).expand([16, 3]).to_event(2))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Categorical(logits=(x @ first).tanh() @ second), obs=label)

    x = torch.randn(600, 4)
    train, test = split(
        x, dist.Categorical(logits=2 * (x @ torch.randn(4, 3)).sin() + x[:, :3]).sample()
    )
    return model, train, test, {"guide": trained(model, AutoNormal, *train)}


def ensemble(gaussian, **options):
    x = torch.rand(500, 2) * 4 - 2
    train, test = split(x, (2 * x[:, 0]).sin() + x[:, 1] ** 2 / 2 + 0.3 * torch.randn(500))

    def member():
        net = nn.Sequential(
            nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
        )

        def predict(x):
            mean, log_scale = net(x).unbind(-1)
            return dist.Normal(mean, log_scale.exp()) if gaussian else mean

        optimizer = torch.optim.Adam(net.parameters(), 0.01)
        for _ in range(300):
            optimizer.zero_grad()
            output = predict(train[0])
            (-output.log_prob(train[1]) if gaussian else (output - train[1]) ** 2).mean().backward()
            optimizer.step()
        return predict

    return [member() for _ in range(5)], train[:1], test, options


CASES = {
    "several arguments": regression,
    "hierarchical": hierarchical,
    "classifier": classifier,
    "deep ensemble of Gaussians": lambda: ensemble(True),
    "deep ensemble of points": lambda: ensemble(False),
    "the Gaussians, as one network": lambda: ensemble(True, components=urcd.MovingGaussians()),
    "the points, as one network": lambda: ensemble(False, components=urcd.MovingGaussians()),
}

if __name__ == "__main__":
    table("Model", "Law", "1000 draws", "Ratio (below 1)", "Seconds")
    for name, case in CASES.items():
        pyro.set_rng_seed(int(sys.argv[1]) if sys.argv[1:] else 0)
        model, train, test, options = case()
        law, time = seconds(lambda m=model, t=train, o=options: urcd.distill(m, *t, **o))
        site, options = ("y", options) if "guide" in options else ("_RETURN", {})
        reference, *rivals = (
            urcd.simulate(model, *test, num_samples=n, sites=[site], **options)[site]
            for n in [100_000] + [1000] * 10
        )
        if name == "classifier":
            exact, *shares = (
                torch.stack([(d == k).float().mean(0) for k in range(3)], -1)
                for d in (reference, *rivals)
            )
            distances = [(p - exact).abs().sum(-1).mean() / 2 for p in (law(*test).probs, *shares)]
        else:
            distances = [
                urcd.wasserstein(p, reference, event_dim=0).mean() for p in (law(*test), *rivals)
            ]
        own, oracle = distances[0].item(), torch.stack(distances[1:]).mean().item()
        row(name, own, oracle, own / oracle, time)
