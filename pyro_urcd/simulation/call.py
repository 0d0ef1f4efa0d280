"""A model's arguments, by name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..nn.arrays import as_numbers, narrow_columns


@dataclass(frozen=True)
class Call:
    """Arguments for a model, with arrays held as tensors.

    Attributes:
        values: Every argument by name; the first `num_positional` are passed by position.
        originals: The arguments that were converted, as the user gave them.
        as_given: Whether the model gets them back as NumPy or pandas, because it needs that.
    """

    values: dict[str, Any]
    num_positional: int
    originals: dict[str, Any] = field(default_factory=dict)
    as_given: bool = False

    @classmethod
    def bind(cls, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> "Call":
        if not callable(model):
            raise TypeError(f"model must be callable, got {type(model).__name__}")
        given = dict(zip(parameter_names(model, len(args)), args, strict=False))
        if repeated := given.keys() & (kwargs or {}):
            raise TypeError(f"model_kwargs repeats the positional arguments {sorted(repeated)}")
        given |= kwargs or {}
        for name, value in list(given.items()):  # each argument is traced by its identity
            if isinstance(value, Tensor) and sum(value is other for other in given.values()) > 1:
                given[name] = value.clone()
        lengths = {len(v) for v in given.values() if getattr(v, "ndim", 0)}
        tensors = {name: _as_tensor(name, value, lengths) for name, value in given.items()}
        converted = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        return cls(given | converted, len(args), {name: given[name] for name in converted})

    def __call__(self, function: Callable[..., Any]) -> Any:
        values = self.values
        if self.as_given:
            values = values | {n: _like(v, values[n]) for n, v in self.originals.items()}
        items = list(values.items())
        return function(
            *(v for _, v in items[: self.num_positional]), **dict(items[self.num_positional :])
        )

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {n: v for n, v in self.values.items() if isinstance(v, Tensor) and v.dim()}

    def widened(self) -> "Call":
        """The call with converted arrays in float64."""
        return self.with_values({n: as_numbers(n, v) for n, v in self.originals.items()})

    def with_values(self, values: Mapping[str, Any]) -> "Call":
        return replace(self, values={**self.values, **values})


def parameters_of(model: Any) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(
            model.forward if isinstance(model, nn.Module) else model
        ).parameters
    except ValueError:  # built-in functions have no signature
        return {}


def parameter_names(model: Any, count: int) -> list[str]:
    """Names for at least `count` positional arguments; x, x1, … where the model gives none."""
    parameters = parameters_of(model)
    names = [
        n for n, p in parameters.items() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    spare = (f"x{index or ''}" for index in range(len(names), count))
    return names + [f"{name}_" if name in parameters else name for name in spare]


def _as_tensor(name: str, value: Any, lengths: set[int]) -> Tensor | None:
    """Numeric data as a tensor. Lists of integers may be settings, unless they match the rows."""
    is_list = isinstance(value, list)
    if isinstance(value, Tensor) or not (is_list or getattr(value, "ndim", 0) > 0):
        return None
    if is_list and (not value or not isinstance(value[0], int | float | list | np.number)):
        return None
    try:
        tensor = as_numbers(name, value)
    except ValueError:
        return None
    if tensor.is_floating_point():
        return narrow_columns(tensor)
    return None if is_list and lengths and len(value) not in lengths else tensor


def _like(original: Any, tensor: Tensor) -> Any:
    """The tensor in the container and precision of `original`."""
    if len(original) == len(tensor) and torch.equal(as_numbers("", original).to(tensor), tensor):
        return original
    array = tensor.numpy().astype(np.asarray(original[:1]).dtype)
    if hasattr(original, "columns"):
        return type(original)(array, columns=original.columns).astype(original.dtypes)
    if hasattr(original, "iloc"):
        return type(original)(array, name=original.name)
    return array.tolist() if isinstance(original, list) else array


@dataclass(frozen=True)
class RowLayout:
    """Which arguments hold one entry for each row, and which count the rows."""

    size: int
    aligned: tuple[str, ...]
    counts: tuple[str, ...] = ()

    def select(
        self, call: Call, rows: Tensor, replacements: Mapping[str, Tensor] | None = None
    ) -> Call:
        """The call at these rows, or with `replacements` as some arguments' rows."""
        chosen = {
            name: call.values[name][rows.to(call.values[name].device)] for name in self.aligned
        }
        return call.with_values(
            {**chosen, **dict.fromkeys(self.counts, len(rows)), **(replacements or {})}
        )

    def resize(self, call: Call, size: int) -> Call:
        """The call with its rows cut short or repeated."""
        return self.select(call, torch.arange(size) % self.size)
