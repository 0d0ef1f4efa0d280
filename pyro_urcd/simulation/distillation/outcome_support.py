"""The support that a model gives the sites that are distilled."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from ...data.supports import Support
from ...model.call import are_equal
from ...model.ensemble import Ensemble
from ...model.handler import support_of
from .task import Task

_UNBOUNDED = {"lower_bound": -math.inf, "upper_bound": math.inf}


def outcome_support(task: Task, outcomes: Tensor) -> tuple[Any, str | None]:
    """The targets' supports, and any input that is their upper bound, as trials are."""
    laws, sites = task.predictor.model.laws, task.structure.sites
    if not any(sites[name].support for name in task.targets):
        is_whole = not outcomes.is_floating_point() and outcomes.dtype != torch.bool
        return (_integers(task, outcomes) if is_whole else None), None
    declared = {name: support_of(laws.get(name)) for name in task.targets}
    parts = [_site_support(task, name, constraint) for name, constraint in declared.items()]
    return [support for support, _ in parts], parts[0][1]


def _integers(task: Task, outcomes: Tensor) -> Support:
    """Counts; but the predictions of a few ensemble members are labels."""
    size, low = outcomes[0, 0].numel(), float(outcomes.min())
    if isinstance(task.predictor.model.function, Ensemble):
        return Support((low,) * size, (float(outcomes.max()),) * size, True)
    return Support((0.0 if low >= 0 else -math.inf,) * size, (math.inf,) * size, True)


def _site_support(task: Task, name: str, constraint: Any) -> tuple[Support, str | None]:
    site, value = task.structure.sites[name], task.predictor.model.example[name]
    size = task.by_row(name, value.unsqueeze(0), 1).numel()
    if isinstance(constraint, constraints.multinomial):
        constraint = constraints.nonnegative_integer
    if not any(hasattr(constraint, end) for end in _UNBOUNDED):
        return Support.read(constraint, size), None
    ends, ceiling = [], None
    for end, unbounded in _UNBOUNDED.items():
        bound = torch.as_tensor(getattr(constraint, end, unbounded), dtype=torch.float64)
        rows = task.by_row(name, bound.expand(1, *value.shape), value.numel())
        inputs = [n for n in site.bounds.get(end, ()) if n in task.inputs]
        # A bound that moves with a latent is averaged out.
        moves = any(n not in task.call.values for n in site.bounds.get(end, ()))
        if not moves and (inputs or (rows != rows[0]).any()):
            equal = [n for n in inputs if are_equal(task.call.values[n].flatten(), rows.flatten())]
            is_one_count = constraint.is_discrete and len(task.targets) == size == 1
            if not (equal and is_one_count and end == "upper_bound"):
                raise ValueError(
                    f"the support of {name!r} differs between rows; pass a support= that holds "
                    "them all"
                )
            ceiling, moves = equal[0], True
        ends.append((unbounded,) * size if moves else tuple(rows[0].flatten().tolist()))
    return Support(ends[0], ends[1], constraint.is_discrete), ceiling
