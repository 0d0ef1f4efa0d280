"""Training data that are read a few chunks at a time."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_BUFFER = 2**23  # numbers held at once


class Chunks(NamedTuple):
    """Data in `num_chunks` chunks; `read(k)` gives chunk k's inputs and outcomes, as tensors."""

    num_chunks: int
    read: Callable[[int], tuple[Tensor, Tensor]]

    def buffers(self, order: list[int]) -> Iterator[tuple[Tensor, Tensor, int]]:
        """The chunks in this order, joined up to a fixed size, and how many each holds."""
        held: list[tuple[Tensor, Tensor]] = []
        size = 0
        for position, index in enumerate(order, 1):
            held.append(self.read(index))
            size += held[-1][0].numel() + held[-1][1].numel()
            if size >= _BUFFER or position == len(order):
                x, y = map(torch.cat, zip(*held, strict=True))
                count, held, size = len(held), [], 0
                yield x, y, count


class Remainder(NamedTuple):
    """What is left of some chunks after the first buffer, and an estimate of all their rows."""

    chunks: Chunks
    indices: Tensor
    num_rows: int

    def epoch(self) -> Iterator[tuple[Tensor, Tensor]]:
        order = self.indices[torch.randperm(len(self.indices))].tolist()
        return ((x, y) for x, y, _ in self.chunks.buffers(order))


def first_buffer(chunks: Chunks) -> tuple[Tensor, Tensor, Remainder | None]:
    """Random chunks, from which the scales and the validation rows are taken; and the remainder."""
    order = torch.randperm(chunks.num_chunks)
    x, y, count = next(chunks.buffers(order.tolist()))
    remainder = Remainder(chunks, order[count:], len(x) * chunks.num_chunks // count)
    return x, y, remainder if count < chunks.num_chunks else None
