"""The continuous ranked probability score, `E|Y - y| - ½ E|Y - Y'|`."""

import math
from typing import Any

import torch
from torch import Tensor

from .empirical import EmpiricalMixture
from .gaussian import GaussianMixture
from .mixture import ReadsValues
from .tensors import PIECE, as_floats

_LEVELS = 256


def _mean_distance(loc: Tensor, scale: Tensor) -> Tensor:
    """`E|Z|` for a normal Z."""
    z = loc / (scale * math.sqrt(2))
    return loc * z.erf() + scale * math.sqrt(2 / math.pi) * (-z.square().clamp(max=60)).exp()


def _gaussians(law: GaussianMixture, value: Tensor) -> Tensor:
    weights, loc, scale = law.logits.softmax(-1), law.loc, law.scale
    step, spread = max(PIECE // max(law.batch_shape.numel() * law.num_components, 1), 1), 0
    for own in zip(*(t.split(step, -1) for t in (weights, loc, scale)), strict=True):
        share, centre, width = (t.unsqueeze(-1) for t in own)
        pairs = _mean_distance(
            centre - loc.unsqueeze(-2), (width.square() + scale.square().unsqueeze(-2)).sqrt()
        )
        spread = spread + (share * weights.unsqueeze(-2) * pairs).sum((-2, -1))
    return (weights * _mean_distance(value.unsqueeze(-1) - loc, scale)).sum(-1) - spread / 2


def _atoms(law: EmpiricalMixture, value: Tensor) -> Tensor:
    masses = (law.probs.unsqueeze(-1) * law.weights).flatten(-2)
    atoms, order = law.atoms.to(masses.dtype).flatten(-2).sort(-1)
    masses = masses.gather(-1, order.expand(masses.shape))
    below = masses.cumsum(-1)[..., :-1]
    spread = (below * (1 - below) * atoms.diff()).sum(-1)
    return (masses * (atoms - value.unsqueeze(-1)).abs()).sum(-1) - spread


def _from_quantiles(law: Any, value: Tensor) -> Tensor:
    """Twice the mean pinball loss, on levels that crowd towards the tails."""
    angles = (torch.arange(_LEVELS).to(value) + 0.5) * math.pi / _LEVELS
    levels = ((1 - angles.cos()) / 2).reshape(-1, *(1 for _ in law.batch_shape))
    gaps = value.unsqueeze(-1) - law.icdf(levels).movedim(0, -1)
    return (
        2
        * (gaps * (levels.flatten() - (gaps < 0).to(gaps)))
        @ (angles.sin() / angles.sin().sum()).to(gaps)
    )


def crps(law: Any, value: Any) -> Tensor:
    """The CRPS of each law at `value`, in the outcome's units; for vectors, the coordinates' mean.

    It is in closed form for Gaussian and empirical mixtures, and from quantiles for other laws.
    """
    (value,) = as_floats(law._read(value) if isinstance(law, ReadsValues) else value)
    if law.event_shape:
        if value.shape[-1:] != law.event_shape:
            raise ValueError(
                f"value has shape {tuple(value.shape)}, but events have shape "
                f"{tuple(law.event_shape)}"
            )
        return torch.stack(
            [crps(law.marginal(i), part) for i, part in enumerate(value.unbind(-1))]
        ).mean(0)
    if isinstance(law, EmpiricalMixture) and law.bandwidth is None:
        return _atoms(law, value)
    law = law.as_gaussians() if isinstance(law, EmpiricalMixture) else law
    if isinstance(law, GaussianMixture):
        return law._over_batch(_gaussians(law, value))
    return _from_quantiles(law, value)
