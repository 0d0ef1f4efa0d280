"""A model's arguments, by name."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import frames
from ..data.arrays import as_numbers, narrow_columns
from ..internals import unwrapped

Model = Callable[..., Any]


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
    def bind(cls, model: Model, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> "Call":
        if not callable(model):
            raise TypeError(f"model must be callable, got {type(model).__name__}")
        given = dict(zip(parameter_names(model, len(args)), args, strict=False))
        if repeated := given.keys() & (kwargs or {}):
            raise TypeError(f"model_kwargs repeats the positional arguments {sorted(repeated)}")
        given |= kwargs or {}
        given |= {n: v[()] for n, v in given.items() if isinstance(v, np.ndarray) and not v.ndim}
        tensors = {name: _as_tensor(name, value) for name, value in given.items()}
        converted = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        return cls(given | converted, len(args), {name: given[name] for name in converted})

    def __call__(self, function: Model) -> Any:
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

    @property
    def numbers(self) -> dict[str, Any]:
        """The arguments that are plain numbers. Flags are not."""
        kinds = int, float, np.number
        return {
            n: v for n, v in self.values.items() if isinstance(v, kinds) and type(v) is not bool
        }

    @property
    def opaque(self) -> list[str]:
        """The numeric arguments that the model does not get as tensors."""
        return [*self.numbers, *(self.originals if self.as_given else ())]

    def columns(self, name: str) -> tuple[str, ...] | None:
        return tuple(frames.column_names(name, self.originals.get(name)) or ()) or None

    def variants(self) -> Iterator["Call"]:
        """The forms in which a model may need its arguments, the usual one first."""
        ids = [id(value) for value in self.values.values() if isinstance(value, Tensor)]
        if twins := {n: v.clone() for n, v in self.values.items() if ids.count(id(v)) > 1}:
            yield from self.with_values(twins).variants()  # each is traced by its identity
            return
        yield self
        if not self.originals:
            return
        yield self.with_values({n: as_numbers(n, v) for n, v in self.originals.items()})
        lists = {
            name: value for name, value in self.originals.items() if isinstance(value, list | tuple)
        }
        whole = {name: v for name, v in lists.items() if not self.values[name].is_floating_point()}
        for settings in [*({name: value} for name, value in whole.items()), whole, lists]:
            others = {n: v for n, v in self.originals.items() if n not in settings}
            yield Call(self.values | settings, self.num_positional, others)
        yield replace(self, as_given=True)

    def with_values(self, values: Mapping[str, Any]) -> "Call":
        return replace(self, values={**self.values, **values})


def parameters_of(model: Model) -> Mapping[str, inspect.Parameter]:
    model = unwrapped(model)
    function = model.forward if isinstance(model, nn.Module) else model
    try:
        return inspect.signature(function).parameters
    except ValueError:  # built-in functions have no signature
        return {}


def parameter_names(model: Model, count: int) -> list[str]:
    """Names for at least `count` positional arguments; x, x1, … where the model gives none."""
    parameters = parameters_of(model)
    names = [
        n for n, p in parameters.items() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    spare = (f"x{index or ''}" for index in range(len(names), count))
    return names + [f"{name}_" if name in parameters else name for name in spare]


def _as_tensor(name: str, value: Any) -> Tensor | None:
    """An array, frame or list of numbers as a tensor."""
    is_data = isinstance(value, tuple) and all(isinstance(item, float) for item in value)
    is_list = isinstance(value, list) or is_data
    is_array = getattr(value, "ndim", 0) > 0 or frames.is_tabular(value)
    if isinstance(value, Tensor) or not (is_list or is_array):
        return None
    if is_list and (not value or not isinstance(value[0], int | float | list | np.number)):
        return None
    try:
        tensor = as_numbers(name, value)
    except ValueError:
        return None
    return narrow_columns(tensor) if tensor.is_floating_point() else tensor


def _like(original: Any, tensor: Tensor) -> Any:
    """The tensor in the container and precision of `original`."""
    if len(original) == len(tensor) and torch.equal(as_numbers("", original).to(tensor), tensor):
        return original
    if frames.is_tabular(original):
        return frames.frame_like(original, tensor.numpy())
    array = tensor.numpy().astype(np.asarray(original[:1]).dtype)
    return array.tolist() if isinstance(original, list | tuple) else array


def leaves(value: Any) -> list[Any]:
    """The items of nested dicts, lists and tuples; a dict's keys too, in a fixed order."""
    if isinstance(value, dict):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


def are_equal(first: Any, second: Any) -> bool:
    """Whether two arguments hold the same values, whatever their containers and precision."""
    if all(isinstance(value, dict | list | tuple) for value in (first, second)):
        ours, theirs = leaves(first), leaves(second)
        return len(ours) == len(theirs) and all(map(are_equal, ours, theirs))
    if first is second or not (hasattr(first, "shape") or hasattr(second, "shape")):
        return first is second or bool(first == second)
    try:
        a, b = (as_numbers("", value).cpu() for value in (first, second))
    except ValueError:  # text, or a container of other things
        return np.array_equal(first, second)
    if a.shape != b.shape or not a.numel():
        return a.shape == b.shape
    # Rounding may differ, but not by as much as timestamps or large codes differ from one another.
    eps = max((torch.finfo(t.dtype).eps for t in (a, b) if t.is_floating_point()), default=0)
    a, b = a.double(), b.double()
    spread = float(b.nan_to_num(0, 0, 0).std(correction=0)) or math.inf
    is_close = (a - b).abs() <= (8 * eps * b.abs()).clamp(max=1e-3 * spread)
    return bool((is_close | (a == b) | (a.isnan() & b.isnan())).all())
