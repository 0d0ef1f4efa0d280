"""The posterior of one data set from a simulator, in rounds of runs that close in on it."""

from .loop import Rounds
from .study import Study

__all__ = ["Rounds", "Study"]
