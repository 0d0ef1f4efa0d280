"""Wasserstein distances."""

from .distance import wasserstein

__all__ = ["wasserstein"]
