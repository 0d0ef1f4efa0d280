"""Models in the style of Pyro's examples and tutorials, against sequential `Predictive`."""

import pyro
import pyro.contrib.gp as gp
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive, config_enumerate
from pyro.infer.autoguide import AutoNormal
from pyro.infer.reparam import (
    DiscreteCosineReparam,
    LocScaleReparam,
    ProjectedNormalReparam,
    StableReparam,
)
from pyro.ops.indexing import Vindex
from scipy import stats
from torch import nn

import pyro_urcd as urcd


def baseball():
    @poutine.reparam(config={"ability": LocScaleReparam(0.0)})
    def model(at_bats, hits):
        level = pyro.sample("level", dist.Normal(-1.0, 1.0))
        spread = pyro.sample("spread", dist.HalfCauchy(1.0))
        with pyro.plate("players", len(at_bats)):
            ability = pyro.sample("ability", dist.Normal(level, spread))
            pyro.sample("y", dist.Binomial(at_bats, logits=ability), obs=hits)

    return model, (torch.full((6,), 45.0), torch.arange(10.0, 16))


def mixture():
    @config_enumerate
    def model(data):
        weights = pyro.sample("weights", dist.Dirichlet(torch.full((2,), 0.5)))
        with pyro.plate("components", 2):
            centres = pyro.sample("centres", dist.Normal(0.0, 10.0))
        with pyro.plate("data", len(data)):
            label = pyro.sample("label", dist.Categorical(weights))
            pyro.sample("y", dist.Normal(centres[label], 1.0), obs=data)

    return model, (torch.tensor([0.0, 1, 10, 11, 12]),)


def hidden_markov():
    def model(tunes, lengths):
        moves = pyro.sample("moves", dist.Dirichlet(2 * torch.eye(3) + 0.5).to_event(1))
        notes = pyro.sample("notes", dist.Beta(1.0, 2.0).expand([3, 4]).to_event(2))
        keys, state = pyro.plate("keys", 4, dim=-1), 0
        with pyro.plate("tunes", len(tunes), dim=-2) as batch:
            for t in pyro.markov(range(int(lengths.max()))):
                with poutine.mask(mask=(t < lengths[batch]).unsqueeze(-1)):
                    law = dist.Categorical(moves[state])
                    state = pyro.sample(f"state_{t}", law, infer={"enumerate": "parallel"})
                    with keys:
                        law = dist.Bernoulli(notes[state.squeeze(-1)])
                        pyro.sample("y" if t == 2 else f"y_{t}", law, obs=tunes[batch, t])

    return model, (torch.rand(2, 3, 4).round(), torch.tensor([3, 2]))


def topics():
    @config_enumerate
    def model(words):
        with pyro.plate("topics", 3):
            vocabulary = pyro.sample("vocabulary", dist.Dirichlet(torch.ones(7)))
        with pyro.plate("documents", words.shape[1]):
            shares = pyro.sample("shares", dist.Dirichlet(torch.ones(3)))
            with pyro.plate("words", len(words)):
                topic = pyro.sample("topic", dist.Categorical(shares))
                pyro.sample("y", dist.Categorical(Vindex(vocabulary)[topic]), obs=words)

    return model, (torch.randint(7, (5, 4)),)


def autoencoder():
    decoder = nn.Sequential(nn.Linear(2, 8), nn.Softplus(), nn.Linear(8, 9), nn.Sigmoid())

    def model(images):
        pyro.module("decoder", decoder)
        with pyro.plate("data", len(images)):
            code = pyro.sample(
                "code", dist.Normal(images.new_zeros(len(images), 2), 3.0).to_event(1)
            )
            pyro.sample("y", dist.Bernoulli(decoder(code)).to_event(1), obs=images.reshape(-1, 9))

    return model, (torch.rand(4, 3, 3).round(),)


def capture_recapture():
    def model(history):
        survival, detection = (pyro.sample(name, dist.Beta(4.0, 2.0)) for name in ("phi", "rho"))
        alive = torch.ones(len(history))
        with pyro.plate("animals", len(history)):
            for t in pyro.markov(range(history.shape[1])):
                law = dist.Bernoulli(survival * alive)
                alive = pyro.sample(f"alive_{t}", law, infer={"enumerate": "parallel"})
                name = "y" if t == 2 else f"y_{t}"
                pyro.sample(name, dist.Bernoulli(detection * alive), obs=history[:, t])

    return model, (torch.tensor([[1.0, 0, 1], [0, 0, 0], [1, 1, 0]]),)


def volatility(reparameterized=False):
    def model(returns):
        stability = pyro.sample("stability", dist.Uniform(0.9, 2.0))
        skew = pyro.sample("skew", dist.Uniform(-0.5, 0.5))
        steps = pyro.sample("steps", dist.Normal(0.0, 0.3).expand(returns.shape).to_event(1))
        law = dist.Stable(stability, skew, steps.cumsum(-1).exp())
        pyro.sample("y", law.to_event(1), obs=returns)

    config = {"steps": DiscreteCosineReparam(), "y": StableReparam()} if reparameterized else {}
    return poutine.reparam(model, config), (torch.randn(6),)


