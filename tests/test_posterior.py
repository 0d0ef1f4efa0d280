import copy
import itertools
import math
import pickle

import arviz as az
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from pyro import poutine
from pyro.distributions import constraints
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoNormal
from pyro.infer.reparam import LocScaleReparam, NeuTraReparam
from pyro.nn import PyroModule, PyroSample
from torch import nn

import pyro_urcd as urcd

Y = torch.tensor([0.3, 1.5, -0.4, 1.1, 0.9, 2.0])
MEAN, DEVIATION = Y.sum().item() / 7, 7**-0.5
EVIDENCE = scipy.stats.multivariate_normal(cov=np.eye(6) + 1).logpdf(Y)


def normal(name, *shape, scale=1.0):
    return pyro.sample(name, dist.Normal(0.0, scale).expand(shape).to_event(len(shape)))


def flat(name, support=constraints.real, *shape):
    return pyro.sample(name, dist.ImproperUniform(support, (), shape))


def plain(y):
    mu = normal("mu")
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def assert_moments(draws, mean, deviation, tolerance=0.12):
    mean, deviation = torch.as_tensor(mean).double(), torch.as_tensor(deviation).double()
    assert ((draws.double().mean(0) - mean) / deviation).abs().max() < tolerance
    assert (draws.double().std(0) / deviation - 1).abs().max() < tolerance


def assert_on_grid(post, log_density, **axes):
    """Compare with quadrature; return the logarithm of the integral."""
    grid = torch.meshgrid(*(axis.double() for axis in axes.values()), indexing="ij")
    values = log_density(*(own.flatten() for own in grid))
    weights = values.softmax(0)
    assert post.reliable
    for name, own in zip(axes, grid, strict=True):
        mean = weights @ own.flatten()
        assert_moments(post.samples[name], mean, (weights @ (own.flatten() - mean) ** 2).sqrt())
    return float(values.logsumexp(0)) + sum(math.log(a[1] - a[0]) for a in axes.values())


def subsampled(y):
    mu = normal("mu")
    with pyro.plate("rows", len(y), subsample_size=2) as rows:
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y[rows])


def with_factor(y):
    pyro.factor("y", dist.Normal(normal("mu"), 1.0).log_prob(y).sum())


def masked(y):
    mu, padded = normal("mu"), torch.cat([y, torch.full((2,), 50.0)])
    with pyro.plate("rows", 8), poutine.mask(mask=torch.arange(8) < 6):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=padded)


def with_gaps(y):
    mu, padded = normal("mu"), torch.cat([y, torch.full((2,), math.nan)])
    with pyro.plate("rows", 8):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=padded, obs_mask=~padded.isnan())


def with_branch(y):
    mu = normal("mu")
    pyro.sample("y", dist.Normal(mu if mu > 0 else -abs(mu), 1.0).expand([6]).to_event(1), obs=y)


def through_numpy(y):
    pyro.factor("y", torch.tensor(scipy.stats.norm.logpdf(y.numpy(), normal("mu").item()).sum()))


def in_place(y):
    mu, centres = normal("mu"), torch.zeros(6)
    for row in range(6):
        centres[row] = mu
    pyro.sample("y", dist.Normal(centres, 1.0).to_event(1), obs=y)


def through_a_layer(y, layer=nn.Linear(1, 6).requires_grad_(False)):  # noqa: B008
    centres = (layer(normal("mu")[None]) - layer.bias) / layer.weight[:, 0]
    pyro.sample("y", dist.Normal(centres, 1.0).to_event(1), obs=y)


def conditioned(y):
    with poutine.condition(data={"y": y}):
        pyro.sample("y", dist.Normal(normal("mu"), 1.0).expand([6]).to_event(1))


