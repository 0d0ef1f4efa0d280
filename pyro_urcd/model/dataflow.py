"""Follows which tensors, and which of their elements, each value in a run was computed from."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform
from torch.overrides import TorchFunctionMode

from ..distributions.tensors import row_numbers
from ..internals import parts_of, view_base

_SELECTING = {
    *("__getitem__", "select", "narrow", "index_select", "unbind", "split", "chunk", "flatten"),
    *("reshape", "view", "squeeze", "unsqueeze", "transpose", "permute", "t", "T", "mT"),
}
_CASTING = {"to", "type_as", "float", "double", "long", "int", "clone", "detach", "contiguous"}
_CASTING |= {"data", "as_tensor", "cpu", "cuda"}
_CONSTANT = {"zeros", "ones", "full", "empty", "expand", "eye"}
_SHAPE_ONLY = ("_like", "isnan", "isfinite")
_LEAVING_TORCH = {"item", "tolist", "numpy", "__array__", "__float__", "__int__", "__index__"}
_INDEXING = {"__getitem__", "index_select", "gather", "take", "take_along_dim"}


@dataclass(frozen=True, eq=False)
class Source:
    """Part of a tensor from outside the run, or of a site's value.

    Attributes:
        site: The site's name, if it is one.
        positions: The flat positions in `root` that were selected; None for all of them.
        indirect: Whether it acted through an index or a comparison.
    """

    root: Tensor
    site: str | None = None
    positions: Tensor | None = None
    indirect: bool = False


Sources = frozenset[Source]


class Lookup(NamedTuple):
    """An indexing by integers: the sources of the index and of the table, and the table's shape."""

    index_sources: Sources
    table_sources: Sources
    shape: torch.Size


class _Known(NamedTuple):
    """A tensor, which keeps its id taken; its sources; and the one that it is a plain part of."""

    tensor: Tensor
    sources: Sources
    selection: Source | None = None


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested containers, distributions and transforms."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
    elif isinstance(value, Distribution | Transform):
        yield from tensors_in(parts_of(value))


class Dataflow(TorchFunctionMode):
    """While active, records the sources of every tensor: dynamic taint tracking.

    Attributes:
        escaped: The sources of all that became Python or NumPy numbers, which anything may use.
        copied: Those among them whose own elements escaped, rather than a summary of them all.
        tested: The sources of the truth values that the user's code branched on.
    """

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, _Known] = {}
        self.escaped: set[Source] = set()
        self.copied: set[Source] = set()
        self.tested: set[Source] = set()
        self.lookups: list[Lookup] = []

    def mark(self, tensor: Tensor, site: str | None = None) -> None:
        """Make a tensor a source of its own."""
        source = Source(tensor, site)
        self._known[id(tensor)] = _Known(tensor, frozenset([source]), source)

    def sources(self, value: Any) -> Sources:
        found: Sources = frozenset()
        for tensor in tensors_in(value):
            if id(tensor) not in self._known:
                self.mark(tensor)
            found |= self._known[id(tensor)].sources
        return found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        if name in _LEAVING_TORCH:
            sources = self.sources(args[0])
            selection = self._known[id(args[0])].selection
            self.escaped |= sources
            self.copied |= {selection} if selection else set(filter(_is_one_element, sources))
        elif name == "__bool__":
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if not caller.startswith(("torch.", "pyro.", "pyro_urcd.")):
                self.tested |= self.sources(args[0])
        elif name == "__setitem__":
            self._record(name, func, args, kwargs or {}, [args[0]])
        elif outputs := list(tensors_in(result)):
            self._record(name, func, args, kwargs or {}, outputs)
        return result

    def _record(self, name: str, func: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
        if name == "broadcast_tensors":
            for output, given in zip(outputs, tensors_in(args), strict=True):
                self._known.setdefault(id(output), _Known(output, self.sources(given)))
            return
        is_method = bool(args) and isinstance(args[0], Tensor)
        if is_method and (name in _SELECTING | _CASTING | _INDEXING or name.endswith("_as")):
            return self._record_part(name, func, args, kwargs, outputs)
        is_shaped = name.endswith(_SHAPE_ONLY) or name.startswith("new_")
        sources = self.sources(args[1:] if is_shaped else [args, kwargs])
        if name in ("embedding", "one_hot") and args:
            table = args[1] if name == "embedding" else outputs[0]
            self.lookups.append(Lookup(self.sources(args[0]), self.sources(table), table.shape))
        is_constant = name in _CONSTANT or (is_shaped and name != "new_tensor")
        if not sources and not is_constant and outputs[0].numel() > 1:
            return self.mark(outputs[0])  # made in the run, as by arange or from a list
        sources = _indirect(sources) if outputs[0].dtype == torch.bool else sources
        for output in outputs:
            self._known[id(output)] = _Known(output, sources)
            if is_method and output is args[0] and (base := view_base(output)) is not None:
                self._known[id(base)] = _Known(base, self.sources(base) | sources)

    def _record_part(self, name: str, func: Any, args: Any, kwargs: Any, outputs: Any) -> None:
        """Record an indexing or a cast. A plain selection of a source gives another."""
        sources, indices = self.sources(args[0]), frozenset[Source]()
        if name in _INDEXING:
            integers = [t for t in tensors_in([args[1:], kwargs]) if t.dtype != torch.bool]
            if index := self.sources(integers):
                self.lookups.append(Lookup(index, sources, args[0].shape))
            indices = _indirect(index | {s for s in self.sources(args[1:]) if s.site})
        selection = self._known[id(args[0])].selection
        if selection is None or name not in _SELECTING | _CASTING:
            self._known |= {id(output): _Known(output, sources | indices) for output in outputs}
            return
        parts = [selection]
        if name in _SELECTING:
            if selection.positions is None:
                positions = row_numbers(args[0].shape, args[0].device)
                selection = Source(selection.root, selection.site, positions)
                self._known[id(args[0])] = _Known(args[0], sources, selection)
            picked = func(selection.positions.contiguous(), *args[1:], **kwargs)  # type: ignore[union-attr]
            parts = [Source(selection.root, selection.site, part) for part in tensors_in(picked)]
        indices |= {source for source in sources if source.indirect}
        for output, part in zip(outputs, parts, strict=True):
            if output is not args[0]:
                self._known[id(output)] = _Known(output, indices | {part}, part)


def _is_one_element(source: Source) -> bool:
    return source.positions is not None and source.positions.numel() == 1 and not source.indirect


def _indirect(sources: Iterable[Source]) -> Sources:
    return frozenset(
        s if s.indirect else Source(s.root, s.site, s.positions, True) for s in sources
    )


def touched(sources: Iterable[Source], root: Tensor) -> Tensor:
    """Which elements of `root` are among the sources."""
    mask = torch.zeros(root.numel(), dtype=torch.bool)
    for source in sources:
        if source.root is root:
            mask[slice(None) if source.positions is None else source.positions.cpu()] = True
    return mask.reshape(root.shape)
