import os

import matplotlib
import pyro
import pytest
import torch
from hypothesis import settings

from pyro_urcd import seeding

matplotlib.use("Agg")
settings.register_profile("quick", max_examples=30, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

# Another value moves the seeds, which shows whether a statistical test has a margin.
if SHIFT := int(os.environ.get("URCD_SEED", 0)):
    unshifted = seeding.reseed
    seeding.reseed = lambda *key: unshifted(SHIFT, *key)


@pytest.fixture(autouse=True)
def fresh_state():
    pyro.set_rng_seed(SHIFT)
    pyro.clear_param_store()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return torch.device(request.param)
