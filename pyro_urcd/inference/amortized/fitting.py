"""Training an `Estimator`, with short trials among layouts and families."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...nn import Chain, MovingGaussians
from ...sampling.target import Budget
from ...training.loop import History, Schedule, train
from .estimator import Estimator
from .groups import Groups
from .pairs import Examples, Pairs

FAMILIES = ("joint", "chain")
_MAX_CHAIN = 16  # beyond it a chain is too slow to be worth trying


class Fit(NamedTuple):
    examples: Examples
    family: str
    estimator: Estimator
    history: History = History()

    @property
    def loss(self) -> float:
        """The joint mixture is quicker to draw from, so the chain must be clearly better."""
        return min(self.history.validation) + 0.03 * (self.family == "chain")


def fresh_schedule(steps: int) -> Schedule:
    return Schedule(steps, 3e-3, 0.0, check_every=200)


def fixed_schedule(size: int, steps: int | None) -> Schedule:
    """For so many simulations, which are seen again and again."""
    usual, decay = min(max(size // 6, 1000), 12_000), 2000 / max(size, 3000)
    check_every = min(max(size // 200, 10), 200)
    return Schedule(usual if steps is None else steps, 5e-3, decay, None, check_every, patience=8)


def losses(estimator: Estimator, pairs: Pairs, pooled: bool = True) -> Tensor:
    """Negative log-densities; they grow only slowly for pairs that lie far out in the prior."""
    own = -estimator(pairs.data, pooled).log_prob(pairs.vectors)
    limit = own.detach().nanmedian() + 20 + 2 * pairs.vectors.shape[1]
    return (own.minimum(limit) + (own - limit).clamp(min=0).log1p()).nan_to_num(0, 0)


@torch.no_grad()
def held_out_loss(estimator: Estimator, pairs: Pairs) -> Tensor:
    return (losses(estimator, pairs) * pairs.weights).sum() / pairs.weights.sum()


@dataclasses.dataclass
class Trainer:
    """The choices that hold for every stage of one guide's training.

    Attributes:
        module: The user's encoder.
        family: The user's choice, if any.
    """

    budget: Budget
    groups: Groups | None = None
    module: nn.Module | None = None
    family: str | None = None
    progress: bool | None = False

    def fit(self, choices: Sequence[Examples], schedule: Schedule) -> Fit:
        """A new estimator, for the layout and then the family that start best."""
        fits = [self._new(examples, self.family or "joint") for examples in choices]
        best = self._best(fits, schedule) if fits[1:] else fits[0]
        if not self.family and 1 < self._size(best.examples) <= _MAX_CHAIN:
            best = self._best([best, self._new(best.examples, "chain")], schedule)
        return best if best.history.stopped == "interrupted" else self.resume(best, schedule)

    def _best(self, fits: Sequence[Fit], schedule: Schedule) -> Fit:
        steps = max(int(min(0.4, max(400 / schedule.steps, 0.15)) * schedule.steps), 1)
        tried = []
        for fit in fits:
            trial = dataclasses.replace(schedule, steps=steps)
            tried.append(fit if fit.history.steps else self.resume(fit, trial, 0.12))
            if tried[-1].history.stopped == "interrupted":
                return tried[-1]
        return min(tried, key=lambda fit: fit.loss)

    def resume(self, fit: Fit, schedule: Schedule, time_share: float = 1.0) -> Fit:
        """Train the estimator in place."""
        examples, estimator, left = fit.examples, fit.estimator, self.budget.seconds_left()
        rows = examples.training.data.rows.shape[1] * (examples.layout.kind != "flat")
        cost = rows // (1 if estimator.encoder.num_learned else 16)
        cost = max(cost, 0 if self.groups is None else 2 * len(self.groups.local), 1)
        history = train(
            estimator,
            examples.batches(min(512 if examples.renew else 256, max(2**14 // cost, 64))),
            lambda pairs: losses(estimator, pairs, pooled=False).mean(),
            lambda: held_out_loss(estimator, examples.validation),
            dataclasses.replace(schedule, max_time=left and max(left, 0.1) * time_share),
            self.progress,
        )
        return fit._replace(history=history)

    def _size(self, examples: Examples) -> int:
        return len(examples.training.vectors[0] if self.groups is None else self.groups.shared)

    def _new(self, examples: Examples, family: str) -> Fit:
        size, typical = self._size(examples), examples.typical(2**15)
        components = (
            Chain(8, (size,))
            if family == "chain"
            else MovingGaussians(10 if size <= 6 else 4, (size,), diagonal=size > 64)
        )
        encoder = copy.deepcopy(examples.layout.encoder(typical.data, self.module))
        # With few simulations, pooled members err less than one does.
        is_small = not examples.renew and len(examples.training.vectors) <= 27_000
        members = 3 if components.can_pool and self.groups is None and is_small else 1
        width = 128 if examples.renew else 64
        estimator = Estimator(encoder, components, self.groups, typical.data, width, members)
        return Fit(examples, family, estimator.calibrate(typical.data, typical.vectors))
