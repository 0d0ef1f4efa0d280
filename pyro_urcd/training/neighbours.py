"""Training the embedding of `NearbyAtoms`."""

import itertools
import os
from typing import Any

import torch
from torch import Tensor

from ..data.arrays import narrow
from ..data.scaling import median_and_spread
from ..distributions.kernels import LOG2_E
from ..nn import ConditionalMixture
from ..nn.nearby import distances
from ..nn.network import ResidualNetwork
from ..seeding import seeded
from .layout import features_of
from .loop import History, train
from .masking import add_fallback
from .plan import Plan
from .rows import Batch, Rows

_KEYS_PER_STEP = int(os.environ.get("KEYS", 2048))
_SHARPNESS = [2 ** (quarter / 4) for quarter in range(-2, 7)]


def train_embedding(
    law: ConditionalMixture, rows: Rows, plan: Plan, progress: bool | None
) -> History:
    """Score each batch against a random part of the training rows, then keep all rows as atoms."""
    family: Any = law.components
    outcomes, training = rows.data.draws[:, 0], rows.training_rows[0]
    centre, spread = median_and_spread(outcomes.reshape(len(outcomes), -1))
    unit = torch.where(spread > 0, spread, 1)
    if law.history is None and isinstance(law.network, ResidualNetwork):
        torch.nn.init.normal_(law.network.last.weight, std=0.1)  # zero would be a saddle

    def embed(batch: Batch) -> Tensor:
        parts = batch.inputs.split(4096, 1)
        return torch.cat([law.outputs(features_of(law, part))[0] for part in parts])

    def scores(queries: Batch, keys: Batch, sharpness: list[float]) -> Tensor:
        """The mean CRPS at each sharpness; for vectors, along a random direction."""
        direction = torch.nn.functional.normalize(torch.randn_like(unit), dim=0) / unit
        y, atoms = (
            ((own.draws.reshape(own.weights.numel(), -1) - centre) @ direction).to(own.shift.dtype)
            for own in (queries, keys)
        )
        atoms, order = atoms.sort()
        points, groups, priors = embed(keys)[order], keys.groups[0, order], keys.weights[0, order]
        step, total = max(2**20 // len(atoms), 1), y.new_zeros(len(sharpness))
        parts = (t.split(step) for t in (embed(queries), y, queries.groups[0], queries.weights[0]))
        for own, outcome, group, weight in zip(*parts, strict=True):
            gaps = distances(own, points).masked_fill(group.unsqueeze(1) == groups, 1e4)
            each = [_Crps.apply(gaps, factor, priors, atoms, outcome) for factor in sharpness]
            total = total + torch.stack(each) @ weight
        return total / queries.weights.sum()

    def some_keys(count: int) -> Batch:
        return rows.batch(
            training[torch.randperm(len(training), device=training.device)[None, :count]]
        )

    held_out, keys = rows.batch(rows.validation_rows[:, :2000]), some_keys(_KEYS_PER_STEP)
    batches = itertools.chain.from_iterable(
        rows.epoch(plan.batch_size, 1) for _ in itertools.count()
    )

    def validate(queries: Batch, keys: Batch, sharpness: list[float]) -> Tensor:
        with seeded(0):
            count = 1 if len(unit) == 1 else 4
            return torch.stack([scores(queries, keys, sharpness) for _ in range(count)]).mean(0)

    history = train(
        law,
        batches,
        lambda batch: scores(batch, some_keys(_KEYS_PER_STEP), [1.0])[0],
        lambda: validate(held_out, keys, [1.0])[0],
        plan.schedule,
        progress,
    )
    with torch.no_grad():
        # Among more rows the nearest are nearer, so the weights may be sharper than in training.
        best = validate(held_out, some_keys(100_000), _SHARPNESS).argmin()
        family.sharpness.fill_(_SHARPNESS[int(best)])
        order = outcomes.reshape(len(outcomes), -1)[:, 0].argsort()
        everything = rows.batch(order[None])
        family.outcomes = narrow(outcomes[order], 0)
        family.keys, family.log_weights = embed(everything), everything.weights[0].log()
    return history


class _Crps(torch.autograd.Function):
    """The CRPS of weights `priors · exp(-sharpness · gaps)` on sorted atoms, in few passes."""

    @staticmethod
    def forward(
        ctx: Any, gaps: Tensor, sharpness: float, priors: Tensor, atoms: Tensor, y: Tensor
    ) -> Tensor:
        weights = (gaps.amin(1, keepdim=True) - gaps).mul_(sharpness * LOG2_E).clamp_(min=-60)
        weights = weights.exp2_().mul_(priors)
        weights = weights.div_(weights.sum(1, keepdim=True))
        # Past the last atom and before the first, the cdf is off by one.
        inside = y.clamp(atoms[0], atoms[-1])
        steps = atoms.diff(append=atoms[-1:])
        above = (atoms + steps - inside.unsqueeze(1)).clamp_(min=0).minimum(steps)
        below = weights.cumsum(1)
        slopes = torch.addcmul(-above, below, steps)
        ctx.sharpness = sharpness
        ctx.save_for_backward(weights, slopes)
        return ((slopes - above) * below).sum(1) + above.sum(1) + (y - inside).abs()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        weights, slopes = ctx.saved_tensors
        # Up to a constant, which the softmax ignores, a weight's effect is minus this.
        effects = slopes.cumsum(1).sub_(slopes).mul_(weights)
        effects = effects.addcmul_(weights, effects.sum(1, keepdim=True), value=-1)
        return effects.mul_(2 * ctx.sharpness * gradient.unsqueeze(1)), None, None, None, None
