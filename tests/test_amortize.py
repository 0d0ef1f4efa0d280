"""Amortized posteriors against closed forms and quadrature. Training is cut very short."""

import math

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Importance, Predictive, Trace_ELBO
from pyro.infer.reparam import LocScaleReparam
from scipy import stats
from torch import nn
from torch.testing import assert_close

import pyro_urcd as urcd
from pyro_urcd.sampling.particles import pareto_smooth


def amortize(*args, **options):
    return urcd.amortize(*args, **{"steps": 200, "seed": 0, **options})


def regression(x, y=None, prior_scale=1.0):
    w = pyro.sample("w", dist.Normal(0.0, prior_scale).expand([x.shape[1]]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal((x * w).sum(-1), 0.5), obs=y)


def exact(x, y, prior_scale=1.0):
    """The regression's posterior mean, its deviations and the log evidence."""
    x, y = x.double(), y.double()
    covariance = (x.T @ x / 0.25 + torch.eye(x.shape[1]) / prior_scale**2).inverse()
    evidence = stats.multivariate_normal(
        cov=prior_scale**2 * x @ x.T + 0.25 * torch.eye(len(x))
    ).logpdf(y)
    return (covariance @ x.T @ y / 0.25).float(), covariance.diag().sqrt().float(), evidence


def assert_exact(post, x, y, prior_scale=1.0, tolerance=0.05):
    mean, deviation, evidence = exact(x, y, prior_scale)
    assert ((post.samples["w"].mean(0) - mean).abs() < tolerance * deviation).all()
    assert_close(post.samples["w"].std(0), deviation, rtol=tolerance, atol=0)
    if post.corrected:
        assert post.log_evidence == pytest.approx(evidence, abs=0.05)


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    x = torch.randn(12, 2)
    return amortize(regression, x, torch.zeros(12)), x, x.sum(1) + 0.5 * torch.randn(12)


def test_the_network_is_close_and_correction_is_exact(trained):
    guide, x, y = trained
    state = torch.get_rng_state()
    post, raw = (
        guide.posterior(x, y, seed=1),
        guide.posterior(x.numpy(), y.tolist(), correct=False, seed=1),
    )
    assert torch.equal(state, torch.get_rng_state())
    assert not list(pyro.get_param_store())
    assert (post.corrected, post.reliable, raw.corrected, raw.ess) == (True, True, False, None)
    assert post.ess >= 10_000
    assert post.pareto_k < 0.7
    assert_exact(post, x, y)
    assert_exact(raw, x, y, tolerance=0.25)
    assert_close(
        guide.posterior(data={"y": y}, seed=1).samples["w"].mean(0),
        post.samples["w"].mean(0),
        rtol=0,
        atol=0.01,
    )


@pytest.mark.parametrize("correct", [True, False])
def test_many_data_sets_in_one_call(trained, correct):
    guide, x, y = trained
    for post, data in zip(
        guide.posteriors([(x, y), {"y": -y}], num_samples=5000, correct=correct),
        (y, -y),
        strict=True,
    ):
        assert_exact(post, x, data, tolerance=0.06 if correct else 0.25)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, y: (x + 1, y), "x differs"),
        (lambda x, y: (x, y, 3.0), "prior_scale differs"),
        (lambda x, y: (x[:5], y[:5]), "trained on"),
        (lambda x, y: (x,), "no data"),
        (lambda x, y: (x, y / 0), "y has inf"),
        (lambda x, y: (x, y.sqrt()), "missing=True"),
    ],
)
def test_other_arguments_are_refused(trained, change, message):
    with pytest.raises(ValueError, match=message):
        trained[0].posterior(*change(*trained[1:]))


def test_it_is_an_ordinary_guide(trained):
    guide, x, y = trained
    mean, deviation, evidence = exact(x, y)
    assert Importance(regression, guide, 200).run(x, y).get_log_normalizer() == pytest.approx(
        evidence, abs=0.1
    )
    assert -Trace_ELBO(500, vectorize_particles=True).loss(
        regression, guide, x, y
    ) == pytest.approx(evidence, abs=0.1)
    draws = Predictive(regression, guide=guide, num_samples=300, return_sites=["w"])(x, y)["w"]
    assert ((draws.reshape(-1, 2).mean(0) - mean).abs() < 0.3 * deviation).all()


