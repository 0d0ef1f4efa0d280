"""Algorithm 1, quantizers, projections, generators, localization and other spaces."""

import itertools
import math

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import pyro_urcd as urcd


def measures(n=200, size=100):
    x = torch.rand(n)
    return x, 4 * x[:, None] + torch.randn(n, size)


def test_algorithm_one_weights_the_measures_of_training_inputs():
    x, draws = measures()
    law = urcd.fit_medoids(x, draws, 20, steps=200, seed=0)
    new = torch.linspace(0.05, 0.95, 9)
    centres = (law(new).atoms[:, None] == draws).all(-1).long().argmax(1)
    assert_close(law(new).atoms, draws[centres])
    assert len(centres.unique()) == 20
    assert_close(law(new).probs @ x[centres], new, rtol=0, atol=0.04)
    assert urcd.fit_medoids(x, draws, 5, num_atoms=4, steps=1)(new).atoms.shape == (5, 4)
    with pytest.raises(ValueError, match="between 1 and 200"):
        urcd.fit_medoids(x, draws, 201)


@pytest.mark.parametrize("event", [(), (2,)])
def test_covering_to_a_tolerance(event):
    x = torch.rand(30)
    draws = 4 * x.reshape(30, 1, *(1 for _ in event)) + 0.2 * torch.randn(30, 10, *event)
    atoms = urcd.fit_medoids(x, draws, tolerance=0.6, steps=1).components.atoms
    distances = urcd.wasserstein(
        draws.movedim(1, 0)[:, :, None], atoms.movedim(1, 0), event_dim=len(event)
    )
    assert distances.amin(1).max() <= 0.6
    assert len(atoms) < 15


@given(st.integers(1, 9), st.integers(1, 5), st.integers(0, 10**6))
def test_scalar_quantizers_are_optimal(size, count, seed):
    torch.manual_seed(seed)
    atoms = (3 * torch.randn(3, size).double()).round(decimals=seed % 2)
    weights = torch.rand(3, size).double() * (torch.rand(3, size) < 0.8) + torch.eye(size)[0]
    mixture = urcd.EmpiricalMixture(torch.zeros(3).double(), atoms, weights=weights)
    compressed, cost = urcd.quantize(mixture, count)
    for n in range(3):
        choices = torch.tensor(
            list(itertools.combinations(atoms[n].tolist(), min(count, size))), dtype=torch.float64
        )
        best = ((choices[..., None] - atoms[n]).abs().amin(1) @ mixture.weights[n]).min()
        actual = urcd.wasserstein(
            atoms[n], compressed.atoms[n], p_weights=weights[n], q_weights=compressed.weights[n]
        )
        assert [cost[n].item(), actual.item()] == pytest.approx([best.item()] * 2, abs=1e-9)


def test_vector_quantizers_report_their_true_cost():
    atoms = torch.randn(1, 200, 2) + 10 * torch.randint(2, (1, 200, 2))
    mixture = urcd.EmpiricalMixture(torch.zeros(1), atoms, 1)
    compressed, cost = urcd.quantize(mixture, 4)
    assert cost.item() == pytest.approx(urcd.wasserstein(mixture, compressed).item(), rel=1e-4)
    assert cost.item() == pytest.approx(math.sqrt(math.pi / 2), rel=0.1)


@pytest.mark.parametrize("event", [(), (2,)])
def test_projection_against_a_grid_of_weights(event):
    atoms, target = (
        torch.randn(2, 6, *event) + torch.tensor([-1.0, 2]).reshape(2, 1, *(1 for _ in event)),
        1.5 * torch.randn(9, *event),
    )
    share = torch.linspace(0, 1, 109)
    grid = urcd.wasserstein(
        urcd.EmpiricalMixture(torch.stack([share, 1 - share], 1).log(), atoms, len(event)), target
    )
    weights, distance = urcd.project(
        urcd.EmpiricalMixture(torch.zeros(2), atoms, len(event)), target
    )
    assert grid.min() - 0.02 < distance <= grid.min() + 1e-5
    assert_close(
        urcd.wasserstein(urcd.EmpiricalMixture(weights.log(), atoms, len(event)), target), distance
    )


