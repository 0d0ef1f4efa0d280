"""Short trials that choose a law's size."""

import dataclasses
import math
from typing import Any

from ..data.inputs import Signature
from ..data.outcomes import Outcomes
from ..nn import ConditionalMixture, Labels
from ..seeding import draw_seed, seeded
from .examples import Examples
from .law_training import build_law, train_law
from .objectives import Objective
from .plan import Plan, variants

_TRIAL_STEPS = 250


def choose_plan(
    plan: Plan,
    signature: Signature,
    examples: Examples,
    support: Any,
    layout: Outcomes,
    objective: Objective | None,
) -> tuple[Plan, ConditionalMixture | None]:
    """Try each variant briefly, with few members and the same folds, and keep those that help.

    After Ctrl-C, the best trial's law is returned too.
    """
    seed = draw_seed()
    steps = max(_TRIAL_STEPS, plan.schedule.steps // 15)
    schedule = dataclasses.replace(plan.schedule, steps=steps, check_every=25, patience=4)
    best, least = None, math.inf
    for change in [{}, *variants(plan, signature.num_numbers)]:
        candidate = plan._replace(**change)  # type: ignore[arg-type]
        brief = candidate._replace(members=plan.folds, schedule=schedule, is_trial=True)
        law = build_law(signature, examples, support, layout, plan=brief)
        if "num_components" in change and isinstance(law.components, Labels):
            continue
        with seeded(seed):
            history = train_law(law, examples, objective, progress=False, plan=brief).history
        # Chance alone moves the validation loss, and more components cost time.
        margin = (0.15 + 8 / math.sqrt(len(examples.outcomes))) * ("num_components" in change)
        if best is None or min(history.validation) < least - margin:
            plan, best, least = candidate, law, min(history.validation)
        if history.stopped == "interrupted":
            kept = dataclasses.replace(best.history, stopped=history.stopped)
            train_law(best, examples, objective, steps=1, progress=False, plan=plan).history = kept
            return plan, best
    return plan, None
