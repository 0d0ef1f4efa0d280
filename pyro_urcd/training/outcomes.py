"""Reading outcomes, and choosing the family that suits them."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from ..data.arrays import as_array, as_numbers, is_missing, is_text, require, require_finite
from ..data.supports import Support
from ..nn import Family, Labels, MovingGaussians
from ..nn.families import label_codes, label_values

_MAX_LABELS = 1000  # a longer range of integers is treated as counts


def read_outcomes(
    y: Any, draws: Any, names: list[Any] | None = None
) -> tuple[Tensor, list[Any] | None]:
    """Outcomes `(n, S, *event)`; text becomes codes into the names that are also returned."""
    if (y is None) == (draws is None):
        raise ValueError("pass either y, one outcome for each input, or draws=, several")
    name, given = ("y", y) if draws is None else ("draws", draws)
    if names or is_text(given):
        array = as_array(name, given)
        require(torch.from_numpy(~is_missing(array)), name, "has a missing value")
        names = names or sorted(set(array.flat[:].tolist()), key=lambda v: (isinstance(v, str), v))
        given = label_codes(name, array, names)
    values = as_numbers(name, given).detach()
    shapes = "(n,) or (n, D)" if draws is None else "(n, S) or (n, S, D)"
    if values.dim() - (draws is not None) not in (1, 2) or not values.numel():
        raise ValueError(
            f"{name} must have shape {shapes} and not be empty, got {tuple(values.shape)}"
        )
    require_finite(values, name)
    return values.unsqueeze(1) if draws is None else values, names


def default_family(
    draws: Tensor, names: list[Any] | None, support: Any, num_components: int
) -> Family:
    """Labels for text, booleans and finite ranges of integers; otherwise Gaussians."""
    event_shape = draws.shape[2:]
    if names is not None:
        if event_shape.numel() != 1:
            raise ValueError("text outcomes must be one label for each draw, not several columns")
        return Labels(label_values(names).reshape(-1, *event_shape), names)
    if support is constraints.one_hot:
        require(support.check(draws), "the outcome", "is not a one-hot vector")
        return Labels(torch.eye(event_shape[0]))
    if support is None and draws.dtype == torch.bool:
        support = constraints.boolean
    base = Support.read(support, event_shape.numel())
    if base.discrete and event_shape.numel() == 1 and base.high[0] - base.low[0] < _MAX_LABELS:
        inside = base.contains(draws.double().reshape(*draws.shape[:2], 1))
        require(inside, "the outcome", f"is outside the support, {base},")
        values = torch.arange(int(base.low[0]), int(base.high[0]) + 1).reshape(-1, *event_shape)
        integers = not draws.is_floating_point() and draws.dtype != torch.bool
        return Labels(values if integers else values.to(torch.get_default_dtype()))
    return MovingGaussians(num_components, event_shape, support=base)
