"""The scale on which each column of simulated data is learned, and the cells of discrete ones."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...data.scaling import median_and_spread, thin
from ...transport.line import sort

_ATOM_SHARE = 0.02  # of the values at an extreme, from which it counts as censored
_HEAVY = 20  # deviations, beyond which a value may call for a logarithm
_MAX_LEVELS = 10_000
_LEAST_GAIN = 0.02  # in nats for each value, that a transform must bring


class Cells(NamedTuple):
    """Transformed values, and how far their cells reach down and up: zero for a plain real."""

    values: Tensor
    below: Tensor
    above: Tensor

    def take(self, index: Tensor | tuple[object, ...]) -> "Cells":
        return Cells(*(part[index] for part in self))  # type: ignore[index]


class Columns(NamedTuple):
    """For each column, `u = (x − origin) / unit` under a signed Box–Cox transform of `1 + |u|`.

    Attributes:
        step: The spacing of a column that lies on a grid, as counts do; or zero.
        floor: A least value that recurs, and stands for all below it; or −inf.
        ceiling: Likewise for the largest.
        least: The smallest value that may be drawn.
        anchor: A point of the grid.
    """

    origin: Tensor
    unit: Tensor
    power: Tensor
    step: Tensor
    floor: Tensor
    ceiling: Tensor
    least: Tensor
    anchor: Tensor

    @classmethod
    def choose(cls, values: Tensor, inputs: Tensor, outcomes: Tensor) -> "Columns":
        """Grids and atoms follow from all `values` `(n, D)`.

        The transform is the one under which `outcomes` are most nearly a smooth function of
        their standardised `inputs` plus Gaussian noise of one size.
        """
        values, outcomes = values.double(), thin(outcomes, 4000).double()
        found = torch.tensor([_support(column) for column in sort(thin(values).T)])
        step, floor, ceiling, smallest = found.to(values).T
        median, spread = median_and_spread(outcomes)
        spread = torch.where(spread > 0, spread, values.std(0))
        lowest, zero = values.amin(0), torch.zeros_like(median)
        least = torch.where(lowest >= 0, 0, -math.inf).maximum(floor)
        plain = cls(median, spread, zero + 1, step, floor, ceiling, least, lowest)
        is_heavy = ((outcomes - median).abs() > _HEAVY * spread).any(0)
        candidates = [plain, plain._replace(power=1 - is_heavy.double())]
        for power in (0.5, 0.0):
            unit = (0.1 * smallest).maximum(step / 2)
            other = plain._replace(origin=-step / 2, unit=unit, power=zero + power)
            candidates.append(
                cls(*(a.where(lowest >= 0, b) for a, b in zip(other, plain, strict=True)))
            )
        inputs = thin(inputs, 4000).double().clamp(-5, 5)
        basis, neighbours = _quadratic_basis(inputs), _neighbours(inputs.float())
        scores = torch.stack([own._fit(basis, neighbours, outcomes) for own in candidates])
        scores[0] += _LEAST_GAIN
        scores[-1] -= 1.0 * (step > 0)  # the root makes counts more nearly Gaussian than the log
        best = scores.nan_to_num(-math.inf).argmax(0, keepdim=True)
        return cls(*(torch.stack(own).gather(0, best)[0] for own in zip(*candidates, strict=True)))

    @property
    def is_discrete(self) -> Tensor:
        """Which columns have cells."""
        return (self.step > 0) | self.floor.isfinite() | self.ceiling.isfinite()

    def _fit(self, basis: Tensor, neighbours: Tensor, outcomes: Tensor) -> Tensor:
        """Each column's profile log-likelihood, with values on a grid spread over their cells.

        What a quadratic leaves of the signal is alike for neighbours, and cancels between them.
        """
        jitter = ((torch.arange(len(outcomes)) * 0.618034) % 1 - 0.5).to(outcomes).unsqueeze(1)
        outcomes = outcomes + self.step * jitter
        values = self._forward(outcomes)
        residuals = values - basis @ (basis.T @ values)
        variance = (residuals - residuals[neighbours]).square().mean(0)
        sizes = ((outcomes - self.origin).abs() / self.unit).log1p().mean(0)
        return (self.power - 1) * sizes - self.unit.log() - variance.log() / 2

    def _forward(self, x: Tensor) -> Tensor:
        u = (x - self.origin) / self.unit
        size = u.abs().log1p()
        return u.sign() * torch.where(
            self.power > 0, (self.power * size).expm1() / self.power, size
        )

    def encode(self, x: Tensor) -> Cells:
        x = x.double()
        values = self._forward(x)
        below = (self._forward(x - self.step / 2) - values).where(x > self.floor, -math.inf)
        above = (self._forward(x + self.step / 2) - values).where(x < self.ceiling, math.inf)
        return Cells(values, below, above)

    def decode(self, values: Tensor) -> Tensor:
        """The data whose cells hold these values."""
        size = values.double().abs()
        size = torch.where(self.power > 0, (self.power * size).log1p() / self.power, size)
        x = self.origin + self.unit * values.sign() * size.clamp(max=40).expm1()
        on_grid = self.anchor + self.step * ((x - self.anchor) / self.step).round()
        return torch.where(self.step > 0, on_grid, x).clamp(self.least, self.ceiling)


def _support(ordered: Tensor) -> tuple[float, float, float, float]:
    """A sorted column's grid step, floor and ceiling, and its smallest positive value."""
    distinct, counts = ordered.unique_consecutive(return_counts=True)
    step = 0.0
    for size in (float(distinct.diff().min()), 1.0) if len(distinct) < len(ordered) else ():
        levels = (distinct - distinct[0]) / size
        if (size == 1 or levels[-1] <= _MAX_LEVELS) and (
            levels - levels.round()
        ).abs().max() < 0.02:
            step = size
            break
    is_atom = counts[[0, -1]] > max(_ATOM_SHARE * len(ordered), 2)
    floor = float(distinct[0]) if is_atom[0] or (step and distinct[0] == 0) else -math.inf
    ceiling = float(distinct[-1]) if is_atom[1] else math.inf
    positive = distinct[distinct > 0]
    return step, floor, ceiling, float(positive[0]) if len(positive) else 1.0


def _neighbours(inputs: Tensor) -> Tensor:
    return torch.cdist(inputs, inputs).fill_diagonal_(math.inf).argmin(1)


def _quadratic_basis(inputs: Tensor) -> Tensor:
    """Orthonormal columns that span constants, the inputs and, as far as rows allow, products."""
    first, second = torch.triu_indices(inputs.shape[1], inputs.shape[1], 1, device=inputs.device)
    terms = [
        inputs[:, :1] ** 0,
        inputs,
        inputs**2,
        inputs[:, first[:100]] * inputs[:, second[:100]],
    ]
    return torch.linalg.qr(torch.cat(terms, 1)[:, : max(len(inputs) // 5, 1)])[0]
