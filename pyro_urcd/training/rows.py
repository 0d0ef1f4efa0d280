"""Batches from rows held in memory, with validation folds."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..transport.line import sort


class Batch(NamedTuple):
    """Inputs and trend `(M, B, *)`, outcomes `(S, M, B, *event)` and row weights `(M, B)`."""

    inputs: Tensor
    shift: Tensor
    draws: Tensor
    weights: Tensor


class Rows:
    """Each team of members holds out a different tenth of the rows, so together they see all."""

    def __init__(
        self, inputs: Tensor, shift: Tensor, draws: Tensor, weights: Tensor, members: int, team: int
    ) -> None:
        if draws[0, 0].numel() == 1 and draws.shape[1] > 1:
            # Evenly spaced picks from sorted draws are a stratified sample.
            draws = sort(draws.flatten(1)).reshape(draws.shape)
        self.inputs, self.shift, self.draws = inputs, shift, draws
        self.weights = weights / weights.mean()
        size = len(draws)
        self.team, held = team, min(max(size // 10, 1), 10_000 * team // members)
        order = torch.randperm(size, device=draws.device)
        folds = torch.stack(
            [order.roll(-(member // max(team, 1)) * held) for member in range(members)]
        )
        self.validation_rows, self.training_rows = folds[:, :held], folds[:, held:]

    def _batch(self, rows: Tensor, num_draws: int) -> Batch:
        available = self.draws.shape[1]
        if available <= num_draws:
            draws = self.draws[rows].movedim(2, 0)
        else:
            steps = torch.arange(num_draws, device=rows.device)[:, None, None] * available
            draws = self.draws[rows, (steps + torch.randint_like(rows, available)) // num_draws]
        return Batch(self.inputs[rows], self.shift[rows], draws.contiguous(), self.weights[rows])

    def epoch(self, batch_size: int, num_draws: int) -> Iterator[Batch]:
        """Each member's training rows, in an order of its own."""
        size = self.training_rows.shape[1]
        shuffled = [rows[torch.randperm(size, device=rows.device)] for rows in self.training_rows]
        for rows in torch.stack(shuffled).tensor_split(max(round(size / batch_size), 1), 1):
            yield self._batch(rows, num_draws)

    def validation(self, batch_size: int, num_draws: int) -> list[Batch]:
        return [self._batch(rows, num_draws) for rows in self.validation_rows.split(batch_size, 1)]
