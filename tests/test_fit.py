import copy
import pickle

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from torch import nn
from torch.distributions import constraints
from torch.testing import assert_close

import pyro_urcd as urcd


def truth(x):
    return dist.Normal((2 * x[:, 0]).sin() + x[:, 1], 0.1 + 0.2 * x[:, 0].abs())


def data(n=1500):
    x = torch.rand(n, 2) * 4 - 2
    return x, truth(x).sample()


def excess_nll(law, convert=lambda x: x):
    x, y = data(4000)
    return (truth(x).log_prob(y) - law(convert(x)).log_prob(y)).mean().item()


def test_it_learns_a_heteroscedastic_law(device):
    x, y = data()
    law = urcd.fit(x.to(device), y.to(device), seed=0).cpu()
    assert excess_nll(law) < 0.08  # a constant spread would give 0.16
    assert law.history.validation[0] > min(law.history.validation) + 0.3
    assert not law(x).mean.requires_grad
    assert_close(law.condition(x).mean, pickle.loads(pickle.dumps(law))(x).mean)
    assert law(x[0]).batch_shape == ()
    assert law(x[:0]).batch_shape == (0,)


@pytest.mark.parametrize(
    ("components", "objective"),
    [(None, None), (urcd.MovingAtoms(), None), (None, urcd.objectives.transport)],
)
def test_draws_beat_monte_carlo(components, objective):
    x, new = data(300)[0], data(100)[0] * 0.9
    law = urcd.fit(
        x,
        draws=truth(x).sample((200,)).T,
        components=components,
        objective=objective,
        steps=300,
        seed=0,
    )
    rival = urcd.wasserstein(truth(new).sample((200,)), truth(new)).mean()
    assert urcd.wasserstein(law(new), truth(new)).mean() < rival


@pytest.mark.parametrize("seed", range(10))
def test_three_far_clusters(seed):
    torch.manual_seed(seed)
    centres = torch.tensor([[-50.0, 0], [0, 80], [60, 0]])[:, : 1 + seed % 2]
    y = centres[torch.randint(3, (600,))] + torch.randn(600, centres.shape[1])
    draws = urcd.fit(torch.rand(600), y, steps=200, seed=seed)([0.5]).sample((2000,))
    shares = ((draws - centres).norm(dim=-1) < 5).float().mean(0)
    assert_close(shares, torch.full((3,), 1 / 3), rtol=0, atol=0.1)


def test_degenerate_outcomes():
    x = torch.rand(400)
    quiet = urcd.fit(x, 3 * x + 1e-4 * torch.randn(400), steps=100)(x)
    assert quiet.stddev.median().item() == pytest.approx(1e-4, rel=0.3)
    y = x + torch.randn(400)
    collinear = urcd.fit(x, torch.stack([y, 2 * y], 1), steps=100)([0.5]).sample((500,))[:, 0]
    assert (collinear[:, 1] - 2 * collinear[:, 0]).abs().median() < 0.02
    assert collinear[:, 0].std().item() == pytest.approx(1, rel=0.2)
    two_values = urcd.fit(x, (x > 0.5).float(), steps=200)([0.1, 0.9])
    assert_close(two_values.mean, torch.tensor([0.0, 1.0]), rtol=0, atol=0.1)
    assert two_values.log_prob(torch.tensor([0.0, 1.0])).max() < 1
    assert urcd.fit(x, torch.full((400,), 7.0), steps=50)(x).mean.sub(7).abs().max() < 0.01


def test_units_and_offsets_do_not_matter():
    def awkward(x):
        return np.stack(
            [x[:, 0].double() * 1e-6, x[:, 1].double() * 10 + 1.7e9, np.ones(len(x))], 1
        )

    x, y = data()
    law = urcd.fit(awkward(x), y.double().numpy() + 1.7e9, steps=400, seed=0)
    x, y = data(4000)
    assert (truth(x).log_prob(y) - law(awkward(x)).log_prob(y.double() + 1.7e9)).mean() < 0.06


def test_heavy_tails_do_not_spoil_the_fit():
    x = torch.distributions.Cauchy(0.0, 1.0).sample((3000,))
    noise = dist.Cauchy(2 * x.tanh(), 0.1)
    y = noise.sample()
    law = urcd.fit(x[:2000], y[:2000], steps=500, seed=0)
    assert (noise.log_prob(y) - law(x).log_prob(y))[2000:].quantile(0.5).abs() < 0.15


