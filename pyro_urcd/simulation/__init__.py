"""From a Pyro model to draws, and from draws to a law."""

from .distilling import distill
from .folder import read_folder
from .predictive import PredictiveLaw
from .simulating import Simulation, simulate

__all__ = ["PredictiveLaw", "Simulation", "distill", "read_folder", "simulate"]
