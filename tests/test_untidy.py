"""Tables as people hold them: gaps, spellings, repeats and wild outcomes, in any library."""

import datetime
import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import pyro_urcd as urcd
from pyro_urcd.data.categories import codes_of, common_levels
from pyro_urcd.interop.sklearn import MixtureRegressor
from pyro_urcd.training.repeats import find_repeats
from pyro_urcd.training.rows import Batch, Rows

EFFECTS = {"101": 0, "102": 100, "103": 200, "X9": 300}


def coverage(law, x, y):
    low, high = (end.numpy() for end in law.interval(x))
    return np.mean((low <= y) & (y <= high))


def error(law, x, y):
    return np.sqrt(np.mean((law(x).mean.numpy() - y) ** 2))


def through_csv(frame):
    return pd.read_csv(io.StringIO(frame.to_csv(index=False)))


def stores(size):
    area, store = np.random.uniform(30, 150, size), np.random.choice(list(EFFECTS), size)
    y = 2 * area + np.vectorize(EFFECTS.get)(store) + 5 * np.random.randn(size)
    names = [f"user{number}@example.org" for number in np.random.randint(10**9, size=size)]
    return pd.DataFrame({"area": area, "store": store, "email": names}), y


@pytest.fixture(scope="module")
def store_law():
    np.random.seed(0)
    return urcd.fit(*stores(600), steps=400, seed=0)


def test_an_id_column_is_harmless(store_law):
    x, y = stores(2000)
    assert store_law.signature.num_levels == [4, 0]
    assert error(store_law, x, y) < 6
    assert 0.85 < coverage(store_law, x, y) < 0.96


def test_spellings_of_one_category_agree(store_law):
    x = stores(50)[0].query("store != 'X9'")
    assert through_csv(x).store.dtype == np.int64
    for twin in (
        through_csv(x),
        x.assign(store=x.store.astype(float)),
        x.assign(store=x.store + " "),
    ):
        assert_close(store_law(twin).mean, store_law(x).mean)
    assert_close(store_law(x.assign(store="x9")).mean, store_law(x.assign(store="X9")).mean)


def test_unknown_values_get_a_law_as_wide_as_the_truth(store_law):
    x, y = stores(2000)
    for change in {"store": "new"}, {"area": np.nan}, {"area": None, "store": None}:
        assert coverage(store_law, x.assign(**change), y) > 0.85
        assert not store_law.localize(x.assign(**change)).inside.any()
    unseen, missing = (store_law(x.assign(store=value)) for value in ("new", None))
    assert_close(unseen.mean, missing.mean)
    assert unseen.stddev.mean().item() == pytest.approx(np.std(list(EFFECTS.values())), rel=0.25)
    mixed = x[:2].assign(store=["101", None])
    assert_close(
        store_law(mixed).mean, torch.cat([store_law(mixed[i : i + 1]).mean for i in (0, 1)])
    )


def test_gaps_are_information():
    def data(size):
        a, kind = np.random.rand(size), np.random.choice(["u", "v", None], size)
        is_gap = np.random.rand(size) < 0.2
        y = (
            np.where(is_gap, -3, a)
            + (kind == "u")
            + 5 * pd.isna(kind)
            + 0.1 * np.random.randn(size)
        )
        return pd.DataFrame({"a": np.where(is_gap, np.nan, a), "kind": kind}), y

    law, (x, y) = urcd.fit(*data(1000), steps=300), data(2000)
    assert error(law, x, y) < 0.15
    assert coverage(law, x.assign(kind="w"), y) > 0.85  # and not the law of the gaps


@pytest.mark.parametrize(
    ("labels", "counts", "levels"),
    [
        (["Oslo", "oslo ", "Lima", None, " "], [9, 7, 4, 9, 9], ["Oslo"]),
        ([101, "101", "101.0"], [2, 2, 1], [101]),
        (["AA", "Aa", "aa"], [9, 9, 9], ["AA", "Aa", "aa"]),
        (["1.1", "1.10"], [9, 9], ["1.1", "1.10"]),
    ],
)
def test_which_labels_are_one_category(labels, counts, levels):
    assert common_levels(labels, counts, 5) == levels


def test_a_label_that_could_mean_two_categories_is_not_guessed():
    assert codes_of("x", np.array(["aA", "Aa"], object), ["AA", "Aa"]).tolist() == [0, 2]
    with pytest.raises(ValueError, match=r"number 7 in row 1.*read it as text"):
        codes_of("x", np.array([3, 7]), ["007", "07"])


@given(st.lists(st.text(max_size=4) | st.integers(-3, 3), min_size=1, max_size=8, unique=True))
def test_every_level_finds_its_own_code(labels):
    levels = common_levels(labels, [5] * len(labels), 5)
    codes = codes_of("x", np.array(levels, object), levels)
    assert codes.tolist() == list(range(1, len(levels) + 1))


