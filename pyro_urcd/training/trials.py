"""Short trials that choose a law's size, and the training of the winner."""

import dataclasses
import math
from collections.abc import Callable

from ..nn import ConditionalMixture, Labels
from ..seeding import draw_seed, seeded
from .examples import Examples
from .law_training import train_law
from .loop import History
from .objectives import Objective
from .plan import Plan, variants

_TRIAL_STEPS = 250


def train_best(
    build: Callable[[Plan], ConditionalMixture],
    plan: Plan,
    examples: Examples,
    objective: Objective | None,
    progress: bool | None,
) -> ConditionalMixture:
    """Try each variant briefly, with few members and the same folds, and keep those that help."""
    seed = draw_seed()

    def trained(law: ConditionalMixture, own: Plan, steps: int | None = None) -> ConditionalMixture:
        with seeded(seed):
            shown = not own.is_trial and progress
            return train_law(law, examples, objective, steps, progress=shown, plan=own)

    first = best = trained(build(_brief(plan)), _brief(plan))
    stopped, chosen = first.history.stopped, plan
    for change in variants(plan, first.signature.num_numbers):
        has_more = "num_components" in change
        if stopped == "interrupted" or (has_more and isinstance(first.components, Labels)):
            break
        candidate = chosen._replace(**change)  # type: ignore[arg-type]
        law = trained(build(_brief(candidate)), _brief(candidate))
        # Chance alone moves the validation loss, and each change costs time.
        margin = 2 / math.sqrt(len(examples.outcomes))
        if _loss(law.history) < _loss(best.history) - (0.15 + 4 * margin if has_more else margin):
            chosen, best = candidate, law
        stopped = law.history.stopped
    if stopped == "interrupted":
        history = dataclasses.replace(best.history, stopped=stopped)
        trained(best, chosen, steps=1).history = history
        return best
    law = trained(build(chosen), chosen)
    # A short trial favours the fast learner. If that then overfits, the plain law may pass it.
    lead = _loss(first.history) - _loss(best.history)
    if (
        chosen.frequencies
        and law.history.stopped == "no improvement"
        and lead < _late_gain(first.history)
    ):
        plain = trained(build(plan), plan)
        return plain if _loss(plain.history) < _loss(law.history) else law
    return law


def _brief(plan: Plan) -> Plan:
    steps = max(_TRIAL_STEPS, plan.schedule.steps // 15)
    schedule = dataclasses.replace(plan.schedule, steps=steps, check_every=25, patience=2)
    return plan._replace(members=plan.folds, schedule=schedule, is_trial=True)


def _loss(history: History) -> float:
    return min(history.validation)


def _late_gain(history: History) -> float:
    """How much a run that was not stopped early gained in its second half."""
    middle = len(history.validation) // 2
    gain = min(history.validation[: middle + 1]) - _loss(history)
    return gain if history.stopped == "finished" else 0.0
