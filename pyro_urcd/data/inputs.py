"""The arguments of a law, read into columns of numbers and of category codes."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import frames
from ..distributions.tensors import broadcast_shapes
from ..internals import all_true, under_transform
from .arrays import as_array, as_numbers, holds_labels, require, require_finite
from .categories import UNKNOWN, codes_of, factorize, in_order, is_blank, refuse_numerals

_MAX_NUMERALS = 30  # so many numbered groups can still be learned one by one


@dataclass
class Argument:
    """How to read one argument.

    Attributes:
        shape: The shape of one row.
        columns: A frame's column names, by which later frames are matched.
        levels: The categories of each categorical column, by position. None stands for a gap.
        closed: The columns in which an unseen category is an error, because the law has no answer.
        allows_missing: Whether the law has learned what to say when values are missing.
    """

    name: str
    shape: tuple[int, ...]
    columns: list[str] | None = None
    levels: dict[int, list[Any]] = field(default_factory=dict)
    closed: Sequence[int] = ()
    allows_missing: bool = False

    @classmethod
    def describe(cls, name: str, value: Any, categorical: Collection[Any] = ()) -> "Argument":
        """Learn the layout from training data. `categorical` holds column names or positions."""
        value = _with_shape(name, value)
        if not value.shape or not value.shape[0]:
            raise ValueError(f"{name} has no rows: its shape is {tuple(value.shape)}")
        self = cls(name, tuple(value.shape[1:]), frames.column_names(name, value))
        declared = {self._position(key) for key in categorical}
        if not declared and (isinstance(value, Tensor) or _is_numeric_array(value)):
            return self
        for index, column in enumerate(self.split(value)):
            array = as_array(name, column)
            if index not in declared and not frames.is_categorical(column):
                if not holds_labels(array) and not frames.is_text(column):
                    continue
                key = self.columns[index] if self.columns else index
                remedy = f"If they name categories, pass categorical=[{key!r}]"
                refuse_numerals(self.title(index), array, _MAX_NUMERALS, remedy)
            self.levels[index] = in_order([v for v in factorize(array)[0] if v is not None])
        return self

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _position(self, key: Any) -> int:
        if self.columns and str(key) in self.columns:
            return self.columns.index(str(key))
        is_integer = isinstance(key, int | np.integer) and not isinstance(key, bool)
        if is_integer and -self.size <= key < self.size:
            return int(key) % self.size
        raise ValueError(f"categorical names {key!r}, which is no column of {self.name}")

    def title(self, index: int) -> str:
        if not self.shape:
            return self.name
        return f"{self.name} (column {self.columns[index] if self.columns else index!r})"

    def split(self, value: Any) -> list[Any]:
        """The columns of a value whose own are in order."""
        if (series := frames.series_of(self.name, value)) is not None:
            return series
        if self.size == 1 and len(np.shape(value)) == 1 and not isinstance(value, list | tuple):
            return [value]
        array = value if isinstance(value, Tensor) else as_array(self.name, value)
        return list(array.reshape(-1, self.size).T)

    def _codes(self, index: int, column: Any) -> Tensor:
        levels, title = self.levels[index], self.title(index)
        if isinstance(column, Tensor) and all(isinstance(v, int | float) for v in levels):
            if not under_transform():
                self._require_usable(column, title)
            # Fractions are compared in single precision, in which they may come.
            dtype = torch.float32 if any(level % 1 for level in levels) else torch.float64
            known = torch.tensor([*levels, math.inf], dtype=dtype, device=column.device)
            values = column.detach().to(dtype)
            rank = torch.searchsorted(known, values.nan_to_num().contiguous())
            codes = (rank + 1) * (known[rank] == values)
        else:
            labels = as_array(title, column)
            codes = torch.from_numpy(codes_of(title, labels, levels))
            if not self.allows_missing and not codes.all():
                require(torch.from_numpy(~is_blank(labels)), title, "has a missing value")
        if index in self.closed and not all_true(codes != UNKNOWN):
            row = int((codes == UNKNOWN).nonzero()[0])
            raise ValueError(
                f"{title} has an unseen category in row {row}; for a new group, "
                "distill with resample= naming the groups' latents"
            )
        return codes

    def _batch_shape(self, shape: tuple[int, ...], is_table: bool) -> tuple[int, ...]:
        if is_table and self.shape in ((), (1,)) and shape and shape[1:] in ((), (1,)):
            return shape[:1]  # one column, whether or not it has an axis of its own
        cut = len(shape) - len(self.shape)
        if cut < 0 or shape[cut:] != self.shape:
            raise ValueError(
                f"{self.name} has shape {shape}, but each row must have shape {self.shape}"
            )
        return shape[:cut]

    def read(self, value: Any, is_table: bool = True) -> tuple[Tensor, Tensor]:
        """Numbers `(*batch, d)`, with NaN for gaps, and codes `(*batch, c)`.

        Args:
            is_table: False for a latent variable, whose last axis is never taken for a column.
        """
        value = _with_shape(self.name, frames.select(self.name, value, self.columns))
        batch = self._batch_shape(tuple(value.shape), is_table)
        if not self.levels and not frames.column_names(self.name, value):
            numbers = self._numbers(self.name, value).reshape(*batch, self.size)
            return numbers, numbers.new_zeros(*batch, 0, dtype=torch.long)
        columns = self.split(value)
        numeric = [index for index in range(self.size) if index not in self.levels]
        parts = [self._numbers(self.title(index), columns[index]).double() for index in numeric]
        codes = [self._codes(index, columns[index]) for index in sorted(self.levels)]
        nothing = (parts or codes)[0].new_zeros(math.prod(batch), 0)
        return (
            (torch.stack(parts, -1) if parts else nothing.double()).reshape(*batch, len(parts)),
            (torch.stack(codes, -1) if codes else nothing.long()).reshape(*batch, len(codes)),
        )

    def _numbers(self, title: str, value: Any) -> Tensor:
        numbers = as_numbers(title, value)
        # An inference engine may try any value of a latent, and rejects the result by itself.
        if not numbers.requires_grad and not under_transform():
            self._require_usable(numbers, title)
        return numbers

    def _require_usable(self, numbers: Tensor, title: str) -> None:
        if not self.allows_missing:
            require_finite(numbers, title)
        elif numbers.is_floating_point() and not numbers.detach().sum().isfinite():
            require(~numbers.isinf(), title, "has inf")


def _with_shape(name: str, value: Any) -> Any:
    return value if hasattr(value, "shape") else as_array(name, value)


def _is_numeric_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


@dataclass
class Signature:
    """The arguments of a law, in order.

    Attributes:
        latents: The names of those that are latent sites.
        ceiling: The position of one that bounds a count from above, as a number of trials does.
    """

    arguments: list[Argument]
    latents: Sequence[str] = ()
    ceiling: int | None = None

    @property
    def num_numbers(self) -> int:
        return sum(argument.size - len(argument.levels) for argument in self.arguments)

    @property
    def num_levels(self) -> list[int]:
        """The number of categories of each categorical column."""
        return [len(a.levels[index]) for a in self.arguments for index in sorted(a.levels)]

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        names = [argument.name for argument in self.arguments]
        if len(names) > 1 and len(args) == 1 and isinstance(args[0], tuple) and not kwargs:
            args = args[0]  # all of them as one tuple
        if len(args) > len(names) or set(kwargs) != set(names[len(args) :]):
            raise TypeError(
                f"the law takes ({', '.join(names)}), but got {len(args)} positional "
                f"arguments and the keywords {list(kwargs)}"
            )
        return [*args, *(kwargs[name] for name in names[len(args) :])]

    def read(self, values: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """All arguments' numbers and codes, with their batch shapes broadcast."""
        parts = [
            a.read(v, a.name not in self.latents)
            for a, v in zip(self.arguments, values, strict=True)
        ]
        if len(parts) == 1:
            return parts[0]
        shapes = {
            a.name: tuple(part[0].shape[:-1]) for a, part in zip(self.arguments, parts, strict=True)
        }
        try:
            batch = broadcast_shapes(*shapes.values())
        except ValueError:
            raise ValueError(f"the arguments' rows do not line up: {shapes}") from None
        device = next((v.device for v in values if isinstance(v, Tensor)), None)
        numbers = torch.cat([n.to(device, torch.float64).expand(*batch, -1) for n, _ in parts], -1)
        return numbers, torch.cat([c.to(device).expand(*batch, -1) for _, c in parts], -1)
