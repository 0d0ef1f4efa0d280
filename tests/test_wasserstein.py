import functools

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pyro_urcd import EmpiricalMixture, GaussianMixture, wasserstein


def test_it_is_a_distance_not_its_square():
    assert wasserstein([0.0], [3.0]) == 3
    assert wasserstein([[0, 0]], [[3, 4]], event_dim=1) == 5
    far = torch.randn(50, 3) + 1e4
    assert wasserstein(
        far, far + torch.tensor([0.0, 0.5, 0.0]), event_dim=1
    ).item() == pytest.approx(0.5, rel=1e-3)


@given(st.integers(1, 30), st.integers(1, 30), st.booleans(), st.booleans())
def test_scalars_against_scipy(n, m, weight_p, weight_q):
    p, q = torch.randn(n, 3).double().round(decimals=1), torch.randn(m, 3).double()
    a, b = (
        torch.rand(n).double() if weight_p else None,
        5 * torch.rand(m).double() if weight_q else None,
    )
    want = [stats.wasserstein_distance(p[:, i], q[:, i], a, b) for i in range(3)]
    np.testing.assert_allclose(wasserstein(p, q, event_dim=0, p_weights=a, q_weights=b), want)


@given(st.integers(1, 8), st.integers(1, 8))
def test_vectors_against_scipy(n, m):
    p, q, a = torch.randn(n, 2, 3).double(), torch.randn(m, 3).double(), torch.rand(n).double()
    want = [stats.wasserstein_distance_nd(p[:, i], q, a.numpy()) for i in range(2)]
    np.testing.assert_allclose(wasserstein(p, q, event_dim=1, p_weights=a), want, rtol=1e-6)


def test_distributions():
    normal = GaussianMixture(torch.zeros(2, 1), torch.tensor([[0.0], [2.0]]), 1.0)
    np.testing.assert_allclose(wasserstein(normal, dist.Normal(0.5, 1.0)), [0.5, 1.5], rtol=1e-4)
    atoms = EmpiricalMixture(torch.tensor([1.0, 3.0]).log(), [[0.0], [1.0, 3.0]])
    assert wasserstein(atoms, [0.0]).item() == pytest.approx(1.5)


def test_sliced_measures_a_shift_and_large_exact_problems_are_refused():
    p = torch.randn(20_000, 5)
    assert wasserstein(p, p + 1, num_projections=100, seed=0).item() == pytest.approx(
        5**0.5, rel=0.05
    )
    with pytest.raises(ValueError, match="num_projections"):
        wasserstein(p, p, event_dim=1)


@pytest.mark.parametrize("event", [(), (2,)])
def test_gradients(event):
    p, q, a = (
        t.double().requires_grad_()
        for t in (torch.randn(5, *event), torch.randn(4, *event), torch.rand(5))
    )
    distance = functools.partial(wasserstein, event_dim=len(event))
    assert torch.autograd.gradcheck(lambda p, q, a: distance(p, q, p_weights=a), (p, q, a))
    assert torch.autograd.grad(distance(p, p.detach()), p)[0].isfinite().all()


@pytest.mark.parametrize(
    ("p", "options", "message"),
    [
        ([], {}, "p must hold"),
        ([0, np.nan], {}, "p holds NaN or inf in draw 1"),
        ([0, 1], {"p_weights": [1, -1]}, "p_weights"),
        ([0, 1], {"p_weights": [1]}, "p_weights"),
    ],
)
def test_bad_input(p, options, message):
    with pytest.raises(ValueError, match=message):
        wasserstein(p, [1.0], **options)


def test_finite_laws_are_exact_and_far_tails_count():
    assert wasserstein(dist.Bernoulli(0.5), dist.Bernoulli(0.2)).item() == pytest.approx(0.3)
    points = torch.randn(30)
    assert wasserstein(dist.Empirical(points, torch.zeros(30)), points) < 1e-6
    rare = GaussianMixture(torch.tensor([1, 1e-4]).log(), torch.tensor([0, 1e4]), 1.0)
    assert wasserstein(rare, dist.Normal(0.0, 1.0)).item() == pytest.approx(1, rel=0.2)
    with pytest.warns(UserWarning, match="floor"):
        wasserstein(dist.Dirichlet(torch.ones(3)), torch.eye(3), num_samples=50)
