"""The law that `distill` returns."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributions import constraints

from ..nn import ConditionalMixture
from ..training.law_training import build_law, train_law
from .report import Report
from .runner import Values
from .task import Task
from .uncertainty import INNER, MEAN, NOISE, Moments, PositiveMeans, Uncertainty


class PredictiveLaw(ConditionalMixture):
    """A `ConditionalMixture` distilled from a model.

    Attributes:
        report: Its distance to the model at held-out inputs, beside the Monte Carlo floor.
        mean_law: With `uncertainty=True`, the law of the outcome's mean given the model's
            parameters. For labels it is the law of the class probabilities; for a Bernoulli
            site, of the probability of a one.
    """

    report: Report
    mean_law: ConditionalMixture
    parts: ConditionalMixture
    part_shape: tuple[int, ...]

    def uncertainty(self, *args: Any, **kwargs: Any) -> Uncertainty:
        """The split of each row's variance; for a classifier, of its entropy."""
        if not hasattr(self, "parts"):
            raise ValueError(
                "this law has no split of its uncertainty; distill with uncertainty=True"
            )
        parts = self.parts(*args, **kwargs).mean
        aleatoric, epistemic = (
            part.reshape(part.shape[:-1] + self.part_shape) for part in parts.chunk(2, -1)
        )
        return Uncertainty(aleatoric + epistemic, aleatoric, epistemic)


def fit_parts(
    law: PredictiveLaw,
    task: Task,
    moments: Moments,
    values: Sequence[Tensor],
    draws: Values,
    options: dict[str, Any],
) -> None:
    """Give a law its `mean_law`, and the regression behind `uncertainty`."""
    mean, noise, inner = (
        task.join([draws[kind + name] for name in task.program.targets])
        for kind in (MEAN, NOISE, INNER)
    )
    if not (mean.isfinite().all() and noise.isfinite().all()):
        raise ValueError(f"uncertainty needs a finite mean and variance of {task.program.targets}")
    split = moments.split(mean, noise, inner)
    support: Any = getattr(law.components, "support", None)
    if moments.is_binary:
        mean, support = (
            mean[..., 1].reshape(*mean.shape[:2], *law.components.event_shape),
            constraints.unit_interval,
        )
    elif moments.is_classifier:
        support = constraints.simplex
    elif support is not None:
        support = dataclasses.replace(support, discrete=False)
    signature = dataclasses.replace(law.signature, ceiling=None)
    law.mean_law = train_law(build_law(signature, mean, support), values, mean, **options)
    family, outcomes = PositiveMeans(split[0].numel()), split.reshape(len(split), 1, -1)
    law.parts = train_law(
        build_law(signature, outcomes, components=family),
        values,
        outcomes,
        objective=family.deviance,
        **options,
    )
    law.part_shape = tuple(split.shape[2:])
