"""New inputs that resemble given ones, so that a law is taught between the rows too."""

from collections.abc import Mapping

import torch
from torch import Tensor


def vary(table: Tensor, pool: Tensor, rows: Tensor, levels: Mapping[int, Tensor]) -> Tensor:
    """`table[rows]`, moved about within each column's range.

    A quarter of the rows stay as they are. In the rest, numbers move along the difference of two
    rows from `pool`, and stay whole if they were. Flags and the categorical columns, whose
    `levels` are given, sometimes change; categories evenly, so that rare ones are learned too.
    """
    flat, size, device = table.reshape(len(table), -1), len(rows), table.device
    base = flat[rows]

    def others() -> Tensor:
        return flat[pool[torch.randint(len(pool), (size,), device=device)]]

    swapped = others()
    for column, values in levels.items():
        swapped[:, column] = values[torch.randint(len(values), (size,), device=device)]
    result = torch.where(torch.rand(base.shape, device=device) < 0.5, swapped, base)
    numbers = flat if flat.is_floating_point() else flat.double()
    low, high = numbers.amin(0), numbers.amax(0)
    step = others().to(low.dtype) - others().to(low.dtype)
    moved = base + step * torch.rand(size, 1, device=device) * 0.7
    # In few dimensions, some rows also fill the sparse parts of the range.
    anywhere = torch.rand(size, 1, device=device) < 0.2 / max(flat.shape[1] / 3, 1)
    moved = torch.where(anywhere, low + (high - low) * torch.rand_like(moved), moved).clamp(
        low, high
    )
    moved = torch.where((numbers % 1 == 0).all(0), moved.round(), moved)
    ordered = ~((numbers == low) | (numbers == high)).all(0)
    ordered[list(levels)] = False
    result = torch.where(ordered, moved.to(flat.dtype), result)
    unchanged = (torch.arange(size, device=device) % 4 == 0).unsqueeze(1)
    return torch.where(unchanged, base, result).reshape(size, *table.shape[1:])
