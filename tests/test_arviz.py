"""These run on whichever ArviZ is installed: 0.23 on Python 3.11, and 1.x on later ones."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import pyro_urcd as urcd
from pyro_urcd.interop.arviz import arviz

az = arviz()
OLD = az.__version__.startswith("0.")
Y = torch.linspace(-1, 3, 12)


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
    guide = urcd.AutoMixture(model, 2)
    guide(Y)
    return urcd.to_arviz(guide, Y, num_samples=2000)


def simulated():
    samples = {"mu": 12 / 13 + torch.randn(2000) / 13**0.5, "spare": torch.randn(2000, 2)}
    return urcd.to_arviz(urcd.simulate(model, Y, posterior_samples=samples))


@pytest.mark.parametrize("convert", [amortized, automatic, simulated])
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
