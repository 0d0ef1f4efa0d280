"""The rounds: simulate at a proposal, learn from all runs, and propose again."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...execution.runner import Resources
from ...execution.vmap import Values
from ...sampling.em import fit_mixture
from ...sampling.gaussians import Mixture
from ...sampling.smc import anneal
from ...sampling.target import Budget
from ...seeding import seeded
from ..amortized.pairs import LEAST_VALID, refuse_too_few, warn_of_absent_rows
from ..amortized.unusual import UNUSUAL
from ..emulation.likelihood import LearnedLikelihood, held_out_groups
from ..results import Posterior
from ..simulators.prior import Prior
from .study import Study
from .surrogates import (
    Evidence,
    Network,
    as_runs,
    learn_likelihood,
    learn_network,
    likelihood_suits,
)

_FIRST_SHARE, _LATER_ROUNDS = 0.15, 7
_POWER = 0.75  # of the likelihood in a proposal, which is so a little wider than the posterior
_PARTICLES = 1000
_NEAR, _FAR = 2.0, 8.0  # nats outside the last proposal


class Region(NamedTuple):
    """Where a round's runs were made: its density, and the level above which 95% of them lie."""

    mixture: Mixture
    level: Tensor

    @classmethod
    def around(cls, points: Tensor) -> "Region":
        mixture = fit_mixture(points, points.new_zeros(len(points)))
        return cls(mixture, mixture.log_joint(points).logsumexp(1).quantile(0.05))

    def distances(self, points: Tensor) -> Tensor:
        return (self.level - self.mixture.log_joint(points).logsumexp(1)).clamp(min=0)


