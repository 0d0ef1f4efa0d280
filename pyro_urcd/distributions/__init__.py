"""Mixtures and their maths: tensors in, tensors out."""

from .empirical import EmpiricalMixture
from .gaussian import GaussianMixture
from .inflated import InflatedMixture
from .mixture import SoftmaxMixture
from .pushforward import Pushforward
from .transformed import RoundedNormal, TransformedMixture

__all__ = [
    "EmpiricalMixture",
    "GaussianMixture",
    "InflatedMixture",
    "Pushforward",
    "RoundedNormal",
    "SoftmaxMixture",
    "TransformedMixture",
]
