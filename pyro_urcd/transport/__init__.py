"""Wasserstein distances, quantization, and projection onto a hull."""

from .distance import wasserstein
from .projection import project
from .quantization import quantize

__all__ = ["project", "quantize", "wasserstein"]