@pytest.mark.parametrize(
    "model",
    [
        plain,
        subsampled,
        with_factor,
        masked,
        with_gaps,
        with_branch,
        through_numpy,
        in_place,
        through_a_layer,
        conditioned,
    ],
)
def test_one_posterior_written_in_many_ways(model):
    post = urcd.posterior(model, Y, num_samples=1000, seed=0)
    assert post.reliable
    assert_moments(post.samples["mu"], MEAN, DEVIATION, 0.15)
    assert post.log_evidence == pytest.approx(EVIDENCE, abs=0.06)
    assert (post.samples["mu"].shape, post.samples["mu"].dtype) == ((1000,), torch.float32)


def test_gaps_are_imputed():
    imputed = urcd.posterior(with_gaps, Y, seed=0).samples["y"]
    assert torch.equal(imputed[:, :6], Y.expand(4000, 6))
    assert_moments(imputed[:, 6:], MEAN, (8 / 7) ** 0.5)


def test_data_as_users_hold_them_and_no_mark_on_the_process():
    states = torch.get_rng_state(), np.random.get_state()[1].copy()
    forms = Y, Y.tolist(), Y.double().numpy(), pd.Series(Y.numpy())
    first, *others = (urcd.posterior(plain, y, seed=3).samples["mu"] for y in forms)
    assert all(torch.equal(first, other) for other in others)
    assert torch.equal(states[0], torch.get_rng_state())
    assert (states[1] == np.random.get_state()[1]).all()
    assert (torch.get_default_dtype(), list(pyro.get_param_store().keys())) == (torch.float32, [])
    with torch.inference_mode():
        assert torch.equal(urcd.posterior(plain, Y, seed=3).samples["mu"], first)


def test_on_a_device(device):
    def model(y):
        mu = pyro.sample("mu", dist.Normal(y.new_zeros(()), 1.0))
        pyro.sample("y", dist.Normal(mu, 1.0).expand([6]).to_event(1), obs=y)

    draws = urcd.posterior(model, Y.to(device), seed=0).samples["mu"]
    assert draws.device.type == device.type
    assert_moments(draws.cpu(), MEAN, DEVIATION)


def test_float32_rounding_does_not_decide():
    def clock(y):
        mu = pyro.sample("mu", dist.Normal(1.7e9, 1000.0))
        pyro.sample("y", dist.Normal(mu, 100.0).expand([30]).to_event(1), obs=y)

    y = 1.7e9 + 300 + 100 * np.random.default_rng(0).normal(size=30)
    for post in (
        urcd.posterior(clock, y, seed=0),
        urcd.amortize(clock, y, steps=5, seed=0).posterior(y, seed=0),
    ):
        assert post.reliable
        assert_moments(post.samples["mu"], y.mean(), 100 / 30**0.5)


def test_a_badly_scaled_regression_with_flat_priors():
    year = 2000 + 20 * torch.rand(50)
    y = 3e4 * year + 1e5 * torch.randn(50)

    def model():
        w, scale = flat("w", constraints.real, 2), flat("scale", constraints.positive)
        pyro.sample("y", dist.Normal(w[0] + w[1] * year, scale).to_event(1), obs=y)

    post, line = urcd.posterior(model, seed=0), scipy.stats.linregress(year.double(), y.double())
    deviations = np.array([line.intercept_stderr, line.stderr]) * (48 / 45) ** 0.5
    assert (post.reliable, post.log_evidence) == (True, None)
    assert_moments(post.samples["w"], [line.intercept, line.slope], deviations)


@pytest.mark.parametrize("size", [1, 5, 20])
@pytest.mark.parametrize("part", [dist.Normal, dist.Laplace])
def test_far_modes_have_their_weights(size, part):
    loc = torch.tensor([[0.0], [40 / size**0.5]]).expand(2, size)
    law = dist.MixtureSameFamily(
        dist.Categorical(torch.tensor([0.2, 0.8])), part(loc, 1.0).to_event(1)
    )

    def model():
        pyro.factor("density", law.log_prob(flat("z", constraints.real, size)))

    post = urcd.posterior(model, seed=0)
    assert post.reliable
    assert (post.samples["z"].sum(1) > 20 * size**0.5).float().mean() == pytest.approx(
        0.8, abs=0.035
    )
    assert (post.log_prob(post.samples) - law.log_prob(post.samples["z"])).mean().abs() < 0.1 * size


