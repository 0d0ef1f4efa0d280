"""Amortized posteriors for sets, series and data with gaps, and the test for unusual data."""

import warnings

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.testing import assert_close

import pyro_urcd as urcd
from pyro_urcd.inference.amortized.exchangeability import look_exchangeable

NAN = float("nan")


def amortize(*args, **options):
    return urcd.amortize(*args, **{"steps": 200, "seed": 0, **options})


def mu():
    return pyro.sample("mu", dist.Normal(0.0, 1.0))


def assert_normal(post, total, count, error=0.4, ratio=1.25):
    """The posterior of a standard normal mean, given `count` unit-variance data."""
    draws, deviation = post.samples["mu"], (count + 1) ** -0.5
    assert abs(draws.mean() - total / (count + 1)) < error * deviation
    assert 1 / ratio < draws.std() / deviation < ratio


def test_trials_of_mixed_types_with_a_covariate(tmp_path):
    def model(dose, level, choice):
        mean = mu()
        with pyro.plate("trials", len(dose)):
            pyro.deterministic("level", mean * dose + torch.randn(len(dose)))
            pyro.deterministic("choice", (torch.rand(len(dose)) < 0.5).long())

    dose = torch.tensor([-1.0, 1.0]).repeat_interleave(20)
    guide = amortize(model, dose, torch.zeros(40), torch.zeros(40), steps=300)
    urcd.save(guide, tmp_path / "guide")
    guide = urcd.load(tmp_path / "guide", model=model)
    dose, level, choice = (
        [1, -1, -1, 1, 1, -1],
        [0.2, -1.5, 0.4, 1.9, 0.7, -0.8],
        [0, 1, 1, 0, 1, 0],
    )
    post = guide.posterior(dose, level, choice, seed=0)
    assert_normal(post, np.dot(dose, level), 6, error=0.6)
    again = guide.posterior([1, *dose[::-1]], [NAN, *level[::-1]], [NAN, *choice[::-1]], seed=0)
    assert_close(again.samples, post.samples, atol=1e-3, rtol=0)
    for arguments, message in [
        ((dose, [NAN, *level[1:]], choice), "within some rows; train with missing=True"),
        ((dose, [NAN] * 6, [NAN] * 6), "are missing"),
        ((dose[1:], level, choice), "differ in length"),
        ((dose * 7, level * 7, choice * 7), "up to 40"),
    ]:
        with pytest.raises(ValueError, match=message):
            guide.posterior(*arguments)


def test_long_vectors_are_never_flat_in_silence():
    def independent(x):
        pyro.deterministic("x", mu() + torch.randn(200))

    def timed(x):
        mean = mu()
        with pyro.plate("steps", 20):
            pyro.deterministic("x", mean * torch.linspace(-1, 1, 20) + torch.randn(20))

    def designed(x):
        pyro.sample("x", dist.Normal(mu() * torch.linspace(-1, 1, 100), 1.0), obs=x)

    x = 0.5 + stats.norm.ppf((np.arange(200) + 0.5) / 200)
    guide = amortize(independent, x, num_simulations=4000)
    assert_normal(guide.posterior(x), 100, 200, 0.8, 1.4)
    with pytest.raises(ValueError, match="encoder='set' to allow fewer"):
        guide.posterior(x[::2])
    assert amortize(timed, torch.zeros(20), steps=1).datasets.kind == "flat"
    with pytest.raises(ValueError, match="differ by their position"):
        amortize(timed, torch.zeros(20), encoder="set")
    with pytest.warns(UserWarning, match="one flat vector"):
        amortize(designed, torch.zeros(100), steps=1, num_simulations=200)


@given(st.integers(3, 60), st.sampled_from(["real", "ties", "shared"]), st.integers(0, 999))
def test_exchangeable_rows_pass_and_others_do_not(size, kind, seed):
    torch.manual_seed(seed)
    theta, noise = torch.randn(256, 1, 1), torch.randn(256, size + 1, 1)
    rows = {
        "real": theta * noise,
        "ties": (theta + noise).round(),
        "shared": noise + noise.sum(1, True),
    }[kind]
    assert look_exchangeable(rows, [theta])
    assert not look_exchangeable(rows, [rows[:, 1] - rows.mean(1)])
    assert size < 15 or not look_exchangeable(
        noise[:, 1:] + theta.sign() * noise[:, :-1], [theta.abs()]
    )


