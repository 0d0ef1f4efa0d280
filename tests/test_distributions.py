"""Mixtures against independent answers, and on the inputs that break such classes."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO, TraceEnum_ELBO
from pyro.infer.autoguide import AutoNormal
from scipy import stats
from torch.testing import assert_close

from pyro_urcd import EmpiricalMixture, GaussianMixture, SoftmaxMixture
from pyro_urcd.distributions import RoundedNormal
from pyro_urcd.distributions.intervals import ToInterval


def reference(logits, loc, scale, value):
    scores = dist.Normal(loc, scale).log_prob(value.unsqueeze(-2)).sum(-1)
    return (scores + logits.log_softmax(-1)).logsumexp(-1)


def ours(logits, loc, scale, value):
    return GaussianMixture(logits, loc, scale, event_dim=1).log_prob(value)


def value_and_gradients(function, tensors, dtype):
    tensors = [t.to(dtype).requires_grad_() for t in tensors]
    result = function(*tensors)
    weights = torch.linspace(-1, 2, result.numel(), dtype=dtype).reshape(result.shape)
    return [t.double() for t in (result, *torch.autograd.grad((result * weights).sum(), tensors))]


batches = st.sampled_from([(), (1,), (700,), (3, 1), (3, 700)])


@given(batches, batches, batches, batches, st.sampled_from([1, 2, 9]), st.sampled_from([1, 60]))
def test_log_prob_and_gradients_under_any_broadcast(a, b, c, d, dim, size):
    tensors = (
        torch.randn(*a, size),
        torch.randn(*b, size, dim),
        torch.rand(*c, size, dim) + 0.5,
        torch.randn(*d, dim),
    )
    for got, want in zip(
        value_and_gradients(ours, tensors, torch.float32),
        value_and_gradients(reference, tensors, torch.float64),
        strict=True,
    ):
        assert_close(got, want, rtol=1e-3, atol=2e-4 * (1 + want.abs().max().item()))


@pytest.mark.parametrize(
    ("offset", "spread", "scale"), [(1e4, 0.05, 1e-2), (0, 1e4, 1e-2), (0, 30, 0.1), (0, 0, 1e-3)]
)
@pytest.mark.parametrize("dim", [4, 50])
def test_shared_components_do_not_cancel(offset, spread, scale, dim):
    loc, scales = offset + spread * torch.randn(64, dim), torch.full((64, dim), scale)
    tensors = (
        torch.randn(1000, 64),
        loc,
        scales,
        loc[torch.randint(64, (1000,))] + scale * torch.randn(1000, dim),
    )
    for got, want in zip(
        value_and_gradients(ours, tensors, torch.float32),
        value_and_gradients(reference, tensors, torch.float64),
        strict=True,
    ):
        assert_close(got, want, rtol=1e-4, atol=1e-4 * (1 + want.abs().max().item()))


@pytest.mark.parametrize("rows", [3, 3000])
def test_second_derivatives_and_vmap(rows):
    logits, loc, scale, value = (
        t.double()
        for t in (
            torch.randn(20),
            torch.randn(20, 2),
            torch.rand(20, 2) + 0.5,
            torch.randn(rows, 2),
        )
    )
    hessians = [
        torch.autograd.functional.hessian(lambda m, f=f: f(logits, m, scale, value).sum(), loc)
        for f in (ours, reference)
    ]
    assert_close(*hessians)
    assert_close(
        torch.vmap(lambda v: ours(logits, loc, scale, v))(value),
        reference(logits, loc, scale, value),
    )


def test_full_covariance_against_scipy():
    logits, loc = torch.randn(3).double(), torch.randn(3, 4).double()
    factor = (torch.randn(3, 4, 4).tril(-1) + torch.eye(4)).double()
    value = torch.randn(50, 4).double()
    parts = [
        stats.multivariate_normal(m, f @ f.T).pdf(value) for m, f in zip(loc, factor, strict=True)
    ]
    got = GaussianMixture(logits, loc, scale_tril=factor).log_prob(value)
    np.testing.assert_allclose(got, np.log(logits.softmax(0).numpy() @ parts))


@pytest.mark.parametrize(
    "build",
    [
        lambda w, m: GaussianMixture(w, m, 0.1),
        lambda w, m: SoftmaxMixture(w, dist.Normal(m, 0.1)),
        lambda w, m: EmpiricalMixture(w, m[:, None], bandwidth=0.1),
        lambda w, m: EmpiricalMixture(w, m[:, None]),
    ],
)
def test_a_logit_of_minus_infinity(build):
    logits = torch.tensor([-math.inf, 0.0, -math.inf, 1.0, -math.inf], requires_grad=True)
    law = build(logits, torch.tensor([-20.0, 0.0, 10.0, 1.0, 20.0]))
    draws = law.sample((50_000,))
    assert draws.abs().max() < 2
    assert law.icdf(torch.tensor([1e-4, 0.9999])).abs().max() < 2
    assert torch.autograd.grad(law.log_prob(draws[:9]).sum(), logits)[0].isfinite().all()


@given(
    st.integers(0, 10**6),
    st.sampled_from([0.0, 1.0, 100.0]),
    st.sampled_from([torch.float32, torch.float64]),
)
def test_icdf_inverts_cdf(seed, spread, dtype):
    torch.manual_seed(seed)
    law = GaussianMixture(
        3 * torch.randn(40, 6, dtype=dtype), spread * torch.randn(40, 6), torch.randn(40, 6).exp()
    )
    q = torch.tensor([1e-6, 0.01, 0.25, 0.5, 0.75, 0.99], dtype=dtype).unsqueeze(1)
    assert_close(
        law.cdf(law.icdf(q)),
        q.expand(-1, 40),
        rtol=3e-3 if dtype == torch.float32 else 1e-9,
        atol=0,
    )


def test_icdf_with_far_modes_ends_and_gradients():
    law = GaussianMixture(torch.zeros(2), torch.tensor([-100.0, 100.0]), 1.0)
    q = torch.tensor([0.0, 0.1, 0.4999, 0.5, 0.5001, 0.9, 1.0])
    assert_close(law.cdf(law.icdf(q)), q)
    assert law.icdf(q)[[0, -1]].tolist() == [-math.inf, math.inf]
    inputs = [
        t.double().requires_grad_()
        for t in (torch.randn(3), torch.randn(3), torch.rand(3) + 0.5, torch.rand(4))
    ]
    assert torch.autograd.gradcheck(lambda w, m, s, q: GaussianMixture(w, m, s).icdf(q), inputs)
    assert torch.autograd.gradcheck(
        lambda w, m, s, q: SoftmaxMixture(w, dist.Laplace(m, s)).icdf(q), inputs
    )


def test_atom_quantiles_and_masses():
    law = EmpiricalMixture(
        torch.tensor([0.125, 0.25, 0.625]).log(), torch.tensor([[1.0], [2.0], [3.0]])
    )
    assert law.icdf(torch.tensor([0, 0.125, 0.126, 0.375, 1])).tolist() == [1, 1, 2, 2, 3]
    ragged = EmpiricalMixture(torch.zeros(2), [[1.0, 2.0, 2.0], [2.0]])
    assert_close(ragged.log_prob(torch.tensor([1.0, 2.0])).exp(), torch.tensor([1 / 6, 5 / 6]))
    assert ragged.enumerate_support().tolist() == [1, 2]
    assert_close(ragged.expectation(lambda y: y**3), torch.tensor(1 / 6 + 8 * 5 / 6))


def test_many_shared_atoms_agree_with_numpy():
    logits, atoms = torch.randn(300, 40).double(), (torch.randn(40, 500).double() * 50).round()
    law, masses = (
        EmpiricalMixture(logits, atoms),
        logits.softmax(-1).repeat_interleave(500, 1) / 500,
    )
    q = torch.tensor([[0.0], [0.1], [0.77], [1.0]]).double()
    want = [np.quantile(atoms.flatten(), q[:, 0], weights=m, method="inverted_cdf") for m in masses]
    np.testing.assert_array_equal(law.icdf(q).T, want)
    value = law.sample()
    assert_close(law.log_prob(value).exp(), (masses * (atoms.flatten() == value[:, None])).sum(1))


def test_shared_components_are_not_copied():
    law = EmpiricalMixture(torch.randn(20_000, 100), torch.randn(100, 10_000))  # 80 GB if copied
    assert law.sample((2,)).shape == (2, 20_000)
    assert law.cdf(law.icdf(0.5)).sub(0.5).abs().max() < 1e-4
    assert_close(law.expectation(lambda y: y), law.mean)
    assert law.log_prob(law.sample()).isfinite().all()


def test_expectation_may_depend_on_the_input():
    x = torch.tensor([0.5, 1.0, 2.0])
    law = GaussianMixture(torch.zeros(3, 2), torch.tensor([-1.0, 1.0]), 0.5)
    assert_close(law.expectation(lambda y: (x * y).exp()), x.cosh() * (x**2 / 8).exp())
    assert_close(law.expectation(lambda y: y < x), law.cdf(x), rtol=0, atol=5e-3)


def test_off_the_atoms():
    logits, atoms = torch.zeros(2, requires_grad=True), torch.tensor([[0.0], [1.0]])
    with pytest.raises(ValueError, match="smooth"):
        EmpiricalMixture(logits, atoms).log_prob(torch.tensor(0.5))
    scores = EmpiricalMixture(logits, atoms, validate_args=False).log_prob(torch.tensor([0.5, 1.0]))
    assert scores[0] == -math.inf
    assert torch.autograd.grad(scores[1], logits)[0].tolist() == [-0.5, 0.5]


@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: d.expand([1]).to_event(1)])
def test_bare_atoms_guide_only_declared_discrete_latents(wrap):
    def model():
        pyro.sample("z", wrap(dist.Bernoulli(0.5)))

    def guide(discrete):
        return lambda: pyro.sample(
            "z",
            wrap(EmpiricalMixture(torch.zeros(2), torch.tensor([[0.0], [1.0]]), discrete=discrete)),
        )

    with pytest.raises(ValueError, match="discrete=True"):
        Trace_ELBO().loss(model, guide(False))
    assert Trace_ELBO().loss(model, guide(True)) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.zeros(3), torch.zeros(2), 1.0), "number of components"),
        ((torch.zeros(4, 2), torch.zeros(3, 2), 1.0), "do not broadcast"),
        ((torch.zeros(2), torch.zeros(2), 0.0), "scale"),
        ((torch.zeros(2), torch.tensor([0, math.nan]), 1.0), "loc"),
        ((torch.full((2,), -math.inf), torch.zeros(2), 1.0), "logits"),
        ((torch.zeros(2), torch.zeros(2)), "exactly one"),
    ],
)
def test_bad_parameters_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        GaussianMixture(*arguments)


def test_infer_shapes():
    assert GaussianMixture.infer_shapes(logits=(7, 3), loc=(3,), scale=()) == ((7,), ())
    assert GaussianMixture.infer_shapes(logits=(3,), loc=(7, 3, 2), scale_tril=(3, 2, 2)) == (
        (7,),
        (2,),
    )
    assert EmpiricalMixture.infer_shapes(logits=(7, 3), atoms=(3, 9)) == ((7,), ())


@pytest.mark.parametrize(
    "prior",
    [
        GaussianMixture(torch.zeros(2), torch.tensor([-1.0, 1.0]), 1.0),
        EmpiricalMixture(torch.zeros(1), torch.tensor([[-1.0, 1.0]]), bandwidth=1.0),
    ],
)
def test_as_a_prior_under_autonormal_and_nuts(prior):
    def model():
        pyro.sample("y", dist.Normal(pyro.sample("z", prior), 1.0), obs=torch.tensor(2.0))

    exact = 0.5 + torch.sigmoid(torch.tensor(2.0)).item()  # components move to 0.5 and 1.5
    guide = AutoNormal(model)
    svi = SVI(
        model,
        guide,
        pyro.optim.ClippedAdam({"lr": 0.1, "lrd": 0.99}),
        Trace_ELBO(32, vectorize_particles=True, max_plate_nesting=0),
    )
    for _ in range(300):
        svi.step()
    assert guide.median()["z"].item() == pytest.approx(exact, abs=0.08)
    mcmc = MCMC(NUTS(model), 600, 100, disable_progbar=True)
    mcmc.run()
    assert mcmc.get_samples()["z"].mean().item() == pytest.approx(exact, abs=0.2)


def test_likelihood_in_two_plates_below_an_enumerated_site():
    logits, loc, data = torch.randn(2, 3), torch.randn(3), torch.randn(4, 5)

    def model():
        with pyro.plate("a", 5):
            k = pyro.sample(
                "k", dist.Categorical(torch.tensor([0.3, 0.7])), infer={"enumerate": "parallel"}
            )
            with pyro.plate("b", 4):
                pyro.sample("y", GaussianMixture(logits[k], loc, 1.0), obs=data)

    density = dist.Normal(loc, 1.0).log_prob(data[..., None]).exp() @ logits.softmax(-1).T
    by_hand = (density.prod(0) @ torch.tensor([0.3, 0.7])).log().sum()
    assert TraceEnum_ELBO(max_plate_nesting=2).loss(model, lambda: None) == pytest.approx(
        -by_hand.item(), rel=1e-5
    )


@pytest.mark.parametrize("size", [3, 13])
def test_a_full_covariance_for_each_input(size):
    tensors = [
        torch.randn(500, 4),
        torch.randn(500, 4, size),
        torch.randn(500, 4, size, size) / 3,
        torch.randn(500, size),
    ]

    def score(build):
        return lambda w, m, s, y: build(w, m, s.tril(-1) + s.exp().tril().triu()).log_prob(y)

    own = score(lambda w, m, s: GaussianMixture(w, m, scale_tril=s))
    peer = score(
        lambda w, m, s: dist.MixtureSameFamily(
            dist.Categorical(logits=w), dist.MultivariateNormal(m, scale_tril=s)
        )
    )
    assert_close(*(value_and_gradients(f, tensors, torch.float64) for f in (own, peer)))


@pytest.mark.parametrize("reach", [3.0, 3000.0])
def test_count_moments_against_the_sum_of_masses(reach):
    transform = ToInterval((-0.5,), (math.inf,), torch.tensor([reach]).double())
    law = SoftmaxMixture(
        torch.randn(2).double(),
        RoundedNormal(torch.randn(2).double(), torch.rand(2).double() + 0.1, transform),
    )
    counts = torch.arange(40_000).double()
    masses = law.log_prob(counts).exp()
    assert_close(law.mean, masses @ counts, rtol=1e-3, atol=0)
    assert_close(law.variance, masses @ (counts - law.mean) ** 2, rtol=1e-3, atol=0)
