"""Objectives: from a batch of laws and their outcomes `(S, *batch, *event)` to a loss each."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..distributions import EmpiricalMixture, GaussianMixture, InflatedMixture, scores
from ..transport.distance import between
from ..transport.line import sort
from ..transport.measures import from_atoms, from_samples, is_atomic

Objective = Callable[[Any, Tensor], Tensor]


def likelihood(law: Any, draws: Tensor) -> Tensor:
    """The mean negative log-likelihood."""
    return -law.log_prob(draws).mean(0)


def crps(law: Any, draws: Tensor) -> Tensor:
    """The mean continuous ranked probability score. For vectors it sees only the marginals."""
    if isinstance(law, InflatedMixture) and isinstance(law.base, GaussianMixture):
        law = law.as_gaussians()  # the closed form; clamping could only lower the score
    return scores.crps(law, draws).mean(0)


def transport(law: Any, draws: Tensor) -> Tensor:
    """W1 to the empirical measure of the draws; sliced W1 for vectors.

    It needs many draws for each input: against one draw, the nearest law is a point.
    """
    if len(draws) < 2:
        raise ValueError("the transport objective needs several draws for each input; pass draws=")
    if isinstance(law, EmpiricalMixture) and is_atomic(law):
        target = from_samples("draws", draws, None, law.event_dim)
        return between(from_atoms(law), target, num_projections=16)
    if law.event_shape.numel() != 1:
        raise ValueError("for vector outcomes, the transport objective needs bare atoms")
    # The law's quantile at the middle of each draw's share of the mass.
    levels = (torch.arange(len(draws), device=draws.device) + 0.5) / len(draws)
    quantiles = law.icdf(levels.reshape(-1, *(1 for _ in law.batch_shape)))
    gaps = (quantiles - sort(draws.movedim(0, -1)).movedim(-1, 0)).abs().mean(0)
    return gaps.reshape(law.batch_shape)


def energy(law: Any, draws: Tensor) -> Tensor:
    """The energy score `E‖Y - y‖ - ½ E‖Y - Y'‖`, which needs only draws from the components.

    It is summed over them, so the weights get exact gradients. For scalars it is the CRPS.
    """
    size = law.event_shape.numel()
    if isinstance(law, InflatedMixture):
        return crps(law, draws)
    if is_atomic(law):
        (first, weights), second = from_atoms(law), None
    else:
        count, components = max(128 // law.num_components, 4), law.components
        first, second = (
            components.rsample((2, count))
            .reshape(2, count, *components.batch_shape, size)
            .movedim(1, -2)
            .flatten(-3, -2)
        )
        weights = law.probs.repeat_interleave(count, -1) / count
    if size == 1 and second is None:
        return crps(law, draws)
    assert weights is not None

    def distances(a: Tensor, b: Tensor) -> Tensor:
        return (a.unsqueeze(-2) - b.unsqueeze(-3)).norm(dim=-1)

    outcomes = draws.reshape(len(draws), *law.batch_shape, size).movedim(0, -2)
    spread = torch.einsum(
        "...i,...ij->...j", weights, distances(first, first if second is None else second)
    )
    return (weights * (distances(first, outcomes).mean(-1) - spread / 2)).sum(-1)


def blended(law: Any, draws: Tensor) -> Tensor:
    """The likelihood plus ten times the log of the batch's mean CRPS. Both are proper scores.

    The likelihood alone excuses a poor fit by widening the law; the CRPS alone neglects tails.
    """
    errors = crps(law, draws)
    usual = errors.detach().mean()
    return likelihood(law, draws) + 10 * (errors / usual - 1 + usual.log())
