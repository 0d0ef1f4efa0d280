"""`fit`: a conditional law from data, with no tuning."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import constraints

from ..nn import ConditionalMixture, Family
from ..nn.arrays import as_numbers, require, require_finite
from ..nn.conditional import read_rows
from ..nn.inputs import Argument, Signature
from ..nn.scaling import thin
from ..seeding import seeded
from . import objectives
from .loop import train
from .objectives import Objective
from .outcomes import default_family, read_outcomes
from .plan import Plan, plan_for
from .rows import Batch, Rows


def fit(
    x: Any,
    y: Any = None,
    *,
    draws: Any = None,
    support: constraints.Constraint | None = None,
    categorical: Collection[Any] = (),
    sample_weight: Any = None,
    components: Family | None = None,
    feature_map: nn.Module | None = None,
    law: ConditionalMixture | None = None,
    objective: Objective | None = None,
    steps: int | None = None,
    max_time: float | None = None,
    progress: bool | None = None,
    seed: int | None = None,
) -> ConditionalMixture:
    """Learn the law of an outcome given x. Ctrl-C stops early and keeps the best weights.

    Args:
        x: Inputs `(n,)` or `(n, d)`: a tensor, array, list, Series or DataFrame.
        y: One outcome for each input, `(n,)` or `(n, D)`.
        draws: In place of `y`, a sample for each input, `(n, S)` or `(n, S, D)`.
        support: A `torch.distributions.constraints` set that holds all of the law's mass.
            By default the real line, or the labels seen if outcomes are text or booleans.
        categorical: Names or positions of the columns of x whose numbers are categories.
            Text and pandas categories need not be listed.
        sample_weight: A non-negative weight for each row.
        components: A family in place of the default, such as `MovingAtoms()`.
        feature_map: A module from raw rows of x to features. It is trained with the law.
        law: A `ConditionalMixture` to train in place. One fitted before keeps its scaling.
        objective: The loss. By default `objectives.likelihood`, or `objectives.transport`
            for bare atoms.
        steps: The most gradient steps to take; by default it depends on the data's size.
        max_time: A limit on the seconds of training, which makes the result depend on timing.
        progress: Whether to show a bar. By default, on terminals and in notebooks.
        seed: Makes the fit repeatable, and leaves the global random state alone.

    Returns:
        The law, frozen and in eval mode, with its losses in `law.history`.
    """
    if law is not None and not (components is feature_map is support is None and not categorical):
        raise ValueError("law= already fixes components, feature_map, support and categorical")
    if components is not None and support is not None:
        raise ValueError("with components=, give the support to the family itself")
    family = components if law is None else law.components
    outcomes, names = read_outcomes(y, draws, getattr(family, "names", None))
    categorical = [categorical] if isinstance(categorical, str | int) else list(categorical)
    argument = Argument.describe("x", x, categorical)
    with seeded(seed):
        if law is None:
            signature = Signature(
                [argument if feature_map is None else _mapped(argument, x, feature_map)]
            )
            law = build_law(signature, outcomes, support, names, components, feature_map)
        elif law.history is None and law.signature.arguments[0].columns is None:
            law.signature.arguments[0].columns = argument.columns
        return train_law(law, [x], outcomes, sample_weight, objective, steps, max_time, progress)


def _mapped(argument: Argument, x: Any, feature_map: nn.Module) -> Argument:
    """Describe the features that the map gives, under the names of x's columns."""
    if argument.levels:
        raise ValueError("feature_map receives numbers only, but x has categorical columns")
    with torch.no_grad():
        features = feature_map.eval()(read_rows(x, feature_map)[:2])
    if features.dim() != 2:
        raise ValueError(f"feature_map must give shape (n, features), got {tuple(features.shape)}")
    return Argument("x", (features.shape[1],), argument.columns)


def _plan(signature: Signature, outcomes: Tensor) -> Plan:
    num_features = signature.num_numbers + len(signature.num_levels)
    return plan_for(len(outcomes), outcomes.shape[1], num_features, outcomes[0, 0].numel())


