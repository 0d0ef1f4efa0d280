"""The inputs that a distilled law has learned, and the refusal of others."""

import warnings

import pyro
import torch
from torch import Tensor, nn

from ...data.inputs import Signature
from ...internals import all_true, under_transform

_SLACK = 0.02  # of a column's range, since the extremes of random draws fall a little short
_PATIENCE = 300  # calls in a row outside the domain, which an inference's warm-up seldom makes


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
        self.is_ignored, self._calls_outside = False, 0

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
        rounding = 1e-6 * torch.maximum(low.abs(), high.abs())
        on_grid = rounding.minimum(self.step / 100)
        self.slack = torch.where(self.step > 0, on_grid, rounding + _SLACK * (high - low))

    def _holds(self, numbers: Tensor) -> Tensor:
        excess = (numbers - numbers.clamp(self.low, self.high)).abs()
        if self.step.any():
            offset = ((numbers - self.low + self.step / 2) % self.step - self.step / 2).abs()
            excess = excess + offset.nan_to_num(0)
        return ~(excess > self.slack)

    def check(self, numbers: Tensor, signature: Signature) -> None:
        """Refuse inputs outside the box. Inference, which may try any value, is let through."""
        if torch.jit.is_tracing():
            return
        holds = self._holds(numbers.detach().double())
        if all_true(holds):
            self._calls_outside = 0
            return
        columns = [(a, i) for a in signature.arguments for i in range(a.size) if i not in a.levels]
        is_latent = torch.tensor([argument.name in signature.latents for argument, _ in columns])
        in_model = pyro.poutine.runtime.am_i_wrapped()
        if in_model and not signature.latents:
            is_latent |= numbers.requires_grad or under_transform()
        is_excused = is_latent.to(holds.device) & (in_model or numbers.requires_grad)
        is_refused = not all_true(holds | is_excused)
        self._calls_outside += 1
        if not is_refused and self._calls_outside != _PATIENCE:
            return
        fine = holds | is_excused if is_refused else holds
        column = next(c for c in range(len(columns)) if not all_true(fine[..., c]))
        problem = self._problem(columns[column][0].title(columns[column][1]), column)
        if not is_refused:
            message = f"{problem}, in {_PATIENCE} calls in a row, so the inference is not valid"
            return warnings.warn(f"{message}; distill under a wider prior", stacklevel=5)
        if not under_transform():
            row = int((~fine[..., column]).flatten().nonzero()[0])
            problem += f": row {row} has {float(numbers.detach()[..., column].flatten()[row]):g}"
        raise ValueError(f"{problem}. Distill on such inputs too, or pass extrapolate=True")

    def _problem(self, title: str, column: int) -> str:
        low, high, step = (float(values[column]) for values in (self.low, self.high, self.step))
        known = f"the {'whole numbers' if step else 'range'} from {low:g} to {high:g}"
        if step == high - low:
            known = f"only {low:g}" + f" and {high:g}" * (high > low)
        return f"{title} is outside what the law learned, which is {known}"
