"""Whole conditional distributions for Pyro, as softmax-weighted mixtures."""

from . import diagnostics
from .distributions import EmpiricalMixture, GaussianMixture, SoftmaxMixture
from .inference import AutoMixture, amortize, sample_by_component
from .nn import Chain, ConditionalMixture, FixedAtoms, FixedComponents, MovingAtoms, MovingGaussians
from .simulation import distill, simulate
from .training import fit, objectives
from .transport import wasserstein

__all__ = [
    "AutoMixture",
    "Chain",
    "ConditionalMixture",
    "EmpiricalMixture",
    "FixedAtoms",
    "FixedComponents",
    "GaussianMixture",
    "MovingAtoms",
    "MovingGaussians",
    "SoftmaxMixture",
    "amortize",
    "diagnostics",
    "distill",
    "fit",
    "objectives",
    "sample_by_component",
    "simulate",
    "wasserstein",
]