def build_law(
    signature: Signature,
    outcomes: Tensor,
    support: Any = None,
    names: list[Any] | None = None,
    components: Family | None = None,
    feature_map: nn.Module | None = None,
    kind: type[ConditionalMixture] = ConditionalMixture,
) -> Any:
    """An untrained law of the size that suits outcomes `(n, S, *event)`."""
    plan = _plan(signature, outcomes)
    if components is None:
        components = default_family(outcomes, names, support, plan.num_components)
    # Members that shared a trained feature map would see each other's validation rows.
    members = 1 if _trains(feature_map) else plan.members
    return kind(
        signature,
        components,
        feature_map=feature_map,
        width=plan.width,
        depth=plan.depth,
        members=members,
    )


def _trains(module: nn.Module | None) -> bool:
    return module is not None and any(p.requires_grad for p in module.parameters())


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
) -> ConditionalMixture:
    """Calibrate a new law, train it on `outcomes` at the arguments `values`, and freeze it."""
    family, plan = law.components, _plan(law.signature, outcomes)
    if outcomes.shape[2:] != family.event_shape:
        raise ValueError(
            f"each outcome has shape {tuple(outcomes.shape[2:])}, but the components have "
            f"{tuple(family.event_shape)}"
        )
    if len(values[0]) != len(outcomes):
        raise ValueError(
            f"x has {len(values[0])} rows but the outcomes have {len(outcomes)}, so row "
            f"{min(len(values[0]), len(outcomes))} has no partner"
        )
    weights = _row_weights(sample_weight, len(outcomes))
    if weights.count_nonzero() < 2:
        raise ValueError("x needs at least 2 rows, since one sample is held out for validation")
    if objective is None:
        objective = objectives.likelihood if family.has_likelihood else objectives.transport
    if objective is objectives.likelihood and not family.has_likelihood:
        raise ValueError(
            "bare atoms have no likelihood: give them a bandwidth, or use the transport objective"
        )
    schedule = dataclasses.replace(
        plan.schedule, steps=plan.schedule.steps if steps is None else steps, max_time=max_time
    )
    if isinstance(values[0], Tensor):
        law.to(values[0].device)
    for name in law._resting:
        law.get_parameter(name).requires_grad_()
    try:
        rows = _rows(law.eval(), values, outcomes, weights)

        def total_loss(batch: Batch) -> Tensor:
            features = (
                law.featurize([batch.inputs.flatten(0, 1)]).unflatten(0, batch.weights.shape)
                if _trains(law.feature_map)
                else batch.inputs
            )
            return (
                objective(law.member_laws(features, batch.shift), batch.draws) * batch.weights
            ).sum()

        held_out = rows.validation(4 * plan.batch_size, 4 * plan.num_draws)
        mass = sum(batch.weights.sum() for batch in held_out)

        def validate() -> Tensor:
            with seeded(0):  # a random objective compares checkpoints on equal terms
                return torch.stack([total_loss(batch) for batch in held_out]).sum() / mass

        batches = rows.training(plan.batch_size, plan.num_draws)
        law.history = train(
            law, batches, lambda b: total_loss(b) / b.weights.numel(), validate, schedule, progress
        )
        law._resting = [name for name, p in law.named_parameters() if p.requires_grad]
    finally:
        for name in law._resting:
            law.get_parameter(name).requires_grad_(False)
    return law


@torch.no_grad()
def _rows(
    law: ConditionalMixture, values: Sequence[Any], outcomes: Tensor, weights: Tensor
) -> Rows:
    """Calibrate the law if it is new, and lay out the data as it trains on them."""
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
    if law.history is None:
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
    if law.history is None:
        locations = law.components.locations(draws)
        if locations is not None and not mapped:
            shift = law.trend.calibrate(inputs, locations.mean(1))
        law.components.calibrate(draws, shift)
    dtype = torch.promote_types(shift.dtype, law.components.dtype)
    return Rows(inputs, shift, draws.to(dtype), weights, law.members)
