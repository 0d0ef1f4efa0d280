"""Batches from rows held in memory, with validation folds."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..transport.line import sort


class Batch(NamedTuple):
    """Inputs and trend `(M, B, *)`, outcomes `(S, M, B, *event)`, weights and groups `(M, B)`."""

    inputs: Tensor
    shift: Tensor
    draws: Tensor
    weights: Tensor
    groups: Tensor


class Rows:
    """Each fold of members holds out a different tenth of the rows, so together they see all.

    The rows of a group are never on both sides.

    Args:
        fold_size: How many members hold out the same rows; 0 if none are held out.
        most: The most rows in a fold.
    """

    def __init__(self, data: Batch, members: int, fold_size: int, most: int) -> None:
        draws, size = data.draws, len(data.draws)
        if draws[0, 0].numel() == 1 and draws.shape[1] > 1:
            # Evenly spaced picks from sorted draws are a stratified sample.
            draws = sort(draws.flatten(1)).reshape(draws.shape)
        self.data = data._replace(draws=draws, weights=data.weights / data.weights.mean())
        self.fold_size = fold_size
        held = min(max(size // 10, 1), most) if fold_size else 0
        ranks = torch.randperm(int(data.groups.max()) + 1, device=draws.device)
        order = ranks[data.groups].argsort()
        folds = [order.roll(-fold * held) for fold in range(members // (fold_size or members))]
        repeats = members // len(folds)
        self.validation_rows = torch.stack([f[:held] for f in folds]).repeat_interleave(repeats, 0)
        apart = [self._apart(fold[held:], fold[:held]) for fold in folds]
        self.training_rows = torch.stack(apart).repeat_interleave(repeats, 0)

    def _apart(self, training: Tensor, validation: Tensor) -> Tensor:
        """The training rows, with others in place of those whose group is held out."""
        groups = self.data.groups
        kept = training[~torch.isin(groups[training], groups[validation])]
        return kept.repeat(-(-len(training) // len(kept)))[: len(training)]

    def batch(self, rows: Tensor, num_draws: int = 1) -> Batch:
        data, available = self.data, self.data.draws.shape[1]
        if available <= num_draws:
            draws = data.draws[rows].movedim(2, 0)
        else:
            steps = torch.arange(num_draws, device=rows.device)[:, None, None] * available
            draws = data.draws[rows, (steps + torch.randint_like(rows, available)) // num_draws]
        inputs, shift = data.inputs[rows], data.shift[rows]
        return Batch(inputs, shift, draws.contiguous(), data.weights[rows], data.groups[rows])

    def epoch(self, batch_size: int, num_draws: int) -> Iterator[Batch]:
        """Each member's training rows, in an order of its own."""
        size = self.training_rows.shape[1]
        shuffled = [rows[torch.randperm(size, device=rows.device)] for rows in self.training_rows]
        for rows in torch.stack(shuffled).tensor_split(max(round(size / batch_size), 1), 1):
            yield self.batch(rows, num_draws)

    def validation(self, batch_size: int, num_draws: int) -> list[Batch]:
        return [self.batch(rows, num_draws) for rows in self.validation_rows.split(batch_size, 1)]
