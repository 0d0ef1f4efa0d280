"""Distilled laws against closed forms and the models' own draws."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from sklearn.linear_model import LinearRegression
from torch import nn
from torch.distributions import constraints
from torch.testing import assert_close

import pyro_urcd as urcd


def distill(*args, **options):
    return urcd.distill(*args, **{"num_simulations": 60_000, "steps": 250, "seed": 0, **options})


def close(law, exact, tolerance=0.08):
    """Whether W1 is below a share of the exact law's standard deviation."""
    return (urcd.wasserstein(law, exact) / exact.stddev).mean() < tolerance


def line(x, y=None):
    w = pyro.sample("w", dist.Normal(1.0, 0.5))
    with pyro.plate("rows", len(x)):
        return pyro.sample("y", dist.Normal(w * x, 0.3), obs=y)


def marginal(x):
    return dist.Normal(x, (0.09 + 0.25 * x**2).sqrt())


NEW = torch.linspace(-1.5, 1.5, 9)


@pytest.mark.parametrize(
    "x", [torch.linspace(-2, 2, 50), np.linspace(-2, 2, 5), lambda n: torch.rand(n) * 4 - 2]
)
def test_the_marginal_predictive_and_its_report(x):
    law = distill(line, x)
    assert close(law(NEW), marginal(NEW))
    assert 0 < law.report.distance < 2 * law.report.floor
    assert "64 held-out inputs" in str(law.report)
    # W1 between n and 4n normal draws is about 1.3 σ (1/n + 1/4n)^½.
    deviation = marginal(torch.linspace(-2, 2, 99)).stddev.mean().item()
    assert law.report.floor == pytest.approx(1.3 * deviation * (1.25 / 1000) ** 0.5, rel=0.35)
    assert (
        distill(line, x, steps=1, components=urcd.MovingAtoms(1)).report.distance
        > 2 * law.report.floor
    )


def test_several_arguments_keep_their_names_and_observations_stay_out():
    def model(is_africa, ruggedness, log_gdp=None, slope=0.0, noise=1.0):
        with pyro.plate("data", len(ruggedness)):
            pyro.sample(
                "obs",
                dist.Normal(2 * is_africa + slope * ruggedness, noise),
                obs=None if log_gdp is None else log_gdp.log(),
            )

    frame = pd.DataFrame(
        {"a": np.arange(80) % 2 == 0, "r": np.random.rand(80), "y": np.random.rand(80)}
    )
    law = distill(model, frame.a, frame.r, frame.y, 3.0, model_kwargs={"noise": 0.5})
    a, r = torch.tensor([0.0, 1.0]), torch.tensor([0.3, 0.6])
    assert close(law(a, r), dist.Normal(2 * a + 3 * r, 0.5))
    assert_close(law(ruggedness=r, is_africa=a).mean, law(a, r).mean)
    assert urcd.diagnostics.plot_bands(law, (0 * a, r), column="ruggedness").get_xlim()[0] > 0.2
    with pytest.raises(TypeError, match=r"takes \(is_africa, ruggedness\)"):
        law(a, r, r)
    only = distill(model, frame.a, frame.r, frame.y, inputs=["is_africa"], steps=100)
    assert close(only(a), dist.Normal(2 * a, 1.0))


def test_frames_numpy_simulators_and_written_in_row_counts():
    frame = pd.DataFrame(np.random.rand(40, 2), columns=["a", "b"])
    exact = dist.Normal(torch.tensor([1.5]), 0.2)
    for model in (
        lambda x: x["a"].to_numpy() * 3 + 0.2 * np.random.randn(len(x)),
        lambda x: x[:, 0] * 3 + 0.2 * torch.randn(40),
    ):
        assert close(distill(model, frame)(pd.DataFrame({"b": [0.1], "a": [0.5]})), exact)


def radon(county, floor, y=None):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("counties", len(county.unique())):
        alpha = pyro.sample("alpha", dist.Normal(mu, 2.0))
    with pyro.plate("homes", len(county)):
        own = pyro.sample("own", dist.Normal(0.0, 0.4))
        pyro.sample("y", dist.Normal(alpha[county] + own - floor, 0.3), obs=y)


