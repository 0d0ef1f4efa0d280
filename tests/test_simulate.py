import random

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.infer.autoguide import AutoDiagonalNormal, AutoGaussian, AutoNormal, AutoStructured
from pyro.infer.reparam import LocScaleReparam
from pyro.nn import PyroModule, PyroSample
from scipy import stats
from torch import nn
from torch.testing import assert_close

from pyro_urcd import EmpiricalMixture, GaussianMixture, distill, simulate


def same_law(a, b):
    a, b = (t.reshape(len(t), -1).double() for t in (a, b))
    direction = torch.linspace(1, 2, a.shape[1]).double()
    return (
        min(
            stats.ks_2samp(u, v).pvalue
            for u, v in [(a[:, -1], b[:, -1]), (a @ direction, b @ direction)]
        )
        > 1e-6
    )


def one_at_a_time(model, *args, size=600):
    return torch.stack([torch.as_tensor(model(*args)) for _ in range(size)])


def test_no_batching_discipline_when_all_sizes_coincide():
    x = torch.randn(40, 40)

    def model(x):
        w = pyro.sample("w", dist.Normal(torch.zeros(40), 1.0).to_event(1))
        pyro.deterministic("total", w.sum())
        return x @ w + w[0] * w.cumsum(0)

    sims = simulate(model, x, num_samples=40)
    w = sims["w"]
    assert sims.vectorized
    assert_close(sims["total"], w.sum(1))
    assert_close(sims["_RETURN"], w @ x.T + w[:, :1] * w.cumsum(1), rtol=1e-4, atol=1e-4)