@pytest.mark.parametrize(("size", "rows", "prior_scale"), [(10, 100, 1.0), (2, 100, 1000.0)])
def test_adaptation_rescues_an_untrained_network(size, rows, prior_scale):
    x = torch.randn(rows, size) + 2
    y = x.sum(1) + 0.5 * torch.randn(rows)
    post = amortize(
        regression, x, y, prior_scale, steps=1, num_simulations=200, encoder="flat"
    ).posterior(x, y, prior_scale)
    assert post.corrected
    assert post.pareto_k < 0.7
    assert_exact(post, x, y, prior_scale)


def location(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def test_sets_of_any_size_and_order():
    guide, y = amortize(location, torch.zeros(50), steps=400), 0.7 + torch.randn(200)
    for size in (1, 5, 50):
        draws, again = (
            guide.posterior(d, correct=False, seed=0).samples["mu"]
            for d in (y[:size], y[:size].flip(0))
        )
        assert_close(draws, again, rtol=0, atol=1e-3)
        assert draws.std().item() == pytest.approx((size + 1) ** -0.5, rel=0.12)
        assert draws.mean().item() == pytest.approx(y[:size].sum().item() / (size + 1), abs=0.06)
    assert guide.posterior(y).samples["mu"].mean().item() == pytest.approx(
        y.sum().item() / 201, abs=0.005
    )
    with pytest.raises(ValueError, match="up to 50"):
        guide.posterior(y, correct=False)


def test_covariates_drawn_by_a_function():
    def arguments():
        size = np.random.randint(3, 20)
        return torch.randn(size, 1), torch.zeros(size)

    guide = amortize(regression, arguments, steps=500, num_simulations=10_000)
    x = torch.randn(11, 1)
    y = x[:, 0] + 0.5 * torch.randn(11)
    assert_exact(guide.posterior(x, y, correct=False), x, y, tolerance=0.4)
    assert_exact(guide.posterior(x, y), x, y)


def test_supports_of_every_kind():
    def model(y):
        top = pyro.sample("top", dist.Gamma(3.0, 1.0))
        inner = pyro.sample("inner", dist.Uniform(0.0, top))
        share = pyro.sample("share", dist.Dirichlet(torch.ones(3)))
        pyro.deterministic("gap", top - inner)
        pyro.sample("y", dist.Normal(inner + share[0], 0.5), obs=y)

    y = torch.tensor(2.5)
    guide, prior = amortize(model, y), urcd.simulate(model, y, num_samples=400_000)
    weights = dist.Normal(prior["inner"] + prior["share"][:, 0], 0.5).log_prob(y).exp()
    post = guide.posterior(y)
    for samples in (post.samples, guide.posterior(y, correct=False).samples):
        assert ((samples["gap"] > 0) & (samples["inner"] > 0)).all()
        assert dist.constraints.simplex.check(samples["share"]).all()
    for name in ("top", "inner", "share"):
        assert_close(
            post.samples[name].mean(0), weights @ prior[name] / weights.sum(), rtol=0.02, atol=0
        )
    assert post.log_evidence == pytest.approx(weights.mean().log().item(), abs=0.03)
    assert -Trace_ELBO(200).loss(model, guide, y) == pytest.approx(post.log_evidence, abs=0.3)


def test_discrete_latents():
    def model(y):
        k = pyro.sample("k", dist.Categorical(torch.tensor([0.6, 0.3, 0.1])))
        n = pyro.sample("n", dist.Poisson(4.0))
        pyro.sample("y", dist.Normal(3 * k + n, 1.0), obs=y)

    y, k, n = torch.tensor(8.0), torch.arange(3)[:, None], torch.arange(40.0)
    joint = (
        torch.tensor([[0.6], [0.3], [0.1]])
        * (dist.Poisson(4.0).log_prob(n) + dist.Normal(3 * k + n, 1.0).log_prob(y)).exp()
    )
    guide = amortize(model, y)
    post = guide.posterior(y)
    assert_close(
        post.samples["k"].bincount() / 10_000, joint.sum(1) / joint.sum(), rtol=0, atol=0.015
    )
    assert post.log_evidence == pytest.approx(joint.sum().log().item(), abs=0.03)
    svi = SVI(
        model, guide, pyro.optim.Adam({"lr": 1e-4}), Trace_ELBO(256, vectorize_particles=True)
    )
    before = [p.clone() for p in guide.parameters()]
    assert -np.mean([svi.step(y) for _ in range(10)]) == pytest.approx(post.log_evidence, abs=0.5)
    assert not all(map(torch.equal, before, guide.parameters()))


def black_box(theta):
    return torch.tensor(np.nan if theta > 0.8 else float(theta) + 0.1 * np.random.randn())


def by_delta(x):
    pyro.sample("x", dist.Delta(black_box(pyro.sample("theta", dist.Uniform(-1.0, 1.0)))), obs=x)


def by_name(x=None):
    pyro.deterministic("x", black_box(pyro.sample("theta", dist.Uniform(-1.0, 1.0))))


@pytest.mark.parametrize(
    ("model", "args", "options"),
    [
        (by_delta, [torch.tensor(0.0)], {}),
        (by_name, [torch.tensor(0.0)], {}),
        (by_name, [], {"observed": "x"}),
        (pyro.condition(by_name, {"x": torch.tensor(0.0)}), [], {}),
    ],
)
def test_a_black_box_that_sometimes_fails(model, args, options):
    with pytest.warns(UserWarning, match="of 3000 simulations gave NaN"):
        guide = amortize(model, *args, num_simulations=3000, **options)
    assert guide.failure_rate == pytest.approx(0.1, abs=0.02)
    post = guide.posterior(torch.tensor(0.2)) if args else guide.posterior(data={"x": 0.2})
    assert (post.corrected, post.reliable) == (False, None)
    assert [
        post.samples["theta"].mean().item(),
        post.samples["theta"].std().item(),
    ] == pytest.approx([0.2, 0.1], abs=0.02)
    with pytest.warns(UserWarning, match="unlike any"):
        far = guide.posterior(data={"x": 500.0})
    assert far.reliable is False
    assert far.samples["theta"].abs().max() <= 1


def test_hopeless_weights_are_not_passed_off_as_a_posterior():
    def model(y):
        z = pyro.sample("z", dist.Normal(torch.zeros(5), 1.0).to_event(1))
        pyro.sample("y", dist.Normal((z * 3000).sin(), 1e-3).to_event(1), obs=y)

    y = torch.zeros(5)
    with pytest.warns(UserWarning, match="unreliable"):
        post = amortize(model, y, steps=5).posterior(y, max_time=0)
    assert not post.reliable
    assert len(post.samples["z"].unique(dim=0)) > 3000


def test_groups_with_heavy_tailed_priors():
    group = torch.arange(60) % 12

    def model(y):
        tau = pyro.sample("tau", dist.HalfCauchy(1.0))
        with pyro.plate("groups", 12):
            level = pyro.sample("level", dist.Normal(0.0, tau))
        with pyro.plate("rows", 60):
            pyro.sample("y", dist.Normal(level[group], 1.0), obs=y)

    y = 2 * torch.randn(12)[group] + torch.randn(60)
    guide = amortize(model, y, steps=400)
    assert guide.estimator.local is not None
    tau, means = torch.linspace(0.01, 12, 3000)[:, None], y.reshape(5, 12).mean(0)
    weights = (
        dist.HalfCauchy(1.0).log_prob(tau[:, 0])
        + dist.Normal(0.0, (tau**2 + 0.2).sqrt()).log_prob(means).sum(1)
    ).softmax(0)
    for correct, tolerance in ((True, 0.025), (False, 0.25)):
        post = guide.posterior(y, correct=correct)
        assert_close(
            post.samples["level"].mean(0),
            weights @ (means * tau**2 / (tau**2 + 0.2)),
            rtol=0,
            atol=tolerance,
        )


def autoregression(y, lagged=False):
    a, previous = pyro.sample("a", dist.Uniform(-1.0, 1.0)), 0.0
    for t in range(len(y)):
        drawn = pyro.sample(f"y_{t}", dist.Normal(a * previous, 1.0), obs=y[t])
        previous = y[t] if lagged else drawn


def test_series():
    y = urcd.simulate(autoregression, torch.zeros(30), posterior_samples={"a": torch.tensor([0.5])})
    y = torch.cat([y[f"y_{t}"] for t in range(30)])
    guide = amortize(autoregression, y)
    raw, post = (guide.posterior(y, correct=c).samples["a"] for c in (False, True))
    assert guide.datasets.kind == "series"
    assert urcd.wasserstein(raw, post) < 0.3 * post.std()
    with pytest.raises(ValueError, match="sample returns"):
        amortize(autoregression, y, True)


def test_own_encoder_own_simulations_and_some_sites():
    def model(y):
        mu, noise = (
            pyro.sample("mu", dist.Normal(0.0, 1.0)),
            pyro.sample("noise", dist.Normal(0.0, 1.0)),
        )
        pyro.sample("y", dist.Normal(mu + noise, 0.01).expand([2, 2]).to_event(2), obs=y)

    y = 1 + torch.tensor([[0.01, -0.01], [-0.01, 0.01]])
    draws = {
        name: value.numpy() for name, value in urcd.simulate(model, y, num_samples=4000).items()
    }
    post = amortize(
        model,
        y,
        sites="mu",
        simulations=draws,
        encoder=nn.Sequential(nn.Flatten(), nn.Linear(4, 3)),
    ).posterior(y)
    assert (list(post.samples), post.corrected) == (["mu"], False)
    assert urcd.wasserstein(post.samples["mu"], dist.Normal(0.5, 0.5**0.5)) < 0.1


def test_the_chain_is_chosen_for_a_curved_posterior():
    def model(y):
        z = pyro.sample("z", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(z[1] - (2 * z[0]).sin(), 0.01), obs=y)

    guide = amortize(model, torch.tensor(0.0), steps=1000)
    z = guide.posterior(torch.tensor(0.0), correct=False).samples["z"]
    assert guide.family == "chain"
    assert (z[:, 1] - (2 * z[:, 0]).sin()).abs().median() < 0.02


def test_fit_uses_the_chain_on_request():
    x, first = torch.rand(3000), torch.rand(3000)
    y = torch.stack([first, (first * x + 0.05 * torch.randn(3000)).sigmoid()], 1)
    law = urcd.fit(
        x, y, components=urcd.Chain(4, (2,), support=dist.constraints.unit_interval), steps=300
    )([0.5])
    draws, grid = law.sample((2000,))[:, 0], torch.linspace(0.001, 0.999, 400)
    assert (draws[:, 1].logit() - draws[:, 0] / 2).std().item() == pytest.approx(0.05, rel=0.15)
    assert law.log_prob(
        torch.cartesian_prod(grid, grid)[:, None]
    ).exp().mean().item() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("shape", [0.2, 0.9])
def test_pareto_k_finds_a_known_tail(shape):
    assert pareto_smooth(-shape * torch.rand(400_000).log())[1] == pytest.approx(shape, abs=0.18)


def test_c2st_reaches_the_bayes_accuracy():
    first, second = torch.randn(2, 3000, 2)
    assert urcd.diagnostics.c2st(first, second) == pytest.approx(0.5, abs=0.035)
    assert urcd.diagnostics.c2st(first, second + torch.tensor([1.0, 0])) == pytest.approx(
        stats.norm.cdf(0.5), abs=0.035
    )


def test_named_data_replace_the_example_whole():
    def model(y, other, noise=1.0):
        location(y)
        pyro.deterministic("total", y.sum())
        pyro.sample("other", dist.Normal(0.0, noise), obs=other)

    guide = amortize(location, torch.zeros(20), steps=20)
    assert guide.posterior(data={"y": [2.0]}).samples["mu"].mean().item() == pytest.approx(
        1, abs=0.03
    )
    with pytest.raises(ValueError, match="up to 20"):
        guide(torch.zeros(50))
    guide = amortize(model, torch.zeros(2), torch.tensor(0.0), steps=20)
    post = guide.posterior(data={"y": [1.0, 2.0], "other": 0.0}, model_kwargs={"noise": 1.0})
    assert post.samples["total"].eq(3).all()
    with pytest.raises(ValueError, match="lacks the observed sites"):
        guide.posterior(data={"y": [1.0, 2.0]})


def test_rows_that_differ_only_in_some_runs_are_no_set():
    def model(y):
        slope = pyro.sample("z", dist.Bernoulli(0.001)) * pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 10):
            pyro.sample("y", dist.Normal(slope * torch.linspace(-1, 1, 10), 1.0), obs=y)

    assert amortize(model, torch.zeros(10), steps=1).datasets.kind == "flat"