def test_a_slab_under_a_spike_is_found():
    parts = dist.Normal(torch.zeros(2, 4), torch.tensor([[0.02], [1.0]])).to_event(1)
    law = dist.MixtureSameFamily(dist.Categorical(torch.ones(2)), parts)
    post = urcd.posterior(
        lambda: pyro.factor("f", law.log_prob(flat("z", constraints.real, 4))), seed=0
    )
    assert post.reliable
    assert (post.samples["z"].norm(dim=1) < 0.15).float().mean().item() == pytest.approx(
        0.5, abs=0.04
    )


def test_skewed_latents_need_chains_and_have_an_evidence():
    y = torch.poisson(torch.full((50,), 2.0))

    def model():
        with pyro.plate("units", 50):
            pyro.sample("y", dist.Poisson(pyro.sample("rate", dist.Gamma(1.0, 0.5))), obs=y)

    post = urcd.posterior(model, seed=0)
    assert (post.method, post.reliable, post.pareto_k) == ("chains", True, None)
    assert_moments(post.samples["rate"], (1 + y) / 1.5, (1 + y).sqrt() / 1.5, 0.15)
    assert post.log_evidence == pytest.approx(
        dist.GammaPoisson(1.0, 0.5).log_prob(y).sum().item(), abs=0.15
    )
    export = urcd.to_arviz(post, num_samples=10)
    assert export["posterior"]["rate"].shape == (8, 500, 50)
    assert export["sample_stats"]["diverging"].sum() <= post.divergences
    assert az.rhat(export)["rate"].max() < 1.02
    assert az.ess(export)["rate"].min() > 1200