def test_hierarchical_models():
    county, floor, effects = torch.arange(120) % 12, torch.rand(120).round(), torch.randn(12) * 2
    samples = {
        "mu": torch.ones(50),
        "alpha": effects.expand(50, -1),
        "own": torch.full((50, 120), 9.0),
    }
    law = distill(radon, county, floor, floor.clone(), posterior_samples=samples, steps=400)
    assert close(law(county, floor), dist.Normal(effects[county] - floor, 0.5))
    with pytest.raises(ValueError, match=r"unseen category in row 1.*resample"):
        law([0, 12], [0.0, 0.0])
    fresh = distill(radon, county, floor, site="y", posterior_samples=samples, resample=["alpha"])
    assert close(fresh([3, 99], [0.0, 1.0]), dist.Normal(torch.tensor([1.0, 0.0]), 4.25**0.5))


def test_the_split_of_the_variance():
    def model(x):
        w = pyro.sample("w", dist.Normal(1.0, 0.5))
        with pyro.plate("rows", len(x)):
            own = pyro.sample("own", dist.Normal(0.0, 0.4))
            return pyro.sample("y", dist.Normal(w * x + own, 0.3))

    for source, noise in ((line, 0.09), (model, 0.25)):
        law = distill(source, NEW * 1.3, uncertainty=True)
        parts = law.uncertainty(NEW)
        assert_close(parts.aleatoric, torch.full((9,), noise), rtol=0.05, atol=0)
        assert_close(parts.epistemic, 0.25 * NEW**2, rtol=0.15, atol=0.01)
        assert close(law.mean_law(NEW[:3]), dist.Normal(NEW[:3], -0.5 * NEW[:3]), 0.1)


@pytest.mark.parametrize("binary", [True, False])
def test_classifiers(binary):
    def probabilities(x, w):
        return (
            x[:, None]
            * w
            * (torch.tensor([0.0, 1.0]) if binary else torch.tensor([0.0, 1.0, -1.0]))
        ).softmax(-1)

    def model(x):
        probs = probabilities(x, pyro.sample("w", dist.Normal(1.0, 1.5)))
        with pyro.plate("rows", len(x)):
            return pyro.sample(
                "y", dist.Bernoulli(probs[:, 1]) if binary else dist.Categorical(probs)
            )

    law = distill(model, NEW * 1.3, uncertainty=True)
    draws = probabilities(NEW, 1 + 1.5 * torch.randn(20_000, 1, 1))
    information = dist.Categorical(draws.mean(0)).entropy() - dist.Categorical(
        draws
    ).entropy().mean(0)
    assert_close(law(NEW).probs, draws.mean(0), rtol=0, atol=0.045)
    assert_close(law.uncertainty(NEW).epistemic, information, rtol=0.15, atol=0.01)
    assert_close(
        law.mean_law(NEW[:3]).mean,
        draws.mean(0)[:3, 1] if binary else draws.mean(0)[:3],
        rtol=0,
        atol=0.07,
    )
    assert law(NEW).sample().dtype == (torch.float32 if binary else torch.int64)
    assert law.report.metric == "total variation"


@pytest.mark.parametrize(
    "family",
    [
        lambda x: dist.Poisson(1 + 9 * x),
        lambda x: dist.LogNormal(x, 0.5),
        lambda x: dist.Beta(1 + x, 2.0),
        lambda x: dist.OneHotCategorical(logits=x[:, None] * torch.arange(3.0)),
        lambda x: dist.Dirichlet(1 + x[:, None] * torch.arange(3.0)),
    ],
)
def test_a_site_keeps_its_support(family):
    law = distill(lambda x: pyro.sample("y", family(x)), torch.rand)
    x = torch.rand(3000)
    y = family(x).sample()
    assert (family(x).log_prob(y) - law(x).log_prob(y)).mean().abs() < 0.04
    assert family(x).support.check(law(x).sample((3,))).all()


def test_bounds_that_move():
    def trials(x, n):
        return pyro.sample("y", dist.Binomial(n, logits=x))

    x, n = torch.rand(200) * 3, torch.randint(1, 9, (200,))
    law = distill(trials, x, n, steps=400)(x, n)
    assert (law.sample((200,)) <= n).all()
    assert_close(law.log_prob(n).exp(), x.sigmoid() ** n, rtol=0, atol=0.08)
    with pytest.raises(ValueError, match="support="):
        distill(lambda x: pyro.sample("y", dist.Uniform(0.0, x)), x)


