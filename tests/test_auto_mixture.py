import copy
import io
import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import (
    SVI,
    Predictive,
    RenyiELBO,
    Trace_ELBO,
    TraceEnum_ELBO,
    TraceGraph_ELBO,
    TraceMeanField_ELBO,
)
from pyro.infer.autoguide import AutoGuideList, AutoNormal
from pyro.infer.reparam import StableReparam
from scipy import stats
from torch import nn
from torch.testing import assert_close

import pyro_urcd as urcd


def train(model, guide, *args, steps=200, rate=0.02, elbo=None):
    svi = SVI(
        model,
        guide,
        pyro.optim.ClippedAdam({"lr": rate, "lrd": 0.1 ** (1 / steps)}),
        elbo or Trace_ELBO(),
    )
    for _ in range(steps):
        svi.step(*args)
    return guide


def two_modes(share=0.2):
    z = pyro.sample("z", dist.Normal(torch.zeros(3), 1.0).to_event(1))
    ends = torch.tensor([[1.0, 0, 0], [-1.0, 0, 0]])
    pyro.factor(
        "modes",
        urcd.GaussianMixture(torch.tensor([share, 1 - share]).log(), ends, 0.05, 1).log_prob(z),
    )


def right_share(model, guide, *args):
    return (
        (urcd.simulate(model, *args, guide=guide, num_samples=20_000)["z"][:, 0] > 0)
        .float()
        .mean()
        .item()
    )


@pytest.mark.parametrize("rank", [None, 0, 1])
def test_far_modes_are_found_at_their_scale(rank):
    guide = train(two_modes, urcd.AutoMixture(two_modes, rank=rank), steps=50)
    assert right_share(two_modes, guide) == pytest.approx(0.2, abs=0.02)
    assert guide.quantiles([0.16, 0.84])["z"][:, 1].diff().item() == pytest.approx(0.1, rel=0.15)


@pytest.mark.parametrize(
    "elbo",
    [
        Trace_ELBO(),
        TraceGraph_ELBO(),
        TraceMeanField_ELBO(),
        RenyiELBO(0.5, 4),
        Trace_ELBO(4, vectorize_particles=True, max_plate_nesting=1),
    ],
)
def test_training_moves_weight_between_far_modes(elbo):
    shares = [0.9]  # the search sees other weights than training does

    def model():
        two_modes(shares[-1])

    guide = urcd.AutoMixture(model, 2)
    guide()
    shares.append(0.2)
    train(model, guide, steps=250, rate=0.1, elbo=elbo)
    assert right_share(model, guide) == pytest.approx(0.2, abs=0.03)


def constrained(counts, y):
    rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
    share = pyro.sample("share", dist.Dirichlet(torch.ones(3)))
    pyro.sample("count", dist.Poisson(10 * rate), obs=torch.tensor(500.0))
    pyro.sample("counts", dist.Multinomial(100, share), obs=counts)
    with pyro.plate("columns", 2), pyro.plate("rows", 3):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1000.0)), 0.01), obs=y)


@pytest.mark.parametrize("particles", [1, 3])
def test_constrained_sites_and_plates_against_conjugate_posteriors(particles):
    counts, y = torch.tensor([10.0, 30.0, 60.0]), 100 * torch.randn(3, 2)
    elbo = Trace_ELBO(particles, vectorize_particles=True)
    guide = train(constrained, urcd.AutoMixture(constrained, 3), counts, y, steps=100, elbo=elbo)
    quantiles = guide.quantiles([0.1, 0.9])
    assert quantiles["rate"].tolist() == pytest.approx(
        stats.gamma(502, scale=1 / 11).ppf([0.1, 0.9]), rel=0.01
    )
    assert quantiles["share"][:, 0].tolist() == pytest.approx(
        stats.beta(11, 92).ppf([0.1, 0.9]), abs=0.01
    )
    assert_close(guide.median()["z"], y, rtol=0, atol=0.003)
    assert guide.median()["share"].sum().item() == pytest.approx(1)
    for parallel in (False, True):
        draws = Predictive(constrained, guide=guide, num_samples=300, parallel=parallel)(counts, y)
        assert (draws["z"] - y).std().item() == pytest.approx(0.01, rel=0.15)


def test_the_loss_is_the_negative_elbo():
    def model():
        pyro.sample(
            "y",
            dist.Normal(pyro.sample("z", dist.LogNormal(0.0, 1.0)).log(), 1.0),
            obs=torch.tensor(1.0),
        )

    guide = train(model, urcd.AutoMixture(model), steps=50)
    elbo = Trace_ELBO(500, vectorize_particles=True)
    for loss in (elbo.loss(model, guide), elbo.differentiable_loss(model, guide).item()):
        assert -loss == pytest.approx(stats.norm(0, 2**0.5).logpdf(1), abs=0.02)