ONE, TWO = torch.tensor(1.0), torch.tensor([1.0, 2.0])
FAMILIES = {
    "normal": lambda s: dist.Normal(0.0, s),
    "beta": lambda s: dist.Beta(s, 2.0),
    "dirichlet": lambda s: dist.Dirichlet(TWO * s),
    "lkj": lambda s: dist.LKJCholesky(3, s),
    "correlations": lambda s: dist.LKJ(3, s),
    "gamma": lambda s: dist.Gamma(TWO, s),
    "student": lambda s: dist.StudentT(3.0, 0.0, s),
    "mvn": lambda s: dist.MultivariateNormal(TWO, s * torch.eye(2) + 0.5),
    "cauchy": lambda s: dist.HalfCauchy(s),
    "laplace": lambda s: dist.Laplace(s, 1.0),
    "geometric": lambda s: dist.Geometric(s / 3),
    "multinomial": lambda s: dist.Multinomial(5, TWO + s),
    "negative binomial": lambda s: dist.NegativeBinomial(5.0, s / 3),
    "binomial": lambda s: dist.Binomial(50, s / 3),
    "categorical": lambda s: dist.Categorical(TWO + s),
    "gaussian mixture": lambda s: GaussianMixture(TWO * s, TWO, 0.1),
    "empirical mixture": lambda s: EmpiricalMixture(TWO * s, TWO[:, None] + TWO),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("random_parameter", [False, True])
def test_families_are_vectorised_with_the_right_law(family, random_parameter):
    def model():
        scale = pyro.sample("s", dist.Uniform(0.5, 2.0)) if random_parameter else ONE
        return pyro.sample("z", FAMILIES[family](scale))

    sims = simulate(model, num_samples=3000)
    assert sims.vectorized, sims.reason
    assert same_law(sims["z"], one_at_a_time(model))


GENERATOR = np.random.default_rng(0)


def filled_in_place():
    noise = torch.empty(2)
    noise[0].normal_()
    noise[1:].uniform_()
    return noise


def series():
    path = torch.zeros(4)
    for t in range(1, 4):
        path[t] = path[t - 1] + torch.randn(())
    return path


def forgiving():
    try:
        return torch.tensor(torch.randn(()).item())
    except RuntimeError:
        return torch.tensor(0.0)


def branching():
    z = pyro.sample("z", dist.Normal(0.0, 1.0))
    return pyro.sample("high", dist.Normal(5.0, 1.0)) if z > 1 else z


@pytest.mark.parametrize(
    ("model", "vectorized"),
    [
        (lambda: torch.randn(2) + torch.rand(1), True),
        (lambda: nn.Dropout()(torch.ones(9)), True),
        (lambda: torch.randperm(4), True),
        (filled_in_place, True),
        (series, True),
        (lambda: torch.zeros(2).normal_(), True),
        (lambda: torch.randn(()) + 3 * np.random.randn(), False),
        (lambda: torch.randn(()) + 3 * random.random(), False),
        (lambda: torch.randn(()) + 3 * np.random.default_rng().normal(), False),
        (lambda: torch.randn(()) + 99 * float(GENERATOR.random() < 0.02), False),
        (lambda: np.random.randn(2), False),
        (forgiving, False),
        (branching, False),
    ],
)
def test_bare_randomness_and_control_flow(model, vectorized):
    sims = simulate(model, num_samples=1500)
    assert sims.vectorized == vectorized, sims.reason
    assert same_law(sims["_RETURN"], one_at_a_time(model))


def test_sites_of_one_branch_are_left_out():
    with pytest.raises(KeyError, match="every run"):
        simulate(branching, num_samples=200)["high"]


def test_invalid_parameters_give_their_own_error():
    with pytest.raises(ValueError, match="scale"):
        simulate(
            lambda: pyro.sample("y", dist.Normal(0.0, 2.5 + torch.randn(()))), num_samples=5000
        )


def regression(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(x), subsample_size=min(len(x), 3)) as rows:
        pyro.sample("y", dist.Normal(w * x[rows], 0.01), obs=None if y is None else y[rows])


@pytest.mark.parametrize("convert", [torch.tensor, np.array, list, pd.Series])
def test_subsampled_plates_line_up_whatever_holds_the_data(convert):
    x = [float(i) for i in range(10)]
    sims = simulate(regression, convert(x), convert(x), num_samples=50, seed=0)
    assert_close(sims["y"], sims["w"][:, None] * torch.tensor(x), rtol=0, atol=0.06)


def test_a_plate_that_scales_a_minibatch_is_kept():
    def model(x):
        with pyro.plate("rows", 1000, subsample_size=len(x)):
            pyro.sample("y", dist.Normal(x, 1.0))

    def indexed(scales):
        with pyro.plate("rows", 1000, subsample_size=7) as rows:
            pyro.sample("y", dist.Normal(torch.arange(1000.0)[rows], scales.sum()))

    for size in (1, 7):
        assert simulate(model, torch.zeros(size), num_samples=3)["y"].shape == (3, size)
    assert simulate(indexed, torch.ones(7), num_samples=3)["y"].shape == (3, 1000)


def test_observations_are_drawn_afresh_in_their_shape():
    def model(y=None):
        pyro.sample("y", dist.Normal(pyro.sample("mu", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    data = torch.full((7,), 50.0)
    for sims in (simulate(model, data), simulate(pyro.condition(model, {"y": data}))):
        assert sims["y"].shape == (1000, 7)
        assert_close(sims["y"].T.cov(), torch.eye(7) + 1, rtol=0, atol=0.3)
    assert simulate(pyro.condition(model, {"mu": torch.tensor(9.0)}), data)[
        "y"
    ].mean() == pytest.approx(9, abs=0.1)


def test_masked_observations():
    def model(y):
        with pyro.plate("rows", 3):
            pyro.sample("y", dist.Normal(0.0, 1.0), obs=y, obs_mask=y > 0)

    assert_close(
        simulate(model, torch.tensor([9.0, -1.0, 9.0]))["y"].std(0), torch.ones(3), rtol=0.1, atol=0
    )


@pytest.mark.parametrize(
    "weigh",
    [
        lambda z: pyro.factor("tilt", z),
        lambda z: pyro.factor("tilt", torch.tensor(z.item())),
        lambda z: pyro.sample("tilt", dist.Normal(0.0, 1.0), obs=z),
        lambda z: pyro.sample("tilt", dist.Normal(0.0, 1.0).mask(False)),
        lambda z: pyro.sample("tilt", dist.ImproperUniform(dist.constraints.positive, (), ())),
    ],
)
def test_factors_and_improper_priors_are_refused_under_the_prior(weigh):
    def model():
        weigh(pyro.sample("z", dist.Normal(0.0, 1.0)))

    with pytest.raises(ValueError, match="'tilt'"):
        simulate(model)
    assert (
        simulate(model, posterior_samples={"z": torch.ones(5), "tilt": torch.ones(5)})["z"]
        .eq(1)
        .all()
    )


@pytest.mark.parametrize(
    "lag",
    [
        lambda y, t: y[t - 1],
        lambda y, t: y[t - 1].item(),
        lambda y, t: float(2 * y[t - 1]),
        lambda y, t: y[:t].mean(),
    ],
)
def test_reading_observations_outside_obs_is_refused(lag):
    def model(y):
        for t in range(1, 4):
            pyro.sample(f"y_{t}", dist.Normal(0.9 * lag(y, t), 1.0), obs=y[t])

    with pytest.raises(ValueError, match="outside obs="):
        simulate(model, torch.randn(4))
    one_step = simulate(model, torch.full((4,), 50.0), roles={"y": "fixed"})
    assert one_step["y_3"].mean().item() == pytest.approx(
        0.9 * float(lag(torch.full((4,), 50.0), 3)), abs=0.2
    )


def test_innocent_uses_of_the_data_are_accepted():
    def model(data):
        x, y = data[:, 0], data[:, 1]
        level = pyro.sample("level", dist.Normal(y.mean(), 1.0))
        kept = ~y.isnan()
        previous = pyro.sample(
            "first", dist.Normal(level + x[kept], torch.ones_like(y)[kept]), obs=y[kept]
        )
        pyro.sample("second", dist.Normal(previous, 0.1), obs=data[:, 2])

    sims = simulate(model, torch.randn(5, 3))
    assert (sims["second"] - sims["first"]).std() == pytest.approx(0.1, rel=0.1)


def effects(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        z = pyro.sample("z", dist.Normal(w, 1.0))
        pyro.sample("y", dist.Normal(x + z, 0.1), obs=y)


def by_hand(x, y=None):
    with pyro.plate("rows", len(x)):
        pyro.sample("z", dist.Normal(pyro.param("z_loc", lambda: torch.zeros(len(x))), 0.1))
    pyro.sample("w", dist.Normal(pyro.param("w_loc", torch.tensor(0.0)), 0.3))


@pytest.mark.parametrize("make", [AutoNormal, AutoDiagonalNormal, lambda _: by_hand])
def test_latents_of_training_rows_are_replayed_only_there(make):
    x, y, guide = torch.zeros(6), torch.tensor([4.0, -2] * 3), make(effects)
    svi = SVI(effects, guide, pyro.optim.Adam({"lr": 0.1}), Trace_ELBO(8, vectorize_particles=True))
    for _ in range(150):
        svi.step(x, y)
    with pytest.raises(ValueError, match=r"keep=\['z'\].*resample=\['z'\]"):
        simulate(effects, torch.ones(6), guide=guide)
    for new, options in ((torch.ones(6), {"resample": "z"}), (torch.ones(4), {})):
        sims = simulate(effects, new, guide=guide, **options)
        assert sims.replayed == ("w",)
        assert_close((sims["z"] - sims["w"][:, None]).mean(0), 0 * new, rtol=0, atol=0.15)
    same = simulate(effects, x, guide=guide, keep=["z"] if guide is by_hand else [])
    assert_close(same["z"].mean(0), y, rtol=0, atol=0.5)
    assert_close(
        simulate(effects, x + 9, guide=guide, keep="z")["y"].mean(0), y + 9, rtol=0, atol=0.5
    )


def test_stored_draws_of_row_latents_ask_which_rows_these_are():
    samples = {"w": np.zeros((500, 1)), "z": np.full((500, 3), 9.0)}
    options = {"posterior_samples": samples}
    with pytest.raises(ValueError, match=r"keep=.*resample="):
        simulate(effects, torch.zeros(3), **options)
    assert simulate(effects, torch.zeros(3), resample="z", **options)["z"].mean().abs() < 0.5
    assert simulate(effects, torch.zeros(3), keep="z", **options)["z"].eq(9).all()


def test_a_guide_with_a_parameter_for_each_row_is_not_amortized():
    def guide(x, y=None):
        pyro.sample("w", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Normal(pyro.param("own", torch.arange(3.0)) + x, 0.01))

    guide(torch.zeros(3))
    with pytest.raises(ValueError, match="keep="):
        simulate(effects, torch.ones(3), guide=guide)


@pytest.mark.parametrize("make", [AutoStructured, AutoGaussian])
def test_guides_that_prune_their_prototype(make):
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(0.0, 3.0))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(w * x, 0.5), obs=y)

    x, guide = torch.randn(10), make(model)
    guide(x, x)
    assert same_law(
        simulate(model, x, guide=guide)["w"], one_at_a_time(lambda: guide(x, x)["w"].detach())
    )


def test_groups_as_many_as_the_rows_are_still_shared():
    def model(county, uranium):
        with pyro.plate("counties", len(uranium)):
            level = pyro.sample("level", dist.Normal(uranium, 1.0))
        pyro.deterministic("shifted", level + 1)
        with pyro.plate("homes", len(county)):
            pyro.sample("y", dist.Normal(level[county], 0.01))

    county, samples = torch.tensor([2, 2, 0]), {"level": torch.arange(3.0).expand(9, 3)}
    draws = simulate(model, county, torch.zeros(3), posterior_samples=samples)
    assert_close(draws["y"].mean(0), county.float(), rtol=0, atol=0.03)


@pytest.mark.parametrize("chains", [1, 3])
def test_draws_grouped_by_chain(chains):
    samples = {"w": torch.randn(chains, 3), "z": torch.randn(chains, 3, 3)}
    draws = simulate(effects, torch.zeros(3), posterior_samples=samples, keep="z")
    assert draws.num_chains == chains
    assert_close(
        {name: draws[name] for name in samples}, {n: v.flatten(0, 1) for n, v in samples.items()}
    )


def clusters(y=None, size=4):
    centres = pyro.sample("centres", dist.Normal(torch.zeros(2), 3.0).to_event(1))
    with pyro.plate("rows", size if y is None else len(y)):
        k = pyro.sample("k", dist.Categorical(torch.tensor([0.3, 0.7])))
        pyro.sample("y", dist.Normal(centres[k], 2.0), obs=y)


def test_summed_out_latents_are_drawn_given_the_data():
    y, options = (
        torch.tensor([-3.0, -0.5, 3]),
        {"posterior_samples": {"centres": torch.tensor([[-3.0, 3]])}},
    )
    exact = (torch.tensor(7 / 3).log() + 1.5 * y).sigmoid()
    for more, want in (({}, exact), ({"keep": "k"}, exact), ({"resample": "k"}, 0 * y + 0.7)):
        draws = simulate(clusters, y, num_samples=20_000, **options, **more)
        assert_close(draws["k"].float().mean(0), want, rtol=0, atol=0.02)
    new = simulate(clusters, num_samples=20_000, model_kwargs={"y": None}, resample="k", **options)
    assert new["k"].float().mean().item() == pytest.approx(0.7, abs=0.02)


def test_a_shared_summed_out_latent_needs_the_training_data():
    def model(x, y=None):
        size = pyro.sample("size", dist.LogNormal(0.0, 0.01))
        sign = 2 * pyro.sample("up", dist.Bernoulli(0.01)) - 1
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(sign * size * x, 0.1), obs=y)

    x, samples = torch.linspace(1, 2, 20), {"size": torch.ones(50)}
    guide = AutoNormal(pyro.poutine.block(model, hide=["up"]), init_scale=0.01)
    guide(x, x)
    assert simulate(model, x[:3], guide=guide)["up"].eq(1).all()
    assert simulate(model, x, x, posterior_samples=samples)["up"].eq(1).all()
    with pytest.raises(ValueError, match=r"discrete latents \['up'\].*resample="):
        simulate(model, x, posterior_samples=samples)
    law = distill(model, x, site="y", guide=guide, num_simulations=10_000, steps=100, seed=0)
    assert law([1.5]).mean.item() == pytest.approx(1.5, abs=0.1)


def test_reparameterised_latents_go_by_their_own_names():
    model = pyro.poutine.reparam(effects, {"z": LocScaleReparam(0.0)})
    x, w, ones = torch.zeros(3), torch.full((400,), 5.0), torch.ones(400, 3)
    for samples in ({"w": w, "z_decentered": ones}, {"w": w, "z": 6 * ones}):
        draws = simulate(model, x, posterior_samples=samples, keep="z")
        assert draws["z"].eq(6).all()
        assert draws.get("z_decentered", ones).eq(1).all()
        fresh = simulate(model, x, posterior_samples=samples, resample="z")["z"]
        assert [fresh.mean().item(), fresh.std().item()] == pytest.approx([5, 1], abs=0.15)


@pytest.mark.parametrize("value", [5, 5.0, np.float64(5), np.array(5.0), torch.tensor(5.0)])
def test_a_site_is_held_whatever_holds_its_value(value):
    draws = simulate(pyro.condition(effects, {"w": value}), torch.zeros(3))
    assert draws["z"].mean().item() == pytest.approx(5, abs=0.1)


@pytest.mark.parametrize("vectorize", [True, False])
def test_a_model_cannot_alter_what_was_recorded(vectorize):
    def model():
        theta = pyro.sample("theta", dist.Uniform(torch.zeros(2), 1.0).to_event(1))
        twice = pyro.deterministic("twice", 2 * theta)
        theta += 10
        twice += 10

    samples = {"theta": torch.rand(20, 2)}
    for options in ({}, {"posterior_samples": samples}):
        draws = simulate(model, num_samples=20, vectorize=vectorize, **options)
        assert draws["theta"].max() < 1
        assert_close(draws["twice"], 2 * draws["theta"])
    assert samples["theta"].max() < 1


def test_an_amortized_guide_serves_new_rows():
    def guide(x, y=None):
        with pyro.plate("rows", len(x)):
            pyro.sample("z", dist.Normal(3 * x, 0.01))

    x = torch.arange(5.0)
    assert_close(simulate(effects, x, guide=guide)["z"].mean(0), 3 * x, rtol=0, atol=0.01)


def test_stored_draws_are_used_in_order_or_equally_often():
    samples = {"w": torch.arange(10.0)}
    assert_close(simulate(regression, torch.ones(2), posterior_samples=samples)["w"], samples["w"])
    many = simulate(regression, torch.ones(2), posterior_samples=samples, num_samples=50)["w"]
    assert many.long().bincount().tolist() == [5] * 10


def test_pyro_modules_under_a_guide():
    net = PyroModule[nn.Linear](3, 1)
    net.weight = PyroSample(dist.Normal(0.0, 1.0).expand([1, 3]).to_event(2))
    x, guide = torch.randn(3, 3), AutoNormal(net)
    guide(x)
    sims = simulate(net, x, guide=guide)
    assert sims.vectorized
    assert sims["weight"].std() == pytest.approx(0.1, rel=0.1)
    assert_close(sims["_RETURN"], x @ sims["weight"].mT + net.bias)


def test_likely_mistakes_are_named():
    with pytest.raises(ValueError, match="clear_param_store"):
        simulate(effects, torch.zeros(3), guide=by_hand)
    with pytest.raises(ValueError, match="never run"):
        simulate(effects, torch.zeros(3), guide=AutoNormal(effects))
    with pytest.raises(ValueError, match="none of the model's latents"):
        simulate(effects, torch.zeros(3), posterior_samples={"typo": torch.ones(3)})
    with pytest.warns(UserWarning, match="eval mode"):
        simulate(nn.Dropout().eval(), torch.ones(3))
    with pytest.raises(ValueError, match="num_samples"):
        simulate(effects, torch.zeros(3), num_samples=0)


@pytest.mark.parametrize("vectorize", [True, False])
def test_a_seed_repeats_and_nothing_global_changes(vectorize):
    norm = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout())

    def model():
        return pyro.param("p", torch.ones(())) * torch.randn(()) + (
            0 if vectorize else np.random.rand()
        )

    def state():
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            random.getstate(),
            list(pyro.get_param_store()),
        )

    x = torch.randn(5, 2)
    before = state()
    first, again, other = (simulate(model, num_samples=70, seed=s)["_RETURN"] for s in (1, 1, 2))
    simulate(norm, x, num_samples=3, seed=0)
    assert state() == before
    assert norm[0].num_batches_tracked == 0
    assert torch.equal(first, again)
    assert len(torch.cat([first, other]).unique()) == 140