def test_dropout_with_a_declared_support():
    net = nn.Sequential(
        nn.Linear(1, 50), nn.Tanh(), nn.Dropout(0.3), nn.Linear(50, 1), nn.Sigmoid()
    )
    law = distill(net, NEW[:, None], support=constraints.unit_interval)
    draws = urcd.simulate(net, NEW[:, None], num_samples=5000)["_RETURN"]
    assert (urcd.wasserstein(law(NEW), draws) / draws.std(0)[:, 0]).mean() < 0.08
    with pytest.raises(ValueError, match="eval mode"):
        distill(net.eval(), NEW[:, None])


def test_ensembles_and_factories():
    made = []

    def factory():
        made.append(LinearRegression().fit([[0], [1]], [len(made), len(made) * 2]))
        return made[-1]

    x = np.linspace(0, 1, 30)[:, None]
    law = distill(factory, x, num_members=4)
    assert len(made) == 4
    assert urcd.wasserstein(law([0.5]), 1.5 * torch.arange(4.0)[:, None]) < 0.01
    assert law.report.distance < law.report.floor
    members = [lambda x, k=k: dist.Normal(k * x, 0.5) for k in (-1.0, 1.0)]
    for components in (None, urcd.MovingGaussians()):
        law = distill(members, NEW * 1.3, uncertainty=True, components=components, steps=700)
        assert close(
            law(NEW), urcd.GaussianMixture(torch.zeros(2), torch.stack([NEW, -NEW], 1), 0.5)
        )
        assert_close(law.uncertainty(NEW).aleatoric, torch.full((9,), 0.25), rtol=0.05, atol=0)
        assert_close(law.uncertainty(NEW).epistemic, NEW**2, rtol=0.2, atol=0.03)
        assert urcd.wasserstein(law.mean_law(NEW), torch.stack([NEW, -NEW])).mean() < 0.08


def test_several_sites_are_joined_in_execution_order():
    def forecast(start):
        value = start
        with pyro.plate("rows", len(start)):
            for t in range(3):
                value = pyro.sample(f"y_{t}", dist.Normal(value + 1, 1.0))
            pyro.sample("size", dist.LogNormal(0.0, 0.3))

    law = distill(forecast, NEW, site=["size", "y_2", "y_0", "y_1"])([0.0])
    assert_close(law.mean[0, :3], torch.tensor([1.0, 2.0, 3.0]), rtol=0, atol=0.1)
    assert_close(
        law.covariance_matrix[0, :3, :3],
        torch.ones(3, 3).tril() @ torch.ones(3, 3).triu(),
        rtol=0.1,
        atol=0.05,
    )
    assert law.marginal(3).cdf(0.0) == 0


def test_given_latents_make_a_likelihood():
    law = distill(line, NEW * 1.3, given=["w"], steps=400)
    w = torch.tensor([[0.5], [1.5]])
    assert law(NEW, w=w).batch_shape == (2, 9)
    assert close(law(NEW, w), dist.Normal(w * NEW, 0.3))
    assert law.report.distance < 2.5 * law.report.floor

    def simulator():
        theta, scale = (
            pyro.sample("theta", dist.Normal(0.0, 1.0)),
            pyro.sample("scale", dist.Uniform(0.9, 1.1)),
        )
        with pyro.plate("repeats", 5):
            return pyro.sample("y", dist.Normal(2 * theta, scale))

    with pytest.warns(UserWarning, match="scale"):
        assert close(distill(simulator, given="theta")(NEW), dist.Normal(2 * NEW, 1.0))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda x: x - x.mean() + 0.1 * torch.randn(len(x)), {}, "depends on the other rows"),
        (lambda x: torch.randn(len(x)).cumsum(0), {}, "depends on the other rows"),
        (lambda x: x.sum() + torch.randn(()), {}, "no argument has one entry for each row"),
        (lambda x: (x + torch.randn(len(x))).log(), {}, "NaN"),
        (line, {"site": "typo"}, "site names"),
        (line, {"given": "typo"}, "given names"),
        (line, {"inputs": "typo"}, "inputs names"),
        (line, {"categorical": "typo"}, "categorical names"),
    ],
)
def test_what_cannot_be_distilled_is_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        distill(model, torch.linspace(-2, 2, 50), **options)


