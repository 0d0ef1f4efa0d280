import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import safetensors.torch
import torch
from saved_cases import CASES
from torch import nn
from torch.testing import assert_close

import pyro_urcd as urcd
from pyro_urcd.model import BoundModel
from pyro_urcd.seeding import seeded

X = torch.linspace(0, 1, 40)
FRAME = pd.DataFrame({"größe": X.numpy(), "kind": ["a", "ß"] * 20})
FIXTURES = Path(__file__).parent / "format_1"


def model(x, y=None, noise=0.5):
    w, scale = (
        pyro.sample("w", dist.Normal(0.0, 1.0)),
        pyro.sample("scale", dist.LogNormal(0.0, 0.1)),
    )
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(w * x, noise * scale), obs=y)


def grouped(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(mu, 1.0)), 1.0), obs=y)


def draws(law, *args):
    with seeded(0):
        return law(*args).sample((3,))


def fit(y, x=X, **options):
    return urcd.fit(x, y, steps=10, **options)


MEMBERS = [nn.Linear(1, 1), nn.Linear(1, 1)]
LAWS = {
    "table": lambda: (fit(np.random.rand(40) + 1.7e9, FRAME), FRAME, {}),
    "labels": lambda: (fit(["yes", "no"] * 20), X, {}),
    "counts": lambda: (fit(torch.arange(40), support=dist.constraints.nonnegative_integer), X, {}),
    "vectors": lambda: (fit(torch.rand(40, 3), support=dist.constraints.positive), X, {}),
    "chain": lambda: (fit(torch.rand(40, 2), components=urcd.Chain(2, (2,))), X, {}),
    "atoms": lambda: (fit(X, components=urcd.MovingAtoms(4)), X, {}),
    "generators": lambda: (fit(X, components=urcd.Generators(2)), X, {}),
    "fitted generators": lambda: (
        fit(
            X,
            components=urcd.FixedComponents(
                urcd.Pushforward.stack([urcd.fit_generator(X + k, steps=2) for k in (0, 1)])
            ),
        ),
        X,
        {},
    ),
    "medoids": lambda: (urcd.fit_medoids(X, torch.rand(40, 9), 4, num_atoms=2, steps=5), X, {}),
    "waves": lambda: (
        fit(X.sin(), law=urcd.ConditionalMixture(1, frequencies=4, members=3)),
        X,
        {},
    ),
    "own": lambda: (
        fit(
            X,
            X[:, None],
            law=urcd.ConditionalMixture(
                3,
                urcd.FixedComponents(dist.Normal(X[:2], 1.0)),
                feature_map=nn.Linear(1, 3),
                network=nn.Linear(3, 2),
            ),
        ),
        X[:, None],
        {
            "feature_map": nn.Linear(1, 3),
            "network": nn.Linear(3, 2),
            "components": urcd.FixedComponents(dist.Normal(X[:2], 1.0)),
        },
    ),
    "distilled": lambda: (
        urcd.distill(model, X, site="y", uncertainty=True, num_simulations=2000, steps=10),
        X,
        {},
    ),
    "ensemble": lambda: (
        urcd.distill(MEMBERS, X[:, None]),
        X[:, None],
        {"model": [nn.Linear(1, 1), nn.Linear(1, 1)]},
    ),
}


@pytest.mark.parametrize("name", LAWS)
def test_laws(name, tmp_path):
    law, x, modules = LAWS[name]()
    urcd.save(law, tmp_path / "law")
    state, twin = torch.get_rng_state(), urcd.load(str(tmp_path / "law"), **modules)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(draws(law, x), draws(twin, x))
    assert torch.equal(law.localize(x).inside, twin.localize(x).inside)
    assert repr(twin.history) == repr(law.history)
    assert getattr(twin, "classes", None) == getattr(law, "classes", None)
    if hasattr(law, "report"):
        assert twin.report == law.report
        assert_close(twin.uncertainty(x), law.uncertainty(x))
    for missing in modules:
        with pytest.raises(ValueError, match=f"{missing}="):
            urcd.load(tmp_path / "law", **{**modules, missing: None})


def test_a_generator(tmp_path):
    law = urcd.fit_generator(torch.randn(50, 2), steps=3)
    urcd.save(law, tmp_path / "g")
    assert torch.equal(draws(lambda: law), draws(lambda: urcd.load(tmp_path / "g")))


def test_laws_load_across_devices(tmp_path, device):
    law = fit(X.to(device), X.to(device))
    urcd.save(law, tmp_path / "law")
    assert_close(urcd.load(tmp_path / "law")(X).mean, law(X).mean.cpu())
    assert urcd.load(tmp_path / "law", device=device)(X).mean.device.type == device.type


NEW_PROCESS = """
import sys, torch, pyro_urcd as urcd
from test_files import X, model
amortized, auto = (urcd.load(f"{sys.argv[1]}/{name}", model=model) for name in ("amortized",
"auto"))
print(amortized.posterior(X, X, num_samples=5, seed=1).samples["w"].tolist())
print(urcd.simulate(model, X, guide=auto, num_samples=5, seed=1)["w"].tolist())
"""


