"""The training loop, its objectives, and `fit`."""

from . import objectives
from .adversarial import fit_generator
from .fitting import fit
from .medoids import fit_medoids

__all__ = ["fit", "fit_generator", "fit_medoids", "objectives"]
