"""Mixtures as approximate posteriors."""

from .auto_mixture import AutoMixture
from .by_component import sample_by_component

__all__ = ["AutoMixture", "sample_by_component"]
