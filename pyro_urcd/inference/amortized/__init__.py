"""`amortize`: a network from data sets to posteriors."""

from .amortizing import amortize
from .guide import AmortizedGuide

__all__ = ["AmortizedGuide", "amortize"]
