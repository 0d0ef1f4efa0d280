"""How far a fitted guide is from the posterior."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from ..execution.runner import Runner
from ..execution.vmap import Values
from ..model import BoundModel
from ..model.handler import fitted_to
from ..simulation.sources import GuideDraws

_NUM_DRAWS = 4000
_MAX_SHIFT, _MAX_RATIO = 0.25, 1.25  # several times what the draws' own noise gives


class GuideError(NamedTuple):
    """A site's worst coordinates, by measures that exist for any tails.

    Attributes:
        shift: The guide's median minus the posterior's, in posterior deviations. A deviation is
            the central 90% interval's width over 3.29, as for a Gaussian.
        width: The guide's 90% interval as a multiple of the posterior's.
    """

    shift: float
    width: float

    @property
    def is_large(self) -> bool:
        return abs(self.shift) > _MAX_SHIFT or not 1 / _MAX_RATIO <= self.width <= _MAX_RATIO


def guide_draws(guide: object, model: BoundModel) -> Values:
    """The guide's draws of the model's latents, on all the data."""
    if not callable(guide):
        raise TypeError(f"guide must be a Pyro guide, got {type(guide).__name__}")
    source, sites = GuideDraws(guide, model.call), model.structure.sites
    names = [name for name in model.structure.names("latent") if name in source.example]
    if not names:
        raise ValueError(f"guide draws none of the latents {model.structure.names('latent')}")
    runner = Runner(source.draw, {}, source.code, "nan", model.vectorize)
    draws = runner(source.draw, {}, _NUM_DRAWS if runner.vectorized else _NUM_DRAWS // 4)
    found = {name: fitted_to(draws[name], (len(draws[name]), *sites[name].shape)) for name in names}
    if wrong := [name for name, value in found.items() if value is None]:
        raise ValueError(f"guide draws {wrong} in other shapes than the model has at these data")
    return {name: value for name, value in found.items() if value is not None}


def compare(guessed: Values, exact: Values, unused: Values) -> dict[str, GuideError]:
    errors = {}
    for name, draws in guessed.items():
        own, true = (_quantiles(values) for values in (draws, exact[name]))
        widths = true[2] - true[0]
        counts = widths > 0
        if name in unused:
            counts &= ~unused[name]
        if counts.any():
            shifts = (3.29 * (own[1] - true[1]) / widths)[counts]
            ratios = ((own[2] - own[0]) / widths)[counts]
            worst = shifts[shifts.abs().argmax()], ratios[ratios.log().abs().argmax()]
            errors[name] = GuideError(*map(float, worst))
    return errors


def _quantiles(draws: torch.Tensor) -> list[torch.Tensor]:
    return [draws.double().kthvalue(int(q * len(draws)) + 1, 0).values for q in (0.05, 0.5, 0.95)]


def verdict(errors: Mapping[str, GuideError]) -> str:
    """One sentence on the sites that are furthest off."""
    large = [(name, error) for name, error in errors.items() if error.is_large]
    large.sort(key=lambda item: -abs(item[1].shift) - abs(item[1].width - 1))
    parts = [
        f"{name} is {error.width:.2f} times as wide and {abs(error.shift):.2f} deviations away"
        for name, error in large[:3]
    ]
    if not parts:
        return "The guide matches each coordinate's median and width"
    return f"The guide is off: {'; '.join(parts)}{'; …' * (len(large) > 3)}"
