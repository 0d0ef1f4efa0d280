"""Training the embedding of `NearbyAtoms`."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ..data.arrays import narrow
from ..data.scaling import median_and_spread
from ..distributions.kernels import LOG2_E
from ..distributions.scores import crps
from ..nn import ConditionalMixture
from ..nn.nearby import distances
from ..nn.network import ResidualNetwork
from ..nn.regions import central_interval
from ..seeding import seeded
from .layout import features_of
from .loop import History, train
from .masking import add_fallback, main_share
from .plan import Plan
from .rows import Batch, Rows

_KEYS_PER_STEP = 2048
_SHARPNESS, _BROAD_SHARES = (0.7, 1.0, 1.4, 2.0, 2.8), (0.0, 0.1, 0.2, 0.4)


def train_embedding(
    law: ConditionalMixture, rows: Rows, plan: Plan, progress: bool | None
) -> History:
    """Score each batch against a random part of the training rows, then keep all rows as atoms."""
    outcomes, training = rows.data.draws[:, 0], rows.training_rows[0]
    vectors = outcomes.reshape(len(outcomes), -1)
    centre, spread = median_and_spread(vectors)
    unit = torch.where(spread > 0, spread, 1)
    if law.history is None and isinstance(law.network, ResidualNetwork):
        torch.nn.init.normal_(law.network.last.weight, std=0.1)  # zero would be a saddle

    def loss(queries: Batch) -> Tensor:
        """The CRPS along a random direction, whose mean over directions is the energy score."""
        picked = torch.randperm(len(training), device=training.device)[:_KEYS_PER_STEP]
        direction = torch.nn.functional.normalize(torch.randn_like(unit), dim=0) / unit
        atoms, order = ((vectors[training[picked]] - centre) @ direction).sort()
        keys = rows.batch(training[picked[order]][None])
        y = (queries.draws.reshape(-1, len(unit)) - centre) @ direction
        gaps = distances(_embed(law, queries), _embed(law, keys, are_keys=True))
        gaps = gaps.masked_fill(keys.groups == queries.groups.T, 1e4)  # a row and its repeats
        scores = _Crps.apply(gaps, keys.weights[0].to(gaps), atoms.to(gaps), y.to(gaps))
        return (scores * queries.weights[0]).mean()

    held_out = rows.batch(rows.validation_rows)

    def validate() -> Tensor:
        with seeded(0):
            return torch.stack([loss(held_out) for _ in range(min(2 * len(unit), 8))]).mean()

    def batches() -> Any:
        return itertools.chain.from_iterable(
            rows.epoch(plan.batch_size, 1) for _ in itertools.count()
        )

    history = train(law, batches(), loss, validate, main_share(law, plan.schedule), progress)
    add_fallback(law, rows, batches(), loss, plan.schedule)
    with torch.no_grad():
        _keep(law, rows, training)
        _choose_kernel(law.components, _embed(law, held_out), held_out.draws[0, 0], unit)
        _keep(law, rows, torch.arange(len(outcomes), device=training.device))
    return history


def _embed(law: ConditionalMixture, batch: Batch, are_keys: bool = False) -> Tensor:
    network = law.main_outputs if are_keys else law.outputs
    return torch.cat([network(features_of(law, part))[0] for part in batch.inputs.split(4096, 1)])


def _keep(law: ConditionalMixture, rows: Rows, chosen: Tensor) -> None:
    """Make these rows the law's atoms, in the order of their outcomes."""
    family: Any = law.components
    batch = rows.batch(chosen[rows.data.draws[chosen].flatten(1)[:, 0].argsort()][None])
    family.outcomes = narrow(batch.draws[0, 0], 0)
    family.keys = _embed(law, batch, are_keys=True)
    family.weights = batch.weights[0].to(family.keys)


def _choose_kernel(family: Any, queries: Tensor, outcomes: Tensor, unit: Tensor) -> None:
    """The kernel with the least held-out CRPS, among those whose 90% intervals cover enough.

    Among all rows the nearest are nearer than in training, so a sharper kernel is often better.
    """

    def rank(kernel: tuple[float, float]) -> tuple[float, float]:
        family.sharpness.fill_(kernel[0])
        family.broad_share.fill_(kernel[1])
        law = family.mixture(*family(queries, queries[:, :0]))
        low, high = central_interval(law, 0.9)
        coverage = float(((low <= outcomes) & (outcomes <= high)).double().mean())
        laws = [law.marginal(i) for i in range(len(unit))] if law.event_shape else [law]
        scores = map(crps, laws, outcomes.reshape(len(outcomes), -1).T)
        return max(0.9 - coverage, 0.01), float(
            torch.stack(list(scores)).mean(1).double() @ (1 / unit)
        )

    rank(min(itertools.product(_SHARPNESS, _BROAD_SHARES), key=rank))


class _Crps(torch.autograd.Function):
    """The CRPS of weights `priors · exp(-gaps)` on sorted atoms, in few passes."""

    @staticmethod
    def forward(ctx: Any, gaps: Tensor, priors: Tensor, atoms: Tensor, y: Tensor) -> Tensor:
        weights = (gaps.amin(1, keepdim=True) - gaps).mul_(LOG2_E).clamp_(min=-60)
        weights = weights.exp2_().mul_(priors)
        weights = weights.div_(weights.sum(1, keepdim=True))
        # Past the last atom and before the first, the cdf is off by one.
        inside = y.clamp(atoms[0], atoms[-1])
        steps = atoms.diff(append=atoms[-1:])
        above = (atoms + steps - inside.unsqueeze(1)).clamp_(min=0).minimum(steps)
        below = weights.cumsum(1)
        slopes = torch.addcmul(-above, below, steps)
        ctx.save_for_backward(weights, slopes)
        return ((slopes - above) * below).sum(1) + above.sum(1) + (y - inside).abs()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        weights, slopes = ctx.saved_tensors
        # Up to a constant, which the softmax ignores, a weight's effect is minus this.
        effects = slopes.cumsum(1).sub_(slopes).mul_(weights)
        effects = effects.addcmul_(weights, effects.sum(1, keepdim=True), value=-1)
        return effects.mul_(2 * gradient.unsqueeze(1)), None, None, None