def test_projection_recovers_a_batch_of_weights_and_refuses_huge_problems():
    mixture = urcd.EmpiricalMixture(torch.randn(3, 4), 1e-6 * torch.randn(4, 10))
    weights, distance = urcd.project(mixture, mixture)
    assert_close(weights, mixture.probs, rtol=0, atol=1e-4)
    assert distance.max() < 1e-10
    with pytest.raises(ValueError, match="quantize"):
        urcd.project(urcd.EmpiricalMixture(torch.zeros(100), torch.randn(100, 1000)), [0.0])


def test_a_mixture_of_generators():
    x = torch.rand(2000)
    y = torch.where(
        torch.rand(2000) < x, 3 + torch.rand(2000), -dist.Exponential(2.0).sample((2000,))
    )
    law = urcd.fit(x, y, components=urcd.Generators(2), steps=400, seed=0)([0.2, 0.8])
    assert_close(law.expectation(lambda y: y > 1.5), torch.tensor([0.2, 0.8]), rtol=0, atol=0.12)
    assert_close(law.sample((4000,)).mean(0), torch.tensor([0.3, 2.7]), rtol=0, atol=0.5)
    with pytest.raises(NotImplementedError, match="no density"):
        law.log_prob(torch.zeros(2))


def test_a_fitted_generator_at_any_scale_serves_as_a_component():
    samples = 1e6 + 1e-2 * (np.random.randn(4000) + 6 * np.random.randint(2, size=4000))
    law = urcd.fit_generator(
        samples, num_features=100, num_discriminator_features=100, steps=400, seed=0
    )
    assert urcd.wasserstein(law, samples, num_samples=20_000) < 2e-3
    assert law.expectation(lambda y: y - 1e6).item() == pytest.approx(0.03, abs=0.003)
    pair = urcd.Pushforward.stack([law, urcd.fit_generator(samples + 1, steps=1)])
    draws = urcd.SoftmaxMixture(torch.tensor([0.0, math.log(3)]), pair).sample((2000,))
    assert (draws > 1e6 + 0.5).float().mean().item() == pytest.approx(0.75, abs=0.04)


def test_atoms_fit_single_vector_outcomes_by_the_energy_score():
    x = torch.rand(1000)
    y = x[:, None] + torch.randn(1000, 2) * torch.tensor([0.1, 1.0])
    law = urcd.fit(x, y, components=urcd.MovingAtoms(16, (2,)), steps=60)([0.5])
    assert_close(law.stddev[0], torch.tensor([0.1, 1.0]), rtol=0.3, atol=0)


def test_localization():
    frame = pd.DataFrame(
        {"a": np.r_[np.random.rand(200), 3 + np.random.rand(200)], "b": 1.0, "c": ["u", "v"] * 200}
    )
    law = urcd.fit(frame, np.random.rand(400), steps=1)
    new = pd.DataFrame(
        {"a": [0.5, 2, 9, 0.5, 0.5], "b": [1, 1, 1, 2, 1], "c": ["u", "v", "u", "u", "w"]}
    )
    found = law.localize(new)
    assert found.inside.tolist() == [True, False, False, False, False]
    assert found.distance[2].item() == pytest.approx(
        (9 - frame.a.max()) / frame.a.std(ddof=0), rel=0.03
    )
    assert law.localize(frame).inside.float().mean() > 0.9
    x, draws = measures()
    for law in (
        urcd.fit_medoids(x, draws, 3, steps=1),
        urcd.fit(x[:, None], draws=draws, feature_map=nn.Linear(1, 2), steps=1),
    ):
        assert law.localize(torch.rand(500, 1)).inside.float().mean() > 0.9
        assert not law.localize([[2.0]]).inside


def test_a_ground_metric():
    def arc(a, b):
        return math.pi - ((a - b.T).abs() % (2 * math.pi) - math.pi).abs()

    assert urcd.wasserstein([0.1], [2 * math.pi - 0.1], metric=arc).item() == pytest.approx(0.2)
    with pytest.raises(ValueError, match="metric must give"):
        urcd.wasserstein([0.1], [1.0], metric=lambda a, b: a - b.T)
