"""One small trained object of every kind that can be saved, and what it must answer.

`python tests/saved_cases.py FOLDER` trains those that the folder lacks and records their answers.
Run it on the last commit of a format. No answer depends on random draws.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import nn

import pyro_urcd as urcd

X = torch.linspace(0, 1, 40)
WAVE = (X + 0.3 * (37 * X).sin()).sigmoid()
Y = X[::5] * 2 - 0.5
GROUP = torch.arange(40) % 4
FRAME = pd.DataFrame({"größe": X.numpy(), "kind": ["a", "ß"] * 20})
DATED = FRAME.assign(
    day=pd.date_range("2024-01-01", periods=40), shop=pd.Categorical([101, 102, 103, 104] * 10)
)


class Case(NamedTuple):
    train: Callable
    answer: Callable
    modules: Callable = dict  # the keywords for `load`


def line(x, y=None, noise=0.5):
    w = pyro.sample("w", dist.Normal(0.0, 1.0))
    scale = pyro.sample("scale", dist.LogNormal(0.0, 0.1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(w * x, noise * scale), obs=y)


def location(y, size=8):
    mu = pyro.sample("mu", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    with pyro.plate("rows", size):
        pyro.sample("y", dist.Normal(mu[0], mu[1].exp()), obs=y)


def grouped(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(mu, 1.0)), 1.0), obs=y)


def steps(y):
    a, previous = pyro.sample("a", dist.Uniform(-1.0, 1.0)), 0.0
    for t in range(len(y)):
        previous = pyro.sample(f"y_{t}", dist.Normal(a * previous, 1.0), obs=y[t])


def supports(y):
    top = pyro.sample("top", dist.HalfCauchy(1.0))
    inner = pyro.sample("inner", dist.Uniform(0.0, top))
    share = pyro.sample("share", dist.Dirichlet(torch.ones(3)))
    pyro.sample("y", dist.Normal(inner + share[0], 0.5), obs=y)


def integers(y):
    flag = pyro.sample("flag", dist.Bernoulli(0.4))
    kind = pyro.sample("kind", dist.Categorical(torch.ones(3)))
    hot = pyro.sample("hot", dist.OneHotCategorical(torch.ones(3)))
    count = pyro.sample("count", dist.Poisson(4.0))
    hits = pyro.sample("hits", dist.Binomial(20, 0.3))
    pyro.sample("y", dist.Normal(flag + kind + hot[0] + count + hits, 1.0), obs=y)


def angle(y):
    pyro.sample("y", dist.VonMises(pyro.sample("phi", dist.VonMises(0.0, 1.0)), 4.0), obs=y)


def simulator(x):
    theta = pyro.sample("theta", dist.Uniform(-torch.ones(2), 1.0).to_event(1))
    pyro.deterministic("x", theta + 0.1 * pyro.sample("noise", dist.Normal(0.0, 1.0)))


def in_dict(data, scale):
    line(data["x"], data["y"], scale)


def shops(group, x):
    level = pyro.sample("level", dist.Normal(torch.arange(4.0), 0.3).to_event(1))
    with pyro.plate("rows", len(x)):
        return pyro.sample("y", dist.Normal(level[group] + x, 0.5))


def trials(x, n):
    return pyro.sample("y", dist.Binomial(n, logits=x + pyro.sample("b", dist.Normal(0.0, 0.3))))


def classes(x):
    logits = x[:, None] * pyro.sample("w", dist.Normal(torch.arange(3.0), 1.0).to_event(1))
    return pyro.sample("y", dist.Categorical(logits=logits))


def clusters(y):
    loc = pyro.sample("loc", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    with pyro.plate("rows", len(y)):
        k = pyro.sample("k", dist.Categorical(torch.ones(2)), infer={"enumerate": "parallel"})
        pyro.sample("y", dist.Normal(loc[k], 0.5), obs=y)


def fitted(y, x=X, **options):
    return lambda: urcd.fit(x, y, steps=10, **options)


def distilled(model, *args, **options):
    return lambda: urcd.distill(model, *args, num_simulations=2000, steps=10, **options)


def quantile(*args):
    return lambda law: law(*(x[:4] for x in args)).icdf(torch.tensor(0.9))


def density(y, *args):
    return lambda law: law(*(x[:4] for x in args)).log_prob(torch.as_tensor(y))


def with_parts(law):
    return torch.cat([law(X[:4]).mean.flatten(), *map(torch.ravel, law.uncertainty(X[:4]))])


def amortized(model, size, *args, trained_on=None, modules=dict, **options):
    """The answer is each latent and the guide's density, at one vector of the network's."""

    def train():
        given = args if trained_on is None else [trained_on]
        settings = {"family": "joint", "num_simulations": 200, **options, **modules()}
        return urcd.amortize(model, *given, steps=10, **settings)

    def answer(guide):
        fixed = pyro.condition(guide, {"_amortized_latent": torch.linspace(0.3, -0.2, size)})
        trace = pyro.poutine.trace(fixed).get_trace(*args)
        latents = [value.flatten() for value in trace.nodes["_RETURN"]["value"].values()]
        return torch.cat([*latents, trace.log_prob_sum()[None]])

    return Case(train, answer, lambda: {"model": model, **modules()})


def autoguide(model, *args, hide=(), modules=dict, **options):
    def train():
        guide = urcd.AutoMixture(pyro.poutine.block(model, hide=hide), 2, **options, **modules())
        elbo = pyro.infer.TraceEnum_ELBO(max_plate_nesting=1, strict_enumeration_warning=False)
        pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.1}), elbo).step(*args)
        return guide

    def answer(guide):
        return torch.cat([value.flatten() for value in guide.median(*args).values()])

    return Case(train, answer, lambda: {"model": model, **modules()})


def covariates():
    size = int(torch.randint(3, 12, ()))
    return torch.randn(size), torch.zeros(size), 0.5 + torch.rand(()).item()


def small(*sizes):
    return nn.Sequential(nn.Unflatten(0, (-1, 1)), nn.Linear(*sizes))


POSITIVE, COUNTS = dist.constraints.positive, dist.constraints.nonnegative_integer
PAIRS = torch.stack([WAVE, 1.1 - WAVE.roll(3) ** 2], 1)
N = torch.arange(40) % 8 + 1
CASES = {
    "dates": Case(fitted(WAVE.double().numpy(), DATED), quantile(DATED)),
    "labels": Case(fitted(["yes", "no", "no"] * 8 + ["yes"] * 16), lambda law: law(X[:4]).probs),
    "counts": Case(fitted((9 * WAVE).long(), support=COUNTS), density(3.0, X)),
    "bounded": Case(fitted(WAVE, support=dist.constraints.unit_interval), quantile(X)),
    "vectors": Case(fitted(PAIRS, support=POSITIVE), density([0.5, 0.8], X)),
    "chain": Case(fitted(PAIRS, components=urcd.Chain(2, (2,))), density([0.5, 0.8], X)),
    "atoms": Case(fitted(WAVE, components=urcd.MovingAtoms(4)), lambda law: law(X[:4]).mean),
    "medoids": Case(
        lambda: urcd.fit_medoids(X, X[:, None] + X[:9], 4, num_atoms=2, steps=5),
        lambda law: law(X[:4]).mean,
    ),
    "distilled": Case(distilled(line, X, site="y", uncertainty=True), with_parts),
    "distilled_classes": Case(distilled(classes, X, uncertainty=True), with_parts),
    "distilled_groups": Case(distilled(shops, GROUP, X), quantile(GROUP, X)),
    "distilled_trials": Case(distilled(trials, X, N), density(1.0, X, N)),
    "likelihood": Case(distilled(line, X, site="y", given=["w", "scale"]), quantile(X, X, X + 0.9)),
    "ensemble": Case(
        lambda: urcd.distill([nn.Linear(1, 1), nn.Linear(1, 1)], X[:, None]),
        lambda law: law(X[:4]).mean,
        lambda: {"model": [nn.Linear(1, 1), nn.Linear(1, 1)]},
    ),
    "set": amortized(location, 2, Y, 8),
    "set_with_covariates": amortized(line, 2, X[:5], Y[:5], 0.7, trained_on=covariates),
    "series": amortized(steps, 1, Y, encoder="series"),
    "grouped": amortized(grouped, 9, Y),
    "chain_guide": amortized(supports, 4, Y[3], family="chain"),
    "integers": amortized(integers, 5, Y[3] + 9),
    "angle": amortized(angle, 1, Y[3]),
    "box": amortized(simulator, 2, Y[:2], sites="theta"),
    "dict": amortized(in_dict, 2, {"x": X[:8], "y": Y}, 0.5),
    "own_encoder": amortized(grouped, 9, Y, modules=lambda: {"encoder": nn.Linear(8, 2)}),
    "low_rank": autoguide(grouped, Y, rank=2),
    "diagonal": autoguide(location, Y, rank=0),
    "summed_out": autoguide(clusters, Y, hide=["k"]),
    "encoded": autoguide(grouped, Y, modules=lambda: {"encoders": {"z": small(1, 3)}}),
    "auto_angle": autoguide(angle, Y[3])._replace(answer=lambda g: g.get_posterior().mean),
}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    expected = json.loads((folder / "expected.json").read_text())
    for name, case in CASES.items():
        if name not in expected:
            pyro.set_rng_seed(0)
            pyro.clear_param_store()
            trained = case.train()
            urcd.save(trained, folder / f"{name}.urcd")
            expected[name] = case.answer(trained).tolist()
    lines = (f"{json.dumps(name)}: {json.dumps(answer)}" for name, answer in expected.items())
    (folder / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