@pytest.mark.parametrize("form", ["centred", "reparameterised", "vector"])
@pytest.mark.parametrize(("count", "noise"), [(8, 1.5), (300, 0.5)])
def test_hierarchies(form, count, noise):
    y = 1 + (0.5 + noise**2) ** 0.5 * torch.special.ndtri((torch.arange(count) + 0.5) / count)

    def model():
        mu, tau = normal("mu"), pyro.sample("tau", dist.HalfNormal(1.0))
        if form == "vector":
            with pyro.plate("pairs", count // 2):
                prior = dist.MultivariateNormal(mu.expand(2), scale_tril=tau * torch.eye(2))
                theta = pyro.sample("theta", prior).flatten()
        else:
            with pyro.plate("groups", count):
                theta = pyro.sample("theta", dist.Normal(mu, tau))
        pyro.sample("y", dist.Normal(theta, noise).to_event(1), obs=y)

    def log_density(mu, tau):
        data = dist.Normal(mu[:, None], (tau[:, None] ** 2 + noise**2).sqrt()).log_prob(y).sum(1)
        return data + dist.Normal(0, 1.0).log_prob(mu) + dist.HalfNormal(1.0).log_prob(tau)

    config = {"theta": LocScaleReparam(0.0)} if form == "reparameterised" else {}
    post = urcd.posterior(poutine.reparam(model, config), seed=0)
    axes = {"mu": torch.linspace(-2, 3.5, 200), "tau": torch.linspace(0.01, 3.99, 200)}
    assert post.log_evidence == pytest.approx(assert_on_grid(post, log_density, **axes), abs=0.1)
    assert post.samples["theta"][0].numel() == count


def test_supports_that_move_and_lags():
    def model(y):
        top = pyro.sample("top", dist.Uniform(0.0, 2.0))
        slope = pyro.sample("slope", dist.Uniform(0.0, top))
        pyro.sample("y", dist.Normal(slope * y[:-1], 1.0).to_event(1), obs=y[1:])

    def log_density(top, slope):
        data = dist.Normal(slope[:, None] * Y[:-1], 1.0).log_prob(Y[1:]).sum(1)
        return (data - top.log()).where(slope < top, -torch.inf)

    post = urcd.posterior(model, Y, seed=0)
    assert_on_grid(
        post,
        log_density,
        top=torch.linspace(0.004, 2, 500),
        slope=torch.linspace(0.002, 1.998, 500),
    )
    draws = urcd.simulate(model, Y, guide=post.guide, num_samples=4000, roles={"y": "fixed"})
    assert (draws["slope"] < draws["top"]).all()
    assert_moments(draws["slope"], post.samples["slope"].mean(), post.samples["slope"].std())
    assert post.guide.median()["slope"].item() == pytest.approx(
        post.samples["slope"].median().item(), abs=0.05
    )
    assert post.log_prob({"top": 0.5, "slope": [0.2, 0.7]}).isinf().tolist() == [False, True]


def test_overflow_and_rounding_far_out_are_no_modes():
    def model():
        noise = dist.Normal(torch.zeros(1), pyro.sample("s", dist.LogNormal(0.0, 1.0))).to_event(1)
        first, error = (dist.Normal(torch.zeros(1), own).to_event(1) for own in (1.0, 0.5))
        law = dist.GaussianHMM(first, torch.eye(1), noise, torch.eye(1), error)
        pyro.sample("y", law, obs=Y[:, None])

    def log_density(s):
        steps = torch.arange(1, 7)
        covariance = 1 + s[:, None, None] ** 2 * steps.minimum(steps[:, None]) + torch.eye(6) / 4
        data = dist.MultivariateNormal(torch.zeros(6).double(), covariance).log_prob(Y)
        return data + dist.LogNormal(0.0, 1.0).log_prob(s)

    assert_on_grid(
        urcd.posterior(model, max_time=20, seed=0), log_density, s=torch.linspace(0.005, 8, 800)
    )


def test_a_wall_that_the_data_set():
    def model(y):
        top = pyro.sample("top", dist.Exponential(0.1))
        pyro.sample("y", dist.Uniform(-1.0, top).expand([6]).to_event(1), obs=y)

    axis = torch.linspace(2.002, 30, 7000)
    assert_on_grid(
        urcd.posterior(model, Y, seed=0), lambda t: -t / 10 - 6 * (t + 1).log(), top=axis
    )


def clusters(y):
    shift = normal("shift")
    with pyro.plate("rows", len(y)):
        k = pyro.sample("k", dist.Bernoulli(0.3))
        pyro.sample("y", dist.Normal(pyro.deterministic("centre", shift + 2 * k), 0.7), obs=y)


def assert_clusters(post, y):
    def parts(shift):
        centres = shift[:, None, None] + torch.tensor([0.0, 2.0])
        return dist.Normal(centres, 0.7).log_prob(y[:, None]) + torch.tensor([0.7, 0.3]).log()

    def log_density(shift):
        return parts(shift).logsumexp(2).sum(1) + dist.Normal(0, 1.0).log_prob(shift)

    axis = torch.linspace(-3, 3, 1000)
    assert post.log_evidence == pytest.approx(
        assert_on_grid(post, log_density, shift=axis), abs=0.08
    )
    chances = log_density(axis).softmax(0) @ parts(axis).softmax(2)[..., 1]
    assert (post.samples["k"].mean(0) - chances).abs().max() < 0.06
    assert torch.allclose(
        post.samples["centre"], post.samples["shift"][:, None] + 2 * post.samples["k"], atol=1e-5
    )


def test_discrete_latents_are_summed_out_and_drawn():
    y = 2 * (torch.arange(40) % 3 == 0) + 0.7 * torch.randn(40)
    assert_clusters(urcd.posterior(clusters, y, seed=0), y)
    guide = urcd.amortize(clusters, y, steps=5, num_simulations=500, seed=0)
    assert_clusters(guide.posterior(y + 0.2, num_samples=4000, seed=0), y + 0.2)


@pytest.mark.parametrize("plated", [True, False])
def test_discrete_latents_that_cannot_be_enumerated(plated):
    worth = torch.tensor([1.0, 2.0, 2.5])

    def model():
        if plated:  # under enumeration, this sum would silently run over the wrong axis
            with pyro.plate("coins", 3):
                heads = pyro.sample("heads", dist.Bernoulli(0.5))
        else:
            heads = pyro.sample("heads", dist.Bernoulli(0.5).expand([3]).to_event(1))
        pyro.sample("y", dist.Normal((heads * worth).sum(), 0.7), obs=torch.tensor(3.0))

    every = torch.tensor(list(itertools.product([0.0, 1.0], repeat=3)))
    chances = dist.Normal(every @ worth, 0.7).log_prob(torch.tensor(3.0)).softmax(0) @ every
    post = urcd.posterior(model, seed=0)
    assert post.reliable
    assert torch.allclose(post.samples["heads"].mean(0), chances, atol=0.045)


def test_only_discrete_latents():
    def model():
        k = pyro.sample("k", dist.Categorical(torch.tensor([0.2, 0.3, 0.5])))
        pyro.sample("y", dist.Normal(1.0 * k, 1.0), obs=torch.tensor(0.0))

    joint = (
        torch.tensor([0.2, 0.3, 0.5])
        * dist.Normal(torch.arange(3.0), 1.0).log_prob(torch.zeros(())).exp()
    )
    post = urcd.posterior(model, seed=0)
    assert post.log_evidence == pytest.approx(joint.sum().log().item(), abs=1e-5)
    assert torch.allclose(post.samples["k"].bincount() / 4000, joint / joint.sum(), atol=0.04)


def test_a_module_with_random_weights_feeds_simulate():
    class Line(PyroModule):
        def __init__(self):
            super().__init__()
            self.layer = PyroModule[nn.Linear](2, 1, bias=False)
            self.layer.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 2]).to_event(2))

        def forward(self, x, y=None):
            centre = self.layer(x).squeeze(-1)
            with pyro.plate("rows", len(x)):
                pyro.sample("y", dist.Normal(centre, 1.0), obs=y)

    model, x, new = Line(), torch.randn(6, 2), torch.tensor([[3.0, -2.0]])
    covariance = torch.linalg.inv(torch.eye(2) + x.T @ x)
    post = urcd.posterior(model, x, Y, seed=0)
    draws = urcd.simulate(model, new, posterior_samples=post)["y"]
    assert_moments(draws, new @ covariance @ x.T @ Y, (1 + new @ covariance @ new.T).sqrt()[0])