def test_changes_that_are_easy_to_miss_are_refused():
    with pytest.raises(ValueError, match="sites differ"):
        amortize(autoregression, torch.zeros(3), steps=1).posterior(torch.zeros(5))

    def model(data):
        regression(data["x"], data["y"])

    x = torch.randn(5, 1)
    guide = amortize(model, {"x": x.clone(), "y": torch.zeros(5)}, steps=20)
    assert_exact(guide.posterior({"x": x, "y": x[:, 0]}), x, x[:, 0])
    with pytest.raises(ValueError, match="data differs"):
        guide.posterior({"x": -x, "y": x[:, 0]})
    guide = amortize(regression, x, torch.zeros(5), steps=1)
    with pytest.raises(ValueError, match="x differs"):
        guide.posterior(x.neg_(), torch.zeros(5))


def coins(y, trials):
    p = pyro.sample("p", dist.Beta(1.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Binomial(trials, p), obs=y)


def test_a_number_that_equals_the_row_count_is_no_row_count():
    with pytest.raises(ValueError, match="trials differs"):
        amortize(coins, torch.zeros(10), 10, steps=1).posterior(torch.ones(10), 20)
    guide = amortize(
        coins, lambda: (torch.zeros(10), np.random.choice([10, 20]).item()), num_simulations=4000
    )
    for trials in (10, 20):
        p = guide.posterior(torch.arange(10.0), trials, correct=False).samples["p"]
        assert p.mean().item() == pytest.approx(46 / (10 * trials + 2), abs=0.05)


def test_columns_are_matched_by_name():
    def arguments():
        frame = pd.DataFrame(np.random.randn(8, 2), columns=["dose", "age"])
        return frame[list(np.random.permutation(frame.columns))], np.zeros(8)

    guide, x = amortize(regression, arguments, num_simulations=300, steps=5), arguments()[0]
    y, names = (2 * x.dose - x.age).to_numpy(), list(guide.structure.arguments["x"].columns)
    post = guide.posterior(x[names[::-1]], y)
    assert_exact(post, torch.tensor(x[names].to_numpy().copy()), torch.tensor(y))
    first, second = (
        urcd.simulate(regression, x[n], posterior_samples=post, seed=0)["y"]
        for n in (names, names[::-1])
    )
    assert_close(first, second)
    with pytest.raises(ValueError, match="lacks the columns"):
        guide.posterior(x.rename(columns={"age": "years"}), y)


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_numbers_and_tensors_are_alike(kind):
    def model(y, scale):
        pyro.sample(
            "y",
            dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), scale),
            obs=torch.as_tensor(y) * 1,
        )

    def ignoring(x, y_obs):
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        pyro.deterministic("x", a + torch.randn(()))
        pyro.deterministic("y", a + torch.randn(()))

    def reading(x):
        pyro.deterministic("x", pyro.sample("a", dist.Normal(0.0, 1.0)) * float(x))

    def reading_at_obs(x):
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        pyro.sample("x", dist.Delta(a * float(2 * x)), obs=torch.as_tensor(x))

    guide = amortize(model, kind(1.0), kind(1.0), steps=1, num_simulations=200)
    assert guide.posterior(3.0, 1.0).samples["z"].mean().item() == pytest.approx(1.5, abs=0.04)
    with pytest.raises(ValueError, match="scale differs"):
        guide.posterior(3.0, 3.0)
    with pytest.raises(ValueError, match=r"y_obs reach no site.*roles="):
        amortize(ignoring, kind(1.0), kind(1.0))
    amortize(ignoring, kind(1.0), kind(1.0), roles={"y_obs": "fixed"}, steps=1, num_simulations=200)
    for simulator, options in ((reading, {"observed": "x"}), (reading_at_obs, {})):
        with pytest.raises(ValueError, match="reads its own data"):
            amortize(simulator, kind(1.0), **options)


