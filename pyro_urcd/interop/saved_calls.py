"""A model's arguments in a file: kept, replaced by stand-ins, or left for the user to pass."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.arrays import as_numbers
from ..model.call import Call

Record = dict[str, Any]  # what `archive` writes: tensors, numbers and text, nested
Masks = tuple[bool | Tensor, ...]

# Between them, these lie in the usual supports.
_FILLERS: list[Callable[[Tensor], Tensor]] = [
    lambda like: torch.linspace(0.3, 0.9, like.numel()).reshape(like.shape).to(like),
    torch.ones_like,
    lambda like: torch.ones_like(like) / (like.shape[-1] if like.dim() else 2),
]


def is_plain(value: Any) -> bool:
    """Whether a file gives this value back with its own type."""
    if type(value) is dict:
        return all(map(is_plain, [*value, *value.values()]))
    if type(value) in (list, tuple, torch.Size):
        return all(map(is_plain, value))
    is_number = isinstance(value, np.integer | np.floating | np.bool_)
    is_dense = isinstance(value, Tensor) and value.layout == torch.strided
    return is_number or is_dense or type(value) in (bool, int, float, str, type(None))


def call_record(call: Call, withheld: Collection[str] = ()) -> Record:
    """Of an argument that is `withheld` or is code, only a tensor's dtype is recorded."""
    absent = [
        name for name, value in call.values.items() if name in withheld or not is_plain(value)
    ]
    values = dict(call.values)
    for name in absent:
        values[name] = values[name].new_zeros(0) if type(values[name]) is Tensor else None
    arrays = list(call.originals) if call.as_given else []
    return {"values": values, "size": call.num_positional, "arrays": arrays, "absent": absent}


def restore_call(saved: Record, given: Mapping[str, Any]) -> Call:
    """The recorded arguments, with those `given` in place of their namesakes."""
    values = dict(saved["values"])
    if unknown := [name for name in given if name not in values]:
        raise ValueError(f"arguments names {unknown}, but the model's are {list(values)}")
    if missing := [name for name in saved["absent"] if name not in given]:
        raise ValueError(
            f"the file leaves out the model's arguments {missing}, which are code or data; pass "
            f"them to load as arguments={{{missing[0]!r}: ...}}"
        )
    for name, value in given.items():
        like = values[name]
        values[name] = as_numbers(name, value).to(like) if isinstance(like, Tensor) else value
    originals = {
        name: given[name] if name in given else values[name].cpu().numpy()
        for name in saved["arrays"]
    }
    return Call(values, saved["size"], originals, as_given=bool(originals))


def stand_ins(call: Call, name: str, masks: Masks = (), counts: bool = False) -> Iterator[Call]:
    """The call with made-up numbers in one argument, in each of a few ways.

    Args:
        masks: For each of the argument's `leaves`, what to replace; by default all numbers.
        counts: Whether plain integers are replaced too, rather than taken for sizes.
    """
    for filler in _FILLERS:
        each = iter(masks) if masks else itertools.repeat(True)
        value = _filled(call.values[name], each, filler, counts)
        yield call.with_values({name: value})


def _filled(
    value: Any, masks: Iterator[bool | Tensor], filler: Callable[[Tensor], Tensor], counts: bool
) -> Any:
    if isinstance(value, dict):
        filled = {}
        for key in sorted(value, key=str):
            _filled(key, masks, filler, counts)  # a key is a leaf too
            filled[key] = _filled(value[key], masks, filler, counts)
        return {key: filled[key] for key in value}
    if isinstance(value, list | tuple):
        items = (_filled(item, masks, filler, counts) for item in value)
        return type(value)(
            "?" if isinstance(item, str) and len(value) > 4 else item for item in items
        )
    mask = next(masks)
    if isinstance(value, Tensor):
        return torch.where(torch.as_tensor(mask), filler(value).to(value), value.detach())
    is_number = isinstance(value, float | np.floating) or (
        counts and isinstance(value, int | np.integer)
    )
    return type(value)(filler(torch.tensor(value)).item()) if is_number and mask else value