@pytest.mark.parametrize("length", [len, lambda _: 40])
def test_series_of_any_length(length):
    def model(x):
        pyro.deterministic("x", (mu() + torch.randn(length(x))).cumsum(0))

    guide = amortize(model, torch.zeros(40), encoder="series", steps=300)
    x = (0.5 + torch.randn(41)).cumsum(0)
    for size in (12, 40):
        assert_normal(guide.posterior(x[:size]), x[size - 1], size, error=1.3, ratio=1.5)
    with pytest.raises(ValueError, match="trained on 4 to 40"):
        guide.posterior(x)


def test_a_series_of_sites_may_be_shorter_or_have_gaps():
    def walk(y):
        mean, level = mu(), 0.0
        for t in range(len(y)):
            level = pyro.sample(f"y_{t}", dist.Normal(level + mean, 1.0), obs=y[t])

    guide = amortize(walk, torch.zeros(18), missing=True, steps=20, num_simulations=1000)
    y = torch.tensor([0.5, 1.9, NAN, 1.7, 3.1, 4.0])
    post = guide.posterior(y, num_samples=2000)
    assert post.corrected
    assert_normal(post, 4.0, 6, error=0.15, ratio=1.1)
    assert post.samples["y_2"].mean().item() == pytest.approx(1.8, abs=0.1)


def with_obs_mask(y, mask):
    mean = mu()
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y, obs_mask=mask)


def with_poutine_mask(y, mask):
    mean = mu()
    with pyro.plate("rows", len(y)), pyro.poutine.mask(mask=mask):
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def with_masked_simulator(y, mask):
    mean = mu()
    with pyro.plate("rows", len(y)), pyro.poutine.mask(mask=mask):
        pyro.deterministic("y", mean + torch.randn(len(y)))


@pytest.mark.parametrize("model", [with_obs_mask, with_poutine_mask, with_masked_simulator])
def test_masked_rows_are_missing(model):
    guide = amortize(model, torch.zeros(10), torch.arange(10) > 1, steps=150)
    y, mask = torch.tensor([1.0, 99, 0.2, 2.1, -99, NAN]), torch.tensor([1, 0, 1, 1, 0, 1]).bool()
    assert_normal(guide.posterior(y, mask, correct=False), 3.3, 3)
    if model is not with_masked_simulator:
        post = guide.posterior(y, mask, num_samples=4000)
        assert post.reliable
        assert_normal(post, 3.3, 3, error=0.1, ratio=1.06)


def test_gaps_in_flat_data(tmp_path):
    signs = torch.tensor([1.0, -1, 1, -1])

    def model(y):
        pyro.sample("y", dist.Normal(mu() * signs, 1.0).to_event(1), obs=y)

    y = torch.tensor([NAN, -1.5, 0.9, NAN])
    with pytest.raises(ValueError, match="missing=True"):
        amortize(model, y)
    urcd.save(amortize(model, y, missing=0.7), tmp_path / "guide")
    guide = urcd.load(tmp_path / "guide", model=model)
    assert_normal(guide.posterior(y, correct=False), 2.4, 2)
    post = guide.posterior(y, num_samples=4000)
    assert_normal(post, 2.4, 2, error=0.1, ratio=1.06)
    assert post.log_evidence == pytest.approx(
        stats.multivariate_normal(cov=np.eye(2) + 1).logpdf([1.5, 0.9]), abs=0.05
    )


