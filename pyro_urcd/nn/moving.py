"""Component families that move with the input (eq. 18)."""

import math
from collections.abc import Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform, constraints

from ..data.arrays import narrow, require
from ..data.scaling import median_and_spread, thin
from ..data.supports import Support
from ..distributions import (
    EmpiricalMixture,
    GaussianMixture,
    RoundedNormal,
    SoftmaxMixture,
    TransformedMixture,
)
from ..distributions.intervals import ToInterval
from ..distributions.kernels import invert_lower
from ..transport.clusters import k_means
from ..transport.line import sort
from .families import Family

_MAX_CORRELATED = 256  # beyond it, a covariance for each input and component is too large
_MAX_MOVING_CORRELATIONS = 12  # beyond it, each component learns one set for all inputs


class Moving(Family):
    """Components at `trend + centre + unit · (m(x) + s(x) · offsetₙ(x))`.

    The location m and spread s are common to all components, which share what they learn.
    """

    def __init__(
        self,
        num_components: int,
        event_shape: Sequence[int],
        support: constraints.Constraint | Support | None,
    ) -> None:
        super().__init__()
        self.event_shape = torch.Size(event_shape)
        self.support = Support.read(support, self.event_shape.numel())
        if num_components < 1:
            raise ValueError(f"num_components must be positive, got {num_components}")
        size = self.event_shape.numel() - self.support.simplex
        if len(self.event_shape) > 1 or size < 1:
            raise ValueError(
                f"outcomes must be scalars or vectors, not of shape {tuple(event_shape)} on "
                f"{self.support}"
            )
        self.num_components, self.num_shifts = num_components, size
        levels = (torch.arange(num_components) + 0.5) / num_components
        spread = torch.special.ndtri(levels)
        self.offsets: Tensor = nn.Buffer(torch.stack([spread.roll(i * i) for i in range(size)], 1))
        self.centre: Tensor = nn.Buffer(torch.zeros(size))
        self.unit: Tensor = nn.Buffer(torch.ones(size))
        self.reach: Tensor = nn.Buffer(torch.ones(self.event_shape.numel()))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        if prefix + "centre" in state:  # it may have been widened to resolve the outcomes
            self.centre = self.centre.to(
                torch.promote_types(self.centre.dtype, state[prefix + "centre"].dtype)
            )
        super()._load_from_state_dict(state, prefix, *args)

    @property
    def transform(self) -> Transform | None:
        return self.support.bijection(self.reach)

    def prepare(self, draws: Tensor) -> Tensor:
        vectors = draws.reshape(*draws.shape[:2], -1)
        require(
            self.support.contains(vectors),
            "the outcome",
            f"is outside the support, {self.support},",
        )
        return self.support.off_boundary(vectors).reshape(draws.shape)

    def _unconstrain(self, draws: Tensor) -> Tensor:
        draws = draws.double().reshape(*draws.shape[:2], -1)
        return draws if self.transform is None else self.transform.inv(draws)

    def locations(self, draws: Tensor) -> Tensor | None:
        self.reach.copy_(self.support.reach(thin(draws.reshape(-1, len(self.reach)))))
        return self._unconstrain(draws)

    def _standardize(self, draws: Tensor, shift: Tensor) -> tuple[Tensor, Tensor]:
        """Set `centre` and `unit`; return a sample of the outcomes and of their residuals."""
        stride = draws.shape[:2].numel() // 50_000 + 1
        values = self._unconstrain(draws).flatten(0, 1)
        rows = torch.randint(len(values), (50_000,)) if stride > 1 else torch.arange(len(values))
        values = values[rows.to(values.device)]
        residuals = values - shift[rows.to(values.device) // draws.shape[1]]
        centre, unit = median_and_spread(residuals)
        # The trend is only as precise as the features, and a constant outcome has no scale.
        unit = unit.maximum(1e-5 * median_and_spread(values)[1])
        unit = torch.where(unit > 0, unit, 1e-3 * centre.abs().clamp(min=1e-3))
        resolution = (
            1e-3 * unit
            if self.transform is None
            else 1e-5 * median_and_spread(thin(draws.flatten())[:, None])[1]
        )
        dtype = narrow(thin(draws.flatten(0, 1)), 0 if self.support.discrete else resolution).dtype
        self.centre, self.unit = (
            centre.to(torch.promote_types(dtype, self.unit.dtype)),
            unit.to(self.unit.dtype),
        )
        return values, (residuals - self.centre) / unit

    def start_at(self, residuals: Tensor) -> None:
        """Spread the components over standardised residuals."""
        points = thin(residuals, 4000).clamp(-10, 10)
        if self.num_shifts > 1:
            self.offsets = k_means(points, self.num_components, iterations=5)[0].to(self.offsets)
        else:
            ranks = (torch.arange(self.num_components) + 0.5) / self.num_components * len(points)
            self.offsets = sort(points[:, 0])[ranks.long()].unsqueeze(1).to(self.offsets)


class MovingAtoms(Moving):
    """Equally weighted atoms that move with the input. They are fitted by a transport loss.

    Args:
        num_components: The number of atoms.
        event_shape: `()` for scalar outcomes, `(D,)` for vectors.
        support: A continuous constraint that the atoms stay in.
    """

    has_likelihood = False

    def __init__(
        self,
        num_components: int = 64,
        event_shape: Sequence[int] = (),
        *,
        support: constraints.Constraint | Support | None = None,
    ) -> None:
        super().__init__(num_components, event_shape, support)
        if self.support.discrete:
            raise ValueError("moving atoms need a continuous support")
        self.num_outputs = (num_components + 2) * self.num_shifts

    def calibrate(self, draws: Tensor, shift: Tensor) -> None:
        self.start_at(self._standardize(draws, shift)[1])

    def forward(self, outputs: Tensor, shift: Tensor) -> tuple[Tensor, ...]:
        outputs = outputs.unflatten(-1, (-1, self.num_shifts))
        common, log_spread, offsets = outputs.split([1, 1, self.num_components], -2)
        places = common + log_spread.clamp(-20, 20).exp() * (offsets + self.offsets)
        atoms = self.centre + (shift.unsqueeze(-2) + self.unit * places)
        return atoms.new_zeros(atoms.shape[:-1]), atoms

    def mixture(self, logits: Tensor, *parameters: Tensor) -> Distribution:
        atoms = parameters[0] if self.transform is None else self.transform(parameters[0])
        atoms = atoms.unsqueeze(-2) if self.event_shape else atoms
        return EmpiricalMixture(logits, atoms, len(self.event_shape), validate_args=False)


class MovingGaussians(Moving):
    """Gaussians whose weights, means and covariances move with the input.

    Args:
        num_components: The number of Gaussians.
        event_shape: `()` for scalar outcomes, `(D,)` for vectors.
        support: A constraint onto which the Gaussians are carried: by a bijection if it is
            continuous, and by rounding as well if it holds integers.
        diagonal: Leaves out correlations within a component. Integer supports always do.
    """

    def __init__(
        self,
        num_components: int = 8,
        event_shape: Sequence[int] = (),
        *,
        support: constraints.Constraint | Support | None = None,
        diagonal: bool = False,
    ) -> None:
        super().__init__(num_components, event_shape, support)
        size = self.num_shifts
        self.diagonal = diagonal or size == 1 or self.support.discrete
        if not self.diagonal and size > _MAX_CORRELATED:
            raise ValueError(
                f"outcomes have {size} coordinates, and correlations are limited to "
                f"{_MAX_CORRELATED}; pass components=MovingGaussians(..., diagonal=True)"
            )
        pairs = 0 if self.diagonal else size * (size - 1) // 2
        moving = pairs if size <= _MAX_MOVING_CORRELATIONS else 0
        self._sizes = [num_components * count for count in (1, size, size, moving)] + [size, size]
        self.num_outputs = sum(self._sizes)
        # The widths differ at the start, so that some components serve the tails.
        widths = (
            torch.linspace(-1, 1, num_components).abs() * 0.5 - 0.9
            if num_components > 1
            else torch.zeros(1)
        )
        self.log_widths: Tensor = nn.Buffer((widths / size**0.5).unsqueeze(1))
        self.floor: Tensor = nn.Buffer(torch.full((size,), 1e-5))
        self.widening: Tensor = nn.Buffer(torch.ones(()))  # `fit` sets it on held-out rows
        if pairs:
            self.mixing: Tensor = nn.Buffer(torch.eye(size))
            self.couplings = nn.Parameter(torch.zeros(num_components, pairs))

    def locations(self, draws: Tensor) -> Tensor | None:
        values = super().locations(draws)
        # A trend would set a spike in motion, and the network would have to undo that exactly.
        spiked = (
            not self.support.discrete
            and _ties(thin(draws.flatten(0, 1)).reshape(-1, self.event_shape.numel()))[1].any()
        )
        return None if spiked else values

    def calibrate(self, draws: Tensor, shift: Tensor) -> None:
        values, residuals = self._standardize(draws, shift)
        rounding = 4 * torch.finfo(self.centre.dtype).eps * values.abs().quantile(0.99, 0)
        floor = (rounding / self.unit).clamp(min=1e-5)
        if not self.support.discrete:
            gap, spiked = _ties(thin(self._unconstrain(draws).flatten(0, 1)))
            floor = floor.maximum(gap / math.sqrt(12) / self.unit).maximum(0.01 * spiked)
            self.unit, residuals, floor = (
                (self.unit * floor.clamp(min=1)).to(self.unit),
                residuals / floor.clamp(min=1),
                floor.clamp(max=1),
            )
        self.floor = floor.to(self.floor)
        if not self.diagonal:
            mixing = correlation_factor(residuals, floor)
            self.mixing, residuals = mixing.to(self.mixing), residuals @ invert_lower(mixing).T
            self.floor = (floor / mixing.diag()).to(self.floor)
        self.start_at(residuals)
        if self.num_components == 1:
            self.offsets.zero_()

    def forward(self, outputs: Tensor, shift: Tensor) -> tuple[Tensor, ...]:
        logits, *rest = outputs.split(self._sizes, -1)
        offsets, log_widths, couplings = (
            part.unflatten(-1, (self.num_components, -1 if part.shape[-1] else 0))
            for part in rest[:3]
        )
        common, log_spread = rest[3].unsqueeze(-2), rest[4].unsqueeze(-2).clamp(-20, 20)
        places = torch.addcmul(common, log_spread.exp(), offsets + self.offsets)
        widths = (log_widths + self.log_widths + log_spread).clamp(-20, 20).exp()
        widths = torch.hypot(widths * self.widening, self.floor)
        if self.diagonal:
            loc = self.centre + torch.addcmul(shift.unsqueeze(-2), places, self.unit)
            return logits, loc, widths * self.unit
        size, mixing = self.num_shifts, (self.unit.unsqueeze(1) * self.mixing).to(outputs.dtype)
        loc = self.centre + (shift.unsqueeze(-2) + places @ mixing.T)
        couplings = (
            couplings + self.couplings if couplings.shape[-1] else self.couplings.to(outputs.dtype)
        )
        rows, columns = torch.tril_indices(size, size, -1, device=outputs.device)
        identity = torch.eye(size, dtype=outputs.dtype, device=outputs.device).flatten()
        lower = identity.expand(*couplings.shape[:-1], -1).index_copy(
            -1, rows * size + columns, couplings
        )
        whitening = lower.unflatten(-1, (size, size)) @ invert_lower(mixing)
        return logits, loc, whitening / widths.unsqueeze(-1)

    def mixture(
        self, logits: Tensor, *parameters: Tensor, ceiling: Tensor | None = None
    ) -> Distribution:
        loc, spread = parameters
        event_dim, transform = len(self.event_shape), self.transform
        if not event_dim:
            loc, spread = loc.squeeze(-1), spread.squeeze(-1)
        if isinstance(transform, ToInterval) and self.support.discrete:
            if ceiling is not None:
                ceiling = ceiling.reshape(ceiling.shape + (1,) * (1 + event_dim))
            counts = RoundedNormal(loc, spread, transform, ceiling)
            components = dist.Independent(counts, 1, validate_args=False) if event_dim else counts
            return SoftmaxMixture(logits.to(loc.dtype), components, validate_args=False)
        if self.diagonal:
            base = GaussianMixture(logits, loc, spread, event_dim, validate_args=False)
        else:
            base = GaussianMixture(logits, loc, whitening=spread, validate_args=False)
        return base if transform is None else TransformedMixture(base, transform, False)


def correlation_factor(residuals: Tensor, floor: Tensor | float) -> Tensor:
    """A Cholesky factor of standardised residuals' covariance, which outliers cannot sway."""
    clipped, (count, size) = residuals.clamp(-10, 10), residuals.shape
    moments = clipped.T @ clipped / count
    moments = torch.lerp(
        moments, moments.diag().diag(), min(size / count, 1.0) if count < 4 * size else 0.0
    )
    return torch.linalg.cholesky(
        moments + torch.eye(size).to(moments) * (floor**2 + 1e-6)
    ).contiguous()


def _ties(values: Tensor) -> tuple[Tensor, Tensor]:
    """For each column: the grid that it was rounded to, or 0; and whether one value is a spike."""
    gaps, spikes = [], []
    for column in sort(values.T):
        distinct, counts = column.unique_consecutive(return_counts=True)
        spikes.append(len(distinct) > 1 and bool(counts.max() > max(0.05 * len(column), 10)))
        steps = torch.nn.functional.pad(distinct.diff(), (1, 1), value=math.inf)
        nearest = torch.minimum(steps[:-1], steps[1:])[counts > 1]
        rounded = len(distinct) > 1 and len(nearest) >= 0.1 * len(distinct)
        gaps.append(float(nearest.min()) if rounded else 0.0)
    return values.new_tensor(gaps), torch.tensor(spikes, device=values.device)
