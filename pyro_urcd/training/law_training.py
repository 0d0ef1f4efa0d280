"""Building a law for some data, and training it on them."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..data.inputs import Signature
from ..data.outcomes import Outcomes, read_outcomes
from ..data.scaling import thin
from ..nn import (
    ConditionalMixture,
    Family,
    FixedAtoms,
    Inflated,
    MovingAtoms,
    MovingGaussians,
    NearbyAtoms,
)
from ..seeding import seeded
from . import objectives
from .chunks import Remainder
from .default_family import default_family
from .examples import Examples, require_rows
from .layout import features_of, lay_out, trains
from .loop import History, train
from .masking import add_fallback, main_share
from .neighbours import train_embedding
from .objectives import Objective
from .plan import Plan, plan_for
from .rows import Batch, Rows
from .widening import calibrate_widths, widen

# What narrowing the law by a fifth of a percent would gain.
_TOLERANCES = (objectives.likelihood, 0.002), (objectives.blended, 0.022)


def default_plan(signature: Signature, outcomes: Tensor, num_rows: int | None = None) -> Plan:
    num_features = signature.num_numbers + len(signature.num_levels)
    return plan_for(
        num_rows or len(outcomes), outcomes.shape[1], num_features, outcomes[0, 0].numel()
    )


def build_law(
    signature: Signature,
    examples: Examples,
    support: Any = None,
    layout: Outcomes | None = None,
    components: Family | None = None,
    feature_map: nn.Module | None = None,
    kind: type[ConditionalMixture] = ConditionalMixture,
    plan: Plan | None = None,
) -> Any:
    """An untrained law of the size that suits the examples."""
    plan, layout = plan or default_plan(signature, examples.outcomes), layout or Outcomes()
    if components is None:
        reader = signature if feature_map is None else None
        components = default_family(examples, reader, layout, support, plan.num_components)
    # Members that shared a trained feature map would see each other's validation rows.
    members = 1 if trains(feature_map) or not components.can_pool else plan.members
    may_have_gaps = any(argument.allows_missing for argument in signature.arguments)
    law = kind(
        signature,
        components,
        feature_map=feature_map,
        width=plan.width,
        depth=plan.depth,
        members=members,
        frequencies=plan.frequencies,
        gaps=may_have_gaps and bool(signature.read(examples.values)[0].isnan().any()),
    )
    law.outcomes = layout
    return law


def freeze(law: ConditionalMixture, examples: Examples) -> ConditionalMixture:
    """Finish a law that was trained on these examples."""
    law._resting = [name for name, p in law.named_parameters() if p.requires_grad]
    law.requires_grad_(False).eval().remember(examples.values, examples.distinct)
    return law


def _default_objective(family: Family, outcomes: Tensor) -> Objective:
    if not family.has_likelihood:
        # Against one draw, W1 would favour a point; the energy score is proper.
        has_atoms = isinstance(family, FixedAtoms | MovingAtoms) and outcomes.shape[1] > 1
        return objectives.transport if has_atoms else objectives.energy
    smooth = family.gaussians if isinstance(family, Inflated) else family
    has_crps = (
        isinstance(smooth, MovingGaussians) and smooth.transform is None and smooth.num_shifts == 1
    )
    # Many distinct draws at each input pin the law down, and then the likelihood is most precise.
    some = thin(outcomes, 200)
    is_sparse = outcomes.shape[1] == 1 or bool((some[:, 1:] == some[:, :1]).double().mean() > 0.05)
    return objectives.blended if has_crps and is_sparse else objectives.likelihood


def train_law(
    law: ConditionalMixture,
    examples: Examples,
    objective: Objective | None = None,
    steps: int | None = None,
    max_time: float | None = None,
    progress: bool | None = None,
    plan: Plan | None = None,
    remainder: Remainder | None = None,
) -> ConditionalMixture:
    """Calibrate a new law, train it on the examples and on any `remainder`, and freeze it."""
    family, outcomes = law.components, examples.outcomes
    plan = plan or default_plan(law.signature, outcomes)
    _check(family, examples, objective, remainder)
    steps = plan.schedule.steps if steps is None else steps
    plan = plan._replace(
        schedule=dataclasses.replace(plan.schedule, steps=steps, max_time=max_time)
    )
    law.fallback = None
    law._resting = [name for name in law._resting if not name.startswith("fallback.")]
    with _thawed(law.to(outcomes.device).eval()):
        rows = lay_out(law, examples, plan)
        if isinstance(family, NearbyAtoms):
            law.history = train_embedding(law, rows, plan, progress)
        else:
            objective = objective or _default_objective(family, outcomes)
            tolerance = next((own for known, own in _TOLERANCES if known is objective), None)
            if outcomes.shape[1] == 1 and tolerance is not None:
                plan = plan._replace(
                    schedule=dataclasses.replace(plan.schedule, tolerance=tolerance)
                )
            law.history = _optimize(law, rows, remainder, objective, plan, progress)
        return law if plan.is_trial else freeze(law, examples)


def _check(
    family: Family, examples: Examples, objective: Objective | None, remainder: Remainder | None
) -> None:
    outcomes = examples.outcomes
    if isinstance(family, NearbyAtoms):
        if outcomes.shape[1] > 1 or objective is not None or remainder is not None:
            raise ValueError(
                "NearbyAtoms needs fit(x, y) with the rows in memory, and takes no objective; for "
                "several draws at each input, use MovingAtoms or fit_medoids"
            )
    elif outcomes.shape[2:] != family.event_shape:
        raise ValueError(
            f"each outcome has shape {tuple(outcomes.shape[2:])}, but the components have "
            f"{tuple(family.event_shape)}"
        )
    require_rows(examples.values[0], outcomes)
    if len(examples.used) < 2:
        raise ValueError("x needs at least 2 rows, since one sample is held out for validation")
    if objective in (objectives.likelihood, objectives.blended) and not family.has_likelihood:
        raise ValueError(
            "the components have no density: give atoms a bandwidth, or use another objective"
        )


@contextlib.contextmanager
def _thawed(law: ConditionalMixture) -> Iterator[None]:
    for name in law._resting:
        law.get_parameter(name).requires_grad_()
    try:
        yield
    finally:
        for name in law._resting:
            law.get_parameter(name).requires_grad_(False)


def _batches(
    law: ConditionalMixture, rows: Rows, remainder: Remainder | None, plan: Plan
) -> Iterator[Batch]:
    """Endless epochs over the rows in memory, and over any others."""
    while True:
        yield from rows.epoch(plan.batch_size, plan.num_draws)
        for x, y in remainder.epoch() if remainder else ():
            more = lay_out(law, Examples([x], read_outcomes(y, None)[0]), None)
            yield from more.epoch(plan.batch_size, plan.num_draws)


def _optimize(
    law: ConditionalMixture,
    rows: Rows,
    remainder: Remainder | None,
    objective: Objective,
    plan: Plan,
    progress: bool | None,
) -> History:
    """Members learn apart, and each fold's are validated pooled, as they will be used."""

    def losses(batch: Batch, pool: int = 1) -> Tensor:
        laws = law.member_laws(features_of(law, batch.inputs), batch.shift, pool)
        return objective(laws, batch.draws[:, ::pool]) * batch.weights[::pool]

    def mean_loss(batches: list[Batch]) -> Tensor:
        with seeded(0):  # a random objective compares checkpoints on equal terms
            total = torch.stack([losses(batch, rows.fold_size).sum() for batch in batches]).sum()
        return total / sum(batch.weights[:: rows.fold_size].sum() for batch in batches)

    def batch_loss(batch: Batch) -> Tensor:
        return losses(batch).mean()

    held_out = rows.validation(8 * plan.batch_size, 4 * plan.num_draws)
    batches, schedule = _batches(law, rows, remainder, plan), main_share(law, plan.schedule)
    widen(law, 1.0)
    history = train(law, batches, batch_loss, lambda: mean_loss(held_out), schedule, progress)
    if plan.is_trial:
        return history
    if rows.data.draws.shape[1] == 1 and history.stopped != "interrupted":
        try:
            calibrate_widths(law, lambda: mean_loss(held_out), held_out[0], rows.fold_size)
        except KeyboardInterrupt:
            widen(law, 1.0)
            history.stopped = "interrupted"
    add_fallback(law, rows, _batches(law, rows, remainder, plan), batch_loss, plan.schedule)
    return history
