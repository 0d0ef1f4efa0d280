"""Tempered sequential Monte Carlo (Del Moral et al., 2006). It needs no gradients."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .em import fit_mixture
from .gaussians import Mixture, standard_normal
from .importance import Proposal
from .particles import resample, tempering_power
from .target import Budget

LogDensity = Callable[[Tensor], Tensor]

_MAX_STAGES, _MAX_SWEEPS = 60, 60
_BRIEF, _THOROUGH = 0.7, 3  # how often particles are renewed: on the way, and at the end
_ROUNDNESS = 1e-3
_KEPT_SHARE = 0.3  # of the effective size, at each rise of the power


class Population(NamedTuple):
    """Equally weighted points, with their log-densities under the start and under the target."""

    points: Tensor
    start: Tensor
    target: Tensor

    def take(self, index: Tensor) -> "Population":
        return Population(*(part[index] for part in self))

    def tempered(self, power: float) -> Tensor:
        return self.target if power == 1 else torch.lerp(self.start, self.target, power)


def anneal(
    target: LogDensity, start: Proposal, count: int, size: int | None, budget: Budget
) -> tuple[Tensor, bool]:
    """Draws of the target, to which `count` particles are carried from `start`.

    Also returns whether they got there and mixed, which few repeats among them show.

    Args:
        size: How many draws are wanted, which are then mixed well. None gives the particles.
    """

    def evaluate(points: Tensor) -> Population:
        values = (own(points).double() for own in (start.log_prob, target))
        return Population(points, *(v.nan_to_num(-math.inf, -math.inf, -math.inf) for v in values))

    population, power = evaluate(start.sample(2 * count)), 0.0
    for left in reversed(range(_MAX_STAGES)):
        ratios = (population.target - population.start).nan_to_num(-math.inf, -math.inf, -math.inf)
        if not ratios.max() > -math.inf:
            return population.points[resample(torch.ones_like(ratios), size or count)], False
        rise = _rise(ratios, 1 - power)
        is_last = rise == 1 - power
        if is_forced := not is_last and (not left or budget.is_spent()):
            rise, is_last = 1 - power, True
        power = 1 if is_last else power + rise
        mixture = fit_mixture(population.points, rise * ratios, 16, roundness=_ROUNDNESS)
        population = population.take(resample((rise * ratios).softmax(0), count))
        population = _moved(population, mixture, evaluate, power, _BRIEF, budget)
        if is_last:
            break
    # Each new fit lets more particles cross to a mode that has too few.
    for wanted in (count, max(size // 2, count), max(size, count)) if size else ():
        known = len(population.points)
        mixture = fit_mixture(
            population.points, population.start.new_zeros(known), 32, 25, _ROUNDNESS
        )
        population = population.take(torch.randperm(wanted) % known)
        population = _moved(population, mixture, evaluate, 1, _THOROUGH, budget)
    points = population.points[:size]
    return points, not is_forced and len(points.unique(dim=0)) > 0.9 * len(points)


def _rise(ratios: Tensor, most: float) -> float:
    """The largest rise of the power, up to `most`, that keeps enough of the effective size."""
    wanted = _KEPT_SHARE * int((ratios > -math.inf).sum())
    return most * tempering_power(most * ratios, wanted)


def _moved(
    population: Population,
    mixture: Mixture,
    evaluate: Callable[[Tensor], Population],
    power: float,
    distance: float,
    budget: Budget,
) -> Population:
    """Metropolis sweeps, until nine particles in ten have been renewed `distance` times."""
    renewed = torch.zeros_like(population.target)
    longest = 1.0
    for _ in range(_MAX_SWEEPS):
        steps = (longest * 8 * 0.02 ** torch.rand_like(renewed)).clamp(max=1)
        proposed = evaluate(_crank_nicolson(mixture, population.points, steps))
        old, new = (
            own.tempered(power) - mixture.log_joint(own.points).logsumexp(1)
            for own in (population, proposed)
        )
        accepted = torch.rand_like(old).log() < new - old
        for own, other in zip(population, proposed, strict=True):
            own[accepted] = other[accepted]
        renewed += accepted * steps**2
        longest = min(longest * math.exp(2 * float(accepted.double().mean()) - 0.7), 4)
        if renewed.quantile(0.1) >= distance or budget.is_spent():
            break
    return population


def _crank_nicolson(mixture: Mixture, points: Tensor, steps: Tensor) -> Tensor:
    """Moves that leave the mixture's Gaussians invariant (Cotter et al., 2013).

    A point moves within its own component. With a step of one, it is drawn afresh from them all.
    """
    shares = mixture.log_joint(points).softmax(1).nan_to_num(1)
    steps = steps.unsqueeze(1)
    labels = torch.multinomial(torch.where(steps < 1, shares, mixture.log_weights.exp()), 1)[:, 0]
    moved = steps * standard_normal(len(points), points)
    for label, part in enumerate(mixture.parts):
        own = labels == label
        kept = (1 - steps[own] ** 2).sqrt() * (points[own] - part.loc)
        moved[own] = part.loc + kept + part.stretch(moved[own])
    return moved
