"""Posteriors: of one data set, by a variational guide, and amortized."""

from .amortized import AmortizedGuide, amortize
from .auto_mixture import AutoMixture, sample_by_component
from .one_data_set import posterior
from .results import Posterior

__all__ = [
    "AmortizedGuide",
    "AutoMixture",
    "Posterior",
    "amortize",
    "posterior",
    "sample_by_component",
]
