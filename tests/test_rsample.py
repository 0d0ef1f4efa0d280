"""Gradients through draws, against closed forms and quadrature."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import (
    SVI,
    RenyiELBO,
    Trace_ELBO,
    TraceEnum_ELBO,
    TraceGraph_ELBO,
    TraceMeanField_ELBO,
)
from scipy import stats
from torch.testing import assert_close

from pyro_urcd import EmpiricalMixture, GaussianMixture, SoftmaxMixture, sample_by_component

FORMS = {
    "scalar": lambda w, m, s: GaussianMixture(w, m[:, 0], s[:, 0, 0].exp()),
    "diagonal": lambda w, m, s: GaussianMixture(w, m, s[:, 0].exp(), 1),
    "full": lambda w, m, s: GaussianMixture(w, m, scale_tril=s.tril(-1) + s.exp().tril().triu()),
    "whitening": lambda w, m, s: GaussianMixture(
        w, m, whitening=s.tril(-1) + s.exp().tril().triu()
    ),
    "smoothed": lambda w, m, s: EmpiricalMixture(
        w, m, weights=s[:, 0].exp(), bandwidth=s[:, 1].exp()
    ),
    "smoothed vectors": lambda w, m, s: EmpiricalMixture(
        w, m[:, None] + s, 1, bandwidth=s[0, 0].exp()
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("size", [1, 2, 3])
def test_gradient_of_a_quadratic(form, size):
    leaves = [
        (torch.rand(shape) - 0.5).requires_grad_()
        for shape in [(3,), (3, size), (3, max(size, 2), size)]
    ]
    if form in ("full", "whitening"):
        leaves[2] = leaves[2][:, :size].detach().requires_grad_()
    law = FORMS[form](*leaves)
    variance = law.covariance_matrix.sum() if law.event_shape else law.variance

    def gradient(value):
        return torch.cat(
            [g.flatten() for g in torch.autograd.grad(value, leaves, retain_graph=True)]
        )

    want = gradient(variance + law.mean.sum() ** 2)
    draws = (law.rsample((10_000,)).reshape(10_000, -1) for _ in range(20))
    got = torch.stack([gradient(batch.sum(-1).square().mean()) for batch in draws])
    error = got.std(0) / 20**0.5
    assert ((got.mean(0) - want).abs() < 6 * error + 1e-4).all()
    assert error.max() < 0.05 * (1 + want.abs().max())


@pytest.mark.parametrize("form", ["diagonal", "full"])
@pytest.mark.parametrize(
    ("spread", "log_scale"), [(1.0, -7.0), (0.0, 0.0), (0.0, -7.0), (1e4, 0.0)]
)
def test_gradients_stay_finite(form, spread, log_scale):
    logits = torch.tensor([0.0, 1.0, -torch.inf, 2.0])
    leaves = [
        t.requires_grad_()
        for t in (
            logits,
            spread * torch.randn(4, 50),
            log_scale * (torch.eye(50) if form == "full" else torch.ones(50, 50)).repeat(4, 1, 1),
        )
    ]
    gradients = torch.autograd.grad(FORMS[form](*leaves).rsample((500,)).square().mean(), leaves)
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_only_true_pathwise_gradients_are_claimed():
    loc = torch.randn(2, requires_grad=True)
    assert not SoftmaxMixture(torch.zeros(2), dist.Laplace(loc, 1.0)).has_rsample
    assert not EmpiricalMixture(torch.zeros(2), loc[:, None]).has_rsample
    (first,) = torch.autograd.grad(
        GaussianMixture(torch.zeros(2), loc, 1.0).rsample() ** 2, loc, create_graph=True
    )
    with pytest.raises(RuntimeError, match="differentiate twice"):
        first.sum().backward()


WRAPS = {
    "plain": lambda d: d,
    "event": lambda d: d.expand([1]).to_event(1),
    "mask": lambda d: d.mask(torch.tensor(True)),
    "transformed": lambda d: dist.TransformedDistribution(d, [dist.transforms.ExpTransform()]),
}
ELBOS = [Trace_ELBO, TraceGraph_ELBO, TraceEnum_ELBO, TraceMeanField_ELBO, RenyiELBO]
START = torch.tensor([[0.3, -0.3], [-1.0, 1.2], [-0.4, -0.2]])


def elbo_gradient(elbo, guide, wrap=WRAPS["plain"]):
    def model():
        pyro.sample("z", wrap(dist.Normal(0.8, 0.9)))

    pyro.param("p", START.clone())
    options = {"alpha": 0.5} if elbo is RenyiELBO else {"strict_enumeration_warning": False}
    elbo(
        num_particles=100_000, vectorize_particles=True, max_plate_nesting=0, **options
    ).loss_and_grads(model, guide)
    return pyro.param("p").unconstrained().grad


def exact_gradient(family, renyi=False):
    p, grid = START.double().requires_grad_(), torch.linspace(-15, 15, 6001).double()
    log_q = (family(p[1], p[2].exp()).log_prob(grid[:, None]) + p[0].log_softmax(0)).logsumexp(1)
    log_p = dist.Normal(0.8, 0.9).log_prob(grid)
    loss = (
        -2 * ((log_p + log_q) / 2).exp().sum().log()
        if renyi
        else torch.trapezoid(log_q.exp() * (log_q - log_p), grid)
    )
    return torch.autograd.grad(loss, p)[0].float()


def gaussians():
    p = pyro.param("p")
    return GaussianMixture(p[0], p[1], p[2].exp())


@pytest.mark.parametrize("elbo", ELBOS)
@pytest.mark.parametrize("wrap", WRAPS)
def test_elbo_gradients_against_quadrature(elbo, wrap):
    got = elbo_gradient(elbo, lambda: pyro.sample("z", WRAPS[wrap](gaussians())), WRAPS[wrap])
    assert_close(got, exact_gradient(dist.Normal, elbo is RenyiELBO), rtol=0.03, atol=0.015)


@pytest.mark.parametrize("elbo", ELBOS[:3])
def test_other_components_use_the_score_function(elbo):
    def guide():
        p = pyro.param("p")
        pyro.sample("z", SoftmaxMixture(p[0], dist.Laplace(p[1], p[2].exp())))

    assert_close(elbo_gradient(elbo, guide), exact_gradient(dist.Laplace), rtol=0.1, atol=0.05)


@pytest.mark.parametrize(
    ("elbo", "how"), [(Trace_ELBO, None), (TraceGraph_ELBO, None), (TraceEnum_ELBO, "parallel")]
)
def test_sampling_by_component_is_unbiased(elbo, how):
    got = elbo_gradient(elbo, lambda: sample_by_component("z", gaussians(), how))
    assert_close(got, exact_gradient(dist.Normal), rtol=0.03, atol=0.015)


@pytest.mark.parametrize("how", ["parallel", "sequential"])
def test_sampling_by_component_learns_far_weights(how):
    modes = torch.tensor([-20.0, 20.0])

    def model():
        pyro.sample("z", GaussianMixture(torch.tensor([0.2, 0.8]).log(), modes, 1.0))

    def guide():
        sample_by_component(
            "z", GaussianMixture(pyro.param("logits", torch.zeros(2)), modes, 1.0), how
        )

    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.05}), TraceEnum_ELBO(max_plate_nesting=0))
    for _ in range(150):
        svi.step()
    assert pyro.param("logits").softmax(0)[0].item() == pytest.approx(0.2, abs=0.01)


@pytest.mark.parametrize("form", ["diagonal", "full", "whitening"])
def test_conditioning_is_the_ratio_of_densities(form):
    law = FORMS[form](*(torch.randn(shape).double() for shape in [(3,), (3, 4), (3, 4, 4)]))
    y = law.sample((20,))
    want = law.log_prob(y) - law.marginal([3, 1]).log_prob(y[:, [3, 1]])
    assert_close(law.condition([3, 1], y[:, [3, 1]]).log_prob(y[:, [0, 2]]), want)
    assert_close(
        law.condition(0, y[:, 0]).log_prob(y[:, 1:]),
        law.log_prob(y) - law.marginal(0).log_prob(y[:, 0]),
    )
    with pytest.raises(ValueError, match="free"):
        law.condition([0, 1, 2, 3], y)


def test_conditioning_one_gaussian():
    law = GaussianMixture(
        torch.zeros(1), torch.zeros(1, 2), scale_tril=torch.tensor([[[1.0, 0], [0.6, 0.8]]])
    )
    np.testing.assert_allclose(
        law.condition(1, 2.0).icdf(0.9), stats.norm(1.2, 0.8).ppf(0.9), rtol=1e-5
    )


def test_gradients_survive_pyros_dependency_tracking():
    def guide():
        k = pyro.sample("k", dist.Bernoulli(0.5))
        p = pyro.param("p") + 0 * k[..., None, None]
        pyro.sample("z", GaussianMixture(p[..., 0, :], p[..., 1, :], p[..., 2, :].exp()))

    def model():
        pyro.sample("k", dist.Bernoulli(0.5))
        pyro.sample("z", dist.Normal(0.8, 0.9))

    leaf = pyro.param("p", START.clone()).unconstrained()
    TraceGraph_ELBO(100_000, vectorize_particles=True, max_plate_nesting=0).loss_and_grads(
        model, guide
    )
    assert_close(leaf.grad, exact_gradient(dist.Normal), rtol=0.03, atol=0.015)
