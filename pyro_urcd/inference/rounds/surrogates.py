"""The two ways from runs to a posterior: a learned likelihood, and a network on a truncated prior.

See Papamakarios et al., "Sequential Neural Likelihood" (2019), and Deistler et al., "Truncated
proposals for scalable and hassle-free simulation-based inference" (2022).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...execution.vmap import Values
from ...sampling.target import Budget
from ..amortized.correction import NetworkProposal
from ..amortized.fitting import Trainer, fixed_schedule
from ..amortized.pairs import Examples, Pairs
from ..amortized.scaling import LatentScaling
from ..emulation.fitting import MAX_CORRELATED, Recipe
from ..emulation.likelihood import MEMBERS, LearnedLikelihood, Runs
from ..emulation.stacking import match_losses
from .study import Study

_SHORT, _MAX_FLAT, _MAX_ROWS = 32, 1024, 256  # numbers in a row, in flat data; rows in a set
_MAX_MIXED = 64  # numbers in a row, beyond which one component would take all the runs
_LEFT_OUT = 1e-3  # share of the network's posterior that the next round may skip


class Evidence(NamedTuple):
    """All runs so far.

    Attributes:
        distances: How far each lies outside the last round's proposal, in nats.
        is_even: Which lie where every round's proposal was proportional to the prior.
    """

    vectors: Tensor
    values: Values
    distances: Tensor
    is_even: Tensor


def likelihood_suits(study: Study) -> bool | None:
    """Whether to learn the likelihood; None if it has to compete with the network."""
    layout = study.layouts[0]
    observed = study.observed(layout)
    _, rows, columns = observed.rows.shape
    if layout.is_own:
        return False
    if layout.kind == "set":
        if rows > _MAX_ROWS or columns > _MAX_MIXED or layout.missing is not None:
            return False
        is_sure = study.is_declared and columns <= _SHORT and not study.has_shared_noise
    else:
        if (size := int(observed.known[..., : layout.num_observed].sum())) > _MAX_FLAT:
            return False
        is_sure = size <= _SHORT
    return is_sure or None


def as_runs(study: Study, evidence: Evidence) -> tuple[Runs, Tensor]:
    """The runs and the observed data as rows; data that are no set are one row."""
    layout = study.layouts[0]
    (data, is_valid), observed = study.simulated(layout, evidence.values), study.observed(layout)
    rows, own = data.rows.where(data.present.unsqueeze(-1), torch.nan), observed.rows[0]
    if layout.kind == "set":
        rows, own, size = (
            rows[:, observed.present[0]],
            own[observed.present[0]],
            layout.num_observed,
        )
        rows, own, covariates = rows[..., :size], own[:, :size], own[:, size:]
    else:
        rows, own = rows[:, observed.known[0]].unsqueeze(1), own[observed.known[0]].unsqueeze(0)
        covariates = own[:, :0]
    rows = rows.where(is_valid[:, None, None], torch.nan)
    return Runs(
        study.prior.natural(evidence.vectors), rows, covariates.double(), evidence.distances
    ), own


def learn_likelihood(
    runs: Runs, observed: Tensor, groups: Tensor, is_last: bool, budget: Budget
) -> LearnedLikelihood:
    """From a local linear law to a global mixture. The last round's get the longer training."""
    count, is_wide = runs.data.shape[:2].numel(), runs.data.shape[2] > MAX_CORRELATED
    growth, decay = min(max(count / 2000, 1), 9) ** 0.5, min(200 / count, 0.1)
    steps = int(growth * (min(len(runs.data) * 1.5, 1500) if is_last else 300))
    width = 32 if growth < 2 else 48
    recipes = [
        Recipe(1, 0, 2.0),
        Recipe(1, steps, 100.0, decay, width=width, batch_size=256 if is_last else 128),
        Recipe(8 if is_last and not is_wide else 4, steps, 30.0, decay, width=width),
    ]
    if is_last:  # strong decay leaves the noise nearly one shape throughout
        recipes += [Recipe(1, 200, 2.0, 1.0, diagonal=True), Recipe(3, 600, 100.0, 2.0, is_wide)]
    if runs.data.shape[2] > _MAX_MIXED:
        recipes = [own._replace(batch_size=64) for own in recipes if own.components == 1]
    return LearnedLikelihood(runs, observed, recipes, groups, budget)


class Network(NamedTuple):
    """A network's posterior for the observed data, and its contrastive losses on held-out runs."""

    law: NetworkProposal
    losses: Tensor

    def truncation(self, log_prior: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """Zero where the likelihood that it implies is not negligible, and −inf elsewhere."""
        draws = self.law.sample(int(10 / _LEFT_OUT))
        level = (self.law.log_prob(draws) - log_prior(draws)).nanquantile(_LEFT_OUT)

        def log_indicator(points: Tensor) -> Tensor:
            is_inside = self.law.log_prob(points) - log_prior(points) > level
            return torch.where(is_inside, 0.0, -math.inf)

        return log_indicator


def learn_network(
    study: Study, evidence: Evidence, groups: Tensor, is_last: bool, budget: Budget
) -> Network:
    """Runs outside the region count for less. Within it, all weights are alike, as they must be."""
    scaling = LatentScaling(evidence.vectors.shape[1])
    scaling.calibrate(evidence.vectors[evidence.is_even].float())
    choices = []
    for layout in study.layouts:
        data, is_valid = study.simulated(layout, evidence.values)
        pairs = Pairs.of(data, scaling(evidence.vectors))
        pairs = pairs._replace(weights=torch.where(evidence.is_even, 1, 0.2).to(pairs.weights))
        choices.append(Examples.split(layout, pairs.take(is_valid), every=MEMBERS))
    size = len(evidence.vectors)
    schedule = fixed_schedule(size, None if is_last else max(size // 12, 300))
    fit = Trainer(budget, module=study.module, family="joint").fit(choices, schedule)
    if fit.history.stopped == "interrupted":
        raise KeyboardInterrupt
    layout, scores = fit.examples.layout, []
    with torch.no_grad():
        data = study.simulated(layout, evidence.values)[0]
        for group in groups[0]:  # the first fold is the one that was held out
            vectors = evidence.vectors[group]
            own = fit.estimator(data.take(group)).log_prob(scaling(vectors).unsqueeze(1)).T
            scores.append(
                own - scaling.inverse(scaling(vectors))[1] - study.prior.log_prob(vectors)
            )
        law = NetworkProposal(fit.estimator(study.observed(layout)), scaling)
    return Network(law, match_losses(torch.stack(scores).nan_to_num(-1e6, -1e6, -1e6)))
