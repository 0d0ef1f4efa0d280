"""The modes of a density, each with a Gaussian and its mass."""

import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .gaussians import Gaussian, Mixture, standard_normal
from .optimizers import SEARCH_SHARE, Fit, fit_gaussian, lbfgs, refit_gaussian
from .target import Budget, Searchable, Target

MAX_MODES = 32
_FIT_STEPS = 40
_MAX_IDLE_FITS = 4  # in a row that found nothing new, after which lower peaks are passed over


class Modes(NamedTuple):
    """The modes, heaviest first, and whether the search can vouch that it found all."""

    fits: list[Fit]
    is_complete: bool
    was_cut_short: bool

    @property
    def are_sharp(self) -> bool:
        """Whether they are nearly Gaussian, unlike the parts of a ridge."""
        return statistics.median(fit.misfit for fit in self.fits) < 0.05

    @property
    def mixture(self) -> Mixture:
        return Mixture.of([fit.gaussian for fit in self.fits], [fit.elbo for fit in self.fits])


@dataclass
class _Peak:
    """A local maximum, how many starts reached it, and the mode that it belongs to."""

    point: Tensor
    value: float
    hits: int
    fit: Fit | None = None


def find_modes(
    target: Searchable, budget: Budget, most: int = MAX_MODES, max_rounds: int = 20
) -> Modes | None:
    """Up to `most` modes, or None if the density is zero wherever the search went.

    The first mode gives the coordinates in which many more starts then climb quickly. The search
    is complete when little mass lies in modes that only one start reached (Good, 1953).
    """
    budget.show("Finding modes")
    if (first := _first_peak(target, budget)) is None:
        return None
    peaks, count = [first, *_beneath(target, first, budget)], min(max(2 * target.width, 16), 256)
    for done in range(1, max_rounds + 1):
        frame = _heaviest(peaks)[0].gaussian
        # Half of the starts lie 3 to 3000 deviations away, in mirrored pairs.
        radii = 3 * 1000 ** torch.rand(count // 4, 1).to(frame.loc)
        offsets = frame.stretch(radii * standard_normal(count // 4, frame.loc))
        # One more is the mode's own mirror image, as many models are symmetric in sign.
        around = [frame.loc + offsets, frame.loc - offsets, -frame.loc[None]]
        points = torch.cat([target.starts(count // 2 * min(done, 2)), *around])
        for steps, is_final in ((15, False), (60, True)):
            if len(points):
                points, values = _climb(target, frame, points, steps, budget)
                points, values = _unexplained(target, peaks, points, values, is_final)
        _add_peaks(target, peaks, points, values, frame, most, budget)
        fits = _heaviest(peaks)
        hits = torch.tensor([sum(peak.hits for peak in peaks if peak.fit is fit) for fit in fits])
        masses = torch.tensor([fit.elbo for fit in fits], dtype=torch.float64).softmax(0)
        is_crowded = len(fits) >= most and masses[most - 1] > 1e-3
        is_complete = not is_crowded and (len(peaks) < 3 or masses[hits < 2].sum() < 0.02)
        modes = Modes(fits[:most], bool(is_complete), budget.is_spent(SEARCH_SHARE))
        # Along a ridge, more starts would only find more of its parts.
        if is_complete or is_crowded or modes.was_cut_short or (done > 1 and not modes.are_sharp):
            break
    return modes


def _first_peak(target: Searchable, budget: Budget) -> _Peak | None:
    starts = target.starts(min(max(target.width, 4), 16))
    points, values = _sound(target, *lbfgs(target.with_scores, starts, 25, budget))
    if not len(points):
        return None
    point = points[values.argmax()]
    narrow = Gaussian.diagonal(point, 1e-4 * point.abs().clamp(min=1))
    fit = fit_gaussian(target, narrow, _FIT_STEPS, budget)
    if not _is_near(fit.gaussian, point[None]) or not math.isfinite(fit.elbo):
        # The peak may be a spike without mass, as in a funnel, so a plain start is tried too.
        # Its scales are matched first, or the mean would slide towards that peak.
        around = starts[0] + 0.3 * standard_normal(len(fit.points), point)
        fit = max(fit, refit_gaussian(target, around, _FIT_STEPS, budget), key=lambda fit: fit.elbo)
    if not math.isfinite(fit.elbo):
        return None
    fit = _reparameterized(target, fit, budget)
    points, values = _climb(target, fit.gaussian, fit.gaussian.loc[None], 10, budget)
    if not len(points):  # the climb ended at a wall or a step
        points, values = fit.gaussian.loc[None], target(fit.gaussian.loc[None])
    return _Peak(points[0], float(values[0]), 1, fit)


def _beneath(target: Target, peak: _Peak, budget: Budget) -> list[_Peak]:
    """A broad mode with the same peak, like a slab under a spike. No climb would end on it."""
    (fit,) = _heaviest([peak])
    loc, noise = fit.gaussian.loc, standard_normal(32, peak.point)
    wide = [fit.gaussian._replace(scale=factor * fit.gaussian.scale) for factor in (6, 25, 100)]
    values = target(torch.cat([loc + own.stretch(noise) for own in wide])).reshape(len(wide), -1)
    normalizers = torch.stack([own.log_normalizer for own in wide])
    log_masses = (values + noise.square().sum(1) / 2).median(1).values + normalizers
    if not log_masses.max() > fit.elbo - 6 - len(loc):
        return []
    found = fit_gaussian(target, wide[int(log_masses.argmax())], _FIT_STEPS // 2, budget)
    return [] if _is_same(found.gaussian, fit.gaussian) else [_Peak(loc, peak.value, 2, found)]


def _reparameterized(target: Searchable, fit: Fit, budget: Budget) -> Fit:
    """Let the target choose its coordinates and the Gaussian follow, while the ELBO gains."""
    for _ in range(6):
        if (points := target.reparameterize(fit.points, fit.scores)) is None:
            break
        before, fit = fit.elbo, refit_gaussian(target, points, _FIT_STEPS, budget)
        if fit.elbo - before < 0.5 + 0.002 * points.shape[1] or budget.is_spent(SEARCH_SHARE):
            break
    return fit


def _climb(
    target: Target, frame: Gaussian, points: Tensor, steps: int, budget: Budget
) -> tuple[Tensor, Tensor]:
    """L-BFGS in whitened coordinates."""

    def with_scores(whitened: Tensor) -> tuple[Tensor, Tensor]:
        values, scores = target.with_scores(frame.loc + frame.stretch(whitened))
        return values, frame.pull_back(scores)

    whitened, values = lbfgs(with_scores, frame.whiten(points), steps, budget)
    return _sound(target, frame.loc + frame.stretch(whitened), values)


def _sound(target: Target, points: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The points whose density is positive and no rounding noise, as it can be very far out."""
    # A point on a wall has a density on one side only.
    nearby = target(torch.cat([points * (1 + 1e-13), points * (1 - 1e-13)])).reshape(2, -1)
    changes = (nearby - values).abs().where(nearby > -math.inf, 0).amax(0)
    is_sound = (values > -math.inf) & (changes < 0.01 + 1e-9 * (-values).clamp(min=0))
    return points[is_sound], values[is_sound]


def _unexplained(
    target: Target, peaks: list[_Peak], points: Tensor, values: Tensor, is_final: bool = True
) -> tuple[Tensor, Tensor]:
    """The points that a dip in the density parts from every peak. Others count as its hits.

    Until the climb `is_final`, any fall on the way is a dip, however high above the point.
    """
    for peak in peaks:
        if not len(points):
            break
        between = torch.cat([points.lerp(peak.point, share) for share in (0.15, 0.5, 0.85)])
        path = torch.cat([values[None], target(between).reshape(3, -1)]).clamp(max=peak.value)
        is_apart = (path < (path[0] if is_final else path.cummax(0).values) - 0.05).any(0)
        is_close = values > peak.value - 5 - len(peak.point) / 10
        # With several modes, a start that is still far below may be on its way to another.
        is_apart |= ~is_close & (len(peaks) > 1 and not is_final)
        peak.hits += int((~is_apart & is_close).sum())
        points, values = points[is_apart], values[is_apart]
    return points, values


def _add_peaks(
    target: Target,
    peaks: list[_Peak],
    points: Tensor,
    values: Tensor,
    frame: Gaussian,
    most: int,
    budget: Budget,
) -> None:
    """Fit a Gaussian at each distinct point, highest first."""
    idle, size = 0, points.shape[1]
    while (
        len(points)
        and idle < min(target.width + 1, _MAX_IDLE_FITS)
        and not budget.is_spent(SEARCH_SHARE)
    ):
        fits, top = _heaviest(peaks), values.argmax()
        # A mode that is twenty times as wide in every direction still has its mass above this.
        if len(fits) >= most or values[top] < max(p.value for p in peaks) - 20 - 3 * size:
            break
        peak = _Peak(points[top], float(values[top]), 1)
        others = torch.arange(len(points), device=points.device) != top
        points, values = _unexplained(target, [peak], points[others], values[others])
        narrow = frame._replace(loc=peak.point, scale=1e-3 * frame.scale)
        found = fit_gaussian(target, narrow, _FIT_STEPS // 2, budget)
        peak.fit = next((fit for fit in fits if _is_same(fit.gaussian, found.gaussian)), found)
        peaks.append(peak)
        is_new = peak.fit is found and found.elbo > fits[0].elbo - 7
        idle = 0 if is_new else idle + 1
        budget.show(f"Finding modes ({len(fits) + is_new})", len(fits) / most)


def _is_near(gaussian: Gaussian, points: Tensor) -> bool:
    return bool(gaussian.whiten(points).abs().max() < 2)


def _is_same(first: Gaussian, second: Gaussian) -> bool:
    is_as_wide = abs(first.log_normalizer - second.log_normalizer) < 1 + len(first.loc) / 2
    return (
        bool(is_as_wide) and _is_near(first, second.loc[None]) and _is_near(second, first.loc[None])
    )


def distinct(fits: list[Fit]) -> list[Fit]:
    """The fits, heaviest first, without repeats and negligible ones."""
    kept: list[Fit] = []
    for fit in sorted(fits, key=lambda fit: -fit.elbo):
        is_light = kept and _is_negligible(fit, kept[0])
        if not is_light and not any(_is_same(fit.gaussian, own.gaussian) for own in kept):
            kept.append(fit)
    return kept


def _heaviest(peaks: list[_Peak]) -> list[Fit]:
    """The peaks' fits; a peak that led to an earlier one's shares it."""
    fits = sorted(
        {id(peak.fit): peak.fit for peak in peaks if peak.fit}.values(), key=lambda fit: -fit.elbo
    )
    return [fit for fit in fits if not _is_negligible(fit, fits[0])]


def _is_negligible(fit: Fit, heaviest: Fit) -> bool:
    return fit.elbo < heaviest.elbo - 12 - len(fit.gaussian.loc) ** 0.5
