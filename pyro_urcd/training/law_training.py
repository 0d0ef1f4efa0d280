"""Building a law for some data, and training it on them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..data.arrays import as_numbers, require, require_finite
from ..data.inputs import Signature
from ..data.scaling import thin
from ..distributions import GaussianMixture
from ..nn import ConditionalMixture, Family, FixedAtoms, MovingAtoms, MovingGaussians
from ..seeding import seeded
from . import objectives
from .loop import History, train
from .objectives import Objective
from .outcomes import default_family, read_outcomes
from .pieces import Rest
from .plan import FOLDS, Plan, plan_for
from .rows import Batch, Rows

_WIDENINGS = [2 ** (eighths / 8) for eighths in range(-12, 17)]


def default_plan(signature: Signature, outcomes: Tensor, num_rows: int | None = None) -> Plan:
    num_features = signature.num_numbers + len(signature.num_levels)
    return plan_for(
        num_rows or len(outcomes), outcomes.shape[1], num_features, outcomes[0, 0].numel()
    )


def build_law(
    signature: Signature,
    outcomes: Tensor,
    support: Any = None,
    names: list[Any] | None = None,
    components: Family | None = None,
    feature_map: nn.Module | None = None,
    kind: type[ConditionalMixture] = ConditionalMixture,
    plan: Plan | None = None,
) -> Any:
    """An untrained law of the size that suits outcomes `(n, S, *event)`."""
    plan = plan or default_plan(signature, outcomes)
    if components is None:
        components = default_family(outcomes, names, support, plan.num_components)
    # Members that shared a trained feature map would see each other's validation rows.
    members = 1 if _trains(feature_map) or not components.can_pool else plan.members
    return kind(
        signature,
        components,
        feature_map=feature_map,
        width=plan.width,
        members=members,
        frequencies=plan.frequencies,
    )


def _trains(module: nn.Module | None) -> bool:
    return module is not None and any(p.requires_grad for p in module.parameters())


def require_rows(x: Any, outcomes: Tensor) -> None:
    if len(x) != len(outcomes):
        raise ValueError(
            f"x has {len(x)} rows but the outcomes have {len(outcomes)}, so row "
            f"{min(len(x), len(outcomes))} has no partner"
        )


def freeze(
    law: ConditionalMixture, values: Sequence[Any], used: Tensor | None = None
) -> ConditionalMixture:
    """Finish a law that was trained at these inputs."""
    law._resting = [name for name, p in law.named_parameters() if p.requires_grad]
    law.requires_grad_(False).eval().remember(values, used)
    return law


def _default_objective(family: Family, outcomes: Tensor) -> Objective:
    if not family.has_likelihood:
        # Against one draw, W1 would favour a point; the energy score is proper.
        has_atoms = isinstance(family, FixedAtoms | MovingAtoms) and outcomes.shape[1] > 1
        return objectives.transport if has_atoms else objectives.energy
    has_crps = (
        isinstance(family, MovingGaussians) and family.transform is None and family.num_shifts == 1
    )
    # Many distinct draws at each input pin the law down, and then the likelihood is most precise.
    some = thin(outcomes, 200)
    is_sparse = outcomes.shape[1] == 1 or bool((some[:, 1:] == some[:, :1]).double().mean() > 0.05)
    return objectives.blended if has_crps and is_sparse else objectives.likelihood


def _row_weights(sample_weight: Any, size: int) -> Tensor:
    if sample_weight is None:
        return torch.ones(size)
    weights = as_numbers("sample_weight", sample_weight).detach().double()
    if weights.shape != (size,):
        raise ValueError(f"sample_weight must have shape ({size},), got {tuple(weights.shape)}")
    require_finite(weights, "sample_weight")
    require(weights >= 0, "sample_weight", "is negative")
    if not weights.any():
        raise ValueError("sample_weight is zero in every row")
    return (weights / weights.max()).to(torch.get_default_dtype())


def train_law(
    law: ConditionalMixture,
    values: Sequence[Any],
    outcomes: Tensor,
    sample_weight: Any = None,
    objective: Objective | None = None,
    steps: int | None = None,
    max_time: float | None = None,
    progress: bool | None = None,
    plan: Plan | None = None,
    rest: Rest | None = None,
) -> ConditionalMixture:
    """Calibrate a new law, train it on `outcomes` at the arguments `values`, and freeze it."""
    family, plan = law.components, plan or default_plan(law.signature, outcomes)
    if outcomes.shape[2:] != family.event_shape:
        raise ValueError(
            f"each outcome has shape {tuple(outcomes.shape[2:])}, but the components have "
            f"{tuple(family.event_shape)}"
        )
    require_rows(values[0], outcomes)
    weights = _row_weights(sample_weight, len(outcomes))
    if weights.count_nonzero() < 2:
        raise ValueError("x needs at least 2 rows, since one sample is held out for validation")
    if objective is None:
        objective = _default_objective(family, outcomes)
    if objective in (objectives.likelihood, objectives.blended) and not family.has_likelihood:
        raise ValueError(
            "the components have no density: give atoms a bandwidth, or use another objective"
        )
    schedule = dataclasses.replace(
        plan.schedule, steps=plan.schedule.steps if steps is None else steps, max_time=max_time
    )
    law.to(outcomes.device)
    for name in law._resting:
        law.get_parameter(name).requires_grad_()
    try:
        team = law.members // FOLDS if law.members % FOLDS == 0 else 1
        rows = _rows(law.eval(), values, outcomes, weights, team)
        batches = _batches(law, rows, rest, plan)
        law.history = _optimize(
            law, rows, batches, objective, plan._replace(schedule=schedule), progress
        )
        return freeze(law, values, weights > 0)
    finally:
        for name in law._resting:
            law.get_parameter(name).requires_grad_(False)


def _batches(law: ConditionalMixture, rows: Rows, rest: Rest | None, plan: Plan) -> Iterator[Batch]:
    """Endless epochs over the rows in memory, and over any others."""
    while True:
        yield from rows.epoch(plan.batch_size, plan.num_draws)
        for x, y in rest.epoch() if rest else ():
            more = _rows(law, [x], read_outcomes(y, None)[0], torch.ones(len(x)), team=0)
            yield from more.epoch(plan.batch_size, plan.num_draws)


def _optimize(
    law: ConditionalMixture,
    rows: Rows,
    batches: Iterator[Batch],
    objective: Objective,
    plan: Plan,
    progress: bool | None,
) -> History:
    """Members learn apart, and are validated as the pooled teams that they will be used in."""

    def total_loss(batch: Batch, pool: int = 1) -> Tensor:
        features = batch.inputs
        if _trains(law.feature_map):
            features = law.featurize([features.flatten(0, 1)]).unflatten(0, batch.weights.shape)
        losses = objective(law.member_laws(features, batch.shift, pool), batch.draws[:, ::pool])
        return (losses * batch.weights[::pool]).sum()

    team, held_out = rows.team, rows.validation(8 * plan.batch_size, 4 * plan.num_draws)
    mass = sum(batch.weights[::team].sum() for batch in held_out)

    def validate() -> Tensor:
        with seeded(0):  # a random objective compares checkpoints on equal terms
            return torch.stack([total_loss(b, team) for b in held_out]).sum() / mass

    def loss_at(factor: float) -> float:
        widening.fill_(factor)
        return float(validate().nan_to_num(torch.inf))

    widening = getattr(law.components, "widening", torch.ones(())).fill_(1)
    history = train(
        law, batches, lambda b: total_loss(b) / b.weights.numel(), validate, plan.schedule, progress
    )
    is_single = rows.draws.shape[1] == 1 and isinstance(law.components, MovingGaussians)
    if is_single and history.stopped != "interrupted":
        # Widths fit the training rows, which are predicted better than new ones.
        try:
            with torch.no_grad():
                widening.fill_(min(_WIDENINGS, key=loss_at))
                widening.mul_(_pooling_gain(law, held_out[0], team))
        except KeyboardInterrupt:
            widening.fill_(1)
            history.stopped = "interrupted"
    return history


def _pooling_gain(law: ConditionalMixture, batch: Batch, team: int) -> Tensor | float:
    """The factor on a team's widths that suits all members pooled, which err less, spread more."""
    if team == 1:
        return 1.0
    members = law.member_laws(batch.inputs, batch.shift)
    members = getattr(members, "base_dist", members)
    if not isinstance(members, GaussianMixture):
        return 1.0
    between = members.mean.unflatten(0, (-1, team)).var(1)
    share = (between / members.variance.unflatten(0, (-1, team)).mean(1)).clamp(max=2).mean()
    return (1 - 2 * (1 / team - 1 / law.members) * share).clamp(min=0.5).sqrt()