def test_censored_times():
    def model(time):
        rate = pyro.sample("rate", dist.Gamma(3.0, 3.0))
        with pyro.plate("rows", 30):
            pyro.deterministic("time", (-torch.rand(30).log() / rate).clamp(max=1.0))

    time = np.array([0.1, 0.3, 0.35, 0.6, 0.8, 0.05, 1, 1, 1, 1, 1, 1])
    draws = amortize(model, torch.ones(30), steps=300).posterior(time).samples["rate"]
    exact = stats.gamma(3 + 6, scale=1 / (3 + time.sum()))
    assert [draws.mean(), draws.std()] == pytest.approx([exact.mean(), exact.std()], abs=0.07)


def test_simulated_rows_of_nan_are_pointed_out():
    def model(x):
        times = mu() + torch.randn(10)
        with pyro.plate("rows", 10):
            pyro.deterministic("x", times.where(times < 1, NAN))

    with pytest.warns(UserWarning, match="left out"), pytest.warns(UserWarning, match="timeouts"):
        amortize(model, torch.zeros(10), steps=1)


def test_ties_from_rounding_are_not_unusual():
    guide = amortize(with_masked_simulator, torch.zeros(6), torch.ones(6).bool(), steps=50)
    post = guide.posterior([1.0, 2, 0, 1], [True] * 4)
    assert post.reliable is None
    assert_normal(post, 4, 4)


def test_an_own_encoder_receives_the_mask():
    class Pooled(nn.Module):
        def forward(self, x, mask):
            assert x.shape == mask.shape
            assert not x[~mask].any()
            counts.update(mask.sum(1).tolist())
            return x.sum(1, keepdim=True) / (1 + mask.sum(1, keepdim=True))

    def model(x):
        mean = mu()
        with pyro.plate("rows", 8):
            pyro.deterministic("x", mean + torch.randn(8))

    counts = set()
    guide = amortize(model, torch.zeros(8), encoder=Pooled())
    assert counts == set(range(1, 9))
    assert_normal(guide.posterior([1.0, NAN, 2.0]), 3, 2)
    with pytest.raises(ValueError, match="named mask"):
        amortize(model, torch.zeros(8), encoder=nn.Linear(8, 2), missing=True)


def constant(x):
    pyro.deterministic("x", torch.stack([mu() + torch.randn(()), torch.zeros(())]))


def sample(x):
    mean, scale = 100 * mu(), pyro.sample("scale", dist.LogNormal(0.0, 2.0))
    with pyro.plate("rows", 50):
        pyro.deterministic("x", mean + scale * torch.randn(50))


def regression(x):
    pyro.deterministic("x", 100 * mu() * torch.linspace(1, 2, 12) + 0.1 * torch.randn(12))


def walk(x):
    pyro.deterministic("x", (10 * mu() + 0.1 * torch.randn(100)).cumsum(0))


def blob(x):
    axis = torch.linspace(-2, 2, 12)
    pyro.deterministic(
        "x", (-((axis - mu()) ** 2) - axis[:, None] ** 2).exp() + 0.01 * torch.randn(12, 12)
    )


def bump(size):
    return lambda x: x + size(x) * (torch.arange(len(x)) == 7)


@pytest.mark.parametrize(
    ("model", "shape", "encoder", "spoil"),
    [
        (constant, (2,), None, lambda x: x + torch.tensor([0, 1.0])),
        (sample, (50,), None, bump(lambda x: 150 * x.std())),
        (regression, (12,), None, bump(lambda _: 15.0)),
        (walk, (100,), "series", bump(lambda _: 3.0)),
        (
            blob,
            (12, 12),
            nn.Sequential(nn.Flatten(), nn.Linear(144, 4)),
            lambda x: x.flatten()[torch.randperm(144)].view_as(x),
        ),
    ],
)
def test_unusual_data_are_caught_with_few_false_alarms(model, shape, encoder, spoil):
    options = {"encoder": encoder, "num_simulations": 2000, "steps": 1, "family": "joint"}
    guide = amortize(model, torch.zeros(shape), **options)
    usual = urcd.simulate(model, torch.zeros(shape), num_samples=500)["x"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = guide.posteriors([(x,) for x in [*usual, *map(spoil, usual[:20])]], num_samples=1)
    assert sum(post.reliable is False for post in results[:500]) <= 8
    assert sum(post.reliable is False for post in results[500:]) >= 19
