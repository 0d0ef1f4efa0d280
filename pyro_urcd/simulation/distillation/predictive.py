"""The law that `distill` returns."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.distributions import constraints

from ...data.supports import read_parts
from ...execution.vmap import Values
from ...model import ModelStructure
from ...nn import ConditionalMixture
from ...training.examples import Examples
from ...training.law_training import build_law, train_law
from .domain import Domain, ForScoring
from .report import DistillationReport
from .task import Task
from .uncertainty import INNER, MEAN, NOISE, Moments, PositiveMeans, Uncertainty


class PredictiveLaw(ConditionalMixture):
    """A `ConditionalMixture` distilled from a model. It refuses inputs that it did not learn.

    Calling it, and `interval`, `region`, `mean_law` and `uncertainty`, take `extrapolate=True`
    to answer there all the same.

    Attributes:
        extrapolate: What those calls do by default.
        report: Its distance to the model at held-out inputs, beside the Monte Carlo floor.
        structure: What `describe` says of the model; None for a file from version 0.1.
        mean_law: With `uncertainty=True`, the law of the outcome's mean given the model's
            parameters. For labels it is the law of the class probabilities; for a Bernoulli
            site, of the probability of a one.
    """

    report: DistillationReport
    structure: ModelStructure | None = None
    mean_law: "PredictiveLaw"
    parts: "PredictiveLaw"
    part_shape: tuple[int, ...]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.domain = Domain(self.signature.num_numbers)

    @property
    def extrapolate(self) -> bool:
        return self.domain.is_ignored

    @extrapolate.setter
    def extrapolate(self, value: bool) -> None:
        for domain in (module for module in self.modules() if isinstance(module, Domain)):
            domain.is_ignored = value

    def forward(self, *args: Any, extrapolate: bool | None = None, **kwargs: Any) -> Any:
        values = self.signature.bind(args, kwargs)
        numbers, codes = self.raw_features(values)
        is_free = self.extrapolate if extrapolate is None else extrapolate
        problem = None if is_free else self.domain.check(numbers, self.signature)
        law = self._for_users(self.law_at(self.scaled(numbers, codes), values))
        return law if problem is None else ForScoring(law, problem)

    def remember(self, values: Sequence[Any], rows: Tensor | None = None) -> None:
        is_first = not len(self.input_summary.centres)
        self.domain.include(self.raw_features(values)[0], first=is_first)
        super().remember(values, rows)

    def uncertainty(self, *args: Any, **kwargs: Any) -> Uncertainty:
        """The split of each row's variance; for a classifier, of its entropy."""
        if not hasattr(self, "parts"):
            raise ValueError(
                "this law has no split of its uncertainty; distill with uncertainty=True"
            )
        parts = self.parts(*args, **kwargs).mean
        aleatoric, epistemic = parts.reshape(*parts.shape[:-1], 2, *self.part_shape).unbind(
            parts.dim() - 1
        )
        return Uncertainty(aleatoric + epistemic, aleatoric, epistemic)


def fit_parts(
    law: PredictiveLaw,
    task: Task,
    moments: Moments,
    values: Sequence[Tensor],
    draws: Values,
    support: Any,
    options: dict[str, Any],
) -> None:
    """Give a law its `mean_law`, and the regression behind `uncertainty`."""
    mean, noise, inner = (
        task.join([draws[kind, name] for name in task.targets]) for kind in (MEAN, NOISE, INNER)
    )
    if not (mean.isfinite().all() and noise.isfinite().all()):
        raise ValueError(f"uncertainty needs a finite mean and variance of {task.targets}")
    split = moments.split(mean, noise, inner)
    if moments.is_binary:
        mean = mean[..., 1].reshape(*mean.shape[:2], *law.components.event_shape)
        support = constraints.unit_interval
    elif moments.is_classifier:
        support = constraints.simplex
    else:
        parts = read_parts(getattr(law.components, "support", support), mean[0, 0].numel())
        support = [dataclasses.replace(part, discrete=False) for part in parts]
    signature = dataclasses.replace(law.signature, ceiling=None)
    law.mean_law = build_law(signature, Examples(values, mean), support, kind=PredictiveLaw)
    train_law(law.mean_law, Examples(values, mean), **options)
    family, outcomes = PositiveMeans(split[0].numel()), split.reshape(len(split), 1, -1)
    law.parts = build_law(
        signature, Examples(values, outcomes), components=family, kind=PredictiveLaw
    )
    train_law(law.parts, Examples(values, outcomes), objective=family.deviance, **options)
    law.mean_law.domain = law.parts.domain = law.domain
    law.part_shape = tuple(split.shape[2:])
