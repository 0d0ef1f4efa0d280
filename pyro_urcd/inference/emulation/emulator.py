"""A learned likelihood: Gaussian mixtures that move with a simulator's parameters."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...data.scaling import Standardize, Trend, median_and_spread, thin
from ...distributions.kernels import LOG_SQRT_2PI, invert_lower, whiten
from ...nn import MovingGaussians
from ...nn.network import ResidualNetwork
from .columns import Cells, Columns


class Mixtures(NamedTuple):
    """Each member's law at each input. `loc` and `spread` are those of whitened residuals."""

    trend: Tensor
    logits: Tensor
    loc: Tensor
    spread: Tensor

    def unsqueeze(self, dim: int) -> "Mixtures":
        return Mixtures(*(part.unsqueeze(dim) for part in self))


class Emulator(nn.Module):
    """The law of a row of data given inputs, by several members side by side.

    Each member starts as a linear regression with Gaussian noise, and a network learns the rest.
    Within a component each column is Gaussian given the earlier ones, and a discrete column has
    the mass of its cell, as in PixelCNN++ (Salimans et al., 2017). So counts, choices and censored
    values keep their correlations with the rest.
    """

    def __init__(
        self, columns: Columns, components: MovingGaussians, network: ResidualNetwork
    ) -> None:
        super().__init__()
        self.columns, self.components, self.network = columns, components, network
        self.members, self.discrete = network.sizes["members"], columns.is_discrete.nonzero()[:, 0]
        self.standardize = Standardize(network.in_features)
        components.requires_grad_(False)  # members share nothing, so each can be validated alone

    def calibrate(self, inputs: Tensor, cells: Cells, is_seen: Tensor, correlates: bool) -> None:
        """Fit each member's regression to the rows that it `is_seen` `(members, n)` by."""
        self.standardize.calibrate(inputs)
        self.correlates = correlates
        features, values = self.features(inputs), _spread_over_cells(cells)
        fits = [
            _regression(thin(features[own], 4000), thin(values[own], 4000), correlates)
            for own in is_seen
        ]
        self.slopes, self.centre, self.whitening = (torch.stack(p) for p in zip(*fits, strict=True))
        residuals = (values - features @ self.slopes[0] - self.centre[0]) @ self.whitening[0]
        if self.components.num_components > 1:
            self.components.start_at(residuals)
        self.components.floor.fill_(1e-3)

    def features(self, inputs: Tensor) -> Tensor:
        return self.standardize(inputs).to(self.network.first.weight.dtype)

    def forward(self, features: Tensor) -> Mixtures:
        """The laws at features `(members, *batch, k)`."""
        rows, shape = features.flatten(1, -2), features.shape[:-1]
        outputs = self.network(4 * (rows / 4).asinh())
        trend = torch.baddbmm(self.centre, rows.to(self.centre), self.slopes.to(self.centre))
        parts = trend, *self.components(outputs, outputs.new_zeros(1))
        return Mixtures(*(part.reshape(shape + part.shape[2:]) for part in parts))

    def log_prob(self, laws: Mixtures, cells: Cells) -> Tensor:
        """Up to the transforms' Jacobian, which is the same for all inputs."""
        residuals = (cells.values - laws.trend).to(laws.loc.dtype)
        base = self.whitening.diagonal(dim1=1, dim2=2).to(residuals)
        base = base.reshape(self.members, *[1] * (residuals.dim() - 2), -1)
        if self.correlates:
            whitened = (residuals.flatten(1, -2) @ self.whitening.to(base)).view_as(residuals)
        else:
            whitened = residuals * base
        offsets = whitened.unsqueeze(-2) - laws.loc
        if self.components.diagonal:
            z, precision = offsets / laws.spread, 1 / laws.spread
        else:
            z, precision = whiten(offsets, laws.spread), laws.spread.diagonal(dim1=-2, dim2=-1)
        precision = precision * base.unsqueeze(-2)
        terms = torch.addcmul(precision.log() - LOG_SQRT_2PI, z, z, value=-0.5)
        if len(index := self.discrete):
            reach = (own[..., None, index].to(z.dtype) for own in cells[1:])
            masses = _log_mass(z[..., index], precision[..., index], terms[..., index], *reach)
            terms = terms.index_copy(-1, index, masses)
        if laws.logits.shape[-1] == 1:
            return terms[..., 0, :].sum(-1)
        terms = laws.logits.log_softmax(-1) + terms.sum(-1)
        top = terms.detach().amax(-1, keepdim=True)
        return (terms - top).clamp(min=-60).exp().sum(-1).log() + top.squeeze(-1)

    @torch.no_grad()
    def sample(self, inputs: Tensor) -> Tensor:
        """Rows of data `(members, B, D)`, each member's at its own inputs `(members, B, k)`."""
        trend, logits, loc, spread = self(self.features(inputs))
        labels = (logits - torch.empty_like(logits).exponential_().log()).argmax(-1, keepdim=True)
        spread = (1 / spread).diag_embed() if self.components.diagonal else spread
        loc = loc.take_along_dim(labels[..., None], 2)[:, :, 0].double()
        spread = spread.take_along_dim(labels[..., None, None], 2)[:, :, 0].double()
        loc, factor = trend + loc @ self.whitening.inverse(), spread @ self.whitening.mT[:, None]
        noise, offsets = torch.randn_like(loc), torch.zeros_like(loc)
        for column in range(loc.shape[-1]):
            row = factor[:, :, column]
            drawn = (noise[..., column] - (row * offsets).sum(-1)) / row[..., column]
            if column in self.discrete:  # later columns follow its cell, not its place within it
                own = Columns(*(part[column] for part in self.columns))
                drawn = own.encode(own.decode(loc[..., column] + drawn)).values - loc[..., column]
            offsets[..., column] = drawn
        return self.columns.decode(loc + offsets)