@pytest.mark.parametrize(
    ("spell", "odd"),
    [
        (str, "?"),
        (lambda n: f"${1000 * n:,.2f}", "n/a"),
        (lambda n: f"{n},5", "-"),
        (lambda n: f"{n} km/h", "fast"),
        (lambda n: str(datetime.date(2020, 1, 1) + datetime.timedelta(n)), "unknown"),
        (lambda n: f"{datetime.date(2020, 1, 1) + datetime.timedelta(n):%d %b %Y}", "soon"),
    ],
)
def test_numbers_and_dates_as_text_are_refused(spell, odd):
    text, y = [spell(n) for n in range(100)], np.random.rand(100)
    with pytest.raises(ValueError, match=r"column 't'.*numbers or dates.*categorical=\['t'\]"):
        urcd.fit(pd.DataFrame({"t": text}), y)
    text[7] = odd
    with pytest.raises(ValueError, match="row 7 has"):
        urcd.fit(pd.DataFrame({"t": text}), y)
    with pytest.raises(ValueError, match=r"y is text.*row 7 has"):
        urcd.fit(y, text)
    assert urcd.fit(pd.DataFrame({"t": text}), y, categorical=["t"], steps=1).signature.num_levels


def test_mistakes_at_prediction_are_named(store_law):
    x = stores(3)[0]
    with pytest.raises(ValueError, match=r"lacks the columns \['area'\]. It has \['Area',"):
        store_law(x.rename(columns={"area": "Area"}))
    with pytest.raises(ValueError, match=r"column 'area'.* row 1 has '\?'"):
        store_law(x.assign(area=["1", "?", "3"]))
    with pytest.raises(ValueError, match="y has a missing value in row 1"):
        urcd.fit([1, 2, 3], ["a", None, "b"])
    with pytest.raises(TypeError, match="collect"):
        store_law(pl.from_pandas(x).lazy())


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        pa.Table.from_pandas,
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    ],
)
def test_every_library_gives_the_same_law(convert):
    x = pd.DataFrame(
        {
            "size": np.where(np.arange(90) % 9, np.random.rand(90), np.nan),
            "city": ["Oslo", "Łódź", None] * 30,
            "kind": pd.Categorical([None, "b", "c", "c", "b"] * 18),
            "flag": np.random.rand(90) < 0.5,
            "day": pd.date_range("2020", periods=90, tz="Asia/Tokyo"),
        }
    )
    y = pd.DataFrame({"u": np.random.rand(90), "v": ["yes", "no"] * 45})
    want = urcd.fit(x, y, steps=5, seed=0)(x).log_prob(y)
    law = urcd.fit(convert(x), convert(y), steps=5, seed=0)
    assert_close(law(convert(x[x.columns[::-1]])).log_prob(convert(y[["v", "u"]])), want)
    assert law(x.iloc[4]).batch_shape == ()
    estimator = MixtureRegressor(steps=2).fit(convert(x), y.u)
    assert estimator.predict(convert(x)).shape == (90,)


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_models_take_other_libraries_frames_by_name(convert):
    def model(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x[:, 0] - x[:, 1], 0.1))

    x = pd.DataFrame(np.random.rand(50, 2), columns=["a", "b"])
    law = urcd.distill(model, convert(x), num_simulations=5000, steps=20)
    np.testing.assert_allclose(law(convert(x[["b", "a"]])).mean, x.a - x.b, atol=0.05)


@pytest.mark.parametrize("kind", ["twice", "join"])
def test_repeated_rows_leave_intervals_honest(kind):
    x, rows = np.random.randn(3400, 8), np.arange(400).repeat(2 if kind == "twice" else 4)
    y, extra = x[:, 0] + np.random.randn(3400), np.random.rand(3400, int(kind == "join"))
    law = urcd.fit(np.c_[x[rows], extra[: len(rows)]], y[rows], steps=400)
    assert coverage(law, np.c_[x, extra][400:], y[400:]) > 0.83


@given(st.integers(25, 200), st.integers(1, 3))
def test_repeats_never_straddle_a_fold(size, folds):
    picks = torch.randint(size, (2 * size,))
    x, y = torch.randn(size, 2)[picks], torch.randn(size, 1)[picks]
    groups = find_repeats(x.unbind(1), y)
    if groups is not None:
        rows = Rows(Batch(x, y, y, torch.ones(len(y)), groups), folds, 1, 1000)
        is_few = picks.bincount()[picks] <= len(picks) / 20
        for training, validation in zip(rows.training_rows, rows.validation_rows, strict=True):
            assert not torch.isin(picks[validation[is_few[validation]]], picks[training]).any()
    assert (groups is None) == (len(picks.unique()) < 20)


