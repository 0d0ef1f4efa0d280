"""From inputs to distributions: feature handling, networks and component families."""

from .chain import Chain
from .conditional import ConditionalMixture
from .families import Family, FixedAtoms, FixedComponents, Labels
from .generators import Generators
from .mixed import Choices, Inflated, Joint
from .moving import MovingAtoms, MovingGaussians
from .nearby import NearbyAtoms

__all__ = [
    "Chain",
    "Choices",
    "ConditionalMixture",
    "Family",
    "FixedAtoms",
    "FixedComponents",
    "Generators",
    "Inflated",
    "Joint",
    "Labels",
    "MovingAtoms",
    "MovingGaussians",
    "NearbyAtoms",
]