def test_chunks_are_independent():
    draws = simulate(lambda: torch.randn(300_000)[:3].double(), num_samples=50)["_RETURN"]
    assert len(draws.unique()) == 150


def test_forecasts_continue_the_training_rows():
    def walk(times):
        with pyro.plate("times", len(times)):
            return pyro.sample("drift", dist.Normal(0.0, 1.0)).cumsum(0)

    samples = {"drift": torch.ones(2000, 20)}
    with pytest.warns(UserWarning, match="begin with"):
        simulate(walk, torch.arange(24.0), posterior_samples=samples)
    end = simulate(walk, torch.arange(24.0), posterior_samples=samples, keep="drift")["_RETURN"][
        :, -1
    ]
    assert [end.mean().item(), end.std().item()] == pytest.approx([20, 2], abs=0.15)


def test_forecasts_continue_the_data():
    def model(y):
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        pyro.sample(
            "next", dist.Normal(a * pyro.sample("last", dist.Normal(0.0, 1.0), obs=y), 0.01)
        )

    options = {"posterior_samples": {"a": torch.full((50,), 0.5)}}
    with pytest.warns(UserWarning, match="forecast"):
        simulate(model, torch.tensor(8.0), **options)
    assert simulate(model, torch.tensor(8.0), keep="last", **options)[
        "next"
    ].mean() == pytest.approx(4, abs=0.01)


