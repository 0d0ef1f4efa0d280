"""What a Pyro model is: its structure, its latents as one vector, and its density."""

from .bound import BoundModel
from .describing import describe
from .joint import LogJoint
from .latents import LatentSpace
from .structure import ModelStructure

__all__ = ["BoundModel", "LatentSpace", "LogJoint", "ModelStructure", "describe"]
