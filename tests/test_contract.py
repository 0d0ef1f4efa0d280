"""One contract for every distribution class."""

import copy
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.distributions.testing.gof import auto_goodness_of_fit
from scipy import stats
from torch.distributions import biject_to
from torch.testing import assert_close

from pyro_urcd import EmpiricalMixture, GaussianMixture, SoftmaxMixture
from pyro_urcd.distributions import RoundedNormal, TransformedMixture
from pyro_urcd.distributions.intervals import ToInterval, ToSimplex

INF = float("inf")


def tril(r, *shape):
    return r(*shape, 2, 2).tril(-1) + (r(*shape, 2).abs() + 0.5).diag_embed()


def scalar(logits, r, s):
    return GaussianMixture(logits, r(*s), r(*s).abs() + 0.3)


def diagonal(logits, r, s):
    return GaussianMixture(logits, r(*s, 2), r(*s, 2).abs() + 0.3, event_dim=1)


# Each takes logits, a maker of random tensors, and the components' batch shape.
CASES = {
    "scalar": scalar,
    "diagonal": diagonal,
    "full": lambda w, r, s: GaussianMixture(w, r(*s, 2), scale_tril=tril(r, *s)),
    "whitening": lambda w, r, s: GaussianMixture(w, r(*s, 2), whitening=tril(r, *s)),
    "atoms": lambda w, r, s: EmpiricalMixture(w, r(*s, 4)),
    "weighted atoms": lambda w, r, s: EmpiricalMixture(w, r(*s, 4, 2), 1, weights=r(*s, 4).abs()),
    "smoothed": lambda w, r, s: EmpiricalMixture(
        w, r(*s, 4), weights=r(*s, 4).abs(), bandwidth=0.3
    ),
    "smoothed vectors": lambda w, r, s: EmpiricalMixture(
        w, r(*s, 4, 2), 1, bandwidth=r(2).abs() + 0.2
    ),
    "gamma": lambda w, r, s: SoftmaxMixture(w, dist.Gamma(r(*s).abs() + 2, 1.0)),
    "weibull": lambda w, r, s: SoftmaxMixture(w, dist.Weibull(r(*s).abs() + 1, 2.0)),
    "uniform": lambda w, r, s: SoftmaxMixture(w, dist.Uniform(-r(*s).abs(), r(*s).abs())),
    "student": lambda w, r, s: SoftmaxMixture(w, dist.StudentT(9.0, r(*s), 1.0)),
    "poisson": lambda w, r, s: SoftmaxMixture(w, dist.Poisson(3 * r(*s).abs())),
    "bernoulli": lambda w, r, s: SoftmaxMixture(w, dist.Bernoulli(logits=r(*s))),
    "laplace vectors": lambda w, r, s: SoftmaxMixture(w, dist.Laplace(r(*s, 2), 1.0).to_event(1)),
    "positive": lambda w, r, s: TransformedMixture(
        scalar(w, r, s), ToInterval((0.0,), (INF,), r(1).abs() + 1)
    ),
    "box": lambda w, r, s: TransformedMixture(
        diagonal(w, r, s), ToInterval((-1.0, -INF), (2.0, 3.0), r(2).abs() + 1)
    ),
    "simplex": lambda w, r, s: TransformedMixture(diagonal(w, r, s), ToSimplex()),
    "counts": lambda w, r, s: SoftmaxMixture(
        w, RoundedNormal(r(*s), r(*s).abs() + 0.2, ToInterval((-0.5,), (INF,), r(1).abs() + 4))
    ),
}
LAYOUTS = {"single": ((), ()), "shared": ((5,), ()), "own": ((5,), (5,)), "crossed": ((4, 1), (5,))}


@pytest.fixture(params=CASES)
def build(request):
    def build(layout, dtype=torch.float32, device="cpu"):
        def r(*shape):
            return torch.randn(shape, dtype=dtype, device=device)

        weights, components = LAYOUTS[layout]
        return CASES[request.param](r(*weights, 3), r, (*components, 3))

    return build


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_shapes_dtype_and_device(build, layout, dtype, device):
    law = build(layout, dtype, device)
    assert law.batch_shape == torch.broadcast_shapes(*LAYOUTS[layout])
    assert law.support.event_dim == law.event_dim
    for shape in [(), (7,), (2, 1), (0,)]:
        draws = law.sample(shape)
        scores = law.log_prob(draws)
        assert draws.shape == law.shape(torch.Size(shape))
        assert scores.shape == shape + law.batch_shape
        assert scores.isfinite().all()
        assert not draws.numel() or law.support.check(draws).all()
        assert {(t.dtype, t.device.type) for t in (draws, scores, law.mean)} == {
            (dtype, device.type)
        }
    assert law.mean.shape == law.variance.shape == law.shape()


