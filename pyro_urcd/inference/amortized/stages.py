"""From a model's runs to a guide: on the runs themselves, and then on an emulator of them."""

import copy
import time
import warnings
from typing import Any, NamedTuple

import torch

from ...model import BoundModel, LogJoint
from ...sampling.particles import effective_size
from ..simulators.prior import Prior
from ..simulators.problem import joint_for, ranges_of
from ..simulators.running import joined
from ..simulators.tables import proposal_log_weights, refuse_unless_from_prior
from .datasets import DataLayout
from .emulated import can_emulate, emulated
from .fitting import Fit, Trainer, fixed_schedule, fresh_schedule, held_out_loss
from .groups import find_groups
from .guide import AmortizedGuide, can_weigh
from .layouts import LONG
from .pairs import LEAST_VALID, Examples, Pairs, refuse_too_few, valid_pairs, warn_of_absent_rows
from .scaling import LatentScaling
from .source import Source

_EMULATED_STEPS = 4000
_LEAST_EMULATED = 1000  # steps, with fewer of which it would not catch up
_MAX_EMULATED = 100_000  # runs, with more of which there is little to gain
_MAX_MISSED = 0.02  # share of the prior that a proposal may leave out, if weights are to serve


class Plan(NamedTuple):
    """What `amortize` has settled.

    Attributes:
        layouts: Those among which a trial chooses.
        is_fresh: Whether each step sees new simulations.
        is_guessed: Whether the user left the encoder open.
    """

    learned: list[str]
    derived: list[str]
    layouts: list[DataLayout]
    is_fresh: bool
    steps: int | None
    is_guessed: bool


def train_guide(
    model: BoundModel,
    source: Source,
    plan: Plan,
    trainer: Trainer,
    proposal: Any,
    is_table: bool,
    earlier: AmortizedGuide | None,
) -> AmortizedGuide:
    batches, num_runs = source.batches, sum(batch.size for batch in source.batches)
    ranges = (
        earlier.ranges if earlier else ranges_of(model, plan.learned, joined(batches, plan.learned))
    )
    joint, log_weights, missed = joint_for(model, plan.learned, ranges), None, 0.0
    prior = Prior(joint)
    if proposal is not None:
        log_weights, missed = proposal_log_weights(prior, batches, proposal)
    elif is_table:
        refuse_unless_from_prior(prior, batches)

    pools = [valid_pairs(joint, layout, batches) for layout in plan.layouts]
    if log_weights is not None:  # a draw that the prior rules out is no failure
        is_possible = log_weights > -torch.inf
        pools = [pool.take(is_possible[pool.numbers]) for pool in pools]
        num_runs = int(is_possible.sum())
    refuse_too_few(len(pools[0].vectors), num_runs)
    num_failed = num_runs - len(pools[0].vectors)
    scaling = copy.deepcopy(earlier.scaling) if earlier else LatentScaling(joint.space.size)
    if earlier is None:
        scaling.calibrate(pools[0].vectors if proposal is None else prior.sample(10_000).float())
    choices = [
        _examples(joint, scaling, layout, pool, log_weights, source if plan.is_fresh else None)
        for layout, pool in zip(plan.layouts, pools, strict=True)
    ]
    layout = plan.layouts[0]
    may_probe = model.allowance is None or model.allowance >= 20 * joint.space.size
    if earlier is not None:
        trainer.groups = earlier.estimator.groups
    elif layout.kind == "flat" and layout.missing is None and can_weigh(joint) and may_probe:
        trainer.groups = find_groups(joint, scaling)

    is_one_call = all(batch.call is batches[0].call for batch in batches)
    can_help = not plan.is_fresh and is_one_call and not prior.obstacle
    can_help = can_help and num_failed <= 0.01 * num_runs and can_emulate(choices[0])
    fit = None
    if log_weights is None or (
        missed <= _MAX_MISSED and effective_size(log_weights) >= LEAST_VALID
    ):
        fit = _fit(joint, choices, plan, trainer, earlier, prior if can_help else None, scaling)
    elif can_help:
        fit = _fit_emulated(choices[0], prior, scaling, plan.steps, trainer, None)
    if fit is None:
        raise ValueError(
            f"proposal leaves out {missed:.0%} of the prior, or has too few draws in most of it, "
            "and these data are too long to extrapolate; narrow the prior to the proposal"
        )

    guide = AmortizedGuide(joint, scaling, fit.examples.layout, fit.estimator, ranges, plan.derived)
    usual = fit.examples.typical(4000).data
    guide.usual.remember(fit.estimator.statistics(usual), usual)
    if proposal is not None:
        guide.simulated.remember(choices[0].training.vectors[:8000])
    guide.history, guide.family = fit.history, fit.family
    guide.failure_rate = num_failed / num_runs
    guide.batches = [] if plan.is_fresh or proposal is not None else batches
    _warn(guide, pools[0], num_failed, num_runs, plan.is_guessed and earlier is None)
    return guide.eval()


