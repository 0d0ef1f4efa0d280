"""Follows which tensors, and which of their elements, each value in a run was computed from."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform
from torch.distributions.transforms import _InverseTransform
from torch.overrides import TorchFunctionMode

from ..distributions.tensors import row_numbers

_SELECTING = {
    *("__getitem__", "select", "narrow", "index_select", "unbind", "split", "chunk", "flatten"),
    *("reshape", "view", "squeeze", "unsqueeze", "transpose", "permute", "t", "T", "mT"),
}
_CASTING = {"to", "type_as", "float", "double", "long", "int", "clone", "detach", "contiguous"}
_CASTING |= {"data", "as_tensor"}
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


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested containers, distributions and transforms."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, dict):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, Distribution | Transform):
        # A transform and its cached inverse refer to each other; the latter's link is kept.
        skipped = (
            ("_cached_x_y",) if isinstance(value, _InverseTransform) else ("_cached_x_y", "_inv")
        )
        yield from tensors_in([item for name, item in vars(value).items() if name not in skipped])


class Dataflow(TorchFunctionMode):
    """While active, records the sources of every tensor.

    Attributes:
        escaped: Elements that were read as Python or NumPy numbers, after which any may use them.
        lookups: For each indexing by a tensor of integers: the index's sources, the table's,
            and the table's shape.
    """

    def __init__(self) -> None:
        super().__init__()
        # By id: the tensor, which keeps the id taken; its sources; whether it is a plain selection.
        self._known: dict[int, tuple[Tensor, Sources, Source | None]] = {}
        self.escaped: set[Source] = set()
        self.lookups: list[tuple[Sources, Sources, torch.Size]] = []
        self.paused = False

    def mark(self, tensor: Tensor, site: str | None = None) -> None:
        """Make a tensor a source of its own."""
        source = Source(tensor, site)
        self._known[id(tensor)] = tensor, frozenset([source]), source

    def sources(self, value: Any) -> Sources:
        found: Sources = frozenset()
        for tensor in tensors_in(value):
            if id(tensor) not in self._known:
                self.mark(tensor)
            found |= self._known[id(tensor)][1]
        return found

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not self.paused:
            name = getattr(func, "__name__", "")
            name = func.__self__.__name__ if name == "__get__" else name
            if name in _LEAVING_TORCH:
                self.sources(args[0])
                self.escaped |= {self._known[id(args[0])][2]} - {None}  # type: ignore[arg-type]
            elif name == "__setitem__":
                self._record(name, func, args, kwargs or {}, [args[0]])
            elif outputs := list(tensors_in(result)):
                self._record(name, func, args, kwargs or {}, outputs)
        return result

    def _record(self, name: str, func: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
        selections: list[Source | None] = [None] * len(outputs)
        extra: Sources = frozenset()
        if name.endswith(_SHAPE_ONLY) or (name.startswith("new_") and name != "new_tensor"):
            sources = self.sources(args[1:]) if name.startswith("new_") else frozenset()
        elif name == "broadcast_tensors":
            for output, given in zip(outputs, tensors_in(args), strict=True):
                self._known.setdefault(id(output), (output, self.sources(given), None))
            return
        elif (
            args
            and isinstance(args[0], Tensor)
            and (name in _SELECTING | _CASTING | _INDEXING or name.endswith("_as"))
        ):
            sources = self.sources(args[0])
            if name in _INDEXING:
                index = self.sources(
                    [t for t in tensors_in([args[1:], kwargs]) if t.dtype != torch.bool]
                )
                self.lookups += [(index, sources, args[0].shape)] if index else []
                extra = _indirect(index | {s for s in self.sources(args[1:]) if s.site})
            selections = self._select(name, func, args, kwargs) or selections
        else:
            sources = self.sources([args, kwargs])
            if name in ("embedding", "one_hot") and args:
                table = args[1] if name == "embedding" else outputs[0]
                self.lookups.append((self.sources(args[0]), self.sources(table), table.shape))
            if not sources and name not in _CONSTANT and outputs[0].numel() > 1:
                return self.mark(outputs[0])  # made in the run, as by arange or from a list
            if outputs[0].dtype == torch.bool:
                sources = _indirect(sources)
        for output, selection in zip(outputs, selections, strict=True):
            if selection is not None and args[0] is output:
                continue
            kept = self._indices_behind(args[0]) if selection else sources
            self._known[id(output)] = (
                output,
                kept | extra | ({selection} if selection else set()),
                selection,
            )
            if args and output is args[0] and output._base is not None:  # written through a view
                self._known[id(output._base)] = (
                    output._base,
                    self.sources(output._base) | sources,
                    None,
                )

    def _indices_behind(self, tensor: Tensor) -> Sources:
        return frozenset(source for source in self.sources(tensor) if source.indirect)

    def _select(self, name: str, func: Any, args: Any, kwargs: Any) -> list[Source | None] | None:
        """If the input is a plain selection of a source, so are the outputs."""
        selection = self._known[id(args[0])][2]
        if selection is None or name in _CASTING:
            return selection and [selection]  # type: ignore[return-value]
        if name not in _SELECTING:
            return None
        positions = selection.positions
        if positions is None:
            positions = row_numbers(args[0].shape, args[0].device)
            numbered = Source(selection.root, selection.site, positions)
            self._known[id(args[0])] = args[0], self.sources(args[0]), numbered
        picked = func(positions.contiguous(), *args[1:], **kwargs)
        return [Source(selection.root, selection.site, part) for part in tensors_in(picked)]


def _indirect(sources: Sources) -> Sources:
    return frozenset(
        s if s.indirect else Source(s.root, s.site, s.positions, True) for s in sources
    )


def touched(sources: Sources | set[Source], root: Tensor) -> Tensor:
    """Which elements of `root` are among the sources."""
    mask = torch.zeros(root.numel(), dtype=torch.bool)
    for source in sources:
        if source.root is root:
            mask[slice(None) if source.positions is None else source.positions.cpu()] = True
    return mask.reshape(root.shape)