def banana():
    z = normal("z", 2, scale=10.0)
    pyro.factor("bend", -(z[..., 0] ** 2) / 2 - (z[..., 1] - z[..., 0] ** 2) ** 2 / 0.18)


def test_a_guide_is_checked_and_corrected():
    guide = AutoNormal(banana)
    svi = SVI(banana, guide, pyro.optim.Adam({"lr": 0.03}), Trace_ELBO())
    for _ in range(150):
        svi.step()
    with pytest.warns(UserWarning, match="The guide is off: z is 0.[0-4]"):
        post = urcd.posterior(banana, guide=guide, seed=0)
    assert post.reliable
    assert post.guide_errors["z"].width < 0.5
    assert post.samples["z"][:, 0].std() == pytest.approx(0.95, abs=0.1)
    again = urcd.posterior(banana, guide=post.guide, seed=1)
    assert "matches" in repr(again)


def test_a_guide_with_a_missing_mode_or_no_width():
    def model():
        pyro.sample("y", dist.Normal(normal("z") ** 2, 0.1), obs=torch.tensor(1.0))

    guide = AutoDelta(model)
    guide()
    with pytest.warns(UserWarning, match="0.00 times as wide"):
        post = urcd.posterior(model, guide=guide, seed=0)
    assert (post.samples["z"] > 0).float().mean() == pytest.approx(0.5, abs=0.04)