def test_a_simulator_that_edits_its_parameters():
    def model(x):
        theta = pyro.sample("theta", dist.Normal(torch.zeros(1), 1.0).to_event(1)).numpy()
        theta += 5
        pyro.deterministic("x", torch.tensor(theta + 0.1 * np.random.randn(1)).float())

    post = amortize(model, torch.zeros(1), num_simulations=500, steps=50).posterior(
        torch.tensor([5.5])
    )
    assert post.samples["theta"].mean().item() == pytest.approx(0.5, abs=0.1)


def test_bugs_surface_and_numerical_failures_are_counted():
    def failing(fail):
        def model(x):
            theta = pyro.sample("theta", dist.Uniform(0.0, 1.0))
            pyro.deterministic("x", fail() if theta < 0.1 else theta + torch.randn(()))

        return amortize(model, torch.tensor(0.0), num_simulations=600, steps=1)

    for fail in (
        lambda: math.log(-1),
        lambda: math.exp(1e9),
        lambda: np.random.poisson(-1),
        lambda: torch.linalg.cholesky(-torch.eye(2)),
    ):
        with pytest.warns(UserWarning, match="left out"):
            assert failing(fail).failure_rate == pytest.approx(0.1, abs=0.05)
    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        failing(lambda: torch.ones(2) @ torch.ones(3))
    with pytest.raises(ValueError, match="cannot reshape"):
        failing(lambda: np.ones(3).reshape(2))


