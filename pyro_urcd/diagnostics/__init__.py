"""Scores, calibration checks and plots."""

from .two_samples import c2st

__all__ = ["c2st"]