@pytest.mark.parametrize(
    "convert",
    [
        np.array,
        lambda t: t.tolist(),
        lambda t: t.long(),
        lambda t: t.double().numpy()[::-1][::-1],
        lambda t: pd.Series(t.long().numpy()),
    ],
)
def test_containers_give_the_same_law(convert):
    x, y = torch.arange(60.0), torch.randint(100, (60,)).float()
    want = urcd.fit(x, y, steps=20, seed=0)(x).mean
    assert_close(urcd.fit(convert(x), convert(y), steps=20, seed=0)(convert(x)).mean, want)


def test_columns_never_broadcast_silently():
    x, y = torch.rand(50), torch.rand(50)
    law = urcd.fit(x[:, None], y[:, None], steps=5)
    assert law(x).log_prob(y[:, None]).shape == law(x[:, None]).batch_shape == (50,)
    assert law(x).icdf(0.5).shape == (50, 1)
    with pytest.raises(ValueError, match=r"shape|size"):
        law(x).log_prob(y)
    with pytest.raises(ValueError, match="each row must have shape"):
        law(torch.rand(5, 2))


def test_frames_are_matched_by_name():
    x, y = data(200)
    frame = pd.DataFrame(x.numpy(), columns=["a", "b"])
    law = urcd.fit(frame, pd.Series(y.numpy()), steps=20)
    assert_close(law(frame[["b", "a"]].assign(extra="text")).mean, law(x).mean)
    assert_close(law(frame[["b", "a"]].iloc[3]).mean, law(x[3]).mean)
    with pytest.raises(ValueError, match="'b'"):
        law(frame[["a"]])


def with_nan(row):
    return torch.ones(9).index_fill(0, torch.tensor(row), torch.nan)


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (with_nan(3).nan_to_num(torch.inf), torch.ones(9), {}, "x has inf in row 3"),
        (torch.ones(9), with_nan(4), {}, "y has NaN.* row 4"),
        (
            pd.DataFrame({"a": pd.array([1, None, 2], "Int64")}),
            [1, 2, 3],
            {"feature_map": nn.Identity()},
            "x has NaN.* row 1",
        ),
        (torch.ones(9), torch.ones(8), {}, "x has 9 rows.* 8"),
        (torch.ones(0), torch.ones(9), {}, "x has no rows"),
        (torch.ones(9), None, {}, "either y"),
        (torch.ones(9), None, {"draws": torch.ones(9)}, "draws must have shape"),
        ([1, 2], [1, -1], {"support": constraints.positive}, "outside the support.* row 1"),
        ([1, 2], [1, 2], {"support": "positive"}, "support 'positive'"),
        ([1, 2], [1, 2], {"categorical": ["a"]}, "categorical names 'a'"),
        (
            [1, 2],
            [1, 2],
            {"components": urcd.MovingAtoms(), "objective": urcd.objectives.transport},
            "several draws",
        ),
        ([1, 2], [1, 2], {"steps": 0}, "steps"),
    ],
)
def test_bad_input_is_named(x, y, options, message):
    with pytest.raises(ValueError, match=message):
        urcd.fit(x, y, **options)


@pytest.mark.parametrize(
    ("family", "support"),
    [
        (lambda x: dist.Gamma(1 + 3 * x, 1e-3), constraints.positive),
        (lambda x: dist.Beta(0.5 + 3 * x, 2.0), constraints.unit_interval),
        (lambda x: dist.Poisson(0.3 + 30 * x), constraints.nonnegative_integer),
        (lambda x: dist.Binomial(5000, 0.1 + x / 2), constraints.integer_interval(0, 5000)),
        (
            lambda x: dist.Categorical(logits=x[:, None] * torch.arange(3.0)),
            constraints.integer_interval(0, 2),
        ),
        (lambda x: dist.Dirichlet(2 + x[:, None] * torch.arange(3.0)), constraints.simplex),
    ],
)
def test_supports(family, support):
    x, new = torch.rand(2000), torch.rand(3000)
    law, y = (
        urcd.fit(x, family(x).sample(), support=support, steps=250, seed=0),
        family(new).sample(),
    )
    assert (family(new).log_prob(y) - law(new).log_prob(y)).mean().abs() < 0.06
    assert support.check(law(new * 4 - 2).sample((5,))).all()
    assert (
        (law(new).mean - family(new).mean).abs() / family(new).stddev
    ).nan_to_num().mean() < 0.12


