"""Climbing a density: to a peak by L-BFGS, and from there to the Gaussian that fits best."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .gaussians import MAX_FULL, Gaussian, match_scores, standard_normal
from .target import Budget, Target

_MEMORY = 10
_MAX_HUBS = 4
_FEW_STEPS, _LARGE_MISFIT = 3, 30.0
_RATES = 1.0, 0.9, 0.5, 0.15, 0.03  # tried in turn, until a step of `fit_gaussian` gains
_LOW_RANK, _LOW_RANK_DRAWS = 16, 128
SEARCH_SHARE = 0.7  # of the time, for all that comes before sampling


def lbfgs(
    with_scores: Callable[[Tensor], tuple[Tensor, Tensor]],
    points: Tensor,
    steps: int,
    budget: Budget,
) -> tuple[Tensor, Tensor]:
    """L-BFGS from every point at once; each backtracks on its own. Returns points and values."""
    value, gradient = with_scores(points)
    length = torch.ones_like(points[:, :1])
    unit = 1 / gradient.norm(dim=1, keepdim=True).clamp(min=1)
    memory: list[tuple[Tensor, Tensor]] = []  # moves and changes, scaled so that their product is 1
    for _ in range(steps):
        direction, weights = gradient, []
        for move, change in reversed(memory):
            weights.append(_dot(move, direction))
            direction = direction.addcmul(weights[-1], change, value=-1)
        direction = direction * unit
        for (move, change), weight in zip(memory, reversed(weights), strict=True):
            direction = direction.addcmul(move, weight - _dot(change, direction))
        move = (length * direction).nan_to_num(0, 0, 0)
        active = (_dot(move, gradient)[:, 0].abs() > 1e-3).nonzero()[:, 0]
        if not len(active) or budget.is_spent(SEARCH_SHARE):
            break
        new_value, new_gradient = value.clone(), gradient.clone()
        new_value[active], new_gradient[active] = with_scores((points + move)[active])
        better = (new_value > value).unsqueeze(1)
        change = gradient - new_gradient
        curvature = _dot(move, change)
        learned = better & (curvature > 1e-10)
        factor = torch.where(learned, curvature.rsqrt(), 0)
        memory = [*memory[1 - _MEMORY :], (move * factor, change * factor)]
        unit = torch.where(learned, curvature / _dot(change, change), unit * (1 + 2 * better))
        points = torch.where(better, points + move, points)
        gradient = torch.where(better, new_gradient, gradient)
        value = value.maximum(new_value)
        length = torch.where(better, (4 * length).clamp(max=1), length / 4)
    return points, value


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(1, keepdim=True)


class Fit(NamedTuple):
    """A Gaussian with its ELBO, and the antithetic draws and gradients from which that was found.

    The `misfit` is half the variance of the draws' log-weights, which estimates the KL divergence.
    """

    gaussian: Gaussian
    elbo: float
    misfit: float
    points: Tensor
    scores: Tensor

    @property
    def even_scores(self) -> Tensor:
        """For each pair of draws, the part of the gradient that is constant for a Gaussian."""
        return (self.scores[::2] + self.scores[1::2]) / 2

    @property
    def hubs(self) -> Tensor:
        """The few coordinates with the least Gaussian gradients, such as a hierarchy's scales."""
        count = min(_MAX_HUBS, self.points.shape[1] // 3 or 1)
        return (self.even_scores.std(0) * self.points.std(0)).topk(count).indices


def usual_rank(size: int) -> int:
    return size if size <= MAX_FULL else _LOW_RANK


def measure(target: Target, gaussian: Gaussian, num_pairs: int | None = None) -> Fit:
    size = len(gaussian.loc)
    usual = size + min(4 + target.width // 4, 100) if size <= MAX_FULL else _LOW_RANK_DRAWS // 2
    half = standard_normal(max(num_pairs or 0, usual), gaussian.loc)
    noise = torch.stack([half, -half], 1).flatten(0, 1)
    points = gaussian.loc + gaussian.stretch(noise)
    values, scores = target.with_scores(points)
    # An impossible draw counts as a poor one, and pulls inwards.
    if not (possible := values.isfinite()).all():
        scores = scores.where(possible[:, None], 3 * gaussian.scores_at(noise))
    terms = (
        values.where(possible, values.where(possible, torch.nan).nanmedian() - 30)
        + noise.square().sum(1) / 2
    )
    elbo = float(terms.mean() + gaussian.log_normalizer)
    elbo = elbo if math.isfinite(elbo) else -math.inf
    return Fit(gaussian, elbo, float(terms.var()) / 2, points, scores.clamp(-1e100, 1e100))


def fit_gaussian(target: Target, start: Gaussian, steps: int, budget: Budget) -> Fit:
    """Variational inference by damped score matching, after Cai et al., "Batch and match" (2024).

    From a narrow start, the first step is Newton's and gives Laplace's approximation. Later ones
    find where the mass is, which in a funnel is far from the peak. A step must raise the ELBO.
    """
    best = measure(target, start)
    for _ in range(4):
        if best.elbo == -math.inf:
            best = measure(target, best.gaussian._replace(scale=best.gaussian.scale / 30))
    level, num_flat = 0, 0
    for step in range(steps):
        # In many dimensions and far from a Gaussian, many cheap steps do more than a few good ones.
        is_far = len(start.loc) > MAX_FULL and best.misfit > _LARGE_MISFIT
        if is_far and step == _FEW_STEPS:
            found = measure(target, _natural_gradient(target, best.gaussian, 3 * steps, budget))
            best, level = max(best, found, key=lambda fit: fit.elbo), 0
        elif is_far and step > 2 * _FEW_STEPS:
            break
        # Along a funnel, gains are hidden by noise, so a cheap target gets more steps without any.
        patience = steps // 2 if best.misfit > 0.3 and target.width >= 100 else 2
        if level == len(_RATES) or num_flat >= patience or budget.is_spent(SEARCH_SHARE):
            break
        own = best.gaussian.scores_at(best.gaussian.whiten(best.points))
        # The gradients' even part is no curvature, and would only make the Gaussian narrow.
        odd = best.scores - best.even_scores.repeat_interleave(2, 0)
        scores = own.lerp(odd + best.scores.mean(0), _RATES[level])
        matched = match_scores(best.points, scores, usual_rank(len(start.loc)))
        # Near the end, a covariance from the same draws would bias the mean.
        frame = best.gaussian if num_flat > 1 else matched
        move = frame.stretch(frame.pull_back(scores.mean(0, keepdim=True)))[0]
        trial = measure(target, matched._replace(loc=matched.loc + move))
        gain = trial.elbo - best.elbo
        error = min(2 * (best.misfit / len(best.points)) ** 0.5, 0.3) + 0.02
        num_flat = 0 if gain > error else num_flat + (gain > -error)
        lowest = min(num_flat // 5, 3)  # slower steps then average the noise away
        best, level = (trial, max(level - 1, lowest)) if gain > -error else (best, level + 1)
    return best


def _natural_gradient(target: Target, gaussian: Gaussian, steps: int, budget: Budget) -> Gaussian:
    """Mean-field ascent of the ELBO, "sticking the landing" (Roeder et al., 2017)."""
    loc, scale = gaussian.loc, gaussian.scale
    for step in range(steps):
        half = standard_normal(4, loc)
        noise = torch.cat([half, -half])
        values, scores = target.with_scores(loc + scale * noise)
        pull = torch.where(values.isfinite()[:, None], scale * scores + noise, -noise)
        rate = 0.4 * min(1, 2 * (1 - step / steps))
        move = rate * pull.mean(0)
        loc = loc + scale * move / move.abs().max().clamp(min=1)
        scale = scale * (rate * (pull * noise).mean(0) / 2).clamp(-0.3, 0.3).exp()
        if budget.is_spent(SEARCH_SHARE):
            break
    return Gaussian.diagonal(loc, scale)


def refit_gaussian(target: Target, points: Tensor, steps: int, budget: Budget) -> Fit:
    """`fit_gaussian` from points that are typical already."""
    points = points[points.isfinite().all(1)]
    start = match_scores(points, target.with_scores(points)[1], usual_rank(points.shape[1]))
    return fit_gaussian(target, start, steps, budget)
