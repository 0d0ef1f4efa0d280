"""Tensor operations that let shared parameters stay shared."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

# Elements in the largest temporary array of a computation that runs in pieces.
PIECE = 2**22


def broadcast_shapes(*shapes: Sequence[int]) -> torch.Size:
    """`torch.broadcast_shapes`, many times faster."""
    if len(shapes) == 2 and shapes[0] == shapes[1]:
        return torch.Size(shapes[0])
    return torch.Size(np.broadcast_shapes(*shapes))


def as_floats(*values: Any) -> list[Tensor]:
    """Convert to tensors of one floating dtype, on the device of the first tensor."""
    kinds = {v.dtype if isinstance(v, Tensor) else None for v in values}
    if kinds in ({torch.float32}, {torch.float64}):
        return list(values)
    device = next((v.device for v in values if isinstance(v, Tensor)), None)
    arrays = [v if isinstance(v, Tensor) else _as_array(v, device) for v in values]
    dtypes = {a.dtype for a in arrays if isinstance(a, Tensor) and a.is_floating_point()}
    if len(dtypes) > 1:
        dtypes = {torch.float64 if torch.float64 in dtypes else torch.float32}
    dtype = dtypes.pop() if dtypes else torch.get_default_dtype()
    return [torch.as_tensor(a, dtype=dtype, device=device) for a in arrays]


def _as_array(value: object, device: torch.device | None) -> object:
    """Arrays keep their precision; Python numbers take that of the other operands."""
    return torch.as_tensor(np.array(value), device=device) if hasattr(value, "__array__") else value


def compact(tensor: Tensor, keep: int) -> Tensor:
    """Undo `expand` on all but the last `keep` dimensions."""
    if 0 not in tensor.stride() or (tensor.is_leaf and tensor.requires_grad):
        return tensor
    strides = tensor.stride()[: max(tensor.dim() - keep, 0)]
    return tensor[tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)]


def row_numbers(shape: Sequence[int], device: torch.device) -> Tensor:
    """The flat position of each element of an array of this shape."""
    return torch.arange(math.prod(shape), device=device).reshape(tuple(shape))


def take(table: Tensor, index: Tensor, event_dim: int = 0) -> Tensor:
    """`table[..., index, *event]`, with the table's batch broadcast against `index`."""
    table = compact(table, event_dim + 1)
    axis = table.dim() - event_dim - 1
    batch, size, event = table.shape[:axis], table.shape[axis], table.shape[axis + 1 :]
    if batch:
        index = index + row_numbers(batch, index.device) * size
    return table.reshape(-1, *event).index_select(0, index.reshape(-1)).reshape(index.shape + event)


def search(table: Tensor, values: Tensor, *, right: bool) -> Tensor:
    """`torch.searchsorted` along the last axis of `table`, whose batch broadcasts."""
    shape = broadcast_shapes(table.shape[:-1], values.shape)
    batch = (1,) * (len(shape) - table.dim() + 1) + table.shape[:-1]
    own = tuple(axis for axis, size in enumerate(batch) if size != 1)
    front = tuple(range(len(own)))
    values = values.expand(shape).movedim(own, front)
    rows = table.reshape(math.prod(batch), table.shape[-1]).contiguous()
    queries = values.reshape(len(rows), math.prod(values.shape[len(own) :])).contiguous()
    if right and rows.shape[1] <= min(queries.shape[1], 256) and queries.numel() > 2**13:
        found = _count_up_to(rows, queries)
    else:
        found = torch.searchsorted(rows, queries, right=right)
    return found.reshape(values.shape).movedim(front, own)


def _count_up_to(rows: Tensor, queries: Tensor) -> Tensor:
    """A binary search without branches, four times as fast on many queries of short rows."""
    bits = rows.shape[1].bit_length()
    padded = torch.nn.functional.pad(rows, (0, 2**bits - rows.shape[1]), value=math.nan)
    count = torch.zeros_like(queries, dtype=torch.long)
    for step in (2**bit for bit in reversed(range(bits))):
        count.add_(padded[:, step - 1 :].gather(1, count).le_(queries).long(), alpha=step)
    return count


def pick(probs: Tensor, shape: torch.Size) -> Tensor:
    """Draw categories of the given shape; one with probability zero is never drawn."""
    cumulative = probs.detach().cumsum(-1, dtype=torch.float64 if probs.shape[-1] > 256 else None)
    uniform = torch.rand(shape, dtype=cumulative.dtype, device=probs.device)
    return search(cumulative[..., :-1] / cumulative[..., -1:], uniform, right=True).contiguous()


def safe_log(mass: Tensor) -> Tensor:
    """`log` whose gradient at zero is zero."""
    empty = mass == 0
    return mass.masked_fill(empty, 1).log().masked_fill(empty, -math.inf)


def safe_logsumexp(terms: Tensor) -> Tensor:
    """`logsumexp` over the last axis whose gradient is zero where every term is -inf."""
    empty = terms.detach().amax(-1, keepdim=True) == -math.inf
    return terms.masked_fill(empty, 0).logsumexp(-1).masked_fill(empty.squeeze(-1), -math.inf)


def weighted_sum(weights: Tensor, values: Tensor, event_dim: int) -> Tensor:
    """Sum `values` (..., N, *event) over N, without copying those that are shared."""
    event = values.shape[values.dim() - event_dim :]
    flat = values.reshape(*values.shape[: values.dim() - event_dim], math.prod(event))
    flat = flat.to(torch.promote_types(flat.dtype, weights.dtype))
    total = torch.einsum("...n,...ne->...e", weights.to(flat.dtype), flat)
    return total.reshape(total.shape[:-1] + event)


def element_support(support: Any) -> Any:
    """The constraint on one element, or on one vector of a simplex."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
