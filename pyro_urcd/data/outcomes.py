"""A law's outcomes as users hold them: columns by name, and labels as text."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from .. import frames
from .arrays import as_array, as_numbers, holds_labels, require, require_finite
from .categories import UNKNOWN, codes_of, common_levels, factorize, is_blank, refuse_numerals

_MAX_NUMERALS = 10  # more would be measurements, which a classifier would not keep in order


@dataclass
class Outcomes:
    """How to read outcomes.

    Attributes:
        columns: A frame's column names, by which later frames are matched.
        labels: The classes of each coordinate that holds labels, by position.
    """

    columns: list[str] | None = None
    labels: dict[int, list[Any]] = field(default_factory=dict)

    @classmethod
    def describe(cls, name: str, value: Any, event_axis: int) -> "Outcomes":
        """Learn the layout from training data, whose coordinates lie along `event_axis`."""
        self = cls(frames.column_names(name, value) if event_axis == 1 else None)
        parts = _coordinates(name, value, event_axis)
        for index, part in enumerate(parts):
            array = as_array(name, part)
            is_flag = array.dtype == bool and len(parts) > 1
            if not (is_flag or frames.is_categorical(part) or holds_labels(array)):
                continue
            if not frames.is_categorical(part) and array.ndim:
                remedy = "If they are classes, give them a categorical type"
                refuse_numerals(self._title(name, index), array, _MAX_NUMERALS, remedy)
            distinct, positions = factorize(array.reshape(-1))
            self.labels[index] = common_levels(distinct, np.bincount(positions).tolist(), 1)
        return self

    def _title(self, name: str, index: int) -> str:
        return f"{name} (column {self.columns[index]!r})" if self.columns else name

    def read(self, name: str, value: Any, event_axis: int | None = 1) -> Tensor:
        """Numbers, with columns in order and labels as the law draws them.

        Args:
            event_axis: The axis of the coordinates, if there is one with this number.
        """
        value = frames.select(name, value, self.columns)
        if not self.labels:
            return as_numbers(name, value)
        parts = _coordinates(name, value, event_axis)
        if len(parts) == 1 and list(self.labels) == [0]:
            return self._values(name, 0, value)
        numbers = [self._values(name, index, part).double() for index, part in enumerate(parts)]
        return torch.stack(numbers, -1)

    def _values(self, name: str, index: int, part: Any) -> Tensor:
        title = self._title(name, index)
        if index not in self.labels:
            return as_numbers(title, part)
        array = as_array(title, part)
        codes = torch.from_numpy(codes_of(title, array, self.labels[index]))
        if (codes == UNKNOWN).any():
            require(torch.as_tensor(~is_blank(array)), title, "has a missing value")
            require(codes != UNKNOWN, title, "has a label that the law does not know")
        return label_values(self.labels[index])[codes - 1]

    def __call__(self, law: Distribution, value: Any) -> Any:
        """A value as `law.log_prob` and `law.cdf` take it."""
        if not isinstance(value, Tensor | int | float):
            value = frames.select("value", value, self.columns)
            has_text = self.labels and holds_labels(as_array("value", value))
            if has_text or frames.column_names("value", value):
                value = self.read("value", value, np.ndim(value) - 1 if law.event_shape else None)
        shape = np.shape(value)
        if len(law.batch_shape) != 1 or law.event_shape or shape != (*law.batch_shape, 1):
            return value
        if shape[0] > 1 and not _is_enumeration(law, value):
            raise ValueError(
                f"value has shape {tuple(shape)}, which would score every outcome under each of "
                f"the {shape[0]} rows' laws. Pass value[:, 0] for one outcome a row, or expand it "
                f"to {shape[0], shape[0]} for all pairs"
            )
        return value


def _is_enumeration(law: Distribution, value: Any) -> bool:
    """Whether Pyro is summing over the law's values, which are as many as the rows by chance."""
    is_possible = law.has_enumerate_support and isinstance(value, Tensor)
    return is_possible and torch.equal(value, law.enumerate_support(expand=False))


def _coordinates(name: str, value: Any, event_axis: int | None) -> list[Any]:
    """The outcomes of each coordinate."""
    series = frames.series_of(name, value)
    if series is not None and event_axis == 1:
        return series
    if frames.is_categorical(value):
        return [value]
    array = as_array(name, value)
    if array.ndim - 1 == event_axis:
        return list(np.moveaxis(array, -1, 0))
    return [array]


def label_values(labels: list[Any]) -> Tensor:
    """What a law draws for each label: a number itself, and anything else its position."""
    if all(isinstance(label, int | float) for label in labels):
        return torch.tensor(labels) + 0
    return torch.arange(len(labels))


def read_outcomes(y: Any, draws: Any, layout: Outcomes | None = None) -> tuple[Tensor, Outcomes]:
    """Outcomes `(n, S, *event)`, and their layout, which is learned from them if it is None."""
    if (y is None) == (draws is None):
        raise ValueError("pass either y, one outcome for each input, or draws=, several")
    name, given, event_axis = ("y", y, 1) if draws is None else ("draws", draws, 2)
    if layout is None:
        layout = (
            Outcomes() if isinstance(given, Tensor) else Outcomes.describe(name, given, event_axis)
        )
    values = layout.read(name, given, event_axis).detach()
    if values.dim() - event_axis not in (0, 1) or not values.numel():
        shapes = "(n,) or (n, D)" if draws is None else "(n, S) or (n, S, D)"
        raise ValueError(
            f"{name} must have shape {shapes} and not be empty, got {tuple(values.shape)}"
        )
    require_finite(values, name)
    return values.unsqueeze(1) if draws is None else values, layout