def test_a_funnel_starts_at_its_mass_not_at_its_mode():
    def funnel():
        v = pyro.sample("v", dist.Normal(0.0, 3.0))
        pyro.sample("x", dist.Normal(torch.zeros(9), (v / 2).exp()[..., None]).to_event(1))

    guide = urcd.AutoMixture(funnel)
    # The loss is a KL divergence. The best single Gaussian has ½ log(1 + 81/2) = 1.86.
    assert 1 < Trace_ELBO(4000, vectorize_particles=True).loss(funnel, guide) < 2.1
    assert guide.median()["v"].abs() < 2  # the mode is at −40.5


def test_models_that_cannot_be_vectorised_and_have_flat_priors():
    def model():
        z = pyro.sample("z", dist.ImproperUniform(dist.constraints.real, (), (1,)))
        pyro.sample("y", dist.Normal(z[0] if z[0] > 0 else -2 * z[0], 0.05), obs=torch.tensor(1.0))

    assert right_share(model, train(model, urcd.AutoMixture(model, 4), steps=30)) == pytest.approx(
        2 / 3, abs=0.08
    )


@pytest.mark.parametrize(
    "hide", [lambda model: poutine.block(model, expose=["z"]), lambda model: model]
)
def test_enumerated_sites(hide):
    data = torch.cat([torch.randn(40) - 4, torch.randn(40) + 4])

    @pyro.infer.config_enumerate
    def model():
        z = pyro.sample("z", dist.Normal(torch.zeros(2), 5.0).to_event(1))
        with pyro.plate("data", 80):
            pyro.sample(
                "y",
                dist.Normal(z[pyro.sample("k", dist.Categorical(torch.ones(2)))], 1.0),
                obs=data,
            )

    guide = train(
        model, urcd.AutoMixture(hide(model), 4), steps=30, elbo=TraceEnum_ELBO(max_plate_nesting=1)
    )
    assert guide.quantiles([0.25, 0.75])["z"].abs().sub(4).abs().max() < 0.5
    assert right_share(model, guide) == pytest.approx(0.5, abs=0.05)


def test_the_posterior_follows_a_model_that_learns():
    def model():
        z = pyro.sample("z", dist.Normal(pyro.param("centre", torch.tensor(0.0)), 0.01))
        pyro.sample("y", dist.Normal(z, 0.1), obs=torch.tensor(3.0))

    guide = train(model, urcd.AutoMixture(model, 1), steps=1200, rate=0.05)
    centre = pyro.param("centre").item()
    exact = stats.norm((100 * centre + 3) / 101, 10_100**-0.5)
    assert centre > 1
    assert guide.quantiles([0.16, 0.84])["z"].tolist() == pytest.approx(
        exact.ppf([0.16, 0.84]), abs=0.01
    )


def test_a_saved_parameter_store_or_pickle_restores_the_guide():
    guide = train(two_modes, urcd.AutoMixture(two_modes), steps=20)
    want, file = guide.quantiles([0.1, 0.6])["z"], io.BytesIO()
    twin = urcd.AutoMixture(two_modes)
    twin()
    assert_close(twin.quantiles([0.1, 0.6])["z"], want)
    torch.save(guide, file)
    file.seek(0)
    assert_close(torch.load(file, weights_only=False).quantiles([0.1, 0.6])["z"], want)


def signs(x):
    """Each row's latent is ±x, four times more often positive."""
    offset = pyro.sample("offset", dist.Normal(0.0, 0.01))
    with pyro.plate("rows", len(x), subsample_size=min(len(x), 64)) as rows:
        z = pyro.sample(
            "z",
            urcd.GaussianMixture(torch.tensor([0.2, 0.8]).log(), torch.tensor([-1.0, 1.0]), 0.3),
        )
        pyro.sample("x", dist.Normal(z.abs() + offset, 0.03), obs=x[rows, 0])


@pytest.mark.parametrize("in_list", [False, True])
def test_encoders_learn_local_weights_and_serve_new_rows(in_list):
    encoders = {"z": nn.Sequential(nn.Linear(1, 16), nn.Tanh())}
    guide = urcd.AutoMixture(
        poutine.block(signs, expose=["z"]) if in_list else signs, 2, encoders=encoders
    )
    if in_list:
        guide, part = AutoGuideList(signs), guide
        guide.append(AutoNormal(poutine.block(signs, expose=["offset"]), init_scale=0.01))
        guide.append(part)
    train(signs, guide, 1 + 0.25 * torch.randn(300, 1), steps=600, rate=0.03)
    new = torch.tensor([[0.7], [1.0], [1.3]])
    z = urcd.simulate(signs, new, guide=guide, num_samples=4000)["z"]
    assert_close(z.abs().mean(0), new[:, 0], rtol=0, atol=0.05)
    assert_close((z > 0).float().mean(0), torch.full((3,), 0.8), rtol=0, atol=0.06)
    assert_close(guide.median(new)["z"], new[:, 0], rtol=0, atol=0.06)
    assert Predictive(signs, guide=guide, num_samples=2)(new)["z"].shape == (2, 3)


