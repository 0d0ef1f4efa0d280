"""Data augmentation: new inputs between the given rows, and in a margin beyond them."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ...data.arrays import narrow_columns

MARGIN = 0.25  # of a column's range, on each side
_IN_MARGIN = 0.15  # the share of the moved rows that go there


class Augmenter:
    """Moves the rows of one argument about.

    Args:
        levels: The values of each categorical column.
        is_compared: Whether the model compares the values, so that whole ones may be codes.
        accepts: Says whether the model runs at a few rows like the table's.

    Attributes:
        outer: The least and the greatest value `(2, columns)` that the margins reach.
    """

    def __init__(
        self,
        table: Tensor,
        levels: Mapping[int, Tensor],
        is_compared: bool,
        accepts: Callable[[Tensor], bool],
    ) -> None:
        self.shape, self.levels, self.accepts = table.shape[1:], levels, accepts
        self.flat = table.reshape(len(table), -1)
        numbers = self.flat.double()
        low, high = self.inner = torch.stack([numbers.amin(0), numbers.amax(0)])
        has_two = ((numbers == low) | (numbers == high)).all(0)
        is_flag = has_two & ((low == 0) & (high == 1) | is_compared)
        self.moves = ~is_flag & (high > low)
        self.moves[list(levels)] = False
        self.whole = (numbers % 1 == 0).all(0)
        if not is_compared and (self.whole & self.moves).any():
            whole = self.flat
            self.flat = whole if whole.is_floating_point() else narrow_columns(numbers)
            self.whole &= ~self._accepted(self.whole & self.moves, low + 0.5)
            self.flat = self.flat if (self.moves & ~self.whole).any() else whole
        self.outer = torch.stack(
            [self._farthest(low, low - high), self._farthest(high, high - low)]
        )

    def _accepted(self, columns: Tensor, values: Tensor) -> Tensor:
        """Which of these columns the model lets take these values, found by bisection."""
        row = torch.where(columns, values.to(self.flat.dtype), self.flat[0])
        if not columns.any() or self.accepts(row.reshape(1, *self.shape)):
            return columns
        if columns.sum() == 1:
            return torch.zeros_like(columns)
        first = columns & (columns.cumsum(0) <= columns.sum() // 2)
        return self._accepted(first, values) | self._accepted(columns & ~first, values)

    def _farthest(self, end: Tensor, outwards: Tensor) -> Tensor:
        """The end of the margin: the full one, or a short one that keeps the sign, or none."""
        full = end + MARGIN * outwards
        crosses = self.moves & (full * end <= 0)
        short = torch.where(crosses, end / 2, end + MARGIN * outwards / 4)
        short = torch.where((short - end).abs() < (full - end).abs(), short, end)
        full, short = (torch.where(self.whole, far.round(), far) for far in (full, short))
        is_regular = ~crosses | self._accepted(crosses, 0 * end)  # unlike 1/x
        has_full = self._accepted(self.moves & is_regular, full)
        has_short = self._accepted(self.moves & ~has_full, short)
        return torch.where(has_full, full, torch.where(has_short, short, end))

    def __call__(self, pool: Tensor, rows: Tensor, with_margin: bool) -> Tensor:
        """`table[rows]`, moved about.

        A quarter of the rows stay as they are. In the rest, numbers move along the difference of
        two rows from `pool`. Flags and categories sometimes change; categories evenly, so that
        rare ones are learned too.
        """
        flat, size, device = self.flat, len(rows), self.flat.device
        base = flat[rows.to(device)]
        dtype = flat.dtype if flat.is_floating_point() else torch.float64
        (low, high), (least, most) = self.inner.to(dtype), self.outer.to(dtype)

        def others() -> Tensor:
            return flat[pool[torch.randint(len(pool), (size,))].to(device)]

        def uniform(*shape: int) -> Tensor:
            return torch.rand(size, *shape, device=device)

        swapped, width = others(), flat.shape[1]
        for column, values in self.levels.items():
            swapped[:, column] = values[torch.randint(len(values), (size,), device=device)]
        moved = base + (others().to(dtype) - others().to(dtype)) * uniform(1) * 0.7
        # In few dimensions, some rows also fill the sparse parts of the range.
        anywhere, position = uniform(1) < 0.2 / max(width / 3, 1), uniform(width)
        moved = torch.where(anywhere, low + (high - low) * position, moved).clamp(low, high)
        if with_margin:
            depth = 2 * position - 1
            beyond = torch.where(
                depth < 0, low + (low - least) * depth, high + (most - high) * depth
            )
            chance = 1.5 / self.moves.sum().clamp(min=1)
            moved = torch.where(
                (uniform(1) < _IN_MARGIN) & (uniform(width) < chance), beyond, moved
            )
        moved = torch.where(self.whole, moved.round(), moved).to(flat.dtype)
        result = torch.where(self.moves, moved, torch.where(uniform(width) < 0.5, swapped, base))
        unchanged = (torch.arange(size, device=device) % 4 == 0).unsqueeze(1)
        return torch.where(unchanged, base, result).reshape(size, *self.shape)
