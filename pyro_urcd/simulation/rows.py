"""Finds a model's rows by adding one, and seeing what grows."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .call import Call, RowLayout
from .sites import Inspector, Site


@dataclass(frozen=True)
class Rows:
    """The rows of a model.

    Attributes:
        axes: For each site that has rows, the axis that counts them.
        one_each: Sites that a loop makes one at a time, one for each row.
        resizable: Whether the model takes other numbers of rows.
    """

    layout: RowLayout
    axes: dict[str, int]
    one_each: frozenset[str] = frozenset()
    resizable: bool = True

    def owns(self, name: str) -> bool:
        return name in self.axes or name in self.one_each


def _layouts(call: Call, inputs: Collection[str], observed: Collection[str]) -> Iterator[RowLayout]:
    """Guesses, likeliest first. An argument may be as long as the rows by chance."""
    tensors = call.tensors
    for size in dict.fromkeys(len(tensors[name]) for name in [*inputs, *observed, *tensors]):
        aligned = tuple(name for name, tensor in tensors.items() if len(tensor) == size)
        counts = tuple(n for n, v in call.values.items() if type(v) is int and v == size)
        choices = [
            aligned,
            *(aligned[:i] + aligned[i + 1 :] for i in reversed(range(len(aligned)))),
        ]
        choices.append(tuple(name for name in aligned if name in inputs or name in observed))
        for names in dict.fromkeys(choices):
            if names and set(inputs) <= set(names):
                yield from dict.fromkeys([RowLayout(size, names), RowLayout(size, names, counts)])


def find_rows(
    model: Callable[..., Any],
    call: Call,
    sites: Mapping[str, Site],
    outcomes: Collection[str],
    known: Mapping[str, Tensor],
    inputs: Collection[str] = (),
    observed: Collection[str] = (),
) -> Rows | None:
    """The arguments with which the `outcomes` grow, and the sites that grow with them."""
    layouts = list(_layouts(call, inputs, observed))
    for layout in layouts:
        try:
            # A repeated row leaves any count of groups that the model takes from its data alone.
            grown = (
                Inspector(known)
                .run(model, layout.resize(call, layout.size + 1), follow=False)
                .sites
            )
        except Exception:
            continue
        axes = {}
        for name in sites.keys() & grown.keys():
            before, after = sites[name].value.shape, grown[name].value.shape
            changed = [
                axis for axis, (a, b) in enumerate(zip(before, after, strict=False)) if a != b
            ]
            if changed and before != after:
                axes[name] = changed[0]
        added = {_stem(name) for name in grown.keys() - sites.keys()}
        rows = Rows(
            layout, axes, frozenset(name for name in sites if _stem(name) in added - {name})
        )
        if any(rows.owns(name) for name in outcomes):
            return rows
    for layout in layouts:  # the number of rows is written into the model
        sized = {name: site for name, site in sites.items() if layout.size in site.value.shape}
        plates = {plate for name in outcomes if name in sized for plate in sized[name].plates}
        if any(name in sized for name in outcomes):
            axes = {
                name: site.value.shape.index(layout.size)
                for name, site in sized.items()
                if name in outcomes or not plates or plates & site.plates.keys()
            }
            return Rows(layout, axes, resizable=False)
    return None


def _stem(name: str) -> str:
    return re.sub(r"\d+", "#", name)
