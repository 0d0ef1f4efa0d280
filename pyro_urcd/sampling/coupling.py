"""An affine coupling layer (Dinh et al., 2017) that straightens funnels and bends."""

from typing import NamedTuple

import torch
from torch import Tensor

from .modes import Modes, distinct
from .optimizers import SEARCH_SHARE, Fit, measure, refit_gaussian
from .target import Budget, Target

SMALL_MISFIT, _LARGE_MISFIT = 0.1, 20.0  # in nats
_MAX_LAYERS, _LAYER_PAIRS = 4, 200
_REACH = 4.0  # in deviations of a hub, beyond which the layer levels off


class _Pass(NamedTuple):
    levels: Tensor
    centres: Tensor
    bends: Tensor
    log_scales: Tensor


class Coupled:
    """A `Target` in coordinates z, with `x = c(u) + q(u) + exp(b(u)) (z − c(u))`.

    The fit's hubs u stay as they are, and c is the other coordinates' linear regression on them.
    The quadratic q and the linear b are regressed from the gradients' even part.

    Args:
        fit: A Gaussian for the inner target, with its antithetic draws.
    """

    def __init__(self, inner: Target, fit: Fit) -> None:
        self.inner, self.width, self.is_smooth = inner, inner.width, inner.is_smooth
        points, self.loc = fit.points, fit.gaussian.loc
        self.hubs, size = fit.hubs, len(self.loc)
        self.units = points[:, self.hubs].std(0)
        hubs = self._hubs(points[::2])
        self.slopes = torch.linalg.pinv(hubs) @ (points[::2] - self.loc)
        rest = points[::2] - self.loc - hubs @ self.slopes
        spread = rest.square().mean(0).sqrt().index_fill(0, self.hubs, 1)
        levels, (rows, columns) = self._levels(hubs), torch.triu_indices(*hubs.shape[1:] * 2)
        shared = torch.cat([levels[:, rows] * levels[:, columns], torch.ones_like(hubs[:, :1])], 1)
        own = (rest / spread).T.unsqueeze(-1) * levels
        features = torch.cat([own, shared.expand(size, -1, -1)], 2)
        found = _shrunk_regression(features, (fit.even_scores * spread).T).index_fill(
            0, self.hubs, 0
        )
        count = len(self.hubs)
        self.growth = (found[:, :count] / 2).clamp(-0.7, 0.7).T
        bends = found.new_zeros(count, count, size)
        bends[rows, columns] = (found[:, count:-1] * spread[:, None]).T
        self.curvature = (bends + bends.transpose(0, 1)).flatten(0, 1) / 2

    def _hubs(self, points: Tensor) -> Tensor:
        return (points[:, self.hubs] - self.loc[self.hubs]) / self.units

    @staticmethod
    def _levels(hubs: Tensor) -> Tensor:
        return _REACH * (hubs / _REACH).tanh()

    def _pass(self, points: Tensor) -> _Pass:
        levels = self._levels(hubs := self._hubs(points))
        products = (levels.unsqueeze(1) * levels.unsqueeze(2)).flatten(1)
        centres = torch.addmm(self.loc, hubs, self.slopes)
        return _Pass(levels, centres, products @ self.curvature, levels @ self.growth)

    def to_inner(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """x, and the log-Jacobian."""
        _, centres, bends, log_scales = self._pass(points)
        return (centres + bends).addcmul_(log_scales.exp(), points - centres), log_scales.sum(1)

    def from_inner(self, points: Tensor) -> Tensor:
        _, centres, bends, log_scales = self._pass(points)
        return centres + (points - centres - bends) / log_scales.exp()

    def __call__(self, points: Tensor) -> Tensor:
        inner, log_jacobian = self.to_inner(points)
        return self.inner(inner) + log_jacobian

    def with_scores(self, points: Tensor) -> tuple[Tensor, Tensor]:
        levels, centres, bends, log_scales = self._pass(points)
        scales = log_scales.exp()
        offsets = scales * (points - centres)
        values, inner = self.inner.with_scores(centres + bends + offsets)
        scores = inner * scales
        through_bends = (inner @ self.curvature.T).unflatten(1, (len(self.hubs), -1)) @ levels[
            ..., None
        ]
        through_levels = (inner * offsets + 1) @ self.growth.T + 2 * through_bends[..., 0]
        through_hubs = (inner - scores) @ self.slopes.T + through_levels * (
            1 - (levels / _REACH) ** 2
        )
        return values + log_scales.sum(1), scores.index_add_(
            1, self.hubs, through_hubs / self.units
        )


def _shrunk_regression(features: Tensor, outcomes: Tensor) -> Tensor:
    """A batch of least-squares fits, with coefficients that noise could explain set to zero."""
    count, size = features.shape[1:]
    inverse = torch.linalg.inv(features.mT @ features + 1e-3 * torch.eye(size).to(features))
    found = (inverse @ (features.mT @ outcomes.unsqueeze(-1)))[..., 0]
    errors = outcomes - (features @ found.unsqueeze(-1))[..., 0]
    noise = errors.square().sum(1, keepdim=True) / (count - size) * inverse.diagonal(dim1=1, dim2=2)
    return found * (1 - 2 * noise / found**2).nan_to_num(0).clamp(min=0)


def straightened(target: Target, modes: Modes, budget: Budget) -> tuple[list[Coupled], Modes]:
    """Coupling layers, innermost first, for as long as each brings the modes' Gaussians nearer."""
    layers: list[Coupled] = []
    can_help = target.is_smooth and len(modes.fits) <= 8 and len(modes.fits[0].gaussian.loc) > 1
    for _ in range(_MAX_LAYERS if can_help else 0):
        is_worthwhile = SMALL_MISFIT < modes.fits[0].misfit < _LARGE_MISFIT
        if not is_worthwhile or budget.is_spent(SEARCH_SHARE):
            break
        inner = layers[-1] if layers else target
        before = measure(inner, modes.fits[0].gaussian, _LAYER_PAIRS)
        layer = Coupled(inner, before)
        fits = [refit_gaussian(layer, layer.from_inner(modes.fits[0].points), 12, budget)]
        if not fits[0].elbo > before.elbo + SMALL_MISFIT:
            break
        others = (
            refit_gaussian(layer, layer.from_inner(fit.points), 12, budget)
            for fit in modes.fits[1:]
        )
        layers, modes = [*layers, layer], modes._replace(fits=distinct([*fits, *others]))
        if fits[0].elbo < before.elbo + 0.5:  # another layer would gain less than it costs
            break
    return layers, modes