def test_rows_that_are_equal_by_chance_are_not_repeats():
    group = torch.randint(200, (2000,))
    assert find_repeats([group], torch.randint(2, (2000, 1))) is None
    assert find_repeats([torch.randn(2000), group], torch.randn(2000, 1).round()) is None


@pytest.mark.parametrize("wild", [[-9999], [6], [50, 1e12]])
def test_wild_outcomes_inflate_nothing(wild):
    x = np.random.rand(600)
    y = np.r_[wild, (x + 0.1 * np.random.randn(600))[len(wild) :]]
    with pytest.warns(UserWarning, match=r"rows \[0"):
        law = urcd.fit(x, y, steps=100)(x)
    assert_close(law.stddev, torch.full((600,), 0.1), rtol=0.4, atol=0)


def test_a_small_far_cluster_is_kept():
    y = torch.randn(1000) + 1000 * (torch.arange(1000) < 30)
    law = urcd.fit(torch.rand(1000), y, steps=300)([0.5])
    assert 1 - law.cdf(100.0).item() == pytest.approx(0.03, abs=0.015)


def test_shapes_are_not_guessed(store_law):
    x, y = stores(5)
    for score in store_law(x).log_prob, store_law(x).cdf, store_law(x).expand([5]).log_prob:
        with pytest.raises(ValueError, match=r"value\[:, 0\]"):
            score(y[:, None])
    assert store_law(x).log_prob(y[:4, None]).shape == (4, 5)
    with pytest.raises(ValueError, match="event_dim=0"):
        urcd.wasserstein(torch.rand(9, 3), torch.rand(9, 3))
    frame = pd.DataFrame({"a": y, "b": -y})
    assert urcd.wasserstein(frame, pl.from_pandas(frame[["b", "a"]])) == 0
    with pytest.raises(ValueError, match=r"q has \['a', 'c'\]"):
        urcd.wasserstein(frame, frame.rename(columns={"b": "c"}))


def test_labels_can_be_enumerated_at_as_many_rows():
    law = urcd.fit([0.0, 1, 2, 3], ["a", "b"] * 2, steps=1)([0.0, 1.0])
    assert_close(law.log_prob(law.enumerate_support(expand=False)).exp().sum(0), torch.ones(2))
    assert_close(law.log_prob(["b", "a"]), law.log_prob(torch.tensor([1, 0])))


@pytest.mark.parametrize(
    ("trained", "asked"),
    [
        (
            np.array(["2020", "2021"], "M8[ns]"),
            [datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)],
        ),
        (pd.Categorical(pd.to_datetime(["2020", "2021"])), np.array(["2020", "2021"], "M8[ms]")),
        ([2**60, 2**60 + 1], [2**60, 2**60 + 1, None]),
        ([0.1, 0.2], np.float32([0.1, 0.2])),
    ],
)
def test_categories_match_in_any_precision(trained, asked):
    x = pd.DataFrame({"c": trained}).iloc[[0, 1] * 10]
    law = urcd.fit(x, np.random.rand(20), categorical=["c"], steps=1)
    assert law.featurize([pl.DataFrame({"c": asked})])[:2, 0].tolist() == [1, 2]


def test_fitting_again_learns_new_gaps_and_refuses_what_it_cannot_learn():
    x = pd.DataFrame({"a": np.random.rand(300), "k": 0.0})
    y = np.minimum(x.a + 0.1 * np.random.randn(300), 0.8)
    law, gappy = urcd.fit(x, y, steps=5), x.assign(a=x.a.where(x.index >= 40))
    with pytest.raises(ValueError, match=r"column 'k'.*was constant"):
        urcd.fit(x.assign(k=x.index % 2), y, law=law)
    with pytest.raises(ValueError, match=r"beyond the point mass at 0\.8.* row 0"):
        urcd.fit(x, y + 1, law=law)
    urcd.fit(gappy, y.where(x.index >= 40, -1 + y / 9), law=law, steps=150)
    assert law(gappy[:1]).mean < -0.5
    assert urcd.diagnostics.plot_weights(law, gappy).collections
    assert urcd.diagnostics.plot_density(law, gappy).collections


def test_scores_read_outcomes_by_name():
    y = pd.DataFrame(np.random.rand(30, 2) * [1, 100], columns=["a", "b"])
    law = urcd.fit(np.arange(30), y, steps=1)([0])
    for score in law.log_prob, lambda value: urcd.diagnostics.crps(law, value):
        assert_close(score(y[["b", "a"]][:1]), score(y[:1]))
        assert_close(score(y[["b", "a"]].iloc[0]), score(y[:1]))