def scaled(y):
    mu, scale = normal("mu"), pyro.sample("scale", dist.Gamma(3.0, 3.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mu, scale), obs=y)


def test_the_fitted_guide_is_an_ordinary_one(tmp_path):
    post = urcd.posterior(scaled, Y, seed=0)
    guide = post.guide
    trace = poutine.trace(guide).get_trace(Y)
    point = {name: trace.nodes[name]["value"].detach() for name in ("mu", "scale")}
    assert post.log_prob(point).item() == pytest.approx(trace.log_prob_sum().item(), abs=1e-3)
    mu, scale = torch.meshgrid(
        torch.linspace(-3, 4, 200), torch.linspace(0.01, 5, 200), indexing="ij"
    )
    assert post.log_prob({"mu": mu, "scale": scale}).exp().mean() * 35 == pytest.approx(1, abs=0.02)
    urcd.save(guide, tmp_path / "guide")
    assert urcd.load(tmp_path / "guide", model=scaled).median() == guide.median()
    svi = SVI(scaled, guide, pyro.optim.Adam({"lr": 0.001}), Trace_ELBO())
    losses = [svi.step(Y) for _ in range(60)]
    assert np.median(losses) == pytest.approx(-post.log_evidence, abs=0.15)
    copied = pickle.loads(pickle.dumps(post))
    assert (copied.reliable, copy.deepcopy(copied).ess) == (True, post.ess)


def test_the_fitted_guide_serves_neutra():
    post = urcd.posterior(banana, seed=0)
    transform, noise = post.guide.get_transform(), torch.randn(5, 2)
    assert torch.allclose(transform.inv(transform(noise)), noise, atol=1e-3)
    jacobian = torch.autograd.functional.jacobian(transform, noise[0])
    found = transform.log_abs_det_jacobian(noise[0], transform(noise[0]))
    assert found.item() == pytest.approx(jacobian.logdet().item(), abs=1e-3)
    neutra = NeuTraReparam(post.guide)
    mcmc = MCMC(NUTS(neutra.reparam(banana), max_tree_depth=2), 10, 5, disable_progbar=True)
    mcmc.run()
    assert neutra.transform_sample(mcmc.get_samples()["z_shared_latent"])["z"].shape == (10, 2)
    draws = neutra.transform_sample(torch.randn(4000, 2))["z"]
    assert_moments(draws, post.samples["z"].mean(0), post.samples["z"].std(0), 0.15)


def test_amortized_results_have_densities():
    guide = urcd.amortize(plain, Y, steps=30, seed=0)
    exact, axis = guide.posterior(Y, seed=0), torch.linspace(-4, 5, 900)
    near = MEAN + DEVIATION * torch.tensor([-1.0, 0.0, 1.0])
    assert torch.allclose(
        exact.log_prob({"mu": near}), dist.Normal(MEAN, DEVIATION).log_prob(near), atol=0.12
    )
    assert exact.guide.median()["mu"] == pytest.approx(MEAN, abs=0.04)
    raw = guide.posterior(Y, correct=False, seed=0)
    masses = raw.log_prob({"mu": axis}).exp() * 0.01
    assert (raw.reliable, masses.sum().item()) == (None, pytest.approx(1, abs=0.01))
    assert (masses @ axis).item() == pytest.approx(raw.samples["mu"].mean().item(), abs=0.04)


def many_modes():
    pyro.sample("y", dist.Normal(normal("z", 10) ** 2, 0.1).to_event(1), obs=torch.ones(10))


def improper():
    pyro.sample("y", dist.Normal(flat("a") + flat("b"), 1.0), obs=torch.tensor(0.0))


def funnel():
    z = flat("z", constraints.real, 10)
    pyro.factor("density", dist.Normal(0.0, z[0].exp()).log_prob(z[1:]).sum() - z[0] ** 2 / 50)


@pytest.mark.parametrize("model", [many_modes, improper, funnel])
def test_what_is_too_hard_is_not_vouched_for(model):
    with pytest.warns(UserWarning, match="unreliable"):
        post = urcd.posterior(model, max_time=1, seed=0)
    assert post.reliable is False


