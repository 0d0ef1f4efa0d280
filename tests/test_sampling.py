"""The engine's parts, each against an independent answer."""

import arviz as az
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyro_urcd.execution import gradients
from pyro_urcd.execution.precision import DoublePrecision
from pyro_urcd.execution.tape import NotRecordable, record
from pyro_urcd.model import BoundModel, LatentSpace, LogJoint
from pyro_urcd.model.call import Call
from pyro_urcd.model.target import ModelTarget
from pyro_urcd.sampling.convergence import convergence, effective_sizes
from pyro_urcd.sampling.coupling import Coupled
from pyro_urcd.sampling.gaussians import Gaussian, Mixture, match_scores
from pyro_urcd.sampling.hmc import Kernel, State
from pyro_urcd.sampling.optimizers import measure

DATA = torch.linspace(-1, 2, 40).double()
INDEX = torch.arange(40) % 5 - 2


def written(x):
    result = x.clone()
    result[::2] = x[1::2].sin()
    result[:3] += 1
    return result * x


STEPS = [
    lambda x: x.expand(3, 40).exp().sum(0) / 9,
    lambda x: x - x.mean() * 1 + 0,
    lambda x: x[:5].expand(8, 5).reshape(40) * DATA,
    lambda x: (x[INDEX] - DATA) ** 2 / (2 + x[0] ** 2),
    lambda x: torch.stack([x, DATA], -1).logsumexp(-1),
    lambda x: (x[:, None] * x[:4] - 2).sum(-1) / 4,
    lambda x: torch.where(x > 0, x, torch.zeros_like(x)) + torch.ones_like(x),
    lambda x: dist.Normal(x[0], x[1].sigmoid() + 1).log_prob(DATA),
    lambda x: x.flip(0).cumsum(0) / 40,
    lambda x: 1 - (x[None] + x[:, None]).sum(0).tanh(),
    lambda x: x.view(2, 20).T.flatten(),
    lambda x: x[:4].expand(10, 4).log_softmax(-1).flatten() + x[:1].expand(40).cumsum(0),
    lambda x: x.where((x[:2].expand(3, 2) > 0.1).all(), -x),
    written,
]


@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=4), st.integers(1, 30))
def test_a_replay_equals_the_function_at_any_batch_size(steps, count):
    def one(x):
        for step in steps:
            x = step(x)
        return x.sum()

    function, points = torch.vmap(one), torch.rand(11 + count, 40).double()
    with pyro.validation_enabled(False):
        values, both = gradients.compiled(function, points[:7], points[7:11])
        expected = gradients.by_autograd(function, points[11:])
    torch.testing.assert_close(both(points[11:]), expected)
    torch.testing.assert_close(values(points[11:])[0], expected[0])


@pytest.mark.parametrize(
    "function",
    [lambda x: x * x.sum().item(), lambda x: x + torch.rand(3), lambda x: DATA[:3].copy_(x)],
)
def test_what_a_replay_would_get_wrong_is_not_recorded(function):
    with pytest.raises(NotRecordable):
        record(lambda x: [function(x)], DATA[:3].clone())


def target_of(model):
    bound = BoundModel.inspect(model, Call.bind(model, (), None))
    joint = LogJoint(bound, LatentSpace(bound, bound.structure.names("latent")))
    return ModelTarget(joint.in_float64()).prepared()


def funnel():
    spread = pyro.sample("v", dist.Normal(0.0, 1.0)).exp()
    pyro.sample("z", dist.Normal(0.0, spread).expand([7]).to_event(1))


def test_a_model_is_recorded_with_one_logarithm_for_a_shared_scale():
    def model():
        scale = pyro.sample("scale", dist.HalfNormal(1.0))
        with pyro.plate("rows", 5000):
            pyro.sample("y", dist.Normal(0.0, scale), obs=torch.linspace(0, 1, 5000))

    assert target_of(model).width > 500  # the data fold into one number


def test_pyros_hidden_markov_model_is_recorded():
    def model():
        moves = pyro.sample("moves", dist.Dirichlet(torch.ones(2, 2)).to_event(1)).log()
        law = dist.DiscreteHMM(torch.zeros(2), moves, dist.Normal(torch.arange(2.0), 1.0))
        pyro.sample("y", law, obs=DATA.float())

    assert target_of(model).width > 50


