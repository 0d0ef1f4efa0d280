"""What a model is taken to be, and the latent space and density that follow from it."""

import pickle

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate
from torch.testing import assert_close

import pyro_urcd as urcd
from pyro_urcd.model import BoundModel, LatentSpace, LogJoint
from pyro_urcd.model.call import Call


def roles(structure):
    return [
        {n: item.role for n, item in part.items()}
        for part in (structure.sites, structure.arguments)
    ]


def homes(x, county, uranium, prior_mean, trials, size, y):
    w = pyro.sample("w", dist.Normal(prior_mean, 1.0).to_event(1))
    with pyro.plate("counties", len(uranium)):
        level = pyro.sample("level", dist.Normal(uranium, 1.0))
    with pyro.plate("homes", size):
        own = pyro.sample("own", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Binomial(trials, logits=x @ w + level[county] + own), obs=y)


@given(*[st.integers(2, 3)] * 4)
def test_no_coincidence_of_sizes_changes_a_role(rows, columns, counties, trials):
    x, county = torch.randn(rows, columns), torch.arange(rows) % counties
    fixed = torch.randn(counties), torch.zeros(columns), trials
    found = urcd.describe(homes, x, county, *fixed, rows, torch.ones(rows))
    assert list(roles(found)[1].values()) == [
        "row-aligned",
        "category",
        "fixed",
        "fixed",
        "fixed",
        "row count",
        "observed",
    ]
    assert [name for name, site in found.sites.items() if site.rows] == ["own", "y"]


@given(st.permutations(["a", "a1", "a2", "x", "y_0", "y_1", "_"]))
def test_no_name_changes_which_sites_belong_to_rows(names):
    def model(data):
        shared = sum(pyro.sample(name, dist.Normal(0.0, 1.0)) for name in names[:2])
        for name, value in zip(names[2:], data, strict=False):
            pyro.sample(name, dist.Normal(shared, 1.0), obs=value)

    sites = urcd.describe(model, torch.zeros(3)).sites
    assert [name for name, site in sites.items() if site.rows] == names[2:5]


def survey(table, scale, y):
    rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
    level = pyro.sample("level", dist.Uniform(torch.zeros(2), rate).to_event(1))
    with pyro.plate("rows", len(y)), pyro.poutine.mask(mask=y > 0):
        mean = pyro.deterministic("mean", level[table[:, 0].long()] * table[:, 1], 0)
        pyro.sample("y", dist.Normal(mean, scale), obs=y)


TABLE = pd.DataFrame({"town": [0, 1, 1], "age": [0.3, 0.5, 0.9]})


def test_the_printed_description():
    assert str(urcd.describe(survey, TABLE, 0.5, [1, 0, 2])).splitlines() == [
        "Site   Role           Shape  Support   Plates  Notes",
        "rate   latent         ()     0 to inf",
        "level  latent         (2,)   0 to …            bounded by rate",
        "mean   deterministic  (3,)             rows    row-aligned",
        "y      observed       (3,)   real      rows    row-aligned; masked; data from y",
        "",
        "Argument  Role         Shape   Notes",
        "table     row-aligned  (3, 2)  columns town, age; categories in column town",
        "scale     fixed",
        "y         observed     (3,)    row-aligned",
        "",
        "Density: yes",
        "Vectorises: yes",
    ]


def test_a_simulator_and_a_long_loop():
    def model(x, spare):
        z = 0.0
        for t in range(50):
            z = pyro.sample(f"z_{t}", dist.Normal(z, 1.0))
        pyro.deterministic("x", z + np.random.randn())

    text = str(urcd.describe(model, 0.0, torch.ones(2)))
    for part in (
        "z_0 … z_49 (50)",
        "reaches no site",
        "Density: no, not at x",
        "Vectorises: no, it has NumPy's",
    ):
        assert part in text


def line(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(w * x, 1.0), obs=y)


X = torch.arange(5.0)


def test_each_role_can_be_overridden():
    conditioned = pyro.condition(line, {"w": 2.0})
    assert roles(urcd.describe(conditioned, X, X)) == [
        {"w": "fixed", "y": "observed"},
        {"x": "row-aligned", "y": "observed"},
    ]
    for name, role in [("w", "observed"), ("w", "latent"), ("x", "category"), ("x", "fixed")]:
        sites, arguments = roles(urcd.describe(conditioned, X, X, roles={name: role}))
        assert (arguments | sites)[name] == role
    assert urcd.simulate(conditioned, X, roles={"w": "observed"})["w"].std() > 0.9
    assert urcd.describe(line, X, observed="y").sites["y"].role == "observed"
    assert not urcd.describe(line, X, vectorize=False).vectorized
    indexing = urcd.describe(
        lambda day: X[day] + torch.randn(3), [0, 1, 1], roles={"day": "row-aligned"}
    )
    assert indexing.arguments["day"].role == "row-aligned"


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"typo": "fixed"}, "names 'typo'"),
        ({"w": "fixed"}, "'w' can have the roles"),
        ({"x": "rows"}, "row-aligned"),
    ],
)
def test_impossible_roles_are_refused(wrong, message):
    with pytest.raises(ValueError, match=message):
        urcd.describe(line, X, roles=wrong)


def test_results_show_the_same_description():
    auto, short = urcd.AutoMixture(line, 1), {"steps": 1, "num_simulations": 2000}
    auto(X, X)
    guide, sims = urcd.amortize(line, X, X, **short), urcd.simulate(line, X, X)
    results = [auto, guide, guide.posterior(X, X), sims, pickle.loads(pickle.dumps(sims))]
    for result in [*results, urcd.distill(line, X, X, **short)]:
        assert str(urcd.describe(result)) == str(result.structure) == str(urcd.describe(line, X, X))


def test_describing_changes_no_state():
    state = torch.get_rng_state()
    urcd.describe(lambda: pyro.param("p", torch.ones(())) * torch.randn(()))
    assert torch.equal(state, torch.get_rng_state())
    assert not list(pyro.get_param_store())


PRIORS = [
    dist.Normal(1.0, 2.0),
    dist.Gamma(2.0, 3.0),
    dist.Uniform(-1.0, 4.0),
    dist.VonMises(3.0, 2.0),
    dist.Bernoulli(0.3),
    dist.OneHotCategorical(torch.tensor([0.2, 0.3, 0.5])),
    dist.Poisson(3.0),
    dist.Binomial(12, 0.4),
]


@pytest.mark.parametrize("soft_box", [False, True])
@pytest.mark.parametrize("prior", PRIORS, ids=lambda prior: type(prior).__name__)
def test_a_coded_prior_has_mass_one_and_is_the_law_of_its_codes(prior, soft_box):
    def model():
        pyro.sample("z", prior)

    bound = BoundModel.inspect(model, Call.bind(model, (), None))
    joint, grid = (
        LogJoint(bound, LatentSpace(bound, ["z"], soft_box)),
        torch.linspace(-25, 35, 60_001),
    )
    cdf = integrate.cumulative_trapezoid(joint(grid[:, None]).exp(), grid, initial=0)
    assert cdf[-1] == pytest.approx(1, abs=2e-3)
    draws = prior.sample((5000,))
    codes = joint.encode({"z": draws})
    assert_close(joint.decode(codes)[0]["z"], draws, rtol=1e-3, atol=1e-3)
    assert (
        np.abs(np.interp(codes.sort(0).values[:, 0], grid, cdf) - np.linspace(0, 1, 5000)).max()
        < 0.035
    )
