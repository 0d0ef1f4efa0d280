"""The inputs that a distilled law has learned, and the refusal of others."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import pyro
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from ...data.inputs import Signature
from ...internals import all_true, under_transform

_SLACK = 0.02  # of a column's range, since the extremes of random draws fall a little short
_PATIENCE = 300  # calls outside the domain, less a quarter of those inside; warm-up makes fewer


class OutsideDomain(ValueError):
    pass


class Domain(nn.Module):
    """A box around the training inputs. Until it `include`s any, it holds everything.

    Attributes:
        step: The spacing of a column's values if they lie on a grid, as flags and counts do; or 0.
        slack: How far a value may lie from the box or the grid.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.low: Tensor = nn.Buffer(torch.full((size,), -torch.inf, dtype=torch.float64))
        self.high: Tensor = nn.Buffer(-self.low)
        self.step: Tensor = nn.Buffer(torch.zeros_like(self.low))
        self.slack: Tensor = nn.Buffer(torch.zeros_like(self.low))
        self.is_ignored, self._strain = False, 0.0

    def include(self, numbers: Tensor, first: bool = False) -> None:
        """Widen the box to these rows, or start it from them."""
        numbers = numbers.double()
        if not first:
            numbers = torch.cat([numbers, self.low[None], self.high[None]])
        low, high = numbers.amin(0), numbers.amax(0)
        has_two = ((numbers == low) | (numbers == high)).all(0)
        step = torch.where(has_two, high - low, (numbers % 1 == 0).all(0).double())
        self.step = step if first else step.minimum(self.step)
        self.low, self.high = low, high
        rounding = torch.finfo(torch.float32).eps * torch.maximum(low.abs(), high.abs())
        on_grid = torch.where(self.step > 0, rounding.minimum(self.step / 100), rounding)
        self.slack = torch.where((self.step == 0) & (high > low), _SLACK * (high - low), on_grid)

    def _holds(self, numbers: Tensor) -> Tensor:
        excess = (numbers - numbers.clamp(self.low, self.high)).abs()
        if self.step.any():
            offset = ((numbers - self.low + self.step / 2) % self.step - self.step / 2).abs()
            excess = excess + offset.nan_to_num(0)
        return ~(excess > self.slack)

    def check(self, numbers: Tensor, signature: Signature) -> str | None:
        """Refuse inputs outside the box; or name the problem, if inference may be trying them."""
        if torch.jit.is_tracing():
            return None
        holds = self._holds(numbers.detach().double())
        if all_true(holds):
            self._strain = max(self._strain - 0.25, 0)
            return None
        columns = [(a, i) for a in signature.arguments for i in range(a.size) if i not in a.levels]
        in_model = pyro.poutine.runtime.am_i_wrapped()
        is_given = [argument.name in signature.latents for argument, _ in columns]
        is_excused = torch.tensor(is_given, device=holds.device) & (
            in_model or numbers.requires_grad
        )
        is_excused |= in_model and not signature.latents  # then any input may be inferred
        is_refused = not all_true(holds | is_excused)
        fine = holds | is_excused if is_refused else holds
        column = next(c for c in range(len(columns)) if not all_true(fine[..., c]))
        values = None if under_transform() else numbers.detach()[..., column].flatten()
        problem = self._problem(columns[column][0].title(columns[column][1]), column, values, fine)
        if is_refused:
            raise OutsideDomain(problem)
        self._strain += 1
        if self._strain >= _PATIENCE:
            self._strain = 0
            warnings.warn(
                f"inference keeps returning to where it is not valid: {problem}", stacklevel=5
            )
        return problem

    def _problem(self, title: str, column: int, values: Tensor | None, fine: Tensor) -> str:
        low, high, step = (float(own[column]) for own in (self.low, self.high, self.step))
        digits = 3 + int(math.log10(1 + abs(high) / (high - low))) if high > low else 10

        def shown(value: float) -> str:
            return np.format_float_positional(value, digits, fractional=False, trim="-")

        known = f"the {'whole numbers' if step else 'range'} from {shown(low)} to {shown(high)}"
        if step == high - low:
            known = f"only {shown(low)}" + f" and {shown(high)}" * (high > low)
        if values is not None:
            row = int((~fine[..., column]).flatten().nonzero()[0])
            known += f": row {row} has {shown(float(values[row]))}"
        remedy = "Distill on such inputs too, or pass extrapolate=True"
        return f"{title} is outside what the law learned, which is {known}. {remedy}"


class ForScoring(TorchDistribution):
    """A law outside its domain. Inference may score data with it, but nothing may draw from it."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = property(lambda self: self.law.support)
    mean = property(lambda self: self.law.mean)
    variance = property(lambda self: self.law.variance)

    def __init__(self, law: TorchDistribution, problem: str) -> None:
        self.law, self.problem = law, problem
        super().__init__(law.batch_shape, law.event_shape, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "ForScoring":
        return ForScoring(self.law.expand(batch_shape), self.problem)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.law.log_prob(value)

    def cdf(self, value: Tensor) -> Tensor:
        return self.law.cdf(value)

    def rsample(self, *_: object) -> NoReturn:
        raise OutsideDomain(self.problem)

    sample = icdf = rsample
