"""Rescaling a law's widths on held-out rows, which it predicts worse than its training rows."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..distributions import GaussianMixture
from ..nn import ConditionalMixture, MovingGaussians
from .rows import Batch


def _gaussians(law: ConditionalMixture) -> list[MovingGaussians]:
    return [own for own in law.components.modules() if isinstance(own, MovingGaussians)]


def widen(law: ConditionalMixture, factor: float) -> None:
    for family in _gaussians(law):
        family.widening.fill_(factor)


@torch.no_grad()
def calibrate_widths(
    law: ConditionalMixture, loss: Callable[[], Tensor], batch: Batch, fold_size: int
) -> None:
    """Set the factor with the least held-out loss, by a search in ever finer steps."""

    @functools.cache
    def loss_at(exponent: float) -> float:
        widen(law, 2**exponent)
        return float(loss().nan_to_num(torch.inf))

    if not _gaussians(law):
        return
    best = 0.0
    for step in (1, 1 / 2, 1 / 4, 1 / 8):
        best = min(best, best - step, best + step, key=loss_at)
    widen(law, 2**best)
    widen(law, 2**best * _pooling_gain(law, batch, fold_size))


def _pooling_gain(law: ConditionalMixture, batch: Batch, fold_size: int) -> float:
    """The factor on a fold's widths that suits all members pooled, which err less, spread more."""
    if fold_size == 1:
        return 1.0
    members = law.member_laws(batch.inputs, batch.shift)
    members = getattr(members, "base", members)
    members = getattr(members, "base_dist", members)
    if not isinstance(members, GaussianMixture):
        return 1.0
    between = members.mean.unflatten(0, (-1, fold_size)).var(1)
    within = members.variance.unflatten(0, (-1, fold_size)).mean(1)
    share = (between / within).clamp(max=2).mean()
    return float((1 - 2 * (1 / fold_size - 1 / law.members) * share).clamp(min=0.5).sqrt())
