"""Hiding inputs during training, so that a law learns what to say without them."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..data.categories import UNKNOWN
from ..nn import ConditionalMixture
from .rows import Batch

PERIOD = 8  # one batch in this many is masked
_ENOUGH = 30  # rows with a real gap, from which a column's is learned undiluted


class Masking:
    """Blanks values at random in the columns that seldom have a gap or an unknown category.

    Args:
        inputs: The law's features at its training rows.
    """

    def __init__(self, law: ConditionalMixture, inputs: Tensor) -> None:
        self.trend = law.trend
        self.blank = inputs.new_full(inputs.shape[1:], UNKNOWN)
        self.blank[: law.signature.num_numbers] = torch.nan
        gaps = inputs.isnan() | (inputs == self.blank)
        self.is_maskable = gaps.sum(0) < _ENOUGH
        self.count = int(self.is_maskable.sum())

    def __call__(self, batch: Batch, fold_size: int = 1) -> Batch:
        """Hide from one to all of those columns in each row, mostly few; alike within a fold."""
        inputs = batch.inputs
        lots = torch.rand_like(inputs[::fold_size]).masked_fill(~self.is_maskable, 1)
        share = self.count ** (torch.rand_like(lots[..., :1]) ** 2 - 1) - 1 / self.count
        hidden = (lots <= lots.amin(-1, keepdim=True)) | (lots < share)
        masked = torch.where(hidden.repeat_interleave(fold_size, 0), self.blank, inputs)
        shift = batch.shift + self.trend(masked) - self.trend(inputs)
        return batch._replace(inputs=masked, shift=shift)

    def now_and_then(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Whole batches are masked, so that their large errors do not drown the others'."""
        return (b if step % PERIOD else self(b) for step, b in enumerate(batches, 1))


def masking_for(law: ConditionalMixture, inputs: Tensor) -> Masking | None:
    if not any(argument.allows_missing for argument in law.signature.arguments):
        return None
    masking = Masking(law, inputs)
    return masking if masking.count else None