def test_weights_are_learned_beside_another_guide_or_inside_a_function():
    def model(share):
        two_modes(share)
        pyro.sample("other", dist.Normal(1.0, 1.0))

    guide = AutoGuideList(model)
    guide.append(urcd.AutoMixture(poutine.block(model, expose=["z"]), 2))
    guide.append(AutoNormal(poutine.block(model, expose=["other"])))
    guide(0.9)
    assert right_share(model, train(model, guide, 0.2, steps=400, rate=0.05), 0.2) == pytest.approx(
        0.2, abs=0.06
    )
    pyro.clear_param_store()
    part = urcd.AutoMixture(poutine.block(model, expose=["other"]), 2)
    train(
        model,
        lambda share: (part(share), pyro.sample("z", dist.Delta(torch.ones(3), event_dim=1))),
        0.2,
        steps=400,
        rate=0.1,
    )
    assert part.median()["other"].item() == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "subsampled plate"),
        ({"encoders": {"typo": nn.Identity()}}, "typo"),
        ({"encoders": {"offset": nn.Identity()}}, "one plate"),
        ({"rank": -1}, "rank"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        urcd.AutoMixture(signs, **options)(torch.ones(100, 1))


def test_guides_for_other_sites_keep_apart():
    first, second = (
        urcd.AutoMixture(lambda n=name, m=mean: pyro.sample(n, dist.Normal(m, 0.1)))
        for name, mean in (("a", 5.0), ("b", 1.0))
    )
    first()
    pyro.clear_param_store()
    second()
    assert first.median()["a"].item() == pytest.approx(5, abs=0.05)


def test_a_bug_in_one_branch_is_raised():
    def model():
        z = pyro.sample("z", dist.Normal(1.2, 1.0))
        pyro.sample(
            "y",
            dist.Normal(z**2 if z > 0 else torch.ones(3) @ torch.ones(2), 0.1),
            obs=torch.tensor(1.0),
        )

    with pytest.raises(RuntimeError, match="inconsistent tensor size"):
        urcd.AutoMixture(model, 32)()


def test_constant_bounds_that_are_made_like_a_latent_do_not_move():
    @poutine.reparam(config={"y": StableReparam()})
    def model():
        stability = pyro.sample("stability", dist.Uniform(1.0, 2.0))
        pyro.sample("y", dist.Stable(stability, 0.1), obs=torch.tensor(0.3))

    assert 1 < urcd.AutoMixture(model, 1)()["stability"] < 2


def test_an_encoder_gets_no_argument_that_has_its_length_by_chance():
    def model(x, scales):
        with pyro.plate("rows", len(x), subsample_size=2) as rows:
            pyro.sample(
                "x",
                dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), scales.sum()),
                obs=x[rows, 0],
            )

    guide = urcd.AutoMixture(model, 2, encoders={"z": nn.Linear(1, 3)})
    assert guide(torch.ones(5, 1), torch.ones(5))["z"].shape == (2,)


def fit(model, guide, batches, loss=None, rate=0.01):
    svi = SVI(model, guide, pyro.optim.Adam({"lr": rate}), loss or Trace_ELBO())
    for batch in batches:
        svi.step(*batch)


def line(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 3.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(w * x, 0.5), obs=y)


def test_minibatches_from_the_caller_move_the_guide(tmp_path):
    model, x = poutine.scale(line, 10_000), torch.ones(10)
    guide = urcd.AutoMixture(model, 2)
    guide(x, x)
    urcd.save(guide, tmp_path / "guide")
    for own in (guide, urcd.load(tmp_path / "guide", model=model)):
        fit(model, own, [(x, 1.5 * x)] * 120)
        assert own.median()["w"].item() == pytest.approx(1.5, abs=0.05)  # 300 deviations away


def squared(y, subsample_size=None):
    z = pyro.sample("z", dist.Normal(0.5, 1.0))
    with pyro.plate("rows", len(y), subsample_size=subsample_size) as rows:
        pyro.sample("y", dist.Normal(z * z, 0.5), obs=y[rows])


