"""ArviZ, scikit-learn and saved files."""

from .arviz import to_arviz
from .files import load, save

__all__ = ["load", "save", "to_arviz"]
