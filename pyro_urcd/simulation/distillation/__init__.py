"""`distill`: a model's predictive distribution as a fast conditional law."""

from .distilling import distill
from .predictive import PredictiveLaw

__all__ = ["PredictiveLaw", "distill"]
