"""Training a law's fallback network on inputs with values hidden at random."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from ..data.categories import UNKNOWN
from ..nn import ConditionalMixture
from ..nn.network import Fallback
from ..seeding import seeded
from .loop import Schedule, train
from .rows import Batch, Rows

_ENOUGH = 30  # rows with a real gap in a column, from which the main network learns its meaning
_STEPS, _TIME_SHARE = 200, 0.2


def _allows_missing(law: ConditionalMixture) -> bool:
    return any(argument.allows_missing for argument in law.signature.arguments)


def main_share(law: ConditionalMixture, schedule: Schedule) -> Schedule:
    """The main network's schedule, which leaves some of a time limit to the fallback."""
    if schedule.max_time is None or not _allows_missing(law):
        return schedule
    return replace(schedule, max_time=(1 - _TIME_SHARE) * schedule.max_time)


def add_fallback(
    law: ConditionalMixture,
    rows: Rows,
    batches: Iterable[Batch],
    loss: Callable[[Batch], Tensor],
    schedule: Schedule,
) -> None:
    """Teach a law what to say when a column that seldom has a gap or unknown category has one.

    The main network is spared this task, whose large errors would cost it precision.
    """
    inputs, step = rows.data.inputs, rows.fold_size
    if not _allows_missing(law):
        return
    columns = law.gaps(inputs).sum(0) < _ENOUGH
    if not columns.any():
        return
    blank = inputs.new_full(inputs.shape[1:], UNKNOWN)
    blank[: law.signature.num_numbers] = torch.nan

    def masked(batch: Batch) -> Batch:
        """One member's rows from each fold, with one or more of those columns hidden in each."""
        own, shift, _, weights, groups = (part[::step] for part in batch)
        lots = torch.rand_like(own).masked_fill(~columns, 1).argsort(-1).argsort(-1)
        # The number of them is about log-uniform, with more weight on one and on all.
        exponents = (1.4 * torch.rand_like(own[..., :1]) - 0.3).clamp(0, 1)
        hidden = torch.where(lots < (columns.sum() ** exponents).round(), blank, own)
        shift = shift + law.trend(hidden) - law.trend(own)
        return Batch(hidden, shift, batch.draws[:, ::step], weights, groups)

    law.fallback = Fallback.starting_from(law.network, columns, step)
    held_out = masked(rows.batch(rows.validation_rows.repeat(1, 4)[:, :1000], 16))

    def validate() -> Tensor:
        with seeded(0):
            return loss(held_out)

    brief = replace(
        schedule,
        steps=min(schedule.steps, max(_STEPS, schedule.steps // 15)),
        max_time=schedule.max_time and _TIME_SHARE * schedule.max_time,
        check_every=25,
        patience=3,
    )
    law.fallback.is_learning = True
    try:
        train(law.fallback, map(masked, batches), loss, validate, brief, progress=False)
    finally:
        law.fallback.is_learning = False