@pytest.mark.parametrize("layout", ["single", "shared", "own"])
def test_expand_plates_masks_and_events(build, layout):
    law = build(layout)
    wide = law.expand([2, 5]).expand((3, 2, 5))
    assert type(wide) is type(law)
    with pytest.raises((ValueError, RuntimeError)):
        wide.expand((4,))
    with pyro.plate("a", 5), pyro.plate("b", 2), pyro.plate("c", 3):
        draws = pyro.sample("z", law)
    assert draws.shape == wide.shape()
    assert_close(wide.log_prob(draws), law.log_prob(draws))
    assert wide.log_prob(law.sample()).shape == (3, 2, 5)
    assert_close(wide.mean, law.mean.expand(wide.shape()))
    assert_close(wide.to_event(2).log_prob(draws), law.log_prob(draws).sum((1, 2)))
    mask = torch.arange(5) < 2
    assert_close(wide.mask(mask).log_prob(draws), law.log_prob(draws) * mask)
    many = law.expand((400, 5)).sample()
    assert (many != many[0]).any(0).float().mean() > 0.5


def test_pickle_and_copy(build):
    law = build("own")
    draws = law.sample((3,))
    for twin in (pickle.loads(pickle.dumps(law)), copy.deepcopy(law)):
        assert_close(twin.log_prob(draws), law.log_prob(draws))


def test_support_is_discrete_or_has_a_bijection(build):
    law = build("single")
    if not law.support.is_discrete:
        transform = biject_to(law.support)
        point = transform(torch.randn(transform.inverse_shape(law.shape((9,)))))
        assert law.support.check(point).all()
        assert not law.log_prob(point).isnan().any()
    with pytest.raises(ValueError, match=r"support|atoms|shape|size"):
        law.log_prob(torch.full(law.shape(), torch.nan))


def test_samples_match_the_density(build):
    law = build("single", torch.float64)
    draws = law.sample((4000,))
    if law.support.is_discrete:
        values, counts = draws.unique(dim=0, return_counts=True)
        expected = 4000 * law.log_prob(values).exp()
        assert expected.sum() > 3960
        assert stats.chi2.sf(((counts - expected) ** 2 / (expected + 1)).sum(), len(values)) > 1e-4
    elif law.event_shape.numel() == 1:
        assert auto_goodness_of_fit(draws, law.log_prob(draws).exp()) > 1e-4
    else:  # counts in 4 × 4 cells and outside them, against the density's integrals
        low, high = law.sample((1000,))[:, :2].quantile(torch.tensor([0.1, 0.9]).double(), 0)
        steps = (torch.arange(400).double() + 0.5) / 400
        grid = low + (high - low) * torch.cartesian_prod(steps, steps)
        if law.event_shape == (3,):
            grid = torch.cat([grid, 1 - grid.sum(1, keepdim=True)], 1)
        inside, density = law.support.check(grid), torch.zeros(len(grid)).double()
        density[inside] = law.log_prob(grid[inside]).exp()
        mass = density.reshape(4, 100, 4, 100).mean((1, 3)).flatten() * (high - low).prod() / 16
        box = torch.stack([low, high], 1).flatten().tolist()
        counts = torch.histogramdd(draws[:, :2], [4, 4], range=box).hist.flatten()
        counts, expected = (torch.cat([n, 4000 - n.sum()[None]]) for n in (counts, 4000 * mass))
        assert stats.chi2.sf(((counts - expected) ** 2 / (expected + 1)).sum(), 16) > 1e-5


@pytest.mark.parametrize("layout", ["shared", "crossed"])
def test_moments_match_samples(build, layout):
    law = build(layout, torch.float64)
    draws = law.sample((20_000,))
    error = 5 * draws.std(0) / 20_000**0.5
    assert ((law.mean - draws.mean(0)).abs() < error).all()
    assert_close(law.variance, draws.var(0), rtol=0.12, atol=1e-3)
    assert_close(law.expectation(torch.cos, 4096), draws.cos().mean(0), rtol=0, atol=0.05)
    if law.event_shape:
        centred = draws - law.mean
        covariance = torch.einsum("s...i,s...j->...ij", centred, centred) / len(draws)
        assert_close(law.covariance_matrix, covariance, rtol=0.12, atol=0.1)
        assert_close(law.covariance_matrix.diagonal(dim1=-2, dim2=-1), law.variance)


@pytest.mark.parametrize("layout", ["single", "shared", "crossed"])
def test_cdf_icdf_and_marginals_match_samples(build, layout):
    law = build(layout)
    draws = law.sample((10_000,))
    if law.event_shape == (3,):
        with pytest.raises(NotImplementedError, match="simplex"):
            law.marginal(0)
        return
    if law.event_shape:
        with pytest.raises(ValueError, match="marginal"):
            law.cdf(draws[0])
        assert_close(
            law.marginal([1, 0]).log_prob(draws[:9].flip(-1)),
            law.log_prob(draws[:9]),
            rtol=1e-3,
            atol=1e-3,
        )
        law, draws = law.marginal(1), draws[..., 1]
    levels = torch.tensor([0.02, 0.3, 0.5, 0.9]).reshape(-1, *(1 for _ in law.batch_shape))
    quantiles = law.icdf(levels)
    reached = law.cdf(quantiles)
    assert_close(reached, (draws.unsqueeze(1) <= quantiles).float().mean(0), rtol=0, atol=0.025)
    assert (reached >= levels - 1e-5).all()
    assert (law.cdf(quantiles - 1e-3) < levels).all()
    with pytest.raises(ValueError, match="between 0 and 1"):
        law.icdf(torch.tensor(1.5))
