"""Users' data as tensors, with errors that name the argument and the row."""

import datetime
import numbers
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _seconds(value: Any) -> Any:
    """Dates and durations count seconds; a date without a time zone is read as UTC."""
    if isinstance(value, datetime.datetime):
        return (value if value.tzinfo else value.replace(tzinfo=datetime.UTC)).timestamp()
    if isinstance(value, datetime.date):
        return _seconds(datetime.datetime.combine(value, datetime.time()))
    return value.total_seconds() if isinstance(value, datetime.timedelta) else value


_SECONDS = np.vectorize(_seconds, otypes=[object])


def as_array(name: str, value: Any) -> np.ndarray:
    """Any array, list, Series or DataFrame as a NumPy array, in which masked entries are NaN."""
    if isinstance(value, Tensor):
        return value.detach().cpu().numpy()
    if np.ma.isMaskedArray(value):
        return np.ma.filled(value.astype(float), np.nan)
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular: {error}") from None


def as_numbers(name: str, value: Any) -> Tensor:
    """A tensor stays as it is; anything else becomes int64, bool or float64."""
    if isinstance(value, Tensor):
        array: Any = value
    else:
        array = as_array(name, value)
        if array.dtype.kind in "mM":  # dates and durations count seconds
            origin = array.dtype.type(0, "s")
            array = (array - origin) / np.timedelta64(1, "s")
        elif array.dtype.kind == "O":
            array = _SECONDS(np.where(is_missing(array), np.nan, array))
    if getattr(array.dtype, "kind", "") == "c" or getattr(array.dtype, "is_complex", False):
        raise ValueError(f"{name} must hold real numbers, not complex ones")
    if isinstance(array, Tensor):
        return array
    dtype = {"b": bool, "i": np.int64, "u": np.int64}.get(array.dtype.kind, np.float64)
    try:
        return torch.from_numpy(np.array(array, dtype, order="C"))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold numbers: {error}") from None


def is_missing(array: np.ndarray) -> np.ndarray:
    """Where an array holds None, NaN, NaT or pandas' NA."""
    if array.dtype.kind != "O":
        return array != array
    test = np.frompyfunc(
        lambda v: v is None or ((v == v) is not True and (v == v) is not np.True_), 1, 1
    )
    return np.asarray(test(array), bool)


def is_text(value: Any) -> bool:
    """Whether a column holds labels: strings, or pandas categories."""
    if isinstance(value, Tensor):
        return False
    if str(getattr(value, "dtype", "")) == "category":
        return True
    array = as_array("a column", value)
    return array.dtype.kind in "UST" or (
        array.dtype.kind == "O" and any(isinstance(v, str) for v in array.flat)
    )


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