def test_a_returned_mean_is_not_taken_for_the_outcome():
    def model(x, y=None):
        mean = pyro.sample("w", dist.Normal(1.0, 0.1)) * x
        pyro.sample("obs", dist.Normal(mean, 1.0), obs=y)
        return mean

    with pytest.raises(ValueError, match="site is needed"):
        distill(model, NEW)
    assert close(
        distill(pyro.condition(model, {"obs": NEW + 1}), NEW)([0.0]), dist.Normal(0.0, 1.0)
    )


def test_summaries_of_the_rows_are_refused():
    def centred(x, y):
        pyro.sample("y", dist.Normal(x + pyro.sample("a", dist.Normal(y.mean(), 0.1)), 1.0), obs=y)

    with pytest.raises(ValueError, match="prior of 'a' is computed from y"):
        distill(centred, NEW, NEW + 1)
    with pytest.raises(ValueError, match="depends on the other rows"):
        distill(lambda x: x + torch.randn(len(x)) / len(x) ** 0.5, torch.rand(300))


def test_arguments_left_out_are_averaged_over():
    z = (torch.arange(1000) >= 500) * 4.0
    law = distill(lambda x, z: x + z + 0.1 * torch.randn(len(x)), torch.randn(1000), z, inputs="x")(
        [0.0]
    )
    assert [law.mean.item(), law.stddev.item()] == pytest.approx([2, 2], abs=0.3)


def test_whole_numbers_are_learned_between_the_given_ones():
    doses = torch.tensor([0, 5, 10, 20, 40]).repeat(20)
    law = distill(lambda x: (x / 4).sin() + 0.2 * torch.randn(len(x)), doses, steps=500)
    assert law([30]).mean.item() == pytest.approx(np.sin(7.5), abs=0.1)


def test_a_group_without_rows_keeps_its_posterior_in_a_subsampled_plate_of_fixed_size():
    def model(group):
        level = pyro.sample("level", dist.Normal(torch.zeros(4), 1.0).to_event(1))
        with pyro.plate("rows", 90, subsample_size=10) as rows:
            pyro.sample("y", dist.Normal(level[group[rows]], 0.5))

    law = distill(
        model, torch.arange(90) % 3, posterior_samples={"level": torch.arange(4.0).expand(9, 4)}
    )
    assert close(law([0, 3]), dist.Normal(torch.tensor([0.0, 3.0]), 0.5))


@pytest.mark.parametrize(
    "outcome",
    [
        lambda mean: mean + torch.randn(len(mean)),
        lambda mean: pyro.sample(
            "y",
            dist.TransformedDistribution(
                dist.Normal(0 * mean, 1.0), [dist.transforms.AffineTransform(mean, 1.0)]
            ),
        ),
    ],
)
def test_noise_without_moments_is_still_aleatoric(outcome):
    parts = distill(
        lambda x: outcome(pyro.sample("w", dist.Normal(1.0, 0.5)) * x), NEW, uncertainty=True
    ).uncertainty([1.0])
    assert [parts.aleatoric.item(), parts.epistemic.item()] == pytest.approx([1, 0.25], rel=0.15)


def test_wrapped_label_sites_still_give_entropies():
    def model(x):
        return pyro.sample(
            "y", dist.Bernoulli(logits=x * pyro.sample("w", dist.Normal(0.0, 1.0))).to_event(1)
        )

    assert distill(model, NEW, uncertainty=True).uncertainty([1.0]).total.item() == pytest.approx(
        np.log(2), abs=0.02
    )


def test_a_margin_is_learned_and_beyond_it_the_law_refuses():
    frame = pd.DataFrame({"dose": np.linspace(0, 4, 60), "age": 45.0, "male": np.arange(60) % 2})
    law = distill(lambda x: x[:, 0] ** 2 + x[:, 2] + torch.randn(len(x)), frame, steps=400)
    row = frame[:1]
    for dose in (-0.6, 4.6):
        assert law(row.assign(dose=dose)).mean.item() == pytest.approx(dose**2, abs=0.4)
    for change, message in [
        ({"dose": 9.0}, r"'dose'.*range from -[\d.]+ to [45][\d.]*: row 0 has 9"),
        ({"age": 46.0}, "'age'.*only 45"),
        ({"male": 0.5}, "'male'.*only 0 and 1"),
    ]:
        for call in (law, law.interval):
            with pytest.raises(ValueError, match=f"{message}.*extrapolate=True"):
                call(row.assign(**change))
        assert law(row.assign(**change), extrapolate=True).mean.isfinite().all()
    law.extrapolate = True
    assert law(row.assign(dose=9.0)).batch_shape == (1,)