@pytest.mark.parametrize("seed", range(3))
def test_a_latent_in_a_branch(seed):
    def model(x):
        has_effect = pyro.sample("k", dist.Bernoulli(0.5))
        effect = pyro.sample("a", dist.Normal(9.0, 1.0)) if has_effect else 0.0
        pyro.deterministic("x", effect + torch.randn(()))

    options = {"num_simulations": 400, "steps": 100, "seed": seed}
    with pytest.raises(ValueError, match=r"only some runs.*sites="):
        amortize(model, torch.tensor(0.0), **options)
    post = amortize(model, torch.tensor(0.0), sites="k", **options).posterior(torch.tensor(9.0))
    assert post.samples["k"].mean() > 0.9


def test_an_angle_across_the_cut():
    def model(y):
        phi = pyro.sample("phi", dist.VonMises(0.0, 0.5))
        pyro.sample("y", dist.Normal(torch.stack([phi.cos(), phi.sin()]), 0.2).to_event(1), obs=y)

    y, grid = torch.tensor([-1.0, 0.05]), torch.linspace(-math.pi, math.pi, 4001)[1:]
    points = torch.stack([grid.cos(), grid.sin()], 1)
    density = (
        dist.VonMises(0.0, 0.5).log_prob(grid) + dist.Normal(points, 0.2).log_prob(y).sum(1)
    ).exp()
    evidence = (density.mean() * 2 * math.pi).log().item()
    post = amortize(model, y, num_simulations=600, steps=60).posterior(
        y, num_samples=3000, correct=True
    )
    assert post.log_evidence == pytest.approx(evidence, abs=0.06)
    assert post.samples["phi"].abs().max() <= math.pi
    assert (post.samples["phi"] > 0).float().mean().item() == pytest.approx(
        float(density[grid > 0].sum() / density.sum()), abs=0.04
    )
    guide = urcd.AutoMixture(model, 4)
    assert -Trace_ELBO(300).loss(model, guide, y) == pytest.approx(evidence, abs=0.15)
    assert guide.median()["phi"].item() == pytest.approx(math.pi - 0.05, abs=0.12)


