import subprocess
import sys

CODE = """
import logging, sys, warnings, pyro, torch

def state():
    return (torch.get_num_threads(), torch.get_default_dtype(), torch.get_rng_state().tolist(),
            torch.distributions.Distribution._validate_args,
            logging.root.handlers[:], warnings.filters[:])

before = state()
import pyro_urcd
assert state() == before
assert not {"arviz", "ot", "matplotlib", "pandas", "sklearn", "scipy.stats"} & sys.modules.keys()
"""


def test_importing_changes_no_state_and_loads_nothing_slow():
    assert subprocess.run([sys.executable, "-c", CODE], check=False).returncode == 0
