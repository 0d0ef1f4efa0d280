"""These run on whichever ArviZ is installed: 0.23 on Python 3.11, and 1.x on later ones."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_urcd as urcd
from pyro_urcd.interop.arviz_data import arviz

az = arviz()
OLD = az.__version__.startswith("0.")
Y = torch.linspace(-1, 3, 12)
START = pyro.infer.autoguide.init_to_value(values={"mu": torch.tensor(12 / 13)})


def model(y, scale=1.0):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    pyro.sample("spare", dist.Normal(torch.zeros(2), 1.0).to_event(1))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mu, scale), obs=y)


def groups(data):
    return set(data.groups()) if OLD else set(data.children)


def amortized(scale=1.0):
    return urcd.to_arviz(
        urcd.amortize(model, Y, scale, steps=30, family="joint").posterior(Y, num_samples=2000)
    )


def automatic():
    guide = urcd.AutoMixture(model, 1)
    guide(Y)
    return urcd.to_arviz(guide, Y, num_samples=2000)


def normal():
    guide = pyro.infer.autoguide.AutoNormal(model, init_loc_fn=START, init_scale=13**-0.5)
    guide(Y)
    return urcd.to_arviz(guide, num_samples=2000)


def by_hand():
    def guide(y):
        pyro.sample("mu", dist.Normal(12 / 13, 13**-0.5))
        pyro.sample("spare", dist.Normal(torch.zeros(2), 1.0).to_event(1))

    return urcd.to_arviz(guide, Y, model=model, num_samples=2000)


def in_chains():
    samples = {"mu": 12 / 13 + torch.randn(4, 500) / 13**0.5, "spare": torch.randn(4, 500, 2)}
    data = urcd.to_arviz(samples, Y, model=model)
    np.testing.assert_array_equal(data["posterior"]["mu"], samples["mu"])
    return data


def simulated():
    samples = {"mu": 12 / 13 + torch.randn(2000) / 13**0.5, "spare": torch.randn(2000, 2)}
    return urcd.to_arviz(urcd.simulate(model, Y, posterior_samples=samples))


@pytest.mark.parametrize("convert", [amortized, automatic, normal, by_hand, in_chains, simulated])
def test_posteriors(convert):
    data = convert()
    assert groups(data) == {
        "posterior",
        "prior",
        "prior_predictive",
        "posterior_predictive",
        "log_likelihood",
        "observed_data",
    }
    assert set(data["posterior"].data_vars) == {"mu", "spare"}
    for group in ("posterior_predictive", "log_likelihood"):
        assert data[group]["y"].dims == ("chain", "draw", "rows")
    np.testing.assert_array_equal(data["observed_data"]["y"], Y)
    assert float(az.summary(data, kind="stats").loc["mu", "mean"]) == pytest.approx(
        12 / 13, abs=0.03
    )
    assert float(data["prior"]["mu"].std()) == pytest.approx(1, abs=0.1)
    loo = az.loo(data, pointwise=True)
    exact = stats.norm((12 - Y) / 12, (1 + 1 / 12) ** 0.5).logpdf(Y).sum()
    assert (loo.elpd_loo if OLD else loo.elpd) == pytest.approx(exact, abs=0.25)
    assert (
        az.plot_ppc(data, num_pp_samples=3) if OLD else az.plot_ppc_dist(data, num_samples=3)
    ) is not None


def test_models_can_be_compared():
    assert az.compare({"wide": amortized(5.0), "right": amortized()}).index[0] == "right"


def test_the_prior_and_a_law():
    assert groups(urcd.to_arviz(urcd.simulate(model, Y))) == {
        "prior",
        "prior_predictive",
        "observed_data",
    }
    data = urcd.to_arviz(urcd.fit(Y, Y.sin(), steps=1), Y, y=Y.sin().numpy(), num_samples=7)
    assert data["posterior_predictive"]["y"].sizes == {"chain": 1, "draw": 7, "row": 12}
    assert len(az.summary(data, group="posterior_predictive", kind="stats")) == 12


def test_vector_outcomes_and_simulators():
    def vectors(y):
        with pyro.plate("rows", 3):
            pyro.sample(
                "y",
                dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0))[:, None], 1.0)
                .expand([3, 2])
                .to_event(1),
                obs=y,
            )

    def simulator(x):
        pyro.deterministic("x", pyro.sample("z", dist.Normal(0.0, 1.0)) + torch.randn(2))

    options = {"steps": 1, "num_simulations": 500}
    data = urcd.to_arviz(
        urcd.amortize(vectors, torch.ones(3, 2), **options).posterior(torch.ones(3, 2))
    )
    assert (
        data["posterior"]["z"].dims == data["log_likelihood"]["y"].dims == ("chain", "draw", "rows")
    )
    data = urcd.to_arviz(
        urcd.amortize(simulator, torch.ones(2), **options).posterior(torch.ones(2))
    )
    assert groups(data) == {
        "posterior",
        "prior",
        "prior_predictive",
        "posterior_predictive",
        "observed_data",
    }


def test_pairs():
    axes = urcd.diagnostics.plot_pairs({"$a_{$": torch.randn(50), "b": torch.randn(50, 2)})
    assert axes.shape == (3, 3)
    axes[2, 0].figure.canvas.draw()


def test_latents_from_the_prior_are_not_called_posterior():
    with pytest.warns(UserWarning, match="lacks"):
        draws = urcd.simulate(model, Y, posterior_samples={"spare": torch.zeros(9, 2)})
    with pytest.warns(UserWarning, match="no posterior_predictive"):
        data = urcd.to_arviz(draws)
    assert list(data["posterior"].data_vars) == ["spare"]
    assert "log_likelihood" not in groups(data)


def test_an_mcmc_run_with_a_summed_out_latent():
    def mixture(x, y):
        gap = pyro.sample("gap", dist.Normal(9.0, 0.1))
        with pyro.plate("rows", len(x)):
            pyro.sample(
                "y", dist.Normal(x + gap * pyro.sample("k", dist.Bernoulli(0.5)), 1.0), obs=y
            )

    mcmc = pyro.infer.MCMC(pyro.infer.NUTS(mixture), 8, 4, num_chains=1, disable_progbar=True)
    mcmc.run(torch.zeros(3), y=torch.tensor([0.0, 9.0, 0.0]))
    data = urcd.to_arviz(mcmc)
    assert groups(data) > {
        "sample_stats",
        "constant_data",
        "log_likelihood",
        "posterior_predictive",
    }
    np.testing.assert_array_equal(data["posterior"]["gap"][0], mcmc.get_samples()["gap"])
    near = stats.norm.pdf(
        np.array([0, 9, 0]), np.array([0, float(mcmc.get_samples()["gap"][0])])[:, None]
    )
    np.testing.assert_allclose(data["log_likelihood"]["y"][0, 0], np.log(near.mean(0)), 1e-4)
    np.testing.assert_array_equal(data["posterior"]["k"].mean(("chain", "draw")), [0, 1, 0])


TIMES, LIMIT = torch.tensor([0.5, 2.0, 1.0, 2.0, 0.2]), 2.0


def with_factor(t):
    rate = pyro.sample("rate", dist.Gamma(2.0, 2.0))
    with pyro.plate("ended", int((t < LIMIT).sum())):
        pyro.sample("t", dist.Exponential(rate), obs=t[t < LIMIT])
    with pyro.plate("censored", int((t == LIMIT).sum())):
        pyro.factor("outlived", -rate * LIMIT)


def with_masks(t):
    rate = pyro.sample("rate", dist.Gamma(2.0, 2.0))
    with pyro.plate("rows", len(t)):
        pyro.sample("t", dist.Exponential(rate).mask(t < LIMIT), obs=t)
        with pyro.poutine.mask(mask=t == LIMIT):
            pyro.sample("outlived", dist.Bernoulli((-rate * t).exp()), obs=torch.ones(len(t)))


@pytest.mark.parametrize("censored", [with_factor, with_masks])
def test_censored_rows_are_in_the_likelihood(censored):
    shape, rate, ended = 2 + 3, 2 + TIMES.sum(), TIMES < LIMIT
    data = urcd.to_arviz({"rate": dist.Gamma(shape, rate).sample((8000,))}, TIMES, model=censored)
    assert groups(data) >= {"prior", "prior_predictive", "posterior_predictive", "observed_data"}
    # Without its own row, the posterior is a Gamma and the predictive a Lomax.
    left_out = stats.lomax(shape - ended.numpy(), scale=rate - TIMES)
    exact = np.where(ended, left_out.logpdf(TIMES), left_out.logsf(TIMES))
    loo = az.loo(data, pointwise=True)
    pointwise = (loo.loo_i if OLD else loo.elpd_i).values
    np.testing.assert_allclose(np.sort(pointwise), np.sort(exact), atol=0.1)


def test_missing_entries_and_penalties_are_no_observations():
    def gappy(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        pyro.factor("penalty", -mu.abs())
        with pyro.plate("rows", 3):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y, obs_mask=y != 0)

    y, samples = (
        torch.tensor([1.0, 0, 2]),
        {"mu": torch.zeros(9), "y_unobserved": torch.full((9, 3), 7.0)},
    )
    with pytest.warns(UserWarning, match=r"'penalty'.*log_likelihood="):
        data = urcd.to_arviz(samples, y, model=gappy)
    np.testing.assert_allclose(
        data["log_likelihood"]["y_observed"][0, 0], stats.norm.logpdf([1, 2]), 1e-6
    )
    np.testing.assert_array_equal(data["observed_data"]["y_observed"], [1, np.nan, 2])
    np.testing.assert_array_equal(data["posterior"]["y"][0, 0], [1, 7, 2])
    assert "prior" not in groups(data)
    chosen = urcd.to_arviz(samples, y, model=gappy, log_likelihood=["y_observed", "penalty"])
    assert chosen["log_likelihood"]["all"].shape == (1, 9, 3)


def test_no_name_hides_or_pads_another():
    def awkward(rows):
        w = pyro.sample("a/b", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        total = sum(pyro.sample(name, dist.Normal(0.0, 1.0)) for name in ("draw", "draw_", "a_b"))
        with pyro.plate("chain", len(rows)):
            pyro.deterministic("odds", w.exp())
            pyro.sample("y", dist.Normal(total + rows, 1.0), obs=torch.zeros(5))

    samples = {name: torch.randn(20) for name in ("draw", "draw_", "a_b")} | {
        "a/b": torch.randn(20, 2)
    }
    data = urcd.to_arviz(samples, torch.ones(5), model=awkward)
    names = {"draw": "draw__", "draw_": "draw_", "a_b": "a_b", "a/b": "a/b" if OLD else "a_b_"}
    for site, name in names.items():
        np.testing.assert_array_equal(data["posterior"][name][0], samples[site])
    np.testing.assert_allclose(data["posterior"]["odds"][0], samples["a/b"].exp(), 1e-6)
    assert data["log_likelihood"]["y"].shape == (1, 20, 5)
