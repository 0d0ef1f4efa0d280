"""Users' data as tensors, with errors that name the argument and the row."""

import datetime
import decimal
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import frames


def _seconds(value: Any) -> Any:
    """Dates and durations count seconds; a date without a time zone is read as UTC."""
    if isinstance(value, datetime.datetime):
        return (value if value.tzinfo else value.replace(tzinfo=datetime.UTC)).timestamp()
    if isinstance(value, datetime.date):
        return _seconds(datetime.datetime.combine(value, datetime.time()))
    return value.total_seconds() if isinstance(value, datetime.timedelta) else value


_QUANTITIES = numbers.Number, decimal.Decimal, np.bool_, datetime.date, datetime.timedelta
_SECONDS = np.vectorize(_seconds, otypes=[object])


def as_array(name: str, value: Any) -> np.ndarray:
    """Any array, list, series or frame as a NumPy array, in which masked entries are NaN."""
    if isinstance(value, Tensor):
        return value.detach().cpu().numpy()
    if np.ma.isMaskedArray(value):
        return np.ma.filled(value.astype(float), np.nan)
    if columns := frames.series_of(name, value):
        arrays = [as_array(name, column) for column in columns]
        is_alike = len({array.dtype for array in arrays}) == 1
        return np.stack([array if is_alike else _as_objects(array) for array in arrays], 1)
    if (array := frames.series_values(name, value)) is not None:
        return array
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular: {error}") from None
    is_mixed = array.dtype.kind == "U" and isinstance(value, list | tuple)
    return np.array(value, object) if is_mixed else array  # numbers among text stay numbers


def _as_objects(array: np.ndarray) -> np.ndarray:
    return (_in_seconds(array) if array.dtype.kind in "mM" else array).astype(object)


def _in_seconds(array: np.ndarray) -> np.ndarray:
    return (array - array.dtype.type(0, "s")) / np.timedelta64(1, "s")


def as_numbers(name: str, value: Any) -> Tensor:
    """A tensor stays as it is; anything else becomes int64, bool or float64."""
    if isinstance(value, Tensor):
        if value.is_complex():
            raise ValueError(f"{name} must hold real numbers, not complex ones")
        return value
    if columns := frames.series_of(name, value):
        parts = [as_numbers(f"{name} (column {column.name!r})", column) for column in columns]
        is_alike = len({part.dtype for part in parts}) == 1
        return torch.stack([part if is_alike else part.double() for part in parts], 1)
    array = as_array(name, value)
    if array.dtype.kind == "c":
        raise ValueError(f"{name} must hold real numbers, not complex ones")
    if array.dtype.kind in "mM":
        array = _in_seconds(array)
    elif array.dtype.kind == "O":
        array = _SECONDS(np.where(is_missing(array), np.nan, array))
        if frames.is_categorical(value) and all(type(item) is int for item in array):
            array = array.astype(np.int64)
    dtype = {"b": bool, "i": np.int64, "u": np.int64}.get(array.dtype.kind, np.float64)
    try:
        return torch.from_numpy(np.array(array, dtype, order="C"))
    except (TypeError, ValueError):
        index, item = next(pair for pair in np.ndenumerate(array) if not _is_number(pair[1]))
        row = index[0] if index else 0
        raise ValueError(f"{name} must hold numbers, but row {row} has {item!r}") from None


def _is_number(item: Any) -> bool:
    try:
        return np.array(item, np.float64).ndim == 0
    except (TypeError, ValueError):
        return False


def is_missing(array: np.ndarray) -> np.ndarray:
    """Where an array holds None, NaN, NaT or pandas' NA."""
    if array.dtype.kind != "O":
        return array != array
    found = [type(item) is not str and _is_nothing(item) for item in array.ravel().tolist()]
    return np.array(found, bool).reshape(array.shape)


def _is_nothing(item: Any) -> bool:
    return item is None or ((item == item) is not True and (item == item) is not np.True_)


def holds_labels(array: np.ndarray) -> bool:
    """Whether an array holds text, or other things that are neither numbers nor times."""
    if array.dtype.kind != "O":
        return array.dtype.kind in "UST"
    kinds = {type(item) for item in array[~is_missing(array)].tolist()}
    return not all(issubclass(kind, _QUANTITIES) for kind in kinds)


def require(good: Tensor, name: str, problem: str) -> None:
    """Raise an error naming the first row in which `good` fails."""
    if not good.all():
        row = int((~good).nonzero()[0, 0]) if good.dim() else 0
        raise ValueError(f"{name} {problem} in row {row}")


def require_count(name: str, value: Any) -> int:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 1 <= value < 2**62 or value % 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")
    return int(value)


def as_names(names: str | Collection[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def require_finite(values: Tensor, name: str) -> None:
    if values.is_floating_point() and not values.detach().sum().isfinite():
        require(values.isfinite(), name, "has NaN, inf or a missing value")


def narrow(values: Tensor, resolution: Tensor | float) -> Tensor:
    """Cast to the default dtype, unless that would move a value by more than `resolution`."""
    short = values.to(torch.get_default_dtype())
    return (
        short if ((short.double() - values.double()).abs() <= resolution).all() else values.double()
    )


def narrow_columns(rows: Tensor) -> Tensor:
    """Cast to the default dtype, unless it cannot tell a column's values apart (timestamps)."""
    if rows.dim() == 0 or len(rows) < 2:
        return rows.to(torch.get_default_dtype())
    spread = rows.double().std(0)
    return narrow(rows, torch.where(spread > 0, 1e-4 * spread, torch.inf))