def test_a_shared_latent_that_the_posterior_lacks_is_named():
    with pytest.warns(UserWarning, match=r"lacks \['w'\]"):
        simulate(effects, torch.zeros(3), posterior_samples={"z": torch.ones(5, 3)}, keep="z")


def test_a_float64_model_gets_float64_data():
    def model(x):
        return x @ pyro.sample("w", dist.Normal(torch.zeros(2).double(), 1.0).to_event(1))

    sims = simulate(model, np.ones((3, 2)), posterior_samples={"w": np.full((4, 2), 0.1)})
    assert sims["_RETURN"].eq(0.2).all()


def test_a_forecast_with_one_site_for_each_step_asks_about_the_fitted_ones():
    def model(y):
        z = 0.0
        for t in range(len(y)):
            z = pyro.sample(f"z_{t}", dist.Normal(z, 1.0))
            pyro.sample(f"y_{t}", dist.Normal(z, 0.2), obs=y[t])

    guide = AutoNormal(model)
    guide(torch.zeros(3))
    with pytest.warns(UserWarning, match="begin with"):
        simulate(model, torch.zeros(5), guide=guide)


def test_gamma_draws_are_clamped_together():
    def model():
        pyro.sample("rate", dist.Gamma(1e-3, 1e6))

    with torch.profiler.profile() as profile:
        draws = simulate(model, num_samples=2000, seed=0)
    assert draws["rate"].min() == torch.finfo().tiny
    assert max(event.count for event in profile.key_averages()) < 2000


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: 1.7e9 + 60 * x.double(), lambda t: (t - 1.7e9).float()),
        (lambda x: {"x": x}, lambda data: data["x"]),
        (lambda x: x.expand(2, -1), lambda table: table[0]),
        (
            lambda x: pd.DataFrame({"x": x, "name": "a"}),
            lambda frame: torch.tensor(frame.x.tolist()),
        ),
    ],
)
def test_other_rows_are_noticed_however_they_are_passed(pack, unpack):
    def model(data):
        with pyro.plate("rows", len(x := unpack(data))):
            pyro.sample(
                "y", dist.Normal(x + pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=ZEROS
            )

    guide = AutoNormal(model)
    guide(pack(torch.arange(4.0)))
    assert simulate(model, pack(torch.arange(4.0)), guide=guide).replayed == ("z",)
    with pytest.raises(ValueError, match="keep="):
        simulate(model, pack(torch.arange(4.0, 8)), guide=guide)


ZEROS = torch.zeros(4)


def test_rows_that_only_a_number_counts():
    def model(size):
        effects(torch.zeros(size))

    samples = {"w": torch.zeros(300), "z": torch.full((300, 2), 9.0)}
    z = simulate(model, 3, posterior_samples=samples, keep="z")["z"]
    assert_close(z.mean(0), torch.tensor([9.0, 9, 0]), rtol=0, atol=0.3)


def test_data_in_plain_numbers_may_not_be_read_either():
    def pair(a, b, lagged):
        first = pyro.sample("a", dist.Normal(0.0, 1.0), obs=torch.tensor(a))
        pyro.sample("b", dist.Normal(a if lagged else first, 1.0), obs=torch.tensor(b))

    assert simulate(pair, 5.0, 5.0, False)["b"].mean().abs() < 0.3
    with pytest.raises(ValueError, match="outside obs="):
        simulate(pair, 5.0, 5.0, True)


def test_fixing_an_argument_leaves_the_site_of_that_name_alone():
    def model(y):
        pyro.sample("y", dist.Normal(y[:-1], 1.0), obs=y[1:])

    assert simulate(model, torch.arange(3.0), roles={"y": "fixed"})["y"].std(0).min() > 0.8


def test_labels_of_a_model_that_has_only_parameters():
    def model(y):
        with pyro.plate("rows", len(y)):
            k = pyro.sample("k", dist.Bernoulli(0.5))
            pyro.sample("y", dist.Normal(k * pyro.param("gap", torch.tensor(20.0)), 1.0), obs=y)

    for options in ({"guide": lambda y: None}, {"keep": "k"}):
        assert simulate(model, [0.0, 20.0], **options)["k"].mean(0).tolist() == [0, 1]


def test_a_guide_that_runs_the_model_does_not_supply_its_outcomes():
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(3.0, 0.1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(w * x, 1.0), obs=y)

    guide = pyro.infer.autoguide.AutoNormalMessenger(model)
    guide(torch.ones(3), torch.ones(3))
    assert simulate(model, torch.ones(3), guide=guide).replayed == ("w",)


def test_draws_in_a_frame_or_of_the_wrong_shape():
    frame = pd.DataFrame({"w": [1.0, 2.0]})
    assert simulate(regression, torch.ones(2), posterior_samples=frame)["w"].tolist() == [1, 2]
    with pytest.raises(ValueError, match=r"shape \(4,\), but the model wants"):
        simulate(regression, torch.ones(2), posterior_samples={"w": torch.ones(100, 4)})