def _examples(
    joint: LogJoint,
    scaling: LatentScaling,
    layout: DataLayout,
    pool: Pairs,
    log_weights: torch.Tensor | None,
    endless: Source | None,
) -> Examples:
    size, pool = len(pool.vectors), pool._replace(vectors=scaling(pool.vectors))
    if log_weights is not None:
        pool = pool._replace(weights=(log_weights - log_weights.max()).exp().float()[pool.numbers])
    examples = Examples.split(layout, pool)
    if endless is None:
        return examples

    def renew() -> Pairs:
        pairs = valid_pairs(joint, layout, endless.simulate(size))
        return pairs._replace(vectors=scaling(pairs.vectors))

    return examples._replace(renew=renew, passes=1 if endless.draw_call is None else 4)


def _fit(
    joint: LogJoint,
    choices: list[Examples],
    plan: Plan,
    trainer: Trainer,
    earlier: AmortizedGuide | None,
    prior: Prior | None,
    scaling: LatentScaling,
) -> Fit:
    """Given a `prior`, an emulator follows if time and steps allow. Held-out runs judge it."""
    size, start = len(choices[0].training.vectors) * 10 // 9, time.monotonic()
    if choices[0].layout.kind == "set" and choices[0].layout.max_rows > LONG:
        size *= 2  # its parts are further data sets
    usual = 3000 if can_weigh(joint) else 10_000  # correction makes up for a shorter training
    schedule = fresh_schedule(plan.steps or usual) if plan.is_fresh else fixed_schedule(size, None)
    spare = None if plan.steps is None else min(plan.steps - schedule.steps, 5 * _EMULATED_STEPS)
    if size > _MAX_EMULATED or (spare is not None and spare < _LEAST_EMULATED):
        prior = None
    if prior is None and not plan.is_fresh:
        schedule = fixed_schedule(size, plan.steps)
    if earlier is None:
        fit = trainer.fit(choices, schedule)
    else:
        fit = trainer.resume(Fit(choices[0], earlier.family, _thawed(earlier)), schedule)
    left = trainer.budget.seconds_left()
    is_late = left is not None and left < 2 * (time.monotonic() - start)
    if prior is None or is_late or fit.history.stopped == "interrupted":
        return fit
    is_wide = earlier is not None and earlier.estimator.sizes[1] == 1
    try:
        other = _fit_emulated(
            fit.examples, prior, scaling, spare, trainer, copy.deepcopy(fit) if is_wide else None
        )
    except KeyboardInterrupt:
        return fit
    held_out = fit.examples.validation
    best = min(fit, other, key=lambda own: float(held_out_loss(own.estimator, held_out)))
    return best._replace(examples=fit.examples)


def _thawed(guide: AmortizedGuide) -> Any:
    return copy.deepcopy(guide.estimator).requires_grad_()


def _fit_emulated(
    real: Examples,
    prior: Prior,
    scaling: LatentScaling,
    steps: int | None,
    trainer: Trainer,
    start: Fit | None,
) -> Fit:
    size = len(real.training.vectors)
    steps = steps or min(max(size // 2, 2 * _LEAST_EMULATED), _EMULATED_STEPS)
    examples = emulated(real, prior, scaling, steps, trainer.budget)
    if start is None:
        return trainer.fit([examples], fresh_schedule(steps))
    return trainer.resume(start._replace(examples=examples), fresh_schedule(steps))


def _warn(guide: AmortizedGuide, pool: Pairs, failed: int, total: int, is_guessed: bool) -> None:
    layout, messages = guide.datasets, []
    if failed > 0.001 * total:
        messages.append(
            f"{failed} of {total} simulations gave NaN or overflowed, and were left out"
        )
    warn_of_absent_rows(pool.data, stacklevel=5)
    is_long = any(shape and shape[0] > LONG for shape in layout.shapes.values())
    if is_guessed and is_long and layout.kind == "flat" and guide.estimator.groups is None:
        messages.append(
            f"the long data {list(layout.shapes)} are read as one flat vector, which needs many "
            "simulations. Pass encoder='set', 'series' or a module if one fits, or else 'flat'"
        )
    for message in messages:
        warnings.warn(message, stacklevel=4)
