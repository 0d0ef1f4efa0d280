"""Reading what is wrong with a law from the probabilities that it gave to the truth."""

import math

import torch
from torch import Tensor

LEVELS = torch.linspace(0, 1, 21, dtype=torch.float64)
_FALSE_ALARMS = 0.002  # for each kind of finding, over all coordinates


def exceeds_chance(effects: Tensor, least: float, num_tests: int) -> int:
    """The sign of the rows' mean effect, if it is at least `least` and beyond chance; else 0."""
    bound = -float(torch.special.ndtri(torch.tensor(_FALSE_ALARMS / 2 / num_tests)))
    size, mean = len(effects), float(effects.mean())
    bound *= 1 + (bound**2 + 1) / (4 * max(size - 1, 1))  # the deviation is estimated too
    if size < 2 or abs(mean) < max(least, bound * float(effects.std()) / size**0.5):
        return 0
    return 1 if mean > 0 else -1


def frequencies(uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """How often values that should be uniform fall below each level."""
    ordered = uniforms.double().flatten().cpu().sort().values
    return LEVELS, torch.searchsorted(ordered, LEVELS, right=True) / len(ordered)


def is_uneven(uniforms: Tensor, num_tests: int) -> bool:
    """A Kolmogorov test on values `(rows, ...)`, of which only the rows need be independent."""
    nominal, observed = frequencies(uniforms)
    bound = math.sqrt(math.log(2 * num_tests / _FALSE_ALARMS) / (2 * len(uniforms)))
    return float((observed - nominal).abs().max()) > max(bound, 0.02)


def findings(pit: Tensor, names: list[str]) -> list[str]:
    """Faults in probability integral transforms `(rows, draws, coordinates)`."""
    found = []
    for name, own in zip(names, pit.double().unbind(-1), strict=True):
        shift = exceeds_chance((own - 0.5).mean(1), 0.015, len(names))
        # Spread is judged about the usual error, so that a shift is not reported twice.
        z = torch.special.ndtri(own.clamp(1e-6, 1 - 1e-6))
        centred = torch.special.ndtr(z - z.mean() * abs(shift))
        spread = exceeds_chance(((centred - 0.5).abs() - 0.25).mean(1), 0.008, len(names))
        if shift:
            found.append(
                f"{name} is shifted: the truth tends to lie {'above' if shift > 0 else 'below'} it"
            )
        if spread:
            found.append(f"{name} is too {'narrow' if spread > 0 else 'wide'}")
        if not shift and not spread and is_uneven(own, len(names)):
            found.append(f"{name} has the wrong shape")
    return found


def rank(truth: Tensor, draws: Tensor) -> Tensor:
    """The truth's place among the draws, with ties broken at random, between 0 and 1."""
    return ((draws < truth).sum(0) + torch.rand_like(truth) * ((draws == truth).sum(0) + 1)) / (
        len(draws) + 1
    )