def _spread_over_cells(cells: Cells) -> Tensor:
    width = (cells.above - cells.below).nan_to_num(posinf=0)
    is_open = cells.below.isinf() | cells.above.isinf()
    finite_side = 2 * torch.minimum(cells.above, -cells.below).nan_to_num(posinf=0)
    width = torch.where(is_open, finite_side.maximum(0.1 * cells.values.std(0)), width)
    return cells.values + width * (torch.rand_like(width) - 0.5)


def _regression(
    features: Tensor, values: Tensor, correlates: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Slopes, intercepts, and the upper triangular matrix that whitens rows of residuals.

    Correlations shrink as far as they look like noise (Schäfer and Strimmer, 2005).
    """
    trend = Trend(features.shape[1], values.shape[1]).to(values)
    residuals = values - trend.calibrate(features.double(), values)
    median, spread = median_and_spread(residuals)
    spread = torch.where(spread > 0, spread, 1e-3).maximum(1e-6 * values.std(0))
    residuals = ((residuals - median) / spread).clamp(-8, 8)
    centre, (count, size) = median + spread * residuals.mean(0), residuals.shape
    deviation, identity = residuals.std(0).clamp(min=1e-3), torch.eye(size).to(values)
    whitening = identity
    if correlates:
        correlation = residuals.T.corrcoef().reshape(size, size).nan_to_num(0)
        noise = size * (size - 1) / count / ((correlation - identity).square().sum() + 1e-12)
        correlation = torch.lerp(correlation, identity, noise.square().clamp(1e-7, 1))
        whitening = invert_lower(torch.linalg.cholesky(correlation + 1e-9 * identity))
    return trend.weight.to(features), centre.unsqueeze(0), (whitening / (spread * deviation)).T


def _log_mass(
    z: Tensor, precision: Tensor, density: Tensor, below: Tensor, above: Tensor
) -> Tensor:
    """A standard normal's log-mass from `z + precision · below` to `z + precision · above`.

    The log-`density` serves for plain reals, and for cells too narrow to take a difference.
    """
    width = above - below
    low, high = (
        torch.where(end.isinf(), end.sign() * 1e4, z + precision * end.nan_to_num(0, 0, 0))
        for end in (below, above)
    )
    is_right = low + high > 0  # the left tail keeps its digits
    low, high = torch.where(is_right, -high, low), torch.where(is_right, -low, high)
    upper, lower = _log_ndtr(high), _log_ndtr(low)
    wide = upper + (-(lower - upper).clamp(-30, -1e-3).expm1()).log()
    narrow = density + width.where(width > 0, 1).clamp(max=1e30).log()
    return torch.where(precision * width < 0.05, narrow, wide)


def _log_ndtr(x: Tensor) -> Tensor:
    """Torch's own is slow, and its gradient is lost far out in the tail."""
    near, far = x.clamp(-5, 8), x.clamp(max=-5)
    inverse = far**-2
    tail = -far * far / 2 - (-far).log() - LOG_SQRT_2PI + inverse * (2.2 * inverse - 1)
    return torch.where(x > -5, ((-near / math.sqrt(2)).erfc() / 2).log(), tail)