def test_margins_stay_where_the_model_runs():
    def model(size, share, tries):
        return pyro.sample("y", dist.Binomial(tries, share)) / tries + 1 / size

    size, share = torch.linspace(1, 50, 99), torch.linspace(0, 1, 99)
    law = distill(model, size, share, torch.arange(99) % 9 + 1, steps=5, num_simulations=20_000)
    assert law([60.0], [0.5], [10]).batch_shape == (1,)
    for inputs in ([[-1.0], [0.5], [3]], [[9.0], [1.1], [3]], [[9.0], [0.5], [2.5]]):
        with pytest.raises(ValueError, match="outside what the law learned"):
            law(*inputs)


def test_every_part_of_a_law_keeps_its_domain_in_a_file(tmp_path):
    urcd.save(distill(line, NEW, uncertainty=True, steps=1, num_simulations=2000), tmp_path / "law")
    law = urcd.load(tmp_path / "law")
    assert str(law.structure) == str(urcd.describe(line, NEW))
    for call in (law, law.mean_law, law.uncertainty):
        with pytest.raises(ValueError, match="extrapolate"):
            call([9.0])
        call([9.0], extrapolate=True)


@pytest.mark.filterwarnings("error:inference keeps")
def test_a_likelihood_lets_inference_roam_but_not_settle_outside():
    def simulator():
        return pyro.sample("y", dist.Normal(pyro.sample("theta", dist.Uniform(-1.0, 1.0)), 0.5))

    def model(y):
        theta = pyro.sample("theta", dist.Normal(0.0, 10.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", law(theta), obs=y)

    law, y = distill(simulator, given="theta"), torch.linspace(-0.5, 1.1, 25)
    with pytest.raises(ValueError, match="theta is outside"):
        law(torch.tensor(3.0))
    start = pyro.infer.autoguide.init_to_value(values={"theta": torch.tensor(1.5)})
    mcmc = pyro.infer.MCMC(
        pyro.infer.NUTS(model, init_strategy=start), 60, 30, disable_progbar=True
    )
    mcmc.run(y)
    assert mcmc.get_samples()["theta"].mean().item() == pytest.approx(0.3, abs=0.12)
    outside = pyro.condition(model, {"theta": torch.tensor(3.0)})
    with pytest.raises(ValueError, match="theta is outside"):
        urcd.simulate(outside, y)
    assert "prior" in urcd.to_arviz(mcmc, num_samples=50)
    with pytest.warns(UserWarning, match="inference keeps returning"):
        [outside(y) for _ in range(300)]


def test_a_poor_law_says_so():
    with pytest.warns(UserWarning, match="far above that floor"):
        law = distill(lambda x: (9 * x).sin() + 0.1 * torch.randn(len(x)), NEW, steps=1)
    assert not law.report.is_close


def test_sizes_that_coincide_change_nothing():
    def model(x, prior_mean):
        w = pyro.sample("w", dist.Normal(prior_mean, 1.0).to_event(1))
        return x @ w + 0.1 * torch.randn(len(x))

    def written_in(x):
        return x @ pyro.sample(
            "w", dist.Normal(torch.zeros(3), 1.0).to_event(1)
        ) + 0.1 * torch.randn(3)

    x, options = torch.eye(3) * 2, {"posterior_samples": {"w": torch.tensor([[1.0, 2, 3]])}}
    assert close(
        distill(model, x, torch.zeros(3), **options)(x),
        dist.Normal(x @ torch.tensor([1.0, 2, 3]), 0.1),
        0.2,
    )
    with pytest.raises(ValueError, match="as many values as there are rows"):
        distill(written_in, x, **options)
    law = distill(written_in, x, roles={"w": "latent"}, num_simulations=6000, **options)
    assert_close(law(x).mean, torch.tensor([2.0, 4, 6]), rtol=0, atol=0.1)


def test_the_range_of_timestamps():
    def model(t):
        return ((t - 1.7e9) / 300).float() + torch.randn(len(t))

    law = distill(model, 1.7e9 + np.linspace(0, 600, 50), steps=1, num_simulations=5000)
    assert law([1.7e9 + 700]).batch_shape == (1,)
    with pytest.raises(
        ValueError, match=r"from 16999998\d\d to 17000007\d\d: row 0 has 1700000900"
    ):
        law([1.7e9 + 900])
