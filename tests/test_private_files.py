"""Files keep no one's data, notice damage, and can be written for whatever was trained."""

import argparse

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.testing import assert_close

import pyro_urcd as urcd


def holds_any(path, values):
    """Whether any of these numbers is in a tensor of the file, or in its text."""
    numbers = torch.cat([t.flatten().float() for t in safetensors.torch.load_file(path).values()])
    texts = [f"{value:.12f}"[:8].encode() for value in values.flatten().tolist()]
    return torch.isin(values.float(), numbers).any() or any(t in path.read_bytes() for t in texts)


def reloaded(trained, tmp_path, **options):
    urcd.save(trained, tmp_path / "file")
    return urcd.load(tmp_path / "file", **options)


def test_a_law_keeps_no_row_and_no_rare_name(tmp_path):
    salary = 1e5 * (1 + torch.rand(300))
    x = pd.DataFrame({"email": [f"u{i}@clinic" for i in range(300)], "salary": salary.numpy()})
    x["city"] = ["Oslo"] * 296 + ["Hamlet"] * 4
    rows = np.arange(300).repeat(6)  # a join makes no name common
    law = reloaded(urcd.fit(x.iloc[rows], np.random.rand(300)[rows], steps=5), tmp_path)
    content = (tmp_path / "file").read_bytes()
    assert [word in content for word in (b"@clinic", b"Hamlet", b"Oslo")] == [False, False, True]
    assert not holds_any(tmp_path / "file", salary)
    assert len(law.input_summary.centres) <= 300 / 5
    assert torch.isin(law.featurize([x])[:, 0], law.input_summary.centres).sum() == 0
    assert law.localize(x).inside.double().mean() > 0.9


def line(x, y):
    w = pyro.sample("w", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.LogNormal(w * x, 1.0), obs=y)


@pytest.mark.parametrize("form", ["plain", "dict", "matrix"])
def test_guides_keep_no_observed_data(form, tmp_path):
    x, y = 10 + torch.rand(6), 100 + 50 * torch.rand(6)
    model, args = {
        "plain": (line, (x, y)),
        "dict": (lambda data: line(data["x"], data["y"]), ({"y": y, "x": x},)),
        "matrix": (lambda data: line(data[:, 0], data[:, 1]), (torch.stack([x, y], 1),)),
    }[form]
    guide = urcd.amortize(model, *args, steps=2, num_simulations=200)
    twin = reloaded(guide, tmp_path, model=model)
    assert not holds_any(tmp_path / "file", y)
    assert holds_any(tmp_path / "file", x)  # it answers only at these covariates
    assert_close(*(g.posterior(*args, num_samples=9, seed=0).samples for g in (guide, twin)))
    guide = urcd.AutoMixture(model, 1)
    guide(*args)
    assert_close(reloaded(guide, tmp_path, model=model).median(), guide.median())
    assert not holds_any(tmp_path / "file", torch.cat([x, y]))


def test_a_number_that_is_observed_is_left_out_too(tmp_path):
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    reloaded(urcd.amortize(model, 0.7654321, steps=1, num_simulations=200), tmp_path, model=model)
    assert not holds_any(tmp_path / "file", torch.tensor(0.7654321).double())


def test_data_that_set_a_support_are_passed_to_load(tmp_path):
    def model(y):
        top = pyro.sample("top", dist.Uniform(y.max(), 500.0))
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Uniform(0.0, top), obs=y)

    y, guide = 100 + 50 * torch.rand(6), urcd.AutoMixture(model, 1)
    guide(y)
    with pytest.raises(ValueError, match=r"arguments=\{'y'"):
        reloaded(guide, tmp_path, model=model)
    assert not holds_any(tmp_path / "file", y)
    twin = reloaded(guide, tmp_path, model=model, arguments={"y": y.numpy()})
    assert_close(twin.median(), guide.median())


