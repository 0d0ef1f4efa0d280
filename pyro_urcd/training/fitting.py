"""`fit`: a conditional law from data, with no tuning."""

import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from .. import frames
from ..data.categories import MIN_ROWS
from ..data.inputs import Argument, Signature
from ..data.outcomes import Outcomes, read_outcomes
from ..nn import ConditionalMixture, Family, NearbyAtoms
from ..nn.conditional import read_rows
from ..nn.network import ResidualNetwork
from ..seeding import seeded
from .chunks import Chunks, first_buffer
from .examples import Examples, read_weights, require_rows
from .law_training import build_law, default_plan, train_law
from .objectives import Objective
from .plan import Plan, plan_for_neighbours
from .repeats import find_repeats
from .screening import keep_common, wild_rows
from .trials import train_best


def fit(
    x: Any,
    y: Any = None,
    *,
    draws: Any = None,
    support: Any = None,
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
        x: Inputs `(n,)` or `(n, d)`: a tensor, array or list, or a frame or series of pandas,
            Polars or Arrow. It may have gaps. Or, with no y, what `read_folder` returns.
        y: One outcome for each input, `(n,)` or `(n, D)`.
        draws: In place of `y`, a sample for each input, `(n, S)` or `(n, S, D)`.
        support: A `torch.distributions.constraints` set that holds all of the law's mass; or a
            list with one for each column of y, or a dict by column name. By default the real
            line, or the labels seen if outcomes are text or booleans.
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
    is_table, remainder = draws is None and not isinstance(x, Chunks), None
    if isinstance(x, Chunks):
        if not (y is draws is sample_weight is None):
            raise ValueError(
                "x holds its own outcomes, so y, draws and sample_weight cannot be given"
            )
        with seeded(seed):
            x, y, remainder = first_buffer(x)
    is_trained = law is not None and law.history is not None
    outcomes, layout = read_outcomes(y, draws, law.outcomes if law and is_trained else None)
    if layout.labels and not is_trained and not (law is components is None):
        raise ValueError("y holds labels, which need the default components")
    outcomes = outcomes.to(device or _device(x, law))
    categorical = [categorical] if isinstance(categorical, str | int) else list(categorical)
    if law is None:
        signature = Signature([_describe(x, categorical, feature_map, is_table)])
    else:
        signature = law.signature
        if not is_trained:
            signature.arguments[0].columns, law.outcomes = frames.column_names("x", x), layout
    require_rows(x, outcomes)
    examples = Examples([x], outcomes, read_weights(sample_weight, len(outcomes)))
    with seeded(seed):
        is_mapped = (feature_map if law is None else law.feature_map) is not None
        if law is not None and is_trained and not is_mapped:
            _prepare_to_refit(law, x)
        examples = _screened(examples, None if is_mapped else signature, layout, is_table)
        if law is None:
            keep_common(signature.arguments[0], x, outcomes, examples.distinct)

        def build(plan: Plan) -> ConditionalMixture:
            return build_law(
                signature, examples, support, layout, components, feature_map, plan=plan
            )

        plan = default_plan(signature, outcomes, len(examples.distinct))
        if isinstance(components if law is None else law.components, NearbyAtoms):
            plan = plan_for_neighbours(len(examples.distinct))
        elif remainder is not None:
            plan = default_plan(signature, outcomes, remainder.num_rows)._replace(
                members=1, folds=1
            )
        elif is_table and law is components is feature_map is steps is max_time is None:
            return train_best(build, plan, examples, objective, progress)
        law = build(plan) if law is None else law
        return train_law(law, examples, objective, steps, max_time, progress, plan, remainder)


def _prepare_to_refit(law: ConditionalMixture, x: Any) -> None:
    """A law keeps its scaling, by which a column that was constant counts for nothing."""
    numbers, argument = law.raw_features([x])[0], law.signature.arguments[0]
    numeric = [index for index in range(argument.size) if index not in argument.levels]
    for column in (law.standardize.has_moved(numbers).sum(0) >= MIN_ROWS).nonzero()[:1, 0].tolist():
        raise ValueError(
            f"{argument.title(numeric[column])} was constant when law was first fitted, so it "
            "cannot be learned now; fit a new law"
        )
    if numbers.isnan().any() and isinstance(law.network, ResidualNetwork):
        law.network.expect_gaps()


def _device(x: Any, law: ConditionalMixture | None) -> torch.device | str:
    if isinstance(x, Tensor):
        return x.device
    return "cpu" if law is None else law.trend.weight.device


def _describe(
    x: Any, categorical: list[Any], feature_map: nn.Module | None, is_table: bool
) -> Argument:
    """How the law reads x; with a feature map, the features that it gives."""
    argument = Argument.describe("x", x, categorical)
    if feature_map is None:
        # Simulated inputs are complete, so a law of draws spends no training on gaps unasked.
        argument.allows_missing = True
        if not is_table and not argument.levels:
            argument.allows_missing = bool(argument.read(x)[0].isnan().any())
        return argument
    if argument.levels:
        raise ValueError("feature_map receives numbers only, but x has categorical columns")
    with torch.no_grad():
        features = feature_map.eval()(read_rows(x, feature_map)[:2])
    if features.dim() != 2:
        raise ValueError(f"feature_map must give shape (n, features), got {tuple(features.shape)}")
    return Argument("x", (features.shape[1],), argument.columns)


def _screened(
    examples: Examples, signature: Signature | None, layout: Outcomes, is_table: bool
) -> Examples:
    """The examples with their repeats grouped and, in a table, wild outcomes left out."""
    outcomes = examples.outcomes
    if signature is None:  # raw rows for a feature map
        raw = read_rows(examples.values[0], None).reshape(len(outcomes), -1)
        numbers, columns = raw[:, :0], raw[:, :: raw.shape[1] // 256 + 1].unbind(1)
    else:
        numbers, codes = signature.read(examples.values)
        numbers = numbers.detach().reshape(len(outcomes), -1)
        columns = *numbers.unbind(1), *codes.unbind(-1)
    examples = examples._replace(groups=find_repeats(columns, outcomes))
    measured = [index for index in range(outcomes[0, 0].numel()) if index not in layout.labels]
    if not is_table or not measured or examples.weights is None:
        return examples
    rows = examples.distinct
    values = outcomes[rows].flatten(1)[:, measured]
    wild = rows[wild_rows(numbers[rows].to(values.device), values).cpu()]
    if not len(wild):
        return examples
    if examples.groups is not None:
        wild = torch.isin(examples.groups, examples.groups[wild]).nonzero().squeeze(1)
    warnings.warn(
        f"y is far beyond all other outcomes in the rows {wild.tolist()}, which are left out",
        stacklevel=3,
    )
    return examples._replace(weights=examples.weights.index_fill(0, wild, 0))
