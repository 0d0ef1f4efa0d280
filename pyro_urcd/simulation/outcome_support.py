"""The support that a model gives the sites that are distilled."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from ..nn.supports import Support
from .ensemble import Ensemble
from .sites import RETURN
from .task import Task

_UNBOUNDED = {"lower_bound": -math.inf, "upper_bound": math.inf}


def support_of(task: Task, outcomes: Tensor) -> tuple[Any, str | None]:
    """The targets' joint support, and any input that is their upper bound, as trials are."""
    sites = {name: task.program.sites[name] for name in task.program.targets}
    if all(s.fn is None or (s.kind == "deterministic" and n != RETURN) for n, s in sites.items()):
        is_whole = not outcomes.is_floating_point() and outcomes.dtype != torch.bool
        return (_integers(task, outcomes) if is_whole else None), None
    declared = [getattr(site.fn, "support", None) for site in sites.values()]
    if len(sites) == 1 and declared[0] is constraints.one_hot:
        return constraints.one_hot, None
    parts = [_site_support(task, *pair) for pair in zip(sites, declared, strict=True)]
    return Support.join([support for support, _ in parts]), parts[0][1]


def _integers(task: Task, outcomes: Tensor) -> Support:
    """Counts; but the predictions of a few ensemble members are labels."""
    size, low = outcomes[0, 0].numel(), float(outcomes.min())
    if isinstance(task.program.model, Ensemble):
        return Support((low,) * size, (float(outcomes.max()),) * size, True)
    return Support((0.0 if low >= 0 else -math.inf,) * size, (math.inf,) * size, True)


def _site_support(task: Task, name: str, constraint: Any) -> tuple[Support, str | None]:
    program, value = task.program, task.program.sites[name].value
    size = task.by_row(name, value.unsqueeze(0), 1).numel()
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    if isinstance(constraint, constraints.multinomial):
        constraint = constraints.nonnegative_integer
    if not any(hasattr(constraint, end) for end in _UNBOUNDED):
        return Support.read(constraint, size), None
    ends, ceiling = [], None
    for end, unbounded in _UNBOUNDED.items():
        bound = getattr(constraint, end, unbounded)
        spread = torch.as_tensor(bound, dtype=torch.float64).expand(1, *value.shape)
        rows, sources = (
            task.by_row(name, spread, value.numel()),
            program.inspector.flow.sources(bound),
        )
        inputs = [n for n in task.inputs if any(s.root is program.call.values[n] for s in sources)]
        moves = any(source.site for source in sources)  # with a latent, which is averaged out
        if not moves and (inputs or (rows != rows[0]).any()):
            equal = [
                n
                for n in inputs
                if torch.equal(program.call.values[n].double().flatten(), rows.flatten())
            ]
            is_one_count = constraint.is_discrete and len(program.targets) == size == 1
            if not (equal and is_one_count and end == "upper_bound"):
                raise ValueError(
                    f"the support of {name!r} differs between rows; pass a support= that holds "
                    "them all"
                )
            ceiling, moves = equal[0], True
        ends.append((unbounded,) * size if moves else tuple(rows[0].flatten().tolist()))
    return Support(ends[0], ends[1], constraint.is_discrete), ceiling