def test_no_time_at_all(capsys):
    with pytest.warns(UserWarning, match="unreliable"):
        post = urcd.posterior(banana, max_time=0, progress=True, seed=0)
    assert (post.reliable, post.samples["z"].shape) == (False, (4000, 2))
    assert "%" in capsys.readouterr().err


def dropout(y):
    pyro.factor("noise", nn.functional.dropout(normal("z", 9), 0.5).sum())


def simulator(y):
    pyro.sample("y", dist.Delta(normal("mu") + torch.randn(6)).to_event(1), obs=y)


def counts(y):
    pyro.sample("y", dist.Poisson(normal("mu").exp()).expand([6]).to_event(1), obs=y)


def impossible(y):
    pyro.factor("never", normal("mu") - torch.inf)


def with_a_bug(y):
    mu = normal("mu")
    pyro.factor("bug", y @ torch.ones(6 if mu < 0.5 else 2))


@pytest.mark.parametrize(
    ("model", "y", "options", "message"),
    [
        (plain, Y, {"num_samples": 0}, "num_samples"),
        (plain, Y, {"num_samples": 2**30}, "limit"),
        (plain, Y, {"max_time": -1}, "max_time"),
        (plain, Y, {"guide": lambda y: normal("other")}, "none of the latents"),
        (plain, Y.log(), {}, "'y' have NaN"),
        (counts, Y, {}, "outside its support"),
        (dropout, Y, {}, "two densities"),
        (simulator, Y, {}, "no density"),
        (impossible, Y, {}, "zero or NaN"),
        (lambda y: None, Y, {}, "no latent"),
        (with_a_bug, Y, {}, "size"),
    ],
)
def test_mistakes_are_named(model, y, options, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        urcd.posterior(model, y, seed=0, **options)


def observe(law, value):
    pyro.sample("y", law, obs=torch.as_tensor(value))


def shifted(law, loc, scale=1.0):
    return dist.TransformedDistribution(law, dist.transforms.AffineTransform(loc, scale))


# Each observes something of a standard normal `a`, and has this log-likelihood.
BOUNDED = {
    "masked bound": (
        lambda a: observe(
            dist.Uniform(-5.0, a).expand([2]).mask(torch.tensor([True, False])).to_event(1),
            [0.5, 9.0],
        ),
        lambda a: (a > 0.5).log() - (a + 5).log(),
    ),
    "shifted": (
        lambda a: observe(shifted(dist.Exponential(1.0), a), 0.5),
        lambda a: (a < 0.5).log() + a - 0.5,
    ),
    "residual": (
        lambda a: observe(dist.Exponential(1.0), 0.5 - a),
        lambda a: (a < 0.5).log() + a - 0.5,
    ),
    "rate": (lambda a: observe(dist.Poisson(a + 1), 0.0), lambda a: (a > -1).log() - a - 1),
    "chance": (
        lambda a: observe(dist.Bernoulli(a.abs()), 1.0),
        lambda a: (a.abs() * (a.abs() < 1)).log(),
    ),
    "fraction": (
        lambda a: observe(dist.Poisson(a.exp(), validate_args=False), 1.5),
        lambda a: 1.5 * a - a.exp() - math.lgamma(2.5),
    ),
    "series": (
        lambda a: observe(
            dist.DiscreteHMM(torch.zeros(1), torch.zeros(1, 1), dist.Normal(a[None], 1.0)), Y
        ),
        lambda a: dist.Normal(a[:, None], 1.0).log_prob(Y).sum(1),
    ),
}


@pytest.mark.parametrize("name", BOUNDED)
def test_there_is_no_density_out_of_bounds(name):
    observation, log_likelihood = BOUNDED[name]
    post = urcd.posterior(lambda: observation(normal("a")), seed=0)
    prior, axis = dist.Normal(0.0, 1.0), torch.linspace(-4.499, 4.501, 3001)
    evidence = assert_on_grid(post, lambda a: log_likelihood(a) + prior.log_prob(a), a=axis)
    assert post.log_evidence == pytest.approx(evidence, abs=0.08)


@pytest.mark.parametrize(
    "prior",
    [
        shifted(dist.Beta(1.0, 1.0), -1.0, 2.0),
        dist.MixtureSameFamily(
            dist.Categorical(torch.ones(2)), dist.Normal(0.0, torch.tensor([0.5, 2.0]))
        ),
    ],
)
def test_priors_whose_supports_torch_declares_loosely(prior):
    post = urcd.posterior(lambda: pyro.sample("a", prior), seed=0)
    draws = prior.sample((100_000,))
    assert_moments(post.samples["a"], draws.mean(), draws.std())


@pytest.mark.parametrize("kind", ["vector", "simplex", "matrix"])
def test_masked_entries_that_reach_nothing_count_for_nothing(kind):
    mask = torch.tensor([True, False])

    def model():
        if kind == "vector":
            return pyro.sample("a", dist.Normal(torch.zeros(2), 3.0).mask(mask).to_event(1))
        law = dist.Dirichlet(torch.ones(3) * 2) if kind == "simplex" else dist.LKJCholesky(3, 2.0)
        with pyro.plate("rows", 2), poutine.mask(mask=mask):
            pyro.sample("a", law)

    assert urcd.posterior(model, seed=0).log_evidence == pytest.approx(0, abs=0.05)


def test_a_masked_entry_that_is_used_has_a_flat_prior():
    def model():
        a = pyro.sample(
            "a", dist.Normal(torch.zeros(2), 1.0).mask(torch.tensor([True, False])).to_event(1)
        )
        observe(dist.Normal(a, 1.0).to_event(1), [3.0, 3.0])

    post = urcd.posterior(model, seed=0)
    assert_moments(post.samples["a"], [1.5, 3.0], [0.5**0.5, 1.0])
    assert post.log_evidence is None


@pytest.mark.parametrize("kind", [dist.Categorical, dist.OneHotCategorical])
def test_gaps_in_discrete_data(kind):
    labels = torch.tensor([0, 2, 2, -1, 1, -1])
    y = labels if kind is dist.Categorical else torch.eye(3)[labels]

    def model():
        p = pyro.sample("p", dist.Dirichlet(torch.ones(3)))
        with pyro.plate("rows", 6):
            pyro.sample("y", kind(p), obs=y, obs_mask=labels >= 0)

    post = urcd.posterior(model, seed=0)
    imputed = post.samples["y"][:, 3]
    shares = imputed.bincount() / 4000 if kind is dist.Categorical else imputed.mean(0)
    assert torch.allclose(shares, torch.tensor([2, 2, 3]) / 7, atol=0.04)
    assert post.log_evidence == pytest.approx(math.log(2 * 2 / 720), abs=0.05)


def test_a_scale_counts_rows_with_discrete_latents_as_repeated():
    post = urcd.posterior(lambda: weighted_clusters(Y), seed=0)
    repeated = urcd.posterior(clusters, Y.repeat(3), seed=0)
    assert post.log_evidence == pytest.approx(repeated.log_evidence, abs=0.06)
    assert torch.allclose(post.samples["k"].mean(0), repeated.samples["k"].mean(0)[:6], atol=0.06)


def weighted_clusters(y):
    shift = normal("shift")
    with pyro.plate("rows", len(y)), poutine.scale(scale=3):
        pyro.sample("y", dist.Normal(shift + 2 * pyro.sample("k", dist.Bernoulli(0.3)), 0.7), obs=y)


def test_mass_that_float64_cannot_resolve_is_not_vouched_for():
    with pytest.warns(UserWarning, match="nearer to a bound"):
        post = urcd.posterior(lambda: pyro.sample("p", dist.Beta(5.0, 0.05)), max_time=3, seed=0)
    assert (post.reliable, post.log_evidence) == (False, None)
