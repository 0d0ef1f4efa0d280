"""The training loop, its objectives, and `fit`."""

from . import objectives
from .fitting import fit

__all__ = ["fit", "objectives"]