@torch.no_grad()
def _rows(
    law: ConditionalMixture, values: Sequence[Any], outcomes: Tensor, weights: Tensor, team: int
) -> Rows:
    """Calibrate the law if it is new, and lay out the data as it trains on them.

    With `team` 0, these are further rows, of which none are held out.
    """
    device, mapped = law.trend.weight.device, _trains(law.feature_map)
    draws = law.components.prepare(outcomes.to(device, torch.float64))
    if mapped:
        inputs, codes = law.read_rows(values[0]), None
    else:
        inputs, codes = law.raw_features(values)
    weights = weights.to(device)
    if not weights.all():  # rows without weight must not sway the scaling either
        kept = weights > 0
        inputs, draws, weights = inputs[kept], draws[kept], weights[kept]
        codes = None if codes is None else codes[kept]
    is_new = law.history is None and team > 0
    if is_new:
        law.standardize.calibrate(law.raw_features([thin(inputs, 2048)])[0] if mapped else inputs)
    if codes is not None:
        inputs = torch.cat(
            [
                law.scaled(*part)
                for part in zip(inputs.split(2**16), codes.split(2**16), strict=True)
            ]
        )
    shift = (
        law.trend.weight.new_zeros(len(draws), law.components.num_shifts)
        if mapped
        else law.trend(inputs)
    )
    if is_new:
        locations = law.components.locations(draws)
        if locations is not None and not mapped:
            shift = law.trend.calibrate(inputs, locations.mean(1))
        law.components.calibrate(draws, shift)
    dtype = torch.promote_types(shift.dtype, law.components.dtype)
    return Rows(inputs, shift, draws.to(dtype), weights, law.members, team)