@pytest.mark.skipif("URCD_SEED" in os.environ, reason="the other process keeps its seeds")
def test_guides_give_the_same_draws_in_a_new_process(tmp_path):
    amortized, auto = urcd.amortize(model, X, X, steps=20), urcd.AutoMixture(model, 2)
    pyro.infer.SVI(model, auto, pyro.optim.Adam({"lr": 0.3}), pyro.infer.Trace_ELBO()).step(X, X)
    urcd.save(amortized, tmp_path / "amortized")
    urcd.save(auto, tmp_path / "auto")
    threads = f"import torch; torch.set_num_threads({torch.get_num_threads()})"
    output = subprocess.check_output(
        [sys.executable, "-c", threads + NEW_PROCESS, tmp_path],
        cwd=Path(__file__).parent,
        text=True,
    )
    own = (
        amortized.posterior(X, X, num_samples=5, seed=1).samples["w"],
        urcd.simulate(model, X, guide=auto, num_samples=5, seed=1)["w"],
    )
    assert [json.loads(line) for line in output.splitlines()] == [values.tolist() for values in own]


def test_guides_with_encoders_and_groups(tmp_path):
    path, y = tmp_path / "guide", X[:6]
    for options, modules in [
        ({}, {}),
        ({"encoder": "series"}, {}),
        ({"encoder": nn.Linear(6, 2)}, {"encoder": nn.Linear(6, 2)}),
    ]:
        guide = urcd.amortize(grouped, y, steps=5, num_simulations=300, **options)
        urcd.save(guide, path)
        first, second = (
            g.posterior(y, correct=False, seed=0).samples
            for g in (guide, urcd.load(path, model=grouped, **modules))
        )
        assert_close(first, second, rtol=0, atol=0)
    guide = urcd.AutoMixture(
        grouped, 2, encoders={"z": nn.Sequential(nn.Unflatten(0, (-1, 1)), nn.Linear(1, 3))}
    )
    pyro.infer.SVI(grouped, guide, pyro.optim.Adam({"lr": 0.3}), pyro.infer.Trace_ELBO()).step(y)
    urcd.save(guide, path)
    names = list(pyro.get_param_store())
    twin = urcd.load(
        path,
        model=grouped,
        encoders={"z": nn.Sequential(nn.Unflatten(0, (-1, 1)), nn.Linear(1, 3))},
    )
    assert list(pyro.get_param_store()) == names
    assert_close(twin.median(X), guide.median(X))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (None, "model="),
        (grouped, "fails on"),
        (lambda x, y: model(x, y, 0.6), "'y' has another"),
        (lambda x, y: grouped(y), "has shape"),
    ],
)
def test_the_wrong_model_is_refused(tmp_path, wrong, message):
    urcd.save(urcd.amortize(model, X, X, steps=1, num_simulations=200), tmp_path / "guide")
    with pytest.raises(ValueError, match=message):
        urcd.load(tmp_path / "guide", model=wrong)


def test_bad_files(tmp_path):
    path = tmp_path / "law"
    urcd.save(fit(X), path)
    whole = path.read_bytes()
    for content in (b"", whole[:100], whole[:-1], b"x,y\n1,2\n", safetensors.torch.save({"a": X})):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated, or was not saved by"):
            urcd.load(path)
    path.write_bytes(whole.replace(b'format\\": 2', b'format\\": 3'))
    with pytest.raises(ValueError, match="upgrade"):
        urcd.load(path)


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("no space")

    urcd.save(fit(X), tmp_path / "law")
    before = (tmp_path / "law").read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="no space"):
        urcd.save(fit(-X), tmp_path / "law")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def answers(name):
    """What a file of format 1 predicts. None of it depends on random draws."""
    saved = urcd.load(FIXTURES / f"{name}.urcd", model=model)
    if name == "law":
        return saved(FRAME[:4]).icdf(0.9)
    if name == "generator":
        return saved.generators[0](torch.eye(2))
    if name == "autoguide":
        return saved.quantiles([0.1, 0.9])["w"]
    trace = pyro.poutine.trace(
        pyro.condition(saved, {"_amortized_latent": torch.tensor([0.3, -0.2])})
    ).get_trace(X, X)
    return torch.stack([trace.nodes["w"]["value"], trace.log_prob_sum()])


@pytest.mark.parametrize("name", ["law", "generator", "autoguide", "amortized"])
def test_files_of_format_1_give_the_same_predictions(name):
    expected = json.loads((FIXTURES / "expected.json").read_text())[name]
    assert_close(answers(name), torch.tensor(expected), rtol=1e-4, atol=1e-4)


def test_a_guide_is_not_described_again_when_it_is_loaded(tmp_path, monkeypatch):
    auto = urcd.AutoMixture(model, 1)
    auto(X, X)
    guides = [auto, urcd.amortize(model, X, X, roles={"x": "fixed"}, steps=1, num_simulations=200)]
    monkeypatch.delattr(BoundModel, "inspect")
    for guide in guides:
        urcd.save(guide, tmp_path / "guide")
        assert str(urcd.load(tmp_path / "guide", model=model).structure) == str(guide.structure)


@pytest.mark.parametrize("name", CASES)
def test_files_of_every_kind_give_the_same_answers(name, tmp_path):
    """Each old file answers as it did, and so does the file that it is saved as today."""
    case, expected = CASES[name], json.loads((FIXTURES / "expected.json").read_text())[name]
    old = urcd.load(FIXTURES / f"{name}.urcd", **case.modules())
    urcd.save(old, tmp_path / name)
    for loaded in (old, urcd.load(tmp_path / name, **case.modules())):
        assert_close(case.answer(loaded), torch.tensor(expected), rtol=1e-4, atol=1e-4)
