"""New inputs that resemble given ones, so that a law is taught between the rows too."""

from collections.abc import Collection

import torch
from torch import Tensor


def vary(table: Tensor, pool: Tensor, rows: Tensor, categorical: Collection[int]) -> Tensor:
    """`table[rows]`, moved about within each column's range.

    A quarter of the rows stay as they are. In the rest, continuous columns move along the
    difference of two rows from `pool`, and columns of whole numbers sometimes take another of
    their values. Categories are then drawn evenly, so that rare ones are learned as well.
    """
    flat, size, device = table.reshape(len(table), -1), len(rows), table.device
    base = flat[rows]

    def others() -> Tensor:
        return flat[pool[torch.randint(len(pool), (size,), device=device)]]

    swapped = others()
    for column in categorical:
        levels = flat[:, column].unique()
        swapped[:, column] = levels[torch.randint(len(levels), (size,), device=device)]
    result = torch.where(torch.rand(base.shape, device=device) < 0.5, swapped, base)
    if table.is_floating_point():
        low, high = flat.amin(0), flat.amax(0)
        moved = base + (others() - others()) * torch.rand(size, 1, device=device) * 0.7
        # In few dimensions, some rows also fill the sparse parts of the range.
        anywhere = torch.rand(size, 1, device=device) < 0.2 / max(flat.shape[1] / 3, 1)
        moved = torch.where(anywhere, low + (high - low) * torch.rand_like(base), moved)
        continuous = (flat % 1 != 0).any(0) & ~((flat == low) | (flat == high)).all(0)
        continuous[list(categorical)] = False
        result = torch.where(continuous, moved.clamp(low, high), result)
    unchanged = (torch.arange(size, device=device) % 4 == 0).unsqueeze(1)
    return torch.where(unchanged, base, result).reshape(size, *table.shape[1:])
