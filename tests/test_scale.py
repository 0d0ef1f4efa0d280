"""Workers, folders that a run resumes from, and training without waiting for a device."""

import signal
import subprocess
import sys

import joblib
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import pyro_urcd as urcd
from pyro_urcd.training import pieces


def costly():
    """A model that workers get by value, with a generator of its own and a parameter."""
    generator = np.random.default_rng(0)

    def model(x, y=None):
        theta = pyro.sample("theta", dist.Normal(pyro.param("centre", torch.tensor(0.0)), 1.0))
        pyro.sample("y", dist.Normal(float(theta) + generator.normal() + x, 0.1).to_event(1), obs=y)

    return model


X = torch.linspace(0, 1, 3)


def test_draws_do_not_depend_on_the_workers():
    model = costly()
    pyro.param("centre", torch.tensor(5.0))
    guide = AutoNormal(model)
    guide(X, X)
    for options in ({}, {"guide": guide}):
        one, two = (
            urcd.simulate(model, X, num_samples=100, n_jobs=n, seed=0, **options) for n in (1, 2)
        )
        assert_close(dict(one), dict(two), rtol=0, atol=0)
        assert len((one["y"][:, 0] - one["theta"]).round(decimals=4).unique()) > 95
        assert options or one["theta"].mean() > 4
    assert guide.model is not None
    laws = [
        urcd.distill(model, X, site="y", num_simulations=9000, steps=5, n_jobs=n, seed=0)
        for n in (1, 2)
    ]
    assert torch.equal(laws[0](X).mean, laws[1](X).mean)
    guides = [
        urcd.amortize(model, X, X + 5, num_simulations=200, steps=5, n_jobs=n, seed=0)
        for n in (1, 2)
    ]
    assert guides[0].history.validation == guides[1].history.validation


def test_a_dask_cluster():
    from distributed import Client

    model = costly()
    with (
        Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None),
        joblib.parallel_config("dask"),
    ):
        spread = urcd.simulate(model, X, num_samples=100, n_jobs=-1, seed=0)
    assert_close(
        dict(spread), dict(urcd.simulate(model, X, num_samples=100, seed=0)), rtol=0, atol=0
    )


SCRIPT = """
import os, signal, sys, numpy as np, torch, pyro_urcd as urcd
log, folder, victim = sys.argv[1:]

def model():
    value = np.random.rand()
    with open(log, "a") as file:
        file.write(f"{value}\\n")
    if victim != "none" and os.path.getsize(log) > 2500 and not os.path.exists(log + ".killed"):
        open(log + ".killed", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return value

print(urcd.simulate(model, num_samples=320, folder=folder, n_jobs=2 if victim == "worker" else 1,
seed=0)["_RETURN"].tolist())
"""


@pytest.mark.parametrize("victim", ["main", "worker"])
def test_a_killed_run_ends_with_the_same_draws(tmp_path, victim):
    log, command = (
        tmp_path / "log",
        [sys.executable, "-c", SCRIPT, tmp_path / "log", tmp_path / "kept", victim],
    )
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if victim == "main":
        assert result.returncode == -signal.SIGKILL
        result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (tmp_path / "log.killed").exists()
    assert result.stdout.strip() == str(
        urcd.simulate(lambda: np.random.rand(), num_samples=320, seed=0)["_RETURN"].tolist()
    )
    assert (
        len(log.read_text().splitlines()) < 320 + 16 * (4 if victim == "worker" else 1) + 12
    )  # only unfinished chunks, and trials


def test_a_folder_serves_only_its_own_run(tmp_path):
    def make(scale):
        return lambda x: x + scale * np.random.randn()

    first = urcd.simulate(make(1), X, num_samples=40, folder=tmp_path)
    written = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    assert torch.equal(
        urcd.simulate(make(1), X, num_samples=40, folder=tmp_path)["_RETURN"], first["_RETURN"]
    )
    for model, x, options, what in [
        (make(2), X, {}, "model"),
        (make(1), X + 1, {}, "set of arguments"),
        (make(1), X, {"seed": 1}, "seed"),
    ]:
        with pytest.raises(ValueError, match=f"another {what}"):
            urcd.simulate(model, x, num_samples=40, folder=tmp_path, **options)
    assert written == {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}


@pytest.mark.parametrize(
    "learn",
    [
        lambda **options: urcd.distill(
            costly(), X, site="y", num_simulations=9000, steps=5, **options
        ),
        lambda **options: urcd.amortize(
            costly(), X, X + 1, num_simulations=200, steps=5, **options
        ),
    ],
)
def test_distill_and_amortize_resume(tmp_path, learn):
    first = learn(folder=tmp_path)
    next(tmp_path.glob("chunk_*")).unlink()
    assert learn(folder=tmp_path).history.validation == first.history.validation


def test_fit_reads_a_folder_a_little_at_a_time(tmp_path, monkeypatch):
    def model():
        pyro.sample("y", dist.Normal(pyro.sample("theta", dist.Uniform(-2.0, 2.0)).abs(), 0.2))

    urcd.simulate(model, num_samples=4000, folder=tmp_path, vectorize=False)
    monkeypatch.setattr(pieces, "_BUFFER", 1000)
    source, read = urcd.read_folder(tmp_path, "theta", "y"), set()
    law = urcd.fit(source._replace(read=lambda k: read.add(k) or source.read(k)), steps=150, seed=0)
    assert len(read) == source.num_pieces
    assert len(law.training_inputs.rows) < 600
    assert (
        urcd.wasserstein(law([-1.0, 1.5]), dist.Normal(torch.tensor([1.0, 1.5]), 0.2)).max() < 0.04
    )


class Waits(TorchDispatchMode):
    """Counts the operations at which the host would wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += any(
            name in str(func)
            for name in ("_local_scalar_dense", "nonzero", "unique", "aten.equal", "check_errors")
        )
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("y", "support"),
    [
        (torch.rand(800), None),
        (torch.rand(800, 3), None),
        (torch.rand(800), dist.constraints.positive),
        (torch.arange(800) % 3, dist.constraints.integer_interval(0, 2)),
        (torch.arange(800), dist.constraints.nonnegative_integer),
    ],
)
def test_training_steps_do_not_wait_for_the_device(y, support, device):
    counts = []
    for steps in (3, 9):
        with Waits() as waits:
            urcd.fit(
                torch.linspace(0, 1, 800), y, support=support, steps=steps, device=device, seed=0
            )
        counts.append(waits.count)
    assert counts[0] == counts[1]