def test_double_precision_reaches_constants_and_buffers():
    buffer = torch.zeros(2)
    with DoublePrecision():
        buffer[0] = torch.tensor(1e9 + 1).float()
        total = buffer @ torch.ones(2) - 1e9
        failed = torch.linalg.cholesky(torch.tensor([[[4.0]], [[-1.0]]]))
        mass = dist.Bernoulli(logits=DATA * 30).log_prob((DATA > 1).float())
    torch.testing.assert_close(mass, dist.Bernoulli(logits=DATA * 30).log_prob((DATA > 1).double()))
    assert total.item() == 1
    assert failed.nan_to_num(9).flatten().tolist() == [2, 9]


def test_scores_give_a_gaussian_exactly_from_any_points():
    factor = torch.randn(6, 6).double() * torch.logspace(-4, 4, 6)[:, None]
    points = torch.rand(10, 6).double() @ factor.T
    found = match_scores(
        points, -torch.linalg.solve(factor.T, torch.linalg.solve(factor, points.T)).T, 6
    )
    whitened = found.whiten(found.loc + factor.T)
    torch.testing.assert_close(whitened.T @ whitened, torch.eye(6).double(), atol=1e-4, rtol=0)


def test_a_mixture_scores_its_own_draws():
    first = Gaussian.from_factor(torch.zeros(3).double(), torch.eye(3).double() + 0.3)
    mixture = Mixture.of(
        [first, first.widened(torch.tensor([1]), 3)._replace(loc=first.loc + 1)], [0.0, 1.0]
    )
    draws = mixture.sample(100_000)
    ratios = (dist.Normal(0.5, 1.0).log_prob(draws).sum(1) - mixture.log_prob(draws)).exp()
    assert ratios.mean().item() == pytest.approx(1, abs=0.03)
    spreads = [part.stretch(torch.eye(3).double())[:, 1].norm() for part in mixture.parts]
    assert (spreads[1] / spreads[0]).item() == pytest.approx(3)


def test_a_coupling_layer_has_the_gradient_of_its_density():
    target = target_of(funnel)
    start = Gaussian.diagonal(torch.zeros(8).double(), torch.full((8,), 0.5).double())
    layer, points = Coupled(target, measure(target, start, 200)), torch.randn(5, 8).double()
    assert layer.growth.abs().max() > 0.08
    torch.testing.assert_close(layer.from_inner(layer.to_inner(points)[0]), points)
    expected = gradients.by_differences(layer, points)
    torch.testing.assert_close(layer.with_scores(points), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_smooth", [True, False])
def test_the_kernel_keeps_the_target_whatever_the_mixture(is_smooth):
    law = dist.MixtureSameFamily(
        dist.Categorical(torch.tensor([0.3, 0.7])), dist.Normal(torch.tensor([-2.0, 2.0]), 1.0)
    )
    target = target_of(
        lambda: pyro.factor("f", law.log_prob(pyro.sample("z", dist.Normal(0.0, 1.0).mask(False))))
    )
    target.is_smooth = is_smooth
    parts = [Gaussian.diagonal(*torch.tensor([[a], [b]]).double()) for a, b in [(-1, 0.4), (3, 2)]]
    kernel, points = Kernel(target, Mixture.of(parts, [1.0, 0.0])), law.sample((20_000, 1)).double()
    state = State(points, *target.with_scores(points))
    for _ in range(10):
        state = kernel(state, 0.7, 3)[0]
    levels = law.cdf(state.points[:, 0].float()).sort().values
    assert (levels - torch.linspace(0, 1, 20_000)).abs().max() < 0.016


@pytest.mark.parametrize("correlation", [0.0, 0.6, 0.9])
def test_effective_sizes_match_arviz(correlation):
    series = torch.randn(16, 500).double()
    for step in range(1, 500):
        series[:, step] = (
            correlation * series[:, step - 1] + (1 - correlation**2) ** 0.5 * series[:, step]
        )
    expected = min(float(az.ess(series.numpy(), method="mean")), 8000)
    assert effective_sizes(series[None]).item() == pytest.approx(expected, rel=0.1)


def test_one_stuck_coordinate_among_many_is_found():
    draws = torch.randn(32, 100, 300).double()
    assert convergence(draws, 8).ess > 2000
    draws[:4, :, 123] += 2
    assert convergence(draws, 8).r_hat > 1.1
