"""`amortize`: a network from data sets to posteriors."""

from .guide import AmortizedGuide
from .training import amortize

__all__ = ["AmortizedGuide", "amortize"]
