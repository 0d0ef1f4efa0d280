"""What a check found, as numbers with intervals and as plain findings."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

_RESAMPLES = 1000


class Estimate(NamedTuple):
    """A mean over rows, with its 95% bootstrap interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.4g} ({self.low:.4g}, {self.high:.4g})"


def bootstrap(values: Tensor) -> Estimate:
    """The percentile bootstrap. Many rows are resampled as a thousand random groups' means."""
    values = values.double().flatten().cpu()
    groups = values
    if len(values) > 2000:
        groups = (
            values[torch.randperm(len(values))[: len(values) // 1000 * 1000]]
            .reshape(1000, -1)
            .mean(1)
        )
        groups = groups + (values.mean() - groups.mean()).nan_to_num(0)
    means = groups[torch.randint(len(groups), (_RESAMPLES, len(groups)))].mean(1).sort().values
    return Estimate(float(values.mean()), float(means[25]), float(means[-26]))


class Recovery(NamedTuple):
    """How much the posteriors of many data sets say about one coordinate.

    Attributes:
        contraction: One less the posteriors' mean variance over the prior's.
        correlation: That of the posteriors' means with the truth.
        truth: Each data set's true value, followed by its 5%, 50% and 95% quantiles.
    """

    contraction: float
    correlation: float
    truth: Tensor
    low: Tensor
    median: Tensor
    high: Tensor


@dataclass(frozen=True, repr=False)
class Report:
    """The result of a check. Printing it gives a summary.

    Attributes:
        scores: Each score by name.
        problems: What is wrong beyond chance, in words; empty if nothing was found.
        curves: For each kind of calibration, nominal and observed frequencies.
        recovery: For posteriors, each coordinate's contraction and recovery, by name.
    """

    title: str
    scores: dict[str, Estimate]
    problems: tuple[str, ...]
    curves: dict[str, tuple[Tensor, Tensor]]
    recovery: dict[str, Recovery] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        width = max(map(len, self.scores))
        lines = [f"  {name:{width}}  {score}" for name, score in self.scores.items()]
        weakest = sorted(self.recovery.items(), key=lambda item: item[1].contraction)[:8]
        lines += [
            f"  {name}: contraction {own.contraction:.2f}, recovery {own.correlation:.2f}"
            for name, own in weakest
        ]
        verdict = [f"Problem: {problem}" for problem in self.problems] or ["No problem was found."]
        return "\n".join([f"{self.title}, with 95% intervals:", *lines, *verdict])
