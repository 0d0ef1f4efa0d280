"""Running users' code without a mark on the process, and telling its failures from its bugs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyro
import torch
from torch import nn

from ..internals import no_handlers, validation
from ..seeding import TURN

# How torch, NumPy, SciPy and `math` word a value that is out of range.
_OUT_OF_RANGE = re.compile(
    r"to satisfy the constraint|to be within the support|has invalid values|domain error"
    r"|(?<!['\"])\b(nans?|infs?|infinity|overflow|converge\w*|diverge\w*|singular)\b"
    r"|invalid (poisson rate|multinomial distribution)"
    r"|expects .* >= 0|p_in >= 0|^\w+ <=? 0|value too large|expected a (positive|nonnegative) inp",
    re.IGNORECASE,
)


def is_numerical(error: BaseException) -> bool:
    """Whether an error says that some value was impossible, rather than that the code is wrong."""
    if isinstance(error, ArithmeticError | torch.linalg.LinAlgError | np.linalg.LinAlgError):
        return True
    first_line = str(error).partition("\n")[0]
    return isinstance(error, ValueError | RuntimeError) and bool(_OUT_OF_RANGE.search(first_line))


@contextmanager
def isolated(*code: object) -> Iterator[None]:
    """Run in this thread's turn, without gradients or outer handlers.

    New entries of the parameter store are then removed, and batch-norm statistics restored.
    """
    with TURN.lock, no_handlers(), torch.no_grad():
        modules = [part for item in code if isinstance(item, nn.Module) for part in item.modules()]
        tracking = [module for module in modules if getattr(module, "track_running_stats", False)]
        saved = [(buffer, buffer.clone()) for m in tracking for buffer in m.buffers(False)]
        store = pyro.get_param_store()
        known = set(store.keys())
        try:
            yield
        finally:
            for name in store.keys() - known:
                del store[name]
            for buffer, value in saved:
                buffer.copy_(value)


@contextmanager
def unchecked(*code: object) -> Iterator[None]:
    """`isolated`, and without validation: an invalid point gives NaN, and spoils no others."""
    with isolated(*code), validation(False):
        yield
