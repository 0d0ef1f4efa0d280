"""Outcomes with point masses, outcomes of mixed kinds, and weights on training outcomes."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from torch.distributions import constraints
from torch.testing import assert_close

import pyro_urcd as urcd
from pyro_urcd.distributions import InflatedMixture
from pyro_urcd.distributions.scores import crps
from pyro_urcd.training.neighbours import _Crps
from pyro_urcd.training.screening import point_masses

ATOMS = torch.tensor([-1.0, 0.25, 1.5]).double()


def inflated(limits, batch=()):
    logits, loc = torch.randn(2, *batch, 2).double()
    base = urcd.GaussianMixture(logits, loc, 0.7)
    return InflatedMixture(base, ATOMS, torch.randn(*batch, 4).double(), limits)


@given(st.booleans(), st.booleans())
def test_masses_and_density_against_quadrature(has_low, has_high):
    law = inflated((has_low, has_high))
    grid = torch.linspace(-12, 12, 48_000).double()  # it misses the atoms
    density, masses = law.log_prob(grid).exp(), law.log_prob(ATOMS).exp()
    for power, want in enumerate([1, law.mean, law.variance + law.mean**2]):
        total = integrate.trapezoid(density * grid**power, grid) + masses @ ATOMS**power
        assert total == pytest.approx(float(want), abs=3e-3)
    assert_close(law.cdf(ATOMS) - law.cdf(ATOMS - 1e-9), masses)
    levels = torch.linspace(0.001, 0.999, 50).double()
    quantiles = law.icdf(levels)
    assert (law.cdf(quantiles) >= levels - 1e-9).all()
    assert (law.cdf(quantiles - 1e-6) < levels).all()


@pytest.mark.parametrize("limits", [(False, False), (True, True)])
def test_draws_follow_the_cdf(limits):
    law = inflated(limits, (2,)).expand([3, 2])
    draws, points = law.sample((20_000,)), torch.linspace(-2, 2, 17).double()[:, None, None]
    assert_close((draws[:, None] <= points).double().mean(0), law.cdf(points), rtol=0, atol=0.02)
    assert law.icdf(0.5).shape == law.mean.shape == (3, 2)


def test_which_values_are_point_masses():
    normal = torch.randn(5000).double()
    assert point_masses(normal.clamp(-1, 2)).tolist() == [-1, 2]
    assert point_masses((50 + 20 * normal).round().clamp(max=80)).tolist() == [80]
    assert point_masses(normal.clamp(-2, 2).round()).tolist() == [-2, -1, 0, 1, 2]
    assert point_masses(normal.index_fill(0, torch.arange(6), -9999)).tolist() == [-9999]
    for smooth in normal, (5 * normal).round(), torch.poisson(normal.exp()):
        assert not len(point_masses(smooth))


@pytest.mark.parametrize("support", [None, constraints.nonnegative])
def test_zero_payments(support):
    def data(size):
        x = torch.rand(size)
        return x, (torch.rand(size) > 0.8 - 0.6 * x) * (3 + 0.5 * torch.randn(size)).exp()

    law, (x, y) = urcd.fit(*data(3000), support=support, steps=200), data(4000)
    ends = law([0.1, 0.9])
    assert_close(ends.log_prob(0.0).exp(), torch.tensor([0.74, 0.26]), rtol=0, atol=0.07)
    assert_close(ends.mean, torch.tensor([0.26, 0.74]) * np.exp(3.125), rtol=0.25, atol=0)
    assert ends.sample((1000,)).min() == 0
    for calibration in None, data(1000):
        low, high = law.interval(x, calibration=calibration)
        assert ((low <= y) & (y <= high)).double().mean() > 0.89
        region = law.region(x[:1000], calibration=calibration)
        assert region.contains(y[:1000]).double().mean().item() == pytest.approx(0.9, abs=0.05)
    assert law.region([0.5]).intervals[0, 0].abs().max() < 1e-4
    assert urcd.diagnostics.check_law(law, x, y).scores["mean PIT (0.5)"].value == pytest.approx(
        0.5, abs=0.03
    )


def test_a_cap_that_float32_cannot_hold(tmp_path):
    x = np.random.rand(2000)
    y = np.minimum(12 * x + np.random.randn(2000), 9.7)
    urcd.save(urcd.fit(x, y, steps=300), tmp_path / "law")
    law = urcd.load(tmp_path / "law")([0.2, 0.8, 0.95])
    want = stats.norm.sf(9.7, [2.4, 9.6, 11.4])
    for cap in 9.7, np.float32(9.7), torch.tensor(9.7):
        np.testing.assert_allclose(law.log_prob(cap).exp(), want, atol=0.12)
    assert law.icdf(0.95)[2].item() == law.sample((100,)).max().item() == 9.7


def choices(x):
    choice = dist.Categorical(logits=x[:, None] * torch.tensor([0.0, 1.0, -1.0])).sample()
    return choice, dist.LogNormal(choice - 1.0, 0.2).sample()


def assert_is_law_of_choices(law):
    x = 4 * torch.rand(2000) - 2
    choice, time = choices(x)
    truth = dist.Categorical(logits=x[:, None] * torch.tensor([0.0, 1.0, -1.0])).log_prob(choice)
    truth = truth + dist.LogNormal(choice - 1.0, 0.2).log_prob(time)
    assert (truth - law(x).log_prob(torch.stack([choice, time], 1))).mean().abs() < 0.1
    one = law([0.0])
    draws = one.sample((20_000,))[:, 0]
    assert draws[:, 0].unique().tolist() == [0, 1, 2]
    assert draws[:, 1].min() > 0
    assert_close(one.mean[0], draws.mean(0), rtol=0.03, atol=0)
    assert_close(one.covariance_matrix[0], draws.T.cov(), rtol=0.08, atol=0)
    assert one.marginal(0).log_prob(1.0).exp().item() == pytest.approx(1 / 3, abs=0.07)
    assert one.marginal(1).icdf(0.5).item() == pytest.approx(1, abs=0.15)
    assert one.marginal([1, 0]).mean.flip(-1).tolist() == one.mean.tolist()


def test_a_choice_with_a_reaction_time(tmp_path):
    x = 4 * torch.rand(3000) - 2
    choice, time = choices(x)
    y = pd.DataFrame({"key": np.array(["a", "b", "c"])[choice], "time": time.numpy()})
    urcd.save(urcd.fit(x, y, support={"time": constraints.positive}, steps=250), tmp_path / "law")
    law = urcd.load(tmp_path / "law")
    assert law.classes == {"key": ["a", "b", "c"]}
    assert_is_law_of_choices(law)
    assert law.region(x[:200]).contains(y[:200]).double().mean() > 0.8
    assert urcd.diagnostics.check_law(law, x[:200], y[:200]).scores["NLL"].value < 1


def test_sites_of_different_kinds_are_distilled_together():
    def model(x):
        with pyro.plate("rows", len(x)):
            logits = x[:, None] * torch.tensor([0.0, 1.0, -1.0])
            choice = pyro.sample("choice", dist.Categorical(logits=logits))
            pyro.sample("time", dist.LogNormal(choice - 1.0, 0.2))

    x, options = torch.linspace(-2, 2, 100), {"num_simulations": 50_000, "steps": 250}
    assert_is_law_of_choices(urcd.distill(model, x, site=["choice", "time"], **options))


def test_counts_reals_and_a_point_mass_in_one_outcome():
    x, (a, b) = torch.rand(1500), torch.randn(2, 1500)
    y = torch.stack([a, torch.poisson(9 * x), torch.randn(1500).relu(), a + 0.3 * b], 1)
    law = urcd.fit(x, y, support=[None, constraints.nonnegative_integer, None, None], steps=150)
    draws = law([0.5]).sample((5000,))[:, 0]
    assert (draws[:, 1] % 1 == 0).all()
    assert (draws[:, 2] == 0).double().mean().item() == pytest.approx(0.5, abs=0.08)
    assert draws[:, [0, 3]].T.corrcoef()[0, 1] > 0.9
    assert law.interval([0.5])[0][0, 2] == 0
    with pytest.raises(ValueError, match=r"support names \['z'\]"):
        urcd.fit(x, y, support={"z": constraints.positive})


def test_the_fused_crps_and_its_gradient():
    gaps, atoms = torch.rand(4, 9).double().requires_grad_(), torch.randn(9).double().sort().values
    priors, y = torch.rand(9).double(), torch.tensor([-9.0, 0.0, 0.3, 9.0]).double()
    want = crps(urcd.EmpiricalMixture(priors.log() - gaps, atoms[:, None]), y)
    assert_close(_Crps.apply(gaps, priors, atoms, y), want)
    assert torch.autograd.gradcheck(lambda own: _Crps.apply(own, priors, atoms, y), gaps)


@pytest.mark.parametrize("size", [1, 2])
def test_nearby_atoms(size, tmp_path):
    def data(count):
        x = torch.rand(count, 3)
        y = (6 * x[:, :1]).sin() * torch.tensor([1.0, -100.0])[:size]
        return x, (y + 0.1 * torch.randn_like(y) * y.std(0) * 2**0.5).squeeze(1), y.squeeze(1)

    (x, y, _), (new, y_new, truth) = data(800), data(1000)
    law = urcd.fit(x, y, components=urcd.NearbyAtoms(128), steps=60)
    urcd.save(law, tmp_path / "law")
    batch = urcd.load(tmp_path / "law")(new)
    assert isinstance(batch, urcd.EmpiricalMixture)
    assert batch.num_components == 128
    assert torch.isin(batch.sample(), y).all()
    assert ((batch.mean - truth).std(0) < 0.15 * truth.std(0)).all()
    low, high = law.interval(new)
    assert 0.8 < ((low <= y_new) & (y_new <= high)).double().mean() < 0.99


def test_nearby_atoms_weigh_rows_and_refuse_draws():
    x, y = torch.zeros(200), torch.arange(200.0)
    law = urcd.fit(x, y, components=urcd.NearbyAtoms(), sample_weight=y, steps=2)([0.0])
    assert_close(law.probs[0], y[1:] / y.sum())
    with pytest.raises(ValueError, match="several draws"):
        urcd.fit(x, draws=torch.rand(200, 2), components=urcd.NearbyAtoms())
