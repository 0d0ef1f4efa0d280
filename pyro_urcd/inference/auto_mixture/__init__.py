"""Mixtures as variational families."""

from .by_component import sample_by_component
from .guide import AutoMixture

__all__ = ["AutoMixture", "sample_by_component"]
