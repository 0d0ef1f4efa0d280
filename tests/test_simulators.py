"""`amortize` on costly simulators and stored tables. Training is cut very short."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.testing import assert_close

import pyro_urcd as urcd
from pyro_urcd import diagnostics
from pyro_urcd.inference.amortized import stages

RUNS = []


@pytest.fixture(autouse=True)
def no_runs_yet():
    RUNS.clear()


def amortize(*args, **options):
    return urcd.amortize(*args, **{"steps": 60, "seed": 0, **options})


def prior():
    return pyro.sample("theta", dist.Normal(0.0, 3.0))


def counted(x):
    RUNS.append(None)
    pyro.deterministic("x", torch.tensor(np.random.normal(float(prior()))))


def table(law, size=3000):
    theta = law.sample((size,))
    return {"theta": theta.numpy(), "x": (theta + torch.randn(size)).double().numpy()}


def assert_exact(post, x=1.0, tolerance=0.15):
    draws = post.samples["theta"]
    assert [draws.mean(), draws.std()] == pytest.approx([0.9 * x, 0.9**0.5], abs=tolerance)


def test_nothing_runs_a_costly_model_more_often_than_training_did(tmp_path):
    def model(y):
        RUNS.append(None)
        mean = pyro.deterministic("mean", torch.tensor(float(prior())))
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    guide, y = amortize(model, torch.tensor(0.0), num_simulations=300), torch.tensor(1.0)
    urcd.save(guide, tmp_path / "guide")
    loaded = urcd.load(tmp_path / "guide", model=model)
    RUNS.clear()
    for own in (guide, loaded):
        post = own.posterior(y)
        own.posteriors([(y,)] * 5)
        assert urcd.to_arviz(post).posterior["theta"].size == 10_000
        urcd.to_arviz(own, y)
        post.guide(y)
    assert (post.corrected, post.reliable) == (False, None)
    assert len(RUNS) < 30
    RUNS.clear()
    diagnostics.check_guide(loaded)
    assert 300 <= len(RUNS) <= 304
    assert guide.posterior(y, num_samples=100, correct=True).reliable


def test_a_folder_is_read_back_and_extended(tmp_path):
    first = amortize(counted, 0.0, num_simulations=100, folder=tmp_path).simulations
    assert_close(urcd.read_folder(tmp_path), first)
    RUNS.clear()
    more = amortize(counted, 0.0, num_simulations=333, folder=tmp_path, seed=None).simulations
    assert 233 <= len(RUNS) <= 240
    assert_close(urcd.read_folder(tmp_path), more)
    assert_close(more["x"][:100], first["x"])
    assert len(more["theta"].unique()) == 333
    RUNS.clear()
    fewer = amortize(counted, 0.0, num_simulations=90, folder=tmp_path).simulations
    assert_close(fewer["x"], first["x"][:90])
    assert len(RUNS) < 8


def test_a_guide_is_trained_further(tmp_path):
    def curved(x):
        RUNS.append(None)
        pyro.deterministic("x", torch.tensor(np.random.normal(abs(float(prior())), 0.3)))

    first = amortize(curved, 0.0, num_simulations=300, steps=1)
    before = [p.clone() for p in first.parameters()]
    RUNS.clear()
    second = amortize(curved, 0.0, guide=first, num_simulations=1000, steps=200)
    assert 700 <= len(RUNS) <= 704
    assert all(map(torch.equal, before, first.parameters()))
    assert len(second.simulations["theta"].unique()) == 1000
    assert (second.posterior(3.0).samples["theta"].abs() - 3).abs().median() < 0.35
    third = amortize(curved, 0.0, guide=second, steps=1)
    assert third.history.validation[0] == pytest.approx(min(second.history.validation))
    assert len(RUNS) < 710
    urcd.save(second, tmp_path / "guide")
    with pytest.raises(ValueError, match="holds no simulations"):
        amortize(curved, 0.0, guide=urcd.load(tmp_path / "guide", model=curved))
    with pytest.raises(ValueError, match="another model"):
        amortize(counted, 0.0, guide=second)


def test_a_table_needs_only_a_prior(tmp_path):
    rows = pd.DataFrame(table(dist.Normal(0.0, 3.0))).rename(columns={"x": "peak size"})
    rows["run"] = range(len(rows))
    with pytest.raises(ValueError, match="observed="):
        amortize(prior, simulations=rows)
    guide = amortize(prior, simulations=rows[:2500].sort_values("theta"), observed="peak size")
    urcd.save(guide, tmp_path / "guide")
    loaded = urcd.load(tmp_path / "guide", model=prior)
    assert_exact(guide.posterior(1.0))
    assert_exact(loaded.posterior(data={"peak size": 1.0}))
    assert (
        diagnostics.check_guide(loaded, simulations=rows[2500:]).recovery["theta"].correlation > 0.9
    )
    assert list(urcd.to_arviz(guide.posterior(1.0), num_samples=5).posterior) == ["theta"]
    with pytest.raises(ValueError, match="simulations="):
        diagnostics.check_guide(guide, 100)


def test_draws_of_another_proposal():
    wide, narrow = dist.Normal(4.0, 6.0), dist.Normal(2.0, 0.5)
    for law in (wide, narrow, dist.Uniform(-5.0, 5.0)):
        with pytest.raises(ValueError, match=r"not draws of the prior.*theta.*proposal="):
            amortize(counted, 0.0, simulations=table(law))
    with pytest.raises(ValueError, match="not draws of proposal"):
        amortize(prior, simulations=table(wide), proposal=narrow)
    post = amortize(prior, simulations=table(wide, 8000), proposal=wide).posterior(-3.0)
    assert_exact(post, -3.0)
    assert post.reliable is None
    guide = amortize(prior, simulations=table(narrow, 10_000), proposal={"theta": narrow})
    with pytest.warns(UserWarning, match="extrapolated"):
        assert_exact(guide.posterior(1.0), tolerance=0.25)


def test_a_table_may_hold_each_run_s_arguments(tmp_path):
    def model(dose, x):
        theta = prior()
        with pyro.plate("rows", len(dose)):
            pyro.deterministic("x", theta * dose + torch.randn(len(dose)))

    def arguments():
        size = np.random.randint(2, 7)
        return torch.randn(size), torch.zeros(size)

    runs = amortize(model, arguments, num_simulations=1500, steps=1).simulations
    guide = amortize(model, torch.ones(6), torch.zeros(6), simulations=runs, steps=300)
    draws = guide.posterior([-1.0, 1.0, -1.0], [-2.5, 1.5, -2.0]).samples["theta"]
    assert draws.mean().item() == pytest.approx(6 / (3 + 1 / 9), abs=0.5)
    report = diagnostics.check_guide(guide, simulations={n: v[:200] for n, v in runs.items()})
    assert report.recovery["theta"].correlation > 0.85


def test_a_table_of_series_is_filled_up_with_nan():
    def model(x):
        pyro.deterministic("x", (prior() + torch.randn(len(x))).cumsum(0))

    options = {"encoder": "series", "steps": 1}
    runs = amortize(model, torch.zeros(30), num_simulations=600, **options).simulations
    guide = amortize(model, torch.zeros(30), simulations=runs, **options)
    assert runs["x"].isnan().any()
    assert (guide.failure_rate, guide.datasets.min_rows < 30) == (0, True)


def test_timestamps_keep_their_digits():
    def model(x):
        pyro.deterministic("x", torch.tensor(1.7e9 + np.random.normal(float(prior()), size=1)))

    guide = amortize(model, np.zeros(1), num_simulations=1500)
    assert_exact(guide.posterior(np.array([1.7e9 + 1])), tolerance=0.25)


def test_dependent_draws_are_not_from_an_independent_prior():
    def pair():
        pyro.sample("theta", dist.Normal(torch.zeros(2), 1.0).to_event(1))

    theta = dist.MultivariateNormal(torch.zeros(2), 0.4 * torch.eye(2) + 0.6).sample((2000,))
    with pytest.raises(ValueError, match="given"):
        amortize(pair, simulations={"theta": theta, "x": theta + 1})


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_a_batched_simulator_is_called_in_batches(n_jobs):
    rng = np.random.default_rng()

    def simulator(theta, scale):
        RUNS.append(len(theta))
        return (
            theta[:, None]
            + scale * rng.normal(size=(len(theta), 2))
            + np.random.randn(len(theta), 1) / 2
        )

    simulate = urcd.batched(simulator, size=500)

    def model(x):
        pyro.deterministic("x", simulate(prior(), scale=1.5**0.5))

    guide = amortize(model, np.zeros(2), num_simulations=2000, n_jobs=n_jobs)
    assert_exact(guide.posterior([1.5, 0.5]))
    if n_jobs == 1:
        assert sorted(size for size in RUNS if size > 1) == [244, 256, 500, 500, 500]
        assert sum(RUNS) < 2006
    else:
        alone = amortize(model, np.zeros(2), num_simulations=2000, steps=1)
        assert_close(guide.simulations, alone.simulations)


def test_randomness_outside_a_batched_simulator_is_not_shared():
    simulate = urcd.batched(lambda theta: 0 * theta)

    def model():
        pyro.deterministic("x", simulate(prior()) + np.random.randn())

    assert len(urcd.simulate(model, num_samples=50)["x"].unique()) == 50
    repeat = urcd.batched(lambda theta, n: theta[:, None].repeat(n, 1))
    draws = urcd.simulate(lambda: repeat(t := prior(), n=2)[1] + repeat(t, n=3)[2], num_samples=9)
    assert draws.vectorized
    assert_close(draws["_RETURN"], 2 * draws["theta"])
    fragile = urcd.batched(lambda theta: theta if len(theta) == 1 else 1 / 0)
    with pytest.raises(ValueError, match="raised ZeroDivisionError for 50 draws"):
        urcd.simulate(lambda: fragile(prior()), num_samples=50)
    with pytest.raises(ValueError, match="first axis must count"):
        urcd.batched(lambda theta: theta.sum())(torch.ones(3))


def test_an_array_is_met_with_what_to_write():
    def returning(x):
        return np.random.normal(float(prior()), size=2)

    def recording(x):
        pyro.deterministic("x", returning(x))

    for model in (returning, recording):
        with pytest.raises((TypeError, ValueError), match=r"pyro.deterministic\(.*torch.as_tensor"):
            amortize(model, np.zeros(2))


def test_deterministic_sites_as_targets(tmp_path):
    def model(x):
        theta = prior()
        pyro.deterministic("double", 2 * theta)
        x, future = np.random.normal(float(theta), size=2)
        pyro.deterministic("x", torch.tensor(x))
        pyro.deterministic("size", torch.tensor(future).exp())
        pyro.deterministic("rises", torch.tensor(future > 0))

    options = {"num_simulations": 2500, "family": "joint"}
    guide = amortize(model, 0.0, sites=["double", "size"], **options)
    urcd.save(guide, tmp_path / "guide")
    samples = urcd.load(tmp_path / "guide", model=model).posterior(1.0).samples
    assert_close(samples["double"], 2 * samples["theta"])
    logs = samples["size"].log()
    assert [logs.mean(), logs.std()] == pytest.approx([0.9, 1.9**0.5], abs=0.2)
    rises = (
        amortize(model, 0.0, sites="rises", steps=200, **options).posterior(1.0).samples["rises"]
    )
    assert rises.dtype == torch.bool
    assert rises.float().mean().item() == pytest.approx(0.743, abs=0.12)


def test_a_guide_that_sees_only_an_emulator_is_right():
    def model(x):
        theta = pyro.sample("theta", dist.Uniform(-10.0, 10.0))
        scale = torch.where(torch.rand(()) < 0.5, 1.0, 0.1)
        pyro.deterministic("x", theta + scale * torch.randn(()))

    # These runs leave out the prior's ends, so they cannot be weighted.
    proposal = dist.Uniform(-8.0, 8.0)
    runs = urcd.simulate(model, 0.0, posterior_samples={"theta": proposal.sample((2000,))})
    guide = amortize(model, 0.0, simulations=runs, proposal=proposal, steps=500)
    exact = 3 + torch.where(torch.rand(10_000) < 0.5, 1.0, 0.1) * torch.randn(10_000)
    assert urcd.wasserstein(guide.posterior(3.0).samples["theta"], exact) < 0.12


def test_the_emulated_guide_is_kept_only_if_held_out_runs_prefer_it(monkeypatch):
    def mirrored(*args):
        examples = emulated(*args)
        pairs = examples.training._replace(vectors=-examples.training.vectors)
        calls.append(None)
        return examples._replace(training=pairs, validation=pairs.take(slice(200)), renew=None)

    emulated, calls = stages.emulated, []
    monkeypatch.setattr(stages, "emulated", mirrored)
    monkeypatch.setattr(stages, "_LEAST_EMULATED", 10)
    assert_exact(amortize(counted, 0.0, num_simulations=1000, steps=1030).posterior(1.0), 1, 0.25)
    assert calls