def test_a_loaded_guide_knows_its_rows_only_if_told(tmp_path):
    def model(y):
        with pyro.plate("rows", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 9.0)), 0.1), obs=y)

    y, guide = torch.tensor([3.0, -5.0]), urcd.AutoMixture(model, 1)
    guide(y)
    with pytest.raises(ValueError, match="keep="):
        urcd.simulate(model, y, guide=reloaded(guide, tmp_path, model=model))
    twin = reloaded(guide, tmp_path, model=model, arguments={"y": y})
    assert_close(urcd.simulate(model, y, guide=twin)["z"].mean(0), y, rtol=0, atol=0.1)


def test_a_frame_passed_to_load_is_read_by_column_name(tmp_path):
    def model(x, y):
        pyro.sample(
            "y", dist.Normal(x[0, 0] * pyro.sample("z", dist.Normal(0.0, 1.0)), x[0, 1]), obs=y
        )

    frame, y = pd.DataFrame({"dose": [5.0], "noise": [1.0]}), torch.tensor(1.0)
    guide = urcd.amortize(model, frame, y, steps=1, num_simulations=200)
    twin = reloaded(guide, tmp_path, model=model, arguments={"x": frame[["noise", "dose"]]})
    draws = twin.posterior(data={"y": y}, num_samples=1000).samples["z"]
    assert draws.std().item() == pytest.approx(26**-0.5, rel=0.15)


def test_objects_among_the_arguments_are_passed_to_load(tmp_path):
    def model(options, y):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, options.scale)), 1.0), obs=y)

    options, y = argparse.Namespace(scale=2.0), torch.tensor(0.0)
    auto = urcd.AutoMixture(model, 1)
    auto(options, y)
    for guide in auto, urcd.amortize(model, options, y, steps=1, num_simulations=200):
        with pytest.raises(ValueError, match=r"arguments=\{'options'"):
            reloaded(guide, tmp_path, model=model)
        with pytest.raises(ValueError, match="another distribution"):
            reloaded(guide, tmp_path, model=model, arguments={"options": type(options)(scale=3.0)})
        twin = reloaded(guide, tmp_path, model=model, arguments={"options": options})
        assert twin(options, y).keys() == {"z"}


def test_an_ensemble_keeps_no_row(tmp_path):
    x, members = 10 + torch.rand(30, 2), [nn.Linear(2, 1), nn.Linear(2, 1)]
    reloaded(urcd.distill(members, x), tmp_path, model=members)
    assert not holds_any(tmp_path / "file", x[0])


def test_intervals_and_dates_as_categories(tmp_path):
    age = np.linspace(0, 90, 100)
    months = pd.Categorical(pd.to_datetime(["2020-01-01", "2020-02-01"] * 50))
    x = pd.DataFrame({"band": pd.cut(age, 4), "month": months})
    for y in age, pd.Series(pd.cut(age, 2)):
        law = urcd.fit(x, y, steps=20)
        assert law.signature.num_levels == [4, 2]
        assert_close(reloaded(law, tmp_path)(x).log_prob(y), law(x).log_prob(y))


def test_any_damaged_byte_is_noticed(tmp_path):
    law, path = urcd.fit([1, 2, 3], [1, 2, 4], steps=1), tmp_path / "file"
    urcd.save(law, path)
    whole = path.read_bytes()
    header = 8 + int.from_bytes(whole[:8], "little")
    for position in [*range(0, header - 8, 97), *range(header, len(whole), 49_999)]:
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        with pytest.raises(ValueError, match=r"damaged|upgrade"):
            urcd.load(path)


def test_a_guide_answers_under_another_default_dtype(tmp_path):
    x = torch.zeros(5)
    guide = urcd.amortize(line, x, x + 1, steps=2, num_simulations=200)
    torch.set_default_dtype(torch.float64)
    try:
        for own in guide, reloaded(guide, tmp_path, model=line):
            draws = own.posterior(x, torch.ones(5), seed=0).samples["w"]
            assert draws.std().item() == pytest.approx(1, abs=0.1)
    finally:
        torch.set_default_dtype(torch.float32)