def test_reparameterised_sites_are_returned_under_their_own_names():
    def centred(y):
        pyro.sample("noise", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(3.0, 2.0)), 2.0), obs=y)

    model, y = pyro.poutine.reparam(centred, {"z": LocScaleReparam(0.0)}), torch.tensor(5.0)
    for options in ({}, {"sites": "z"}):
        post = amortize(model, y, steps=50, family="joint", **options).posterior(y)
        assert urcd.wasserstein(post.samples["z"], dist.Normal(4.0, 2**0.5)) < 0.2
    guide = urcd.AutoMixture(model, 1)
    guide(y)
    assert guide.median()["z"].item() == pytest.approx(4, abs=0.1)
    assert guide.quantiles([0.841])["z"].item() == pytest.approx(4 + 2**0.5, abs=0.15)


def test_a_bound_that_passes_through_python():
    def model(y):
        top = float(pyro.sample("top", dist.Uniform(1.0, 9.0)))
        pyro.sample("y", dist.Normal(pyro.sample("inner", dist.Uniform(0.0, top)), 1.0), obs=y)

    y = torch.tensor(4.0)
    samples = (
        amortize(model, y, num_simulations=300, steps=5)
        .posterior(y, num_samples=300, correct=False)
        .samples
    )
    assert (samples["inner"] < samples["top"]).all()


def test_a_bound_that_is_a_varying_number():
    def model(y, top):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Uniform(0.0, top)), 9.0), obs=y)

    guide = amortize(
        model, lambda: (torch.tensor(0.0), np.random.uniform(1, 9)), num_simulations=300, steps=5
    )
    for top in (1.5, 8.0):
        z = guide.posterior(0.0, top, num_samples=500).samples["z"]
        assert 0.95 * top < z.max() < top


def test_rows_whose_law_depends_on_their_number_are_no_set():
    def shared(y):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(level, 1 / len(y)), obs=y)

    assert amortize(shared, torch.zeros(5), steps=1, num_simulations=200).datasets.kind == "flat"
