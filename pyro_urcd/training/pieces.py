"""Training data that are read a few pieces at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_BUFFER = 2**23  # numbers held at once


class Pieces(NamedTuple):
    """Data in `num_pieces` pieces; `read(k)` gives piece k's inputs and outcomes, as tensors."""

    num_pieces: int
    read: Callable[[int], tuple[Tensor, Tensor]]

    def buffers(self, order: list[int]) -> Iterator[tuple[Tensor, Tensor, int]]:
        """The pieces in this order, joined up to a fixed size, and how many each holds."""
        held: list[tuple[Tensor, Tensor]] = []
        size = 0
        for position, index in enumerate(order, 1):
            held.append(self.read(index))
            size += held[-1][0].numel() + held[-1][1].numel()
            if size >= _BUFFER or position == len(order):
                x, y = map(torch.cat, zip(*held, strict=True))
                count, held, size = len(held), [], 0
                yield x, y, count


class Rest(NamedTuple):
    """What is left of some pieces after the first buffer, and an estimate of all their rows."""

    pieces: Pieces
    indices: Tensor
    num_rows: int

    def epoch(self) -> Iterator[tuple[Tensor, Tensor]]:
        order = self.indices[torch.randperm(len(self.indices))].tolist()
        return ((x, y) for x, y, _ in self.pieces.buffers(order))


def first_buffer(pieces: Pieces) -> tuple[Tensor, Tensor, Rest | None]:
    """Random pieces, from which the scales and the validation rows are taken; and the rest."""
    order = torch.randperm(pieces.num_pieces)
    x, y, count = next(pieces.buffers(order.tolist()))
    rest = Rest(pieces, order[count:], len(x) * pieces.num_pieces // count)
    return x, y, rest if count < pieces.num_pieces else None
