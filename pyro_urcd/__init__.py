"""Whole conditional distributions for Pyro, as softmax-weighted mixtures."""

from .distributions import EmpiricalMixture, GaussianMixture, SoftmaxMixture
from .inference import AutoMixture, sample_by_component
from .nn import ConditionalMixture, FixedAtoms, FixedComponents, MovingAtoms, MovingGaussians
from .simulation import distill, simulate
from .training import fit, objectives
from .transport import wasserstein

__all__ = [
    "AutoMixture",
    "ConditionalMixture",
    "EmpiricalMixture",
    "FixedAtoms",
    "FixedComponents",
    "GaussianMixture",
    "MovingAtoms",
    "MovingGaussians",
    "SoftmaxMixture",
    "distill",
    "fit",
    "objectives",
    "sample_by_component",
    "simulate",
    "wasserstein",
]
