"""From a Pyro model to draws, and from draws to a law."""

from ..execution.folder import read_folder
from .distillation import PredictiveLaw, distill
from .simulating import Simulation, simulate

__all__ = ["PredictiveLaw", "Simulation", "distill", "read_folder", "simulate"]
