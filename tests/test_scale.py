"""Workers, folders that a run resumes from, and training without waiting for a device."""

import importlib
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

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
from pyro_urcd.training import chunks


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
    monkeypatch.setattr(chunks, "_BUFFER", 1000)
    source, read = urcd.read_folder(tmp_path, "theta", "y"), set()
    law = urcd.fit(source._replace(read=lambda k: read.add(k) or source.read(k)), steps=150, seed=0)
    assert len(read) == source.num_chunks
    assert len(law.input_summary.centres) < 60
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


CAP = 5.0


def test_a_folder_notices_what_one_trial_would_not(tmp_path, monkeypatch):
    settings, calls = {"floor": torch.tensor([1e-3])}, []

    def payout():
        calls.append(None)
        return (
            pyro.sample("claim", dist.LogNormal(0.0, 1.0))
            .clamp(min=settings["floor"])
            .clamp(max=CAP)
        )

    first = urcd.simulate(payout, num_samples=50, folder=tmp_path)
    assert_close(dict(urcd.simulate(payout, num_samples=50, folder=tmp_path)), dict(first))
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "CAP", 50.0)
        with pytest.raises(ValueError, match="CAP differs"):
            urcd.simulate(payout, num_samples=50, folder=tmp_path)
    settings["floor"] /= 2
    with pytest.raises(ValueError, match=r"settings\.floor differs"):
        urcd.simulate(payout, num_samples=50, folder=tmp_path)


LIBRARY = """
import numpy as np, pyro
rng, SHIFT = np.random.default_rng(0), 0.0
def draw():
    return SHIFT + pyro.settings.get("cholesky_relative_jitter") + rng.random()
def hidden(name="".join(["sec", "ret"])):
    return globals()[name].random()
secret = np.random.default_rng(0)
"""


@pytest.mark.parametrize("backend", ["multiprocessing", "threading"])
def test_workers_see_this_process_and_never_repeat_one_another(backend, tmp_path, monkeypatch):
    (tmp_path / f"on_{backend}.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    library = importlib.import_module(f"on_{backend}")
    library.SHIFT = 100.0
    with joblib.parallel_config(backend), pyro.settings.context(cholesky_relative_jitter=20.0):
        draws = urcd.simulate(lambda: library.draw(), num_samples=400, n_jobs=2)["_RETURN"]
        assert len(draws.unique()) == 400
        assert draws.floor().eq(120).all()
        if backend == "multiprocessing":
            with pytest.raises(ValueError, match="repeated one another"):
                urcd.simulate(library.hidden, num_samples=400, n_jobs=2)


def test_fresh_workers_get_edited_globals_and_settings(tmp_path, monkeypatch):
    urcd.simulate(lambda: np.random.rand(), num_samples=100, n_jobs=2)  # starts the workers
    (tmp_path / "imported_afresh.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    library = importlib.import_module("imported_afresh")
    library.SHIFT = 100.0
    with pyro.settings.context(cholesky_relative_jitter=20.0):
        draws = urcd.simulate(library.draw, num_samples=100, n_jobs=2)["_RETURN"]
    assert len(draws.unique()) == 100
    assert draws.floor().eq(120).all()


def test_threads_get_their_own_answers_and_leave_no_mark():
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 5.0)), 1.0), obs=y)

    def ask(seed):
        y = torch.tensor(seed / 2)
        draws = urcd.simulate(model, y, seed=seed)["y"]
        return draws, guide.posterior(y, num_samples=1000, seed=seed).samples["z"]

    def state():
        return (
            pyro.settings.get(),
            torch.get_rng_state().tolist(),
            pyro.poutine.runtime.am_i_wrapped(),
        )

    guide = urcd.amortize(model, torch.tensor(0.0), steps=30, seed=0)
    before = state()
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(ask, range(8)))
    assert state() == before
    assert_close(together, [ask(seed) for seed in range(8)])
