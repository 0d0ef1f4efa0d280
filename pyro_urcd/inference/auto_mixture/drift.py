"""Notices when a guide is trained on other arguments than before, so that its posterior moves."""

import zlib
from typing import Any

from torch import Tensor

from ... import internals
from ...execution.reachable import digest
from ...model.call import Call, leaves

UNKNOWN = -1


class ArgumentDigest:
    """A number for a call's values, small enough for float32. It is kept until they change."""

    def __init__(self) -> None:
        self._items: list[Any] = []  # kept so that their ids stay taken
        self._marks: list[object] | None = None
        self._number = UNKNOWN

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ArgumentDigest, ()  # a copy holds no data

    def __call__(self, call: Call, tempering: float) -> int:
        items = leaves(call.values)
        tensors = [item for item in items if isinstance(item, Tensor) and not item.is_inference()]
        marks: list[object] = [*map(id, items), *map(internals.num_writes, tensors), tempering]
        if marks != self._marks:
            self._items, self._marks = items, marks
            self._number = zlib.crc32(digest(call.values, tempering).encode()) % 2**24
        return self._number
