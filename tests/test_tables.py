"""Real tables, scores, intervals and the scikit-learn estimator."""

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from scipy import integrate
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch.testing import assert_close

import pyro_urcd as urcd
from pyro_urcd.distributions.scores import crps
from pyro_urcd.interop.sklearn import MixtureRegressor


@pytest.mark.parametrize(
    "build",
    [
        lambda w, m: urcd.GaussianMixture(w, m, m.abs() + 0.1),
        lambda w, m: urcd.EmpiricalMixture(w, torch.stack([m, m**2], 1)),
        lambda w, m: urcd.EmpiricalMixture(w, m[:, None], bandwidth=0.3),
        lambda w, m: urcd.SoftmaxMixture(w, dist.Laplace(m, 0.5)),
    ],
)
def test_crps_against_its_integral(build):
    law, grid = (
        build(torch.randn(2, 3).double(), torch.randn(3).double()),
        torch.linspace(-15, 15, 60_001).double()[:, None],
    )
    want = integrate.trapezoid((law.cdf(grid) - (grid >= 0.4).double()) ** 2, grid, axis=0)
    np.testing.assert_allclose(crps(law, 0.4), want, rtol=3e-3)


def test_crps_as_the_objective():
    x = torch.rand(2000)
    law = urcd.fit(x, (0.5 + x) * torch.randn(2000), objective=urcd.objectives.crps, steps=150)
    assert_close(law([0.1, 0.9]).stddev, torch.tensor([0.6, 1.4]), rtol=0.15, atol=0)


def test_trials_find_sharp_features():
    x, new = torch.rand(1500), torch.rand(500)
    law = urcd.fit(x, (60 * x).sin() + 0.1 * torch.randn(1500), seed=0)
    assert (law(new).mean - (60 * new).sin()).std() < 0.06


def test_mixed_columns_and_unseen_categories():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "city": rng.choice(["Oslo", "Łódź", "1"], 900),
            "size": pd.Categorical(rng.choice([10, 20], 900)),
            "flag": rng.random(900) < 0.5,
            "count": pd.array(rng.integers(5, size=900), "Int64"),
        }
    )
    mean = (
        3.0 * (frame.city == "Oslo")
        + frame["size"].astype(int) / 5
        + 2 * frame.flag
        + frame["count"].astype(int)
    )
    law = urcd.fit(frame, mean + 0.2 * rng.normal(size=900), steps=200, seed=0)
    np.testing.assert_allclose(law(frame).mean, mean, atol=0.25)
    cities = law(frame.iloc[[0, 0, 0]].assign(city=["1", "Lima", "Oslo"])).mean
    assert cities[0] < cities[1] < cities[2]


def test_sample_weights():
    x, y = torch.rand(2000), torch.randn(2000) + 6 * (torch.arange(2000) % 2)
    weights = 1 + 2 * (torch.arange(2000) % 2)
    assert urcd.fit(x, y, sample_weight=weights, steps=150)([0.5]).cdf(3.0).item() == pytest.approx(
        0.25, abs=0.04
    )
    without = urcd.fit(
        x, y * (weights == 1) + 1e9 * (weights > 1), sample_weight=weights == 1, steps=50
    )
    assert without([0.5]).stddev.item() == pytest.approx(1, abs=0.15)


def test_ratings_and_a_spike_at_zero():
    x = torch.rand(2000)
    ratings = (1 + 4 * x + 0.6 * torch.randn(2000)).round().clamp(1, 5)
    law = urcd.fit(x, ratings, steps=200)
    assert law(x).log_prob(ratings).max() < 0.4  # a unit-wide step has log-density at most 0
    assert law([0.5]).mean.item() == pytest.approx(3, abs=0.15)
    spending = (torch.rand(2000) < x) * (5 + torch.randn(2000))
    law = urcd.fit(x, spending, steps=300)([0.2, 0.8])
    assert_close(law.cdf(0.5) - law.cdf(-0.5), torch.tensor([0.8, 0.2]), rtol=0, atol=0.07)
    assert law.log_prob(0.0).max() < 3.5


