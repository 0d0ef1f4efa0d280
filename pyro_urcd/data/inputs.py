"""The arguments of a law, read into columns of numbers and of category codes."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..distributions.tensors import broadcast_shapes
from ..internals import all_true, under_transform
from .arrays import as_array, as_numbers, is_missing, is_text, require, require_finite

UNSEEN = 0  # the code of a category that training did not show


@dataclass
class Argument:
    """How to read one argument.

    Attributes:
        shape: The shape of one row.
        columns: A DataFrame's column names, by which later frames are matched.
        levels: The categories of each categorical column, by position.
        closed: The columns in which an unseen category is an error, because the law has no answer.
    """

    name: str
    shape: tuple[int, ...]
    columns: list[str] | None = None
    levels: dict[int, list[Any]] = field(default_factory=dict)
    closed: Sequence[int] = ()

    @classmethod
    def describe(cls, name: str, value: Any, categorical: Collection[Any] = ()) -> "Argument":
        """Learn the layout from training data. `categorical` holds column names or positions."""
        value = value if hasattr(value, "shape") else _from_list(name, value)
        if not value.shape or not value.shape[0]:
            raise ValueError(f"{name} has no rows: its shape is {tuple(value.shape)}")
        columns = [str(column) for column in value.columns] if hasattr(value, "columns") else None
        if columns and len(set(columns)) < len(columns):
            raise ValueError(f"{name} has repeated column names, which cannot be matched later")
        self = cls(name, tuple(value.shape[1:]), columns)
        declared = {self._position(key) for key in categorical}
        if declared or columns or is_text(value):
            for index, column in enumerate(self._split(value)):
                if index in declared or is_text(column):
                    array = self._labels(index, column)
                    self.levels[index] = sorted(
                        set(array.tolist()), key=lambda v: (isinstance(v, str), v)
                    )
        return self

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def _position(self, key: Any) -> int:
        if self.columns and str(key) in self.columns:
            return self.columns.index(str(key))
        if (
            isinstance(key, int | np.integer)
            and not isinstance(key, bool)
            and -self.size <= key < self.size
        ):
            return int(key) % self.size
        raise ValueError(f"categorical names {key!r}, which is no column of {self.name}")

    def title(self, index: int) -> str:
        if not self.shape:
            return self.name
        return f"{self.name} (column {self.columns[index] if self.columns else index!r})"

    def _split(self, value: Any) -> list[Any]:
        if hasattr(value, "columns"):
            return [value.iloc[:, index] for index in range(value.shape[1])]
        if hasattr(value, "iloc") and not self.shape:
            return [value]
        return list(value.reshape(-1, self.size).T)

    def _labels(self, index: int, column: Any) -> np.ndarray:
        array = as_array(self.name, column)
        require(torch.from_numpy(~is_missing(array)), self.title(index), "has a missing value")
        return array

    def _codes(self, index: int, column: Any) -> Tensor:
        levels = self.levels[index]
        if isinstance(column, Tensor) and not isinstance(levels[-1], str):
            if not under_transform():
                require_finite(column, self.title(index))
            known = torch.tensor(levels, dtype=torch.float64, device=column.device)
            rank = torch.searchsorted(known, column.detach().double().contiguous())
            codes = (rank + 1) * (known[rank.clamp(max=len(levels) - 1)] == column)
        else:
            lookup = {level: code for code, level in enumerate(levels, 1)}
            labels = self._labels(index, column).tolist()
            codes = torch.tensor([lookup.get(label, UNSEEN) for label in labels], dtype=torch.long)
        if index in self.closed and not all_true(codes != UNSEEN):
            row = int((codes == UNSEEN).nonzero()[0])
            raise ValueError(
                f"{self.title(index)} has an unseen category in row {row}; for a new group, "
                "distill with resample= naming the groups' latents"
            )
        return codes

    def ordered(self, value: Any) -> Any:
        """Order a DataFrame's columns, or the entries of one of its rows, as in training."""
        if not self.columns or not hasattr(value, "iloc"):
            return value
        labels = value.columns if hasattr(value, "columns") else value.index
        names = [str(label) for label in labels]
        wanted = self.columns
        if not hasattr(value, "columns"):
            return (
                value.iloc[[names.index(n) for n in wanted]] if set(wanted) <= set(names) else value
            )
        if unmatched := [name for name in wanted if names.count(name) != 1]:
            raise ValueError(f"{self.name} must have the columns {unmatched}, once each")
        return value.iloc[:, [names.index(name) for name in wanted]]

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
        """Numbers `(*batch, d)` and codes `(*batch, c)`. A latent variable is not a table."""
        value = value if hasattr(value, "shape") else _from_list(self.name, value)
        value = self.ordered(value)
        batch = self._batch_shape(tuple(value.shape), is_table)
        if hasattr(value, "iloc") and not hasattr(value, "columns") and self.shape:
            value = as_array(self.name, value)
        if self.levels or hasattr(value, "columns"):
            columns = self._split(value)
            parts = [
                self._numbers(self.title(i), c).double()
                for i, c in enumerate(columns)
                if i not in self.levels
            ]
            indices = [self._codes(index, columns[index]) for index in sorted(self.levels)]
            numbers = (
                torch.stack(parts, -1)
                if parts
                else indices[0].new_zeros(len(indices[0]), 0).double()
            )
        else:
            numbers, indices = self._numbers(self.name, value), []
        numbers = numbers.reshape(*batch, self.size - len(indices))
        codes = torch.stack(indices, -1) if indices else numbers.new_zeros(0, dtype=torch.long)
        return numbers, codes.reshape(*batch, len(indices))

    @staticmethod
    def _numbers(title: str, value: Any) -> Tensor:
        numbers = as_numbers(title, value)
        # An inference engine may try any value of a latent, and rejects the result by itself.
        if not numbers.requires_grad and not under_transform():
            require_finite(numbers, title)
        return numbers


def _from_list(name: str, value: Any) -> np.ndarray:
    array = as_array(name, value)
    return np.array(value, object) if array.dtype.kind == "U" else array  # numbers stay numbers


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
