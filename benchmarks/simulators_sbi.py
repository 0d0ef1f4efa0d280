"""sbi's sequential methods on the black boxes. `simulators.py` scores the draws that this saves."""

import argparse
import contextlib
import io
import tempfile
import time
import warnings
from pathlib import Path

import black_boxes
import pyro
import torch
from sbi.inference import NLE, NPE

ROUNDS, BUDGET = 10, 1000  # as in sbibm


def sequential(method, task, x):
    trainer = {"NPE": NPE, "NLE": NLE}[method](task.prior, "nsf", show_progress_bars=False)
    theta = task.prior.sample((BUDGET // ROUNDS,))
    options = {"mcmc_method": "slice_np_vectorized", "mcmc_parameters": {"num_chains": 100}}
    proposal = task.prior
    for left in reversed(range(ROUNDS)):
        data = torch.stack([task.simulate(row).flatten() for row in theta])
        trainer.append_simulations(theta, data, **{"proposal": proposal} if method == "NPE" else {})
        trainer.train()
        proposal = trainer.build_posterior(**options if method == "NLE" else {})
        count = BUDGET // ROUNDS if left else 10_000
        theta = proposal.set_default_x(x.flatten()).sample((count,), show_progress_bars=False)
    return theta


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds sbibm/")
    parser.add_argument("out", type=Path, help="the folder for the draws")
    parser.add_argument("--method", default="NPE", choices=["NPE", "NLE"])
    parser.add_argument("--tasks", nargs="+", default=[n for n in black_boxes.NAMES if n != "slcp"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.tasks:
        pyro.set_rng_seed(0)
        task, observations, _ = black_boxes.load(options.data, name)
        start = time.monotonic()
        # sbi writes logs to the working directory, and prints each epoch.
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.chdir(folder),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            draws = sequential(options.method, task, observations[0])
        result = {"draws": draws, "seconds": time.monotonic() - start}
        torch.save(result, options.out / f"{options.method}_{name}.pt")
        print(name, result["seconds"], flush=True)