@pytest.fixture(scope="module")
def bimodal():
    def data(n, noise=0.2):
        x = 1 + torch.rand(n)
        return x, x * (2 * torch.randint(2, (n,)) - 1) + noise * torch.randn(n)

    torch.manual_seed(0)
    return urcd.fit(*data(3000), steps=200, seed=0), data


def test_intervals_and_regions(bimodal):
    law, data = bimodal
    x, y = data(2000)
    low, high = law.interval(x, coverage=0.8)
    region = law.region(x, coverage=0.8)
    assert ((low <= y) & (y <= high)).float().mean().item() == pytest.approx(0.8, abs=0.06)
    assert region.contains(y).float().mean().item() == pytest.approx(0.8, abs=0.06)
    pieces = law.region([1.5], coverage=0.8).intervals
    assert_close(pieces, torch.tensor([[[-1.756, -1.244], [1.244, 1.756]]]), rtol=0, atol=0.05)
    ends = region.intervals
    assert_close(
        ((ends[..., 0] <= y[:, None]) & (y[:, None] <= ends[..., 1])).any(1), region.contains(y)
    )


def test_conformal_calibration_mends_a_wrong_law(bimodal):
    law, data = bimodal
    (x, y), calibration = data(2000, noise=0.8), data(2000, noise=0.8)
    low, high = law.interval(x, calibration=calibration)
    assert law.region(x).contains(y).float().mean() < 0.5
    assert ((low <= y) & (y <= high)).float().mean().item() == pytest.approx(0.9, abs=0.025)
    assert law.region(x, calibration=calibration).contains(
        y
    ).float().mean().item() == pytest.approx(0.9, abs=0.025)
    with pytest.raises(ValueError, match="at least 9 rows"):
        law.interval(x, calibration=data(8))
    with pytest.raises(ValueError, match="y must have shape"):
        law.interval(x, calibration=(x, y[:5]))


def test_regions_of_vectors_and_intervals_of_counts():
    x, y = torch.rand(2000), torch.randn(2000, 2).cumsum(1)
    law = urcd.fit(x[:1500], y[:1500], steps=50)
    assert law.region(x[1500:]).contains(y[1500:]).float().mean().item() == pytest.approx(
        0.9, abs=0.04
    )
    assert law.interval(x)[0].shape == (2000, 2)
    counts = torch.poisson(20 * x)
    law = urcd.fit(x[:1000], counts[:1000], support=dist.constraints.nonnegative_integer, steps=100)
    low, high = law.interval(x[1500:], calibration=(x[1000:1500], counts[1000:1500]))
    assert low.min() == 0
    assert ((low <= counts[1500:]) & (counts[1500:] <= high)).float().mean() > 0.87


@parametrize_with_checks([MixtureRegressor(steps=30)])
def test_scikit_learn_conventions(estimator, check):
    check(estimator)


def test_pipelines_and_quantiles():
    x = np.random.rand(300, 2)
    y = x @ [1.0, 2.0] + 0.1 * np.random.randn(300)
    assert (
        cross_val_score(
            make_pipeline(StandardScaler(), MixtureRegressor(steps=30)), x, y, cv=2
        ).min()
        > 0.9
    )
    model = MixtureRegressor(steps=30, random_state=0).fit(x, np.stack([y, -y + x[:, 0] ** 2], 1))
    quantiles = model.predict_quantiles(x, [0.1, 0.9])
    assert quantiles.shape == (300, 2, 2)
    assert np.mean((quantiles[:, 0, 0] < y) & (y < quantiles[:, 0, 1])) == pytest.approx(
        0.8, abs=0.1
    )


def test_outcomes_are_matched_by_name_and_labels_have_regions():
    x, y = (
        np.random.rand(300),
        pd.DataFrame({"u": np.random.randn(300), "v": 100 + np.random.randn(300)}),
    )
    law = urcd.fit(x, y, steps=20)
    assert_close(
        law.interval(x[:2], calibration=(x, y[["v", "u"]])), law.interval(x[:2], calibration=(x, y))
    )
    labels = np.where(x < 0.5, "low", "high")
    law = urcd.fit(x, labels, steps=100)
    assert law.region([0.1, 0.1], calibration=(x, labels)).contains(["low", "high"]).tolist() == [
        True,
        False,
    ]
    with pytest.raises(ValueError, match="use region"):
        law.interval(x)