class _Start(NamedTuple):
    """Half the last region and half the prior, so that a mode once lost can be found again."""

    prior: Prior
    region: Region

    def sample(self, count: int) -> Tensor:
        return torch.cat([self.prior.sample(count // 2), self.region.mixture.sample(count // 2)])

    def log_prob(self, points: Tensor) -> Tensor:
        return self.prior.log_prob(points).logaddexp(self.region.mixture.log_prob(points))


class Rounds:
    """Each round has its own seed and keeps its proposal, so resuming changes no result."""

    def __init__(self, study: Study, resources: Resources, seed: int, budget: Budget) -> None:
        self.study, self.resources, self.seed, self.budget = study, resources, seed, budget
        self.region: Region | None = None
        self.evidence: Evidence
        self.by_likelihood: bool | None = None  # None while the network competes with it
        study.simulator.claim(resources, "posterior", seed)

    def run(self, total: int, size: int) -> Posterior:
        first = max(math.ceil(_FIRST_SHARE * total), 70)
        later, count, number = max(math.ceil((total - first) / _LATER_ROUNDS), 30), 0, 0
        while count < total and not (count and self.budget.is_spent(0.7)):
            self.budget.show("Simulating", 0.7 * count / total)
            with seeded(self.seed + number), self.budget.share(0.7):
                plan = self._plan(number, min(later if number else first, total - count))
                if count + plan["size"] > total:  # the folder holds a run with a larger budget
                    break
                self._simulate(number, plan)
            count, number = count + plan["size"], number + 1
        if not count:
            raise ValueError(f"folder holds a run that began with over {total} simulations")
        self.budget.show("Learning", 0.7)
        is_cut_short = count < total and self.budget.is_spent(0.7)
        problems = (f"time ran out after {count} simulations",) * is_cut_short
        with seeded(self.seed + number):
            return self._result(size, problems)

    def _plan(self, number: int, size: int) -> dict[str, Any]:
        """A round's proposal as points, of which the first `size` are simulated."""
        folder, name = self.resources.folder, f"round_{number}"
        device = next(iter(self.study.joint.space.example.values())).device
        if folder and (plan := folder.recall(name, device)):
            return plan
        more, is_even, natural = size if size > _PARTICLES else None, None, self.study.prior.natural
        if not number or self._valid_runs().sum() < LEAST_VALID:
            points = self.study.prior.sample(more or _PARTICLES)
        elif isinstance(learned := self._learn(is_last=False), Network):
            log_indicator = learned.truncation(self.study.prior.log_prob)
            points = self._draw(log_indicator, more)[0]
            is_even = log_indicator(self.evidence.vectors) == 0
        else:
            points = self._draw(lambda vectors: _POWER * learned(natural(vectors)), more)[0]
        points = points[torch.randperm(len(points))]
        plan = {"points": points, "size": size, "is_even": is_even, "method": self.by_likelihood}
        if folder:
            folder.note(name, plan)
        return plan

    def _simulate(self, number: int, plan: dict[str, Any]) -> None:
        study, vectors = self.study, plan["points"][: plan["size"]]
        given, calls = study.joint.decode(vectors)[0], [(study.model.call, len(vectors))]
        values = study.simulator(calls, (self.seed, number), self.resources, given)[0].values
        is_even, distances = torch.ones_like(vectors[:, 0], dtype=torch.bool), 0 * vectors[:, 0]
        if not number:
            study.settle(values | given)
            self.by_likelihood = likelihood_suits(study)
        else:
            old, self.by_likelihood = self.evidence, plan["method"]
            with seeded(0):
                self.region = Region.around(plan["points"])
            vectors = torch.cat([old.vectors, vectors])
            values = {name: torch.cat([old.values[name], own]) for name, own in values.items()}
            is_even = torch.cat(
                [old.is_even if plan["is_even"] is None else plan["is_even"], is_even]
            )
            distances = self.region.distances(vectors)
        self.evidence = Evidence(vectors, values, distances, is_even)

    def _valid_runs(self) -> Tensor:
        return self.study.simulated(self.study.layouts[0], self.evidence.values)[1]

    def _learn(self, is_last: bool) -> LearnedLikelihood | Network:
        """Only the network needs truncated priors, so once the likelihood has won, it stays."""
        study, evidence = self.study, self.evidence
        runs, observed = as_runs(study, evidence)
        is_valid = self._valid_runs()
        refuse_too_few(int(is_valid.sum()), len(is_valid))
        groups = held_out_groups(is_valid, evidence.distances, runs.data[0].numel())
        if self.by_likelihood is False:
            return learn_network(study, evidence, groups, is_last, self.budget)
        likelihood = learn_likelihood(runs, observed, groups, is_last, self.budget)
        if self.by_likelihood:
            return likelihood
        network = learn_network(study, evidence, groups, is_last, self.budget)
        gains = network.losses - likelihood.losses[: len(network.losses)]
        if gains.mean() <= (0 if is_last else 2 * gains.std() / len(gains) ** 0.5):
            return network
        self.by_likelihood = True
        return likelihood

    @torch.no_grad()
    def _draw(
        self, log_likelihood: Callable[[Tensor], Tensor], size: int | None
    ) -> tuple[Tensor, bool]:
        prior = self.study.prior

        def target(points: Tensor) -> Tensor:
            return prior.log_prob(points) + log_likelihood(points)

        start = prior if self.region is None else _Start(prior, self.region)
        return anneal(
            target, start, min(max((size or 0) // 2, _PARTICLES), 2 * _PARTICLES), size, self.budget
        )

    def _result(self, size: int, problems: tuple[str, ...]) -> Posterior:
        study, region = self.study, self.region
        with self.budget.share(0.9):
            learned = self._learn(is_last=True)

        def distances(points: Tensor) -> Tensor:
            return points.new_zeros(len(points)) if region is None else region.distances(points)

        if isinstance(learned, Network):
            points, method = learned.law.sample(size), "network"
        else:  # far from all runs the likelihood is a guess, which must not make a mode there
            points, has_mixed = self._draw(
                lambda own: (
                    learned(study.prior.natural(own)) - (distances(own) - _FAR).clamp(min=0)
                ),
                size,
            )
            problems += ("the sampler did not mix on the learned likelihood",) * (not has_mixed)
            method = "likelihood"
        if (share := float((distances(points) > _NEAR).double().mean())) > 0.25:
            problems += (
                f"{share:.0%} of it lies outside the last round's runs, so more are needed",
            )
        problems = (UNUSUAL,) * self._is_unusual() + problems
        latents: Values = study.joint.decode(points)[0]
        samples = latents | study.joint.derive(latents, study.derived)
        return Posterior(
            samples, study.query.data, study.model.structure, study.model, method, problems
        )

    def _is_unusual(self) -> bool:
        """Whether the observed data are unlike those of the runs near the posterior."""
        layout, distances = self.study.layouts[0], self.evidence.distances
        data, is_valid = self.study.simulated(layout, self.evidence.values)
        count = min(max(int((distances <= _FAR).sum()), 200), int(is_valid.sum()), 4000)
        near = distances.where(is_valid, math.inf).argsort(stable=True)[:count]
        raw = layout.data(self.study.model.call, self.evidence.values)
        warn_of_absent_rows(raw.take(near), stacklevel=6)
        return self.study.is_unusual(data.take(near[torch.randperm(count)]))
