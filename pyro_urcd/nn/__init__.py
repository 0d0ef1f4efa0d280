"""From inputs to distributions: feature handling, networks and component families."""

from .chain import Chain
from .conditional import ConditionalMixture
from .families import Family, FixedAtoms, FixedComponents, Labels
from .generators import Generators
from .moving import MovingAtoms, MovingGaussians

__all__ = [
    "Chain",
    "ConditionalMixture",
    "Family",
    "FixedAtoms",
    "FixedComponents",
    "Generators",
    "Labels",
    "MovingAtoms",
    "MovingGaussians",
]
