"""`posterior(num_simulations=)` on NumPy black boxes, against closed forms and quadrature."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

import pyro_urcd as urcd
from pyro_urcd.inference.emulation.columns import Columns
from pyro_urcd.inference.emulation.fitting import Recipe, Rows, fit_emulator
from pyro_urcd.inference.emulation.stacking import stacking_weights
from pyro_urcd.inference.rounds import loop, surrogates
from pyro_urcd.sampling.gaussians import Gaussian, Mixture
from pyro_urcd.sampling.smc import anneal
from pyro_urcd.sampling.target import Budget

RUNS = []


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    """Two rounds after the first and a third of the steps, which these simple tasks allow."""
    RUNS.clear()
    monkeypatch.setattr(loop, "_LATER_ROUNDS", 2)
    monkeypatch.setattr(surrogates, "Recipe", lambda k, n, *a, **o: Recipe(k, n // 3, *a, **o))


def black_box(prior, simulator, rows=0):
    def model(x):
        RUNS.append(None)
        value = torch.as_tensor(simulator(pyro.sample("theta", prior).double().numpy()))
        with pyro.plate("rows", rows) if rows else torch.no_grad():
            pyro.deterministic("x", value)

    return model


def rounds(model, *args, **options):
    options = {"num_simulations": 400, "num_samples": 1000, "seed": 0, **options}
    return urcd.posterior(model, *args, **options)


def assert_like(draws, mean, deviation, error=0.5, ratio=1.4):
    assert abs(draws.mean() - mean) < error * deviation
    assert 1 / ratio < draws.std() / deviation < ratio


def test_a_narrow_posterior_within_the_budget():
    model = black_box(dist.Uniform(-3.0, 3.0), lambda t: t**3 + 0.1 * np.random.randn(5))
    state, x = torch.get_rng_state(), [7.9, 8.1, 8.0, 8.05, 7.95]
    post = rounds(model, x)
    assert_like(post.samples["theta"], 2, 0.1 / 5**0.5 / 12)
    assert (post.method, post.corrected, post.reliable) == ("likelihood", False, None)
    assert "a learned likelihood's word" in repr(post)
    assert torch.equal(state, torch.get_rng_state())
    assert post.log_prob({"theta": 2.0}) > 3
    assert list(urcd.to_arviz(post).posterior) == ["theta"]
    assert 400 <= len(RUNS) <= 408
    assert urcd.to_arviz(post, num_samples=20).posterior_predictive["x"].shape == (1, 20, 5)
    assert len(RUNS) < 500


def test_both_modes_and_a_gap():
    def simulator(theta):
        return np.exp([theta**2 + 0.1 * np.random.randn(), np.random.randn()])

    draws = rounds(black_box(dist.Normal(0.0, 2.0), simulator), [math.e, math.nan]).samples["theta"]
    assert (draws > 0).float().mean().item() == pytest.approx(0.5, abs=0.15)
    assert_like(draws.abs(), 1, 0.05)


def test_rows_of_counts_with_a_covariate():
    def model(exposure, x):
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        pyro.deterministic("period", 1 / rate)
        with pyro.plate("rows", len(exposure)):
            pyro.deterministic("x", torch.tensor(np.random.poisson(float(rate) * exposure.numpy())))

    exposure = np.tile([0.5, 2.0], 6)
    x = np.array([0, 3, 1, 2, 0, 4, 2, 1, np.nan, 3, 0, 5])
    samples = rounds(model, exposure, x, sites=["rate", "period"]).samples
    exact = stats.gamma(2 + np.nansum(x), scale=1 / (1 + exposure.sum() - 0.5))
    assert_like(samples["rate"], exact.mean(), exact.std())
    assert_close(samples["period"], 1 / samples["rate"])


def test_noise_that_the_rows_share_is_not_counted_for_each():
    model = black_box(
        dist.Normal(0.0, 2.0), lambda t: t + np.random.randn() + 0.1 * np.random.randn(10), rows=10
    )
    draws = rounds(model, 1 + np.linspace(-0.15, 0.15, 10)).samples["theta"]
    assert_like(draws, 0.8, 0.8**0.5, error=0.6, ratio=1.5)


def test_failures_count_against_their_parameters():
    def simulator(theta):
        return (
            math.log(1 if np.random.rand() > stats.norm.cdf(3 * theta) else -1) + np.random.randn()
        )

    def noisy(theta):
        return simulator(theta) + 0.3 * theta

    grid = torch.linspace(-2, 2, 1001)
    weights = (
        dist.Normal(0.3 * grid, 1.0).log_prob(torch.zeros(())) + torch.special.log_ndtr(-3 * grid)
    ).softmax(0)
    mean = weights @ grid
    draws = rounds(black_box(dist.Uniform(-2.0, 2.0), noisy), 0.0).samples["theta"]
    assert_like(draws, mean, (weights @ (grid - mean) ** 2).sqrt())


def test_long_data_go_to_a_network():
    model = black_box(dist.Normal(0.0, 3.0), lambda t: np.random.normal(t, 1, 300))
    x = 1 + stats.norm.ppf((np.random.permutation(300) + 0.5) / 300)
    post = rounds(model, x)
    assert post.method == "network"
    assert_like(post.samples["theta"], 1, 300**-0.5, error=1, ratio=1.7)


def test_data_that_the_simulator_cannot_give_are_flagged():
    model = black_box(dist.Normal(0.0, 3.0), lambda t: np.random.normal(t, 0.1, 3))
    with pytest.warns(UserWarning, match="unreliable"):
        post = rounds(model, [0.0, 0.0, 3.0], num_simulations=200)
    assert "unlike any" in post.problems[0]


def test_a_hierarchical_prior_and_a_latent_after_the_simulator():
    def nested(x):
        top = pyro.sample("top", dist.Uniform(1.0, 3.0))
        inner = pyro.sample("inner", dist.Uniform(0.0, top))
        pyro.deterministic("x", torch.tensor(np.random.normal(float(inner), 0.1)))

    def late(x):
        RUNS.append(None)
        mean = float(pyro.sample("a", dist.Normal(0.0, 1.0)))
        pyro.deterministic("x", mean + pyro.sample("b", dist.Normal(0.0, 1.0)) + np.random.randn())

    samples = rounds(nested, 2.0, sites="inner", num_simulations=200).samples
    assert (samples["inner"] < samples["top"]).all()
    assert_like(samples["inner"], 1.99, 0.1, error=0.7)
    assert_like(rounds(late, 1.5, num_simulations=200).samples["b"], 0.5, (2 / 3) ** 0.5)
    assert len(RUNS) <= 210


def test_a_killed_run_resumes_and_can_be_extended(tmp_path):
    def simulator(theta):
        if len(RUNS) == limit[0]:
            raise KeyboardInterrupt
        return np.random.normal(theta, 1)

    model, limit = black_box(dist.Normal(0.0, 1.0), simulator), np.array([0])
    whole = rounds(model, 1.0, num_simulations=130).samples["theta"]
    limit[0] = len(RUNS) + 97
    with pytest.raises(KeyboardInterrupt):
        rounds(model, 1.0, num_simulations=130, folder=tmp_path)
    start, kept = len(RUNS), len(urcd.read_folder(tmp_path)["x"])
    assert_close(rounds(model, 1.0, num_simulations=130, folder=tmp_path).samples["theta"], whole)
    assert 70 < kept < 100
    assert len(RUNS) - start <= 130 - kept + 8
    rounds(model, 1.0, num_simulations=170, folder=tmp_path)
    assert len(urcd.read_folder(tmp_path)["theta"]) == 170
    with pytest.raises(ValueError, match="another set of arguments"):
        rounds(model, 2.0, folder=tmp_path)


def test_refusals():
    model = black_box(dist.Normal(0.0, 1.0), lambda t: np.random.normal(t, 1))
    for options, message in [
        ({}, "pass num_simulations="),
        ({"num_simulations": 20}, "at least 100"),
        ({"n_jobs": 2}, "only with num_simulations"),
    ]:
        with pytest.raises(ValueError, match=message):
            urcd.posterior(model, 1.0, **options)
    with pytest.raises(ValueError, match="are missing"):
        rounds(model, math.nan)
    assert len(RUNS) < 20


def test_annealing_weighs_distant_modes():
    parts = [
        Gaussian.diagonal(*torch.tensor([[c] * 4, [s] * 4]).double())
        for c, s in ((-3, 0.1), (3, 0.3), (0, 4))
    ]
    target = Mixture.of(parts[:2], [0.0, math.log(3)])
    draws, has_mixed = anneal(
        lambda z: target.log_joint(z).logsumexp(1),
        Mixture.of(parts[2:], [0.0]),
        2000,
        5000,
        Budget(),
    )
    is_right = draws[:, 0] > 0
    assert has_mixed
    assert is_right.double().mean().item() == pytest.approx(0.75, abs=0.06)
    assert_close(draws[is_right].std(0), parts[1].scale, rtol=0.08, atol=0)


def test_an_emulator_of_mixed_columns_has_mass_one_and_draws_by_it():
    inputs, shared = torch.randn(2, 3000, 1)
    values = torch.cat(
        [(inputs + shared > 0).float(), (shared + torch.randn(3000, 1)).exp().floor().clamp(max=5)],
        1,
    )
    rows = Rows(inputs, values, torch.arange(3000) % 10, torch.zeros(3000))
    columns = rows.columns()
    emulator = fit_emulator(rows, columns, Recipe(2, 60, 1.0), 1)[0].requires_grad_(False)
    cells = torch.cartesian_prod(torch.arange(2.0), torch.arange(6.0))
    laws = emulator(emulator.features(torch.zeros(1, 12, 1)))
    masses = emulator.log_prob(laws, columns.encode(cells))[0].exp()
    draws = emulator.sample(torch.zeros(1, 40_000, 1))[0]
    assert masses.sum().item() == pytest.approx(1, abs=1e-3)
    assert_close((draws[:, None] == cells).all(2).float().mean(0), masses, rtol=0, atol=0.012)


@given(
    st.sampled_from(["real", "positive", "counts", "heavy"]), st.floats(-3, 6), st.integers(0, 99)
)
def test_columns_decode_what_they_encode(kind, exponent, seed):
    z, inputs = torch.randn(2, 200, 1, generator=torch.Generator().manual_seed(seed)).double()
    x = {"real": z, "heavy": z / inputs}.get(kind, (2 * z).exp()) * 10**exponent
    x = torch.cat([x.ceil(), x.new_zeros(1, 1)])[-200:] if kind == "counts" else x
    columns = Columns.choose(x, inputs, x)
    cells = columns.encode(x)
    assert_close(columns.decode(cells.values), x, rtol=1e-6, atol=1e-9 * 10**exponent)
    assert (cells.below <= 0).all()
    assert (cells.above >= 0).all()


def test_stacking_halves_a_likelihood_that_counts_its_data_twice():
    theta = torch.randn(60, 1, 32)
    exact = -0.5 * (theta.mT + torch.randn(60, 32, 1) - theta) ** 2
    weights = stacking_weights(torch.stack([2 * exact, torch.randn_like(exact)]))
    assert weights.tolist() == pytest.approx([0.5, 0], abs=0.09)
