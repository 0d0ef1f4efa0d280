"""Calibrating a new law on its data, and laying those out as it trains on them."""

import math

import torch
from torch import Tensor, nn

from ..data.scaling import thin
from ..nn import ConditionalMixture
from .examples import Examples
from .plan import Plan
from .rows import Batch, Rows


def trains(module: nn.Module | None) -> bool:
    return module is not None and any(p.requires_grad for p in module.parameters())


def features_of(law: ConditionalMixture, inputs: Tensor) -> Tensor:
    """The features of a batch's inputs, which are raw rows if the feature map is being trained."""
    if not trains(law.feature_map):
        return inputs
    return law.featurize([inputs.flatten(0, 1)]).unflatten(0, inputs.shape[:2])


@torch.no_grad()
def lay_out(law: ConditionalMixture, examples: Examples, plan: Plan | None) -> Rows:
    """Without a plan, these are further rows, which neither calibrate nor are held out."""
    device, is_mapped = law.trend.weight.device, trains(law.feature_map)
    size = len(examples.outcomes)
    draws, used = examples.outcomes.to(device, torch.float64), examples.used.to(device)
    if len(used) < size:  # an outcome without weight need not be possible
        draws = draws[used[:1]].expand_as(draws).index_copy(0, used, draws[used])
    draws = law.components.prepare(draws)
    if is_mapped:
        inputs, codes = law.read_rows(examples.values[0]), draws.new_zeros(size, 0)
    else:
        inputs, codes = law.raw_features(examples.values)
    weights = (torch.ones(size) if examples.weights is None else examples.weights).to(device)
    groups = (torch.arange(size) if examples.groups is None else examples.groups).to(device)
    if not weights.all():  # rows without weight must not sway the scaling either
        kept = weights > 0
        inputs, codes, draws, weights, groups = (
            part[kept] for part in (inputs, codes, draws, weights, groups)
        )
    is_new = law.history is None and plan is not None
    if is_new:
        numbers = law.raw_features([thin(inputs, 2048)])[0] if is_mapped else inputs
        law.standardize.calibrate(numbers)
    shift = law.trend.weight.new_zeros(len(draws), law.components.num_shifts)
    if not is_mapped:
        parts = zip(inputs.split(2**16), codes.split(2**16), strict=True)
        inputs = torch.cat([law.scaled(*part) for part in parts])
        shift = law.trend(inputs)
    if is_new:
        locations = law.components.locations(draws)
        if locations is not None and not is_mapped:
            shift = law.trend.calibrate(inputs, locations.nanmean(1), groups)
        law.components.calibrate(draws, shift)
    dtype = torch.promote_types(shift.dtype, law.components.dtype)
    data = Batch(inputs, shift, draws.to(dtype), weights, groups)
    if plan is None:
        return Rows(data, law.members, 0, 0)
    return Rows(data, law.members, law.members // math.gcd(law.members, plan.folds), plan.held_out)
