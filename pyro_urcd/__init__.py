"""Whole conditional distributions for Pyro, as softmax-weighted mixtures."""

from . import diagnostics
from .distributions import EmpiricalMixture, GaussianMixture, Pushforward, SoftmaxMixture
from .execution.batching import batched
from .inference import AutoMixture, amortize, posterior, sample_by_component
from .interop import load, save, to_arviz
from .model import describe
from .nn import (
    Chain,
    ConditionalMixture,
    FixedAtoms,
    FixedComponents,
    Generators,
    MovingAtoms,
    MovingGaussians,
    NearbyAtoms,
)
from .simulation import distill, read_folder, simulate
from .training import fit, fit_generator, fit_medoids, objectives
from .transport import project, quantize, wasserstein

__all__ = [
    "AutoMixture",
    "Chain",
    "ConditionalMixture",
    "EmpiricalMixture",
    "FixedAtoms",
    "FixedComponents",
    "GaussianMixture",
    "Generators",
    "MovingAtoms",
    "MovingGaussians",
    "NearbyAtoms",
    "Pushforward",
    "SoftmaxMixture",
    "amortize",
    "batched",
    "describe",
    "diagnostics",
    "distill",
    "fit",
    "fit_generator",
    "fit_medoids",
    "load",
    "objectives",
    "posterior",
    "project",
    "quantize",
    "read_folder",
    "sample_by_component",
    "save",
    "simulate",
    "to_arviz",
    "wasserstein",
]
