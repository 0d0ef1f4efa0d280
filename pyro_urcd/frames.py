"""Data frames and series of pandas, Polars and Arrow, all read through narwhals."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

_PLAIN = Tensor, np.ndarray, list, tuple, dict, int, float, str, type(None)


def _wrapped(name: str, value: Any) -> Any:
    """A narwhals frame or series; None for anything else."""
    if isinstance(value, _PLAIN):
        return None
    import narwhals.stable.v2 as nw

    try:
        wrapped = nw.from_native(value, allow_series=True, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise ValueError(f"{name} has repeated column names: {error}") from None
    if isinstance(wrapped, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame; collect it first")
    return wrapped if isinstance(wrapped, nw.DataFrame | nw.Series) else None


def _frame(name: str, value: Any) -> Any:
    wrapped = _wrapped(name, value)
    return wrapped if hasattr(wrapped, "iter_columns") else None


def column_names(name: str, value: Any) -> list[str] | None:
    """A frame's column names as text; None if it is no frame."""
    frame = _frame(name, value)
    names = None if frame is None else [str(column) for column in frame.columns]
    if names and len(set(names)) < len(names):
        raise ValueError(f"{name} has repeated column names: {names}")
    return names


def series_of(name: str, value: Any) -> list[Any] | None:
    """A frame's columns; None if it is no frame."""
    frame = _frame(name, value)
    return None if frame is None else list(frame.iter_columns())


def is_categorical(value: Any) -> bool:
    """Whether a column's type declares that it holds categories."""
    series = _wrapped("a column", value)
    kind = str(getattr(value if series is None else series, "dtype", ""))
    return kind.startswith(("category", "Categorical", "Enum"))


def is_text(value: Any) -> bool:
    """Whether a column's type declares that it holds text, even if it is empty."""
    series = _wrapped("a column", value)
    return series is not None and str(series.dtype) == "String"


def series_values(name: str, value: Any) -> np.ndarray | None:
    """A series as an array; None if it is no series."""
    series = _wrapped(name, value)
    if series is None or hasattr(series, "iter_columns"):
        return None
    # With nulls, Arrow's conversion invents a category, and any conversion rounds long integers.
    has_long = series.dtype.is_integer() and 0 < series.null_count() < len(series)
    if is_categorical(series) or (has_long and max(series.max(), -series.min()) > 2**53):
        return np.fromiter(series.to_list(), object, len(series))
    return series.to_numpy()


def select(name: str, value: Any, wanted: Sequence[str] | None) -> Any:
    """These columns of a frame, or these entries of a labelled row. Anything else is unchanged."""
    wrapped = _wrapped(name, value) if wanted else None
    if wanted is None or wrapped is None:
        return value
    import narwhals.stable.v2 as nw

    is_frame = isinstance(wrapped, nw.DataFrame)
    labels: Any = wrapped.columns if is_frame else nw.maybe_get_index(wrapped)
    if not is_frame:  # a series is a row only if its index names columns
        names = set() if labels is None or len(wanted) == 1 else set(map(str, labels))
        is_row = names >= set(wanted) or (names and isinstance(labels[0], str))
        if not is_row:
            return value
    found = [str(label) for label in labels]
    if missing := [column for column in wanted if found.count(column) != 1]:
        others = [column for column in found if column not in wanted]
        raise ValueError(
            f"{name} lacks the columns {missing}. It has {_some(others + found, len(found))}"
        )
    positions = [found.index(column) for column in wanted]
    if positions == list(range(len(found))):
        return value
    chosen = wrapped[:, positions] if is_frame else wrapped[positions]
    return chosen.to_native()


def _some(names: list[str], count: int) -> str:
    shown = list(dict.fromkeys(names))[:20]
    return f"{shown}" + f" and {count - len(shown)} more" * (count > len(shown))


def frame_like(original: Any, array: np.ndarray) -> Any:
    """Numbers in a frame or series with the library, names and types of `original`."""
    import narwhals.stable.v2 as nw

    wrapped = _wrapped("a frame", original)
    frame = wrapped.to_frame() if isinstance(wrapped, nw.Series) else wrapped
    columns = dict(zip(frame.columns, array.reshape(len(array), -1).T, strict=True))
    new = nw.from_dict(columns, backend=frame.implementation)
    new = new.with_columns(new[:, i].cast(kind) for i, kind in enumerate(frame.schema.dtypes()))
    return (new if frame is wrapped else new[:, 0]).to_native()


def is_tabular(value: Any) -> bool:
    """Whether this is a frame or a series."""
    return _wrapped("an argument", value) is not None
