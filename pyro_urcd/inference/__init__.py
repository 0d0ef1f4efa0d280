"""Mixtures as approximate posteriors."""

from .amortized import AmortizedGuide
from .amortizing import amortize
from .auto_mixture import AutoMixture
from .by_component import sample_by_component
from .results import Posterior

__all__ = ["AmortizedGuide", "AutoMixture", "Posterior", "amortize", "sample_by_component"]