def state_space():
    def model(series):
        decay = pyro.sample("decay", dist.Uniform(0.0, 1.0))
        noise = pyro.sample("noise", dist.LogNormal(torch.zeros(2), 0.3).to_event(1))
        start = dist.MultivariateNormal(torch.zeros(2), torch.eye(2))
        step = dist.MultivariateNormal(torch.zeros(2), scale_tril=noise.diag_embed())
        error = dist.Normal(torch.zeros(1), 0.2).to_event(1)
        moves, reading = decay * torch.eye(2), torch.ones(2, 1)
        law = dist.GaussianHMM(start, moves, step, reading, error, duration=len(series))
        pyro.sample("y", law, obs=series)

    return model, (torch.randn(7, 1),)


def gaussian_process():
    kernel = gp.kernels.RBF(1)
    kernel.lengthscale = pyro.nn.PyroSample(dist.LogNormal(0.0, 0.5))
    x = torch.linspace(0, 3, 6)
    return gp.models.GPRegression(x, x.sin(), kernel, noise=torch.tensor(0.1)).model, ()


def partly_missing():
    def model(x, y, seen):
        slope = pyro.sample("slope", dist.Normal(1.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(slope * x, 0.5), obs=y, obs_mask=seen)

    return model, (torch.arange(4.0), torch.zeros(4), torch.tensor([True, False, False, True]))


def censoring():
    def model(limit, time, ended):
        rate = pyro.sample("rate", dist.Gamma(4.0, 2.0))
        with pyro.plate("patients", len(time)):
            with poutine.mask(mask=ended):
                pyro.sample("y", dist.Exponential(rate), obs=time)
            with poutine.mask(mask=~ended):
                law = dist.Bernoulli(1 - dist.Exponential(rate).cdf(limit))
                pyro.sample("outlived", law, obs=torch.ones(len(time)))

    time = torch.tensor([0.5, 2.0, 1.0])
    return model, (torch.full((3,), 2.0), time, time < 2)


def directions():
    @poutine.reparam(config={"mean": ProjectedNormalReparam()})
    def model(seen):
        mean = pyro.sample("mean", dist.ProjectedNormal(torch.ones(3)))
        with pyro.plate("rows", len(seen)):
            pyro.sample("y", dist.ProjectedNormal(4 * mean), obs=seen)

    return model, (torch.eye(3),)


MODELS = {
    "stable with auxiliaries": lambda: volatility(True),
    **{
        make.__name__: make
        for make in (
            *(baseball, mixture, hidden_markov, topics, autoencoder, capture_recapture),
            *(volatility, state_space, gaussian_process, partly_missing, censoring, directions),
        )
    },
}


def assert_same_law(ours, theirs):
    for name, value in theirs.items():
        first, second = (v.reshape(len(v), -1).double() for v in (ours[name], value))
        direction = torch.linspace(1, 2, first.shape[1]).double()
        pair = ((v @ direction).round(decimals=6) for v in (first, second))
        assert stats.ks_2samp(*pair, method="asymp").pvalue > 1e-5, name


@pytest.mark.parametrize("name", MODELS)
def test_the_prior_predictive(name):
    model, args = MODELS[name]()
    sims = urcd.simulate(model, *args, num_samples=4000)
    assert sims.vectorized, sims.reason
    assert_same_law(sims, Predictive(poutine.uncondition(model), num_samples=200)(*args))
    assert (
        sims.structure.sites["y_observed" if name == "partly_missing" else "y"].role == "observed"
    )


@pytest.mark.parametrize(
    "name",
    ["baseball", "autoencoder", "stable with auxiliaries", "state_space", "gaussian_process"],
)
def test_the_posterior_predictive(name):
    model, args = MODELS[name]()
    guide = AutoNormal(model, init_loc_fn=pyro.infer.autoguide.init_to_sample)
    guide(*args)
    sims = urcd.simulate(model, *args, guide=guide, num_samples=4000)
    assert sims.vectorized, sims.reason
    assert_same_law(
        sims, Predictive(poutine.uncondition(model), guide=guide, num_samples=200)(*args)
    )


@pytest.mark.parametrize("name", ["mixture", "hidden_markov", "topics", "capture_recapture"])
def test_summed_out_latents_follow_infer_discrete(name):
    model, args = MODELS[name]()
    structure = urcd.describe(model, *args)
    discrete = [name for name, site in structure.sites.items() if site.is_enumerable]
    guide = AutoNormal(
        poutine.block(model, hide=discrete), init_loc_fn=pyro.infer.autoguide.init_to_sample
    )
    guide(*args)
    sims = urcd.simulate(model, *args, guide=guide, num_samples=4000)
    assert sims.vectorized, sims.reason

    def draw():
        given = pyro.condition(model, guide(*args))
        inferred = pyro.infer.infer_discrete(given, first_available_dim=-3)
        return poutine.trace(inferred).get_trace(*args).nodes

    runs = [draw() for _ in range(100)]
    assert_same_law(sims, {n: torch.stack([run[n]["value"] for run in runs]) for n in discrete})
