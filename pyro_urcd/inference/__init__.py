"""Mixtures as approximate posteriors."""

from .amortized import AmortizedGuide, amortize
from .auto_mixture import AutoMixture, sample_by_component
from .results import Posterior

__all__ = ["AmortizedGuide", "AutoMixture", "Posterior", "amortize", "sample_by_component"]