@pytest.mark.parametrize("how", ["scaled", "subsampled"])
def test_the_weights_of_modes_survive_scaling_and_subsamples(how):
    y = 1 + 0.5 * torch.randn(2000)
    y += 1 - y.mean()
    scale, args = (1 / 2000, (y,)) if how == "scaled" else (1.0, (y, 20))
    model = poutine.scale(squared, scale)
    guide = urcd.AutoMixture(model, 2)
    fit(model, poutine.scale(guide, scale), [args] * 100, rate=0.02)
    draws = guide.get_posterior().sample((20_000,))
    assert (draws > 0).float().mean().item() == pytest.approx(1 / (1 + math.exp(-1)), abs=0.06)
    assert draws.abs().std() < 0.02


def test_entries_that_obs_mask_leaves_unused_do_no_harm():
    y, mask = torch.tensor([1.0, 2.0, 0.0]), torch.tensor([True, True, False])

    def model():
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 3):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y, obs_mask=mask)

    guide = urcd.AutoMixture(model, 2)
    fit(model, guide, [()] * 100)
    found = guide.quantiles([0.1587, 0.8413])
    assert torch.allclose(found["mu"], 1 + torch.tensor([-1, 1]) / 3**0.5, atol=0.12)
    assert found["y_unobserved"][:, 2].diff().item() == pytest.approx(2 * (4 / 3) ** 0.5, abs=0.3)


def test_a_reloaded_store_is_the_guide_even_without_the_data():
    x = torch.ones(10)
    fit(line, urcd.AutoMixture(line), [(x, 2 * x)] * 3)
    state = pyro.get_param_store().get_state()
    pyro.clear_param_store()
    pyro.get_param_store().set_state(state)
    draws = pyro.infer.Predictive(line, guide=urcd.AutoMixture(line), num_samples=50)(x[:4])
    assert draws["w"].mean().item() == pytest.approx(2, abs=0.15)
    assert draws["y"].mean().item() == pytest.approx(2, abs=0.25)


def test_a_reloaded_store_holds_the_encoders():
    def model(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("x", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 0.3), obs=x[:, 0])

    x = torch.randn(20, 1)
    first, second = (urcd.AutoMixture(model, 2, encoders={"z": nn.Linear(1, 8)}) for _ in "12")
    fit(model, first, [(x,)] * 5, rate=0.1)
    state = copy.deepcopy(pyro.get_param_store().get_state())
    pyro.clear_param_store()
    pyro.get_param_store().set_state(state)
    second(x)
    assert torch.equal(second.median(x)["z"], first.median(x)["z"])
    fit(model, second, [(x,)], rate=0.1)
    assert not torch.equal(second.median(x)["z"], first.median(x)["z"])


def test_a_copy_keeps_its_model_and_goes_its_own_way(tmp_path):
    x = torch.ones(10)
    guide = urcd.AutoMixture(line, 2)
    guide(x, x)
    twin = copy.deepcopy(guide)
    before = twin.median()
    fit(line, guide, [(x, 2 * x)] * 5)
    assert twin.median() == before != guide.median()
    urcd.save(twin, tmp_path / "twin")
    assert urcd.load(tmp_path / "twin", model=line).median() == before


def test_wake_sleep_moves_the_guide():
    x = torch.full((1,), 0.5)
    guide = urcd.AutoMixture(line, 2)
    guide(x, 0 * x)
    loss = pyro.infer.ReweightedWakeSleep(16, model_has_params=False, max_plate_nesting=1)
    fit(line, guide, [(x, x)] * 150, loss, rate=0.02)
    assert guide.median()["w"].item() == pytest.approx(0.9, abs=0.25)


@pytest.mark.parametrize("kind", ["autoguide", "amortized"])
def test_the_mean_field_elbo_keeps_the_jacobian_and_the_entropy(kind):
    def model(y):
        pyro.sample("y", dist.Poisson(pyro.sample("rate", dist.Gamma(2.0, 0.1))), obs=y)

    y = torch.tensor(20.0)
    guide = urcd.AutoMixture(model) if kind == "autoguide" else urcd.amortize(model, y, steps=2)
    guide(y)
    losses = []
    for elbo in (Trace_ELBO, pyro.infer.TraceMeanField_ELBO):
        pyro.set_rng_seed(1)
        with torch.no_grad():
            losses.append(elbo(5).loss(model, guide, y))
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)


def test_bounds_that_other_latents_set():
    def model():
        pyro.sample("b", dist.Uniform(0.0, pyro.sample("a", dist.Gamma(2.0, 1.0))))

    guide = urcd.AutoMixture(model, 2)
    elbo = Trace_ELBO(16, max_plate_nesting=0, vectorize_particles=True)
    fit(model, guide, [()] * 30, elbo)
    assert guide.median()["b"].item() == pytest.approx(math.log(2), abs=0.15)  # b is exponential
    assert 0 < Trace_ELBO(8000, vectorize_particles=True).loss(model, guide) < 0.2
