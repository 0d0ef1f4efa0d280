"""Whole conditional distributions for Pyro, as softmax-weighted mixtures."""

from .distributions import EmpiricalMixture, GaussianMixture, SoftmaxMixture
from .nn import ConditionalMixture, FixedAtoms, FixedComponents, MovingAtoms, MovingGaussians
from .simulation import distill, simulate
from .training import fit, objectives
from .transport import wasserstein

__all__ = [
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
    "simulate",
    "wasserstein",
]
