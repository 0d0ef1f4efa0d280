"""Scores, calibration checks and plots."""

from ..distributions.scores import crps
from .laws import check_law
from .plots import (
    plot_bands,
    plot_calibration,
    plot_density,
    plot_history,
    plot_pairs,
    plot_recovery,
    plot_weights,
)
from .posteriors import check_guide, check_posteriors
from .report import Report
from .two_samples import c2st

__all__ = [
    "Report",
    "c2st",
    "check_guide",
    "check_law",
    "check_posteriors",
    "crps",
    "plot_bands",
    "plot_calibration",
    "plot_density",
    "plot_history",
    "plot_pairs",
    "plot_recovery",
    "plot_weights",
]
