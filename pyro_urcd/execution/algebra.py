"""Runs a tape again with less arithmetic.

Distributions broadcast their parameters first, so a scale's logarithm is taken once for each
row. Here broadcasting is put off, and sums are moved inside additions and products. Autograd then
differentiates the shorter computation.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .tape import Step, Tape, aten

_RESHAPING = {"view", "_unsafe_view", "unsqueeze", "squeeze", "alias", "clone"}
_FILLED = {"zeros", "ones", "full", "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones"}
_ALONG_AXIS = {"_softmax", "_log_softmax", "cumsum"}
_NEUTRAL = {aten.add.Tensor: 0, aten.sub.Tensor: 0, aten.mul.Tensor: 1, aten.div.Tensor: 1}
_LINEAR = {*_NEUTRAL, aten.neg.default}
_LONG_SUM = 32  # terms, from which on a sum is worth taking apart
_SHORT_AXIS = 8  # up to which torch reduces a last axis very slowly
_MAX_DEPTH = 8


def simplified(tape: Tape, source: Tensor) -> list[Tensor]:
    """The tape's results at a source of the recorded shape."""
    values, algebra = {id(tape.source): source}, _Algebra()

    def current(item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [current(part) for part in item]
        return values.get(id(item), item) if isinstance(item, Tensor) else item

    for step in tape.steps:
        args = current(step.args)
        kwargs = {name: current(item) for name, item in step.kwargs.items()}
        result = algebra.apply(step, args, kwargs) if tape.is_pure(step) else None
        if result is None:
            is_view = step.op.overloadpacket.__name__ in ("view", "_unsafe_view")
            result = args[0].reshape(args[1]) if is_view else step.op(*args, **kwargs)
        outputs = [result] if isinstance(result, Tensor) else result or ()
        values.update(zip(map(id, step.outputs), outputs, strict=True))
    return current(tape.results)


class _Algebra:
    """Remembers how tensors came about. Each record holds its tensor, so that ids stay taken."""

    def __init__(self) -> None:
        self.expansions: dict[int, tuple[Tensor, Tensor]] = {}
        self.reshapes: dict[int, tuple[Tensor, Tensor]] = {}
        self.numbers: dict[int, tuple[Tensor, Any]] = {}
        self.formulas: dict[int, tuple[Tensor, Any, list[Any]]] = {}

    def apply(self, step: Step, args: list[Any], kwargs: dict[str, Any]) -> Tensor | None:
        """The step's result by a shorter way, or None if there is none."""
        if not isinstance(step.result, Tensor):
            return None
        op, kind, shape = step.op, step.op.overloadpacket.__name__, step.result.shape
        if op is aten.expand.default:
            return self._expand(self._compact(args[0]), shape)
        if kind in _RESHAPING and args[0].dtype == step.result.dtype:
            return self._reshape(args[0], shape)
        if op is aten.slice.Tensor and args[0].shape == shape:
            return args[0]
        if kind in _FILLED and step.result.numel():
            return self._filled(step.result)
        if torch.Tag.pointwise in op.tags:
            return self._expand(self._pointwise(op, args, kwargs), shape)
        if kind == "all" or (kind in _ALONG_AXIS and self._is_whole_along(args[0], args[1])):
            return self._expand(op(self._compact(args[0]), *args[1:], **kwargs), shape)
        if op is aten.index.Tensor:
            return _gather(*args)
        is_reduction = op in (aten.sum.dim_IntList, aten.logsumexp.default)
        if not is_reduction or kwargs or not args[0].is_floating_point() or not args[0].dim():
            return None
        whole = args[0].shape
        dims = [dim % len(whole) for dim in args[1] or range(len(whole))]
        if op is aten.logsumexp.default:
            is_short = len(dims) == 1 and whole[dims[0]] <= _SHORT_AXIS
            is_large = step.result.numel() >= _LONG_SUM * whole[0]
            return _log_sum_exp(args[0], dims[0]).reshape(shape) if is_short and is_large else None
        kept = [1 if dim in dims else size for dim, size in enumerate(whole)]
        total = self._sum(args[0], whole, dims, _MAX_DEPTH)
        return self._reshape(self._expand(total, kept), shape)

    def _filled(self, like: Tensor) -> Tensor:
        """A tensor of one number, which no longer depends on the tensor that gave it its shape."""
        number = like.flatten()[0].item()
        compact = torch.full([1] * like.dim(), number, dtype=like.dtype, device=like.device)
        self.numbers[id(compact)] = compact, number
        return self._expand(compact, like.shape)

    def _compact(self, item: Any) -> Any:
        """A tensor as it was before it was broadcast, with the same number of dimensions."""
        return self.expansions.get(id(item), (item, item))[1]

    def _is_whole_along(self, tensor: Tensor, dim: int) -> bool:
        return self._compact(tensor).shape[dim] == tensor.shape[dim]

    def _expand(self, compact: Tensor, shape: Sequence[int]) -> Tensor:
        compact = self._with_rank(compact, len(shape))
        if compact.shape == tuple(shape):
            return compact
        result = compact.expand(shape)
        self.expansions[id(result)] = result, compact
        return result

    def _with_rank(self, tensor: Tensor, rank: int) -> Tensor:
        return self._reshape(tensor, (1,) * (rank - tensor.dim()) + tensor.shape)

    def _reshape(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        if tensor.shape == tuple(shape):
            return tensor
        compact = self._compact(tensor)
        long = [size for size in shape if size != 1]
        if compact is not tensor and long == [size for size in tensor.shape if size != 1]:
            own = iter(
                [c for c, size in zip(compact.shape, tensor.shape, strict=True) if size != 1]
            )
            return self._expand(
                self._reshape(compact, [n if n == 1 else next(own) for n in shape]), shape
            )
        first = self.reshapes.get(id(tensor), (tensor, tensor))[1]
        if first.shape == tuple(shape):
            return first
        result = first.reshape(shape)
        self.reshapes[id(result)] = result, first
        return result

    def _pointwise(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Tensor:
        args = [self._compact(item) for item in args]
        if op is aten.pow.Tensor_Scalar and args[1] == 2 and args[0].is_floating_point():
            return args[0] * args[0]
        result = op(*args, **kwargs)
        for kept, other in _orders(op, args) if op in _NEUTRAL and not kwargs else ():
            number = self.numbers.get(id(other), (other, other))[1]
            is_neutral = not isinstance(number, Tensor) and number == _NEUTRAL[op]
            if is_neutral and getattr(kept, "dtype", None) == result.dtype:
                return kept
        is_plain = all(not isinstance(a, Tensor) or a.dtype == result.dtype for a in args)
        if op in _LINEAR and is_plain and not kwargs:
            self.formulas[id(result)] = result, op, args
        return result

    def _sum(self, term: Any, whole: torch.Size, dims: list[int], depth: int) -> Any:
        """The sum over `dims` of a term that broadcasts to `whole`. They are kept, with size 1."""
        if not isinstance(term, Tensor):
            return term * math.prod(whole[dim] for dim in dims)
        if all(whole[dim] == 1 for dim in dims):
            return self._with_rank(term, len(whole))
        formula = self.formulas.get(id(self._compact(term)))
        term = self._with_rank(self._compact(term), len(whole))
        own = [dim for dim in dims if term.shape[dim] != 1]
        repeats = math.prod(whole[dim] for dim in dims if dim not in own)
        total = None
        if formula and depth and math.prod(term.shape[dim] for dim in own) >= _LONG_SUM:
            total = self._sum_inside(*formula[1:], term.shape, own, depth - 1)
        if total is None and own == [len(whole) - 1] and whole[-1] <= _SHORT_AXIS:
            total = term @ term.new_ones(whole[-1], 1)
        elif total is None:
            total = term.sum(own, keepdim=True) if own else term
        return total if repeats == 1 else total * repeats

    def _sum_inside(
        self, op: Any, args: list[Any], whole: torch.Size, dims: list[int], depth: int
    ) -> Tensor | None:
        """Σ(a + b) = Σa + Σb, and Σ(a c) = c Σa if c is the same for all terms."""
        if op not in (aten.mul.Tensor, aten.div.Tensor):
            return op(*(self._sum(item, whole, dims, depth) for item in args))
        for varying, factor in _orders(op, args):
            sizes = (1,) * len(whole) + getattr(factor, "shape", ())
            if all(sizes[dim - len(whole)] == 1 for dim in dims):
                return op(self._sum(varying, whole, dims, depth), factor)
        return None


def _orders(op: Any, args: list[Any]) -> list[list[Any]]:
    return [args, args[::-1]] if op in (aten.add.Tensor, aten.mul.Tensor) else [args]


def _log_sum_exp(tensor: Tensor, dim: int) -> Tensor:
    parts = torch.stack(tensor.unbind(dim))
    top = parts.detach().amax(0).nan_to_num(0, 0, 0)
    return (parts - top).exp().sum(0).log() + top


def _gather(table: Tensor, indices: list[Tensor | None]) -> Tensor | None:
    """`table[:, index]` by `gather`, which is four times as fast in both directions."""
    *others, index = indices
    if index is None or index.dtype != torch.long or any(item is not None for item in others):
        return None
    before, after = table.shape[: len(others)], table.shape[len(indices) :]
    flat = index.flatten() % table.shape[len(others)]
    flat = flat.reshape(-1, *[1] * len(after)).expand(*before, -1, *after)
    return table.gather(len(others), flat).reshape(before + index.shape + after)
