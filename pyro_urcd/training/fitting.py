"""`fit`: a conditional law from data, with no tuning."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import constraints

from ..data.inputs import Argument, Signature
from ..nn import ConditionalMixture, Family, Labels
from ..nn.conditional import read_rows
from ..seeding import draw_seed, seeded
from .law_training import build_law, default_plan, train_law
from .objectives import Objective
from .outcomes import read_outcomes
from .pieces import Pieces, first_buffer
from .plan import FOLDS, Plan, variants

_TRIAL_STEPS = 250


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
    device: torch.device | str | None = None,
    progress: bool | None = None,
    seed: int | None = None,
) -> ConditionalMixture:
    """Learn the law of an outcome given x. Ctrl-C stops early and keeps the best weights.

    Args:
        x: Inputs `(n,)` or `(n, d)`: a tensor, array, list, Series or DataFrame. Or, with no y,
            what `read_folder` returns.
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
        objective: A loss from `objectives`, or your own. By default `blended` for one real
            outcome at each input, `transport` for bare atoms with draws, `energy` for other
            components without a density, and otherwise `likelihood`.
        steps: The most gradient steps to take. By default it depends on the data's size, and
            short trials first choose the law's size; this and `max_time` skip them.
        max_time: A limit on the seconds of training, which makes the result depend on timing.
        device: Where to train; by default where x is.
        progress: Whether to show a bar. By default, on terminals and in notebooks.
        seed: Makes the fit repeatable, and leaves the global random state alone.

    Returns:
        The law, frozen and in eval mode, with its losses in `law.history`.
    """
    if law is not None and not (components is feature_map is support is None and not categorical):
        raise ValueError("law= already fixes components, feature_map, support and categorical")
    if components is not None and support is not None:
        raise ValueError("with components=, give the support to the family itself")
    rest = None
    if isinstance(x, Pieces):
        if not (y is draws is sample_weight is None):
            raise ValueError(
                "x holds its own outcomes, so y, draws and sample_weight cannot be given"
            )
        with seeded(seed):
            x, y, rest = first_buffer(x)
    family = components if law is None else law.components
    if law is not None and law.outcome_columns and hasattr(y, "columns"):
        y = Argument("y", (), law.outcome_columns).ordered(y)
    outcomes, names = read_outcomes(y, draws, getattr(family, "names", None))
    outcomes = outcomes.to(
        device or getattr(x, "device", None) or ("cpu" if law is None else law.trend.weight.device)
    )
    categorical = [categorical] if isinstance(categorical, str | int) else list(categorical)
    argument = Argument.describe("x", x, categorical)
    plan = None
    with seeded(seed):
        if law is None:
            signature = Signature(
                [argument if feature_map is None else _mapped(argument, x, feature_map)]
            )
            if rest is not None:
                plan = default_plan(signature, outcomes, rest.num_rows)._replace(members=1)
            elif components is feature_map is steps is max_time is None and outcomes.shape[1] == 1:
                plan, interrupted = _choose_plan(
                    signature, x, outcomes, support, names, sample_weight, objective
                )
                if interrupted is not None:
                    return interrupted
            law = build_law(signature, outcomes, support, names, components, feature_map, plan=plan)
        elif law.history is None and law.signature.arguments[0].columns is None:
            law.signature.arguments[0].columns = argument.columns
        law.outcome_columns = (
            [str(name) for name in y.columns] if hasattr(y, "columns") else law.outcome_columns
        )
        return train_law(
            law, [x], outcomes, sample_weight, objective, steps, max_time, progress, plan, rest
        )


def _choose_plan(
    signature: Signature,
    x: Any,
    outcomes: Tensor,
    support: Any,
    names: Any,
    weights: Any,
    objective: Objective | None,
) -> tuple[Plan, ConditionalMixture | None]:
    """Try each variant briefly, with few members and the same folds, and keep those that help.

    After Ctrl-C, the best trial's law is returned too.
    """
    plan, seed = default_plan(signature, outcomes), draw_seed()
    schedule = dataclasses.replace(
        plan.schedule, steps=max(_TRIAL_STEPS, plan.schedule.steps // 15)
    )
    best, least = None, math.inf
    for change in [{}, *variants(plan, signature.num_numbers)]:
        candidate = plan._replace(**change)  # type: ignore[arg-type]
        brief = candidate._replace(members=min(plan.members, FOLDS), schedule=schedule)
        law = build_law(signature, outcomes, support, names, plan=brief)
        if "num_components" in change and isinstance(law.components, Labels):
            continue
        with seeded(seed):
            history = train_law(
                law, [x], outcomes, weights, objective, progress=False, plan=brief
            ).history
        # Chance alone moves the validation loss, and more components cost time.
        margin = (0.15 + 8 / math.sqrt(len(outcomes))) * ("num_components" in change)
        if best is None or min(history.validation) < least - margin:
            plan, best, least = candidate, law, min(history.validation)
        if history.stopped == "interrupted":
            best.history.stopped = history.stopped
            return plan, best
    return plan, None


def _mapped(argument: Argument, x: Any, feature_map: nn.Module) -> Argument:
    """Describe the features that the map gives, under the names of x's columns."""
    if argument.levels:
        raise ValueError("feature_map receives numbers only, but x has categorical columns")
    with torch.no_grad():
        features = feature_map.eval()(read_rows(x, feature_map)[:2])
    if features.dim() != 2:
        raise ValueError(f"feature_map must give shape (n, features), got {tuple(features.shape)}")
    return Argument("x", (features.shape[1],), argument.columns)