def test_a_count_law_covers_unseen_counts():
    law = urcd.fit(
        torch.rand(300),
        torch.randint(2, (300,)) * 4,
        support=constraints.nonnegative_integer,
        steps=50,
    )([0.5])
    scores = law.log_prob(torch.arange(3000)[:, None])
    assert scores.isfinite().all()
    assert scores.exp().sum().item() == pytest.approx(1, abs=1e-4)


def test_text_labels_and_categories():
    group = torch.randint(30, (2000,))
    names = np.where(torch.rand(2000) < torch.where(group % 2 == 0, 0.9, 0.1), "even", "odd")
    law = urcd.fit(group * 7, names, categorical=[0], steps=200, seed=0)
    assert law.classes == ["even", "odd"]
    assert_close(law(np.arange(4) * 7).probs[:, 0], torch.tensor([0.9, 0.1] * 2), rtol=0, atol=0.12)
    assert 0.2 < law([1]).probs[0, 0] < 0.8


@pytest.mark.parametrize(
    "components",
    [
        lambda: urcd.FixedComponents(dist.Normal(torch.tensor([-3.0, 3.0]), 1.0)),
        lambda: urcd.FixedAtoms(torch.randn(2, 200) + torch.tensor([[-3], [3]])),
        lambda: urcd.FixedAtoms([torch.randn(50) - 3, torch.randn(70) + 3], bandwidth=0.4),
    ],
)
def test_fixed_components_in_a_law_that_the_user_built(components):
    x = torch.rand(300, 1)
    draws = torch.randn(300, 100) + 6 * (torch.rand(300, 100) < x) - 3
    law = urcd.ConditionalMixture(
        1, components(), network=nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 2))
    )
    assert urcd.fit(x, draws=draws, law=law, steps=200) is law
    assert_close(law([0.2, 0.7]).probs[:, 1], torch.tensor([0.2, 0.7]), rtol=0, atol=0.04)


def test_a_feature_map_is_trained_and_a_law_can_be_trained_again():
    images = torch.rand(600, 1, 4, 4)
    y = 10 * images.mean((1, 2, 3)) + 0.1 * torch.randn(600)
    features = nn.Sequential(nn.Conv2d(1, 3, 2), nn.BatchNorm2d(3), nn.Flatten())
    before = features[0].weight.clone()
    law = urcd.fit(images, y, feature_map=features, steps=5)
    urcd.fit(images, y, law=law, steps=300)
    assert not torch.equal(before, features[0].weight)
    assert (law(images.numpy()).mean - y).std() < 0.15


def test_a_state_dict_restores_a_law():
    def build():
        return urcd.ConditionalMixture(1, urcd.MovingGaussians(3, support=constraints.positive))

    x = torch.rand(100)
    law, twin = urcd.fit(x, 1e3 * torch.rand(100), law=build(), steps=10), build()
    twin.load_state_dict(copy.deepcopy(law.state_dict()))
    assert_close(twin(x).mean, law(x).mean)


def test_ctrl_c_keeps_the_best_weights():
    calls = iter(range(300))

    def interrupted(law, draws):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return urcd.objectives.likelihood(law, draws)

    with pytest.warns(UserWarning, match="interrupted"):
        law = urcd.fit(*data(), objective=interrupted, seed=0)
    assert law.history.stopped == "interrupted"
    assert excess_nll(law) < 0.15


def test_a_seed_repeats_and_leaves_the_random_state(capsys):
    x, y = data(100)
    state = torch.get_rng_state()
    with torch.no_grad():
        first, again, other = (
            urcd.fit(x, y, steps=60, seed=s, progress=s == 2)(x).mean for s in (1, 1, 2)
        )
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert "%" in capsys.readouterr().err


def test_numeric_categories_stay_themselves_and_dates_are_numbers():
    frame = pd.DataFrame({"when": pd.date_range("2020", periods=60, tz="Europe/Paris"), "a": 1.0})
    law = urcd.fit(frame, pd.Series([5] * 30 + [10] * 30, dtype="category"), steps=100)
    assert law(frame).icdf(0.5)[[0, -1]].tolist() == law.classes == [5, 10]
    assert_close(law(frame.iloc[3]).probs, law(frame).probs[3])
