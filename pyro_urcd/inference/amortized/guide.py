"""A trained amortized guide: posteriors for new data, and an ordinary Pyro guide."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution
from pyro.distributions.score_parts import ScoreParts
from torch import Tensor, nn

from ...data.arrays import require_count
from ...execution.folder import stacked
from ...execution.vmap import Values
from ...model import LogJoint, ModelStructure
from ...model.handler import RETURN
from ...sampling.target import Budget
from ...seeding import seeded
from ...training.loop import History
from ..deltas import declare
from ..densities import density_of
from ..exact import warn_of
from ..results import Posterior
from ..simulators.problem import Range, parameters_in
from ..simulators.running import Batch
from .correction import NetworkProposal, corrected
from .datasets import DataLayout
from .encoders import Data
from .estimator import Estimator
from .gaps import can_skip, corrected_anew
from .queries import Query, read_query
from .scaling import LatentScaling
from .unusual import UNUSUAL, Neighbourhood, UsualData

_MAX_EXTRAPOLATED = 0.1  # share of a posterior that may lie where a proposal drew nothing


def can_weigh(joint: LogJoint) -> bool:
    """Whether importance weights exist: the model has a density, and every latent is proposed."""
    structure = joint.model.structure
    return structure.has_density and list(joint.space.sites) == parameters_in(structure)


class AmortizedGuide(nn.Module):
    """What `amortize` returns. Called like the model, it is a guide for any Pyro inference.

    Attributes:
        history: The training losses.
        failure_rate: The share of simulations that gave NaN or inf, and were left out.
        family: The family that was trained: "joint" or "chain".
    """

    history: History
    is_amortized = True  # it gives the posterior for whichever data it is called with

    def __init__(
        self,
        joint: LogJoint,
        scaling: LatentScaling,
        datasets: DataLayout,
        estimator: Estimator,
        ranges: dict[str, Range],
        derived: list[str],
    ) -> None:
        super().__init__()
        self.joint, self.scaling = joint, scaling
        self.datasets, self.estimator = datasets, estimator
        self.ranges, self.derived = ranges, derived
        self.failure_rate, self.family = 0.0, "joint"
        self.usual = UsualData(datasets)
        self.simulated = Neighbourhood()  # of the latents, if they came from a proposal
        self.batches: list[Batch] = []

    @property
    def structure(self) -> ModelStructure:
        """What `describe` says of the model, at the example arguments."""
        return self.joint.model.structure

    @property
    def simulations(self) -> Values:
        """The runs of a fixed budget, by site. A file does not keep them."""
        return stacked([batch.values for batch in self.batches])

    def _read(self, args: Sequence[Any], kwargs: Any, data: Mapping[str, Any] | None) -> Query:
        return read_query(self.joint.model, self.datasets, args, kwargs, data)

    def _data(self, queries: Sequence[Query]) -> Data:
        parts = [
            self.datasets.data(q.call, {n: v[None] for n, v in q.data.items()}) for q in queries
        ]
        return Data(*map(torch.cat, zip(*parts, strict=True)))

    def posterior(
        self,
        *args: Any,
        data: Mapping[str, Any] | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
        num_samples: int = 10_000,
        correct: bool | None = None,
        max_time: float = 30.0,
        seed: int | None = None,
    ) -> Posterior:
        """The posterior for one data set.

        Args:
            *args: The model's arguments, with the new data.
            data: Observed sites' values by name, in place of those in the arguments.
            model_kwargs: The model's keyword arguments; by default those of training.
            num_samples: The number of draws, and the effective size that correction aims for.
            correct: Whether the model's density, if it has one, corrects the network's draws. By
                default it does, unless the model is costly and was given a budget.
            max_time: The seconds after which correction returns what it has.
            seed: Makes the draws repeatable, unless `max_time` is reached.
        """
        with seeded(seed):
            query = self._read(args, model_kwargs, data)
            return self._answer([query], num_samples, correct, max_time)[0]

    def posteriors(
        self,
        datasets: Sequence[Sequence[Any] | Mapping[str, Any]],
        *,
        num_samples: int = 1000,
        correct: bool | None = None,
        max_time: float = 30.0,
        seed: int | None = None,
    ) -> list[Posterior]:
        """`posterior` for many data sets, each a tuple of arguments or a dict like `data`.

        The network answers them in one batch. Each is then corrected by itself.
        """
        if not all(isinstance(item, Mapping | tuple) for item in datasets):
            raise TypeError("datasets must hold tuples of arguments, or dicts of observed sites")
        with seeded(seed):
            queries = [
                self._read((), None, item)
                if isinstance(item, Mapping)
                else self._read(item, None, None)
                for item in datasets
            ]
            return self._answer(queries, num_samples, correct, max_time) if queries else []

    @torch.no_grad()
    def _answer(
        self, queries: Sequence[Query], size: int, correct: bool | None, max_time: float
    ) -> list[Posterior]:
        size, data, model = (
            require_count("num_samples", size),
            self._data(queries),
            self.joint.model,
        )
        weigh = (model.allowance is None if correct is None else correct) and can_weigh(self.joint)
        is_corrected = [weigh and can_skip(model, query) for query in queries]
        self._refuse_large_sets(
            [q for q, own in zip(queries, is_corrected, strict=True) if not own]
        )
        statistics = self.estimator.statistics(data)
        is_unusual = (self.usual(statistics, data) | self.estimator.has_moved(data)).tolist()
        step, results = 1 if weigh else max(2**17 // size, 1), []
        for start in range(0, len(queries), step):
            network = self.estimator(data.take(slice(start, start + step)))
            if is_corrected[start]:
                results.append(self._corrected(network, queries[start], size, max_time))
            else:
                results += map(
                    self._uncorrected, queries[start:], network.sample((size,)).unbind(1)
                )
        results = [
            replace(result, problems=(UNUSUAL,) * own + result.problems)
            for result, own in zip(results, is_unusual, strict=True)
        ]
        warn_of((problem for result in results for problem in result.problems), stacklevel=5)
        return results

    def _refuse_large_sets(self, queries: Sequence[Query]) -> None:
        for query in queries if self.datasets.kind == "set" else ():
            rows = [value.reshape(len(value), -1).isnan() for value in query.data.values()]
            if (count := int((~torch.cat(rows, 1).all(1)).sum())) > self.datasets.max_rows:
                raise ValueError(
                    f"the data have {count} rows, but the network knows sets of up to "
                    f"{self.datasets.max_rows}; only correction can answer for more"
                )

    def _corrected(
        self, network: TorchDistribution, query: Query, size: int, max_time: float
    ) -> Posterior:
        joint, derived = self._joint_at(query), self._derivable(query)
        with Budget(max_time, progress=None) as budget:
            if self._is_plain(query):
                result = corrected(joint, network, self.scaling, derived, size, budget)
                return replace(result, data=query.data, structure=self.structure)
            guesses = joint.decode(self.scaling.inverse(network.sample((128,))[:, 0])[0])[0]
            result = corrected_anew(joint.model, query, guesses, derived, size, budget)
        return replace(result, data=query.data)

    def _is_plain(self, query: Query) -> bool:
        """Whether the model has the same sites and terms as at the example."""
        return (
            not query.gaps and not query.has_masks and len(query.data) == len(self.datasets.shapes)
        )

    def _joint_at(self, query: Query) -> LogJoint:
        return self.joint.at(query.call, query.data)

    def _uncorrected(self, query: Query, vectors: Tensor) -> Posterior:
        joint = self._joint_at(query)
        latents = joint.decode(self.scaling.inverse(vectors)[0])[0]
        can_run = joint.model.allowance is None and self._is_plain(query)
        samples = latents | joint.derive(
            latents, self._derivable(query) if can_run else self.derived
        )
        model = replace(joint.model, call=query.call)
        network = None if self._has_integers else functools.partial(self._log_prob, query)
        share = float(self.simulated.is_far(vectors[:1000]).float().mean())
        problem = f"{share:.0%} of it lies where proposal drew nothing, and is extrapolated"
        problems = (problem,) * (share > _MAX_EXTRAPOLATED)
        return Posterior(
            samples, query.data, self.structure, model, problems=problems, network=network
        )

    def _log_prob(self, query: Query, latents: Values) -> Tensor:
        with torch.no_grad():
            proposal = NetworkProposal(self.estimator(self._data([query])), self.scaling)
        return density_of(self._joint_at(query).in_float64(), proposal.log_prob, latents)

    def _derivable(self, query: Query) -> list[str]:
        """The deterministic sites that follow from the latents and the data."""
        structure, trained = self.structure, self.joint.call.values
        if not can_weigh(self.joint):  # other sites may hold a simulator's noise
            return self.derived
        # An argument that still holds the training example would give the wrong values.
        stale = {
            n for n in structure.argument_names("observed") if query.call.values[n] is trained[n]
        }
        names = [name for name in structure.names("deterministic") if not name.startswith(RETURN)]
        return [name for name in names if not stale & set(structure.sites[name].arguments)]

    @property
    def _has_integers(self) -> bool:
        return any(
            self.joint.model.laws[name].support.is_discrete for name in self.joint.space.sites
        )

    def forward(self, *args: Any, **kwargs: Any) -> Values:
        """Draw the latents from the network, as a Pyro guide."""
        query = self._read(args, kwargs, None)
        self._refuse_large_sets([query])
        if pyro.poutine.runtime.am_i_wrapped():
            pyro.module(f"AmortizedGuide{id(self)}", self.estimator)
        law = _Vector(self.estimator(self._data([query])), (), not self._has_integers)
        vectors = pyro.sample("_amortized_latent", law, infer={"is_auxiliary": True})
        batch = vectors.shape[:-1]
        free, log_jacobian = self.scaling.inverse(vectors.reshape(-1, vectors.shape[-1]))
        latents, more = self._joint_at(query).decode(free)
        # The first site carries the whole density, since the score function skips auxiliary ones.
        log_density = law.network.log_prob(vectors.unsqueeze(-2))[..., 0]
        log_density = log_density - (log_jacobian + more).reshape(batch)
        plates: dict[str, Any] = {}
        for name, site in self.joint.space.sites.items():
            if site.role != "latent":
                continue
            for plate in site.plates.keys() - plates.keys():
                dim = site.plates[plate]
                plates[plate] = pyro.plate(plate, site.batch_shape[dim], dim=dim)
            rank = len(site.batch_shape)
            outer = batch[: max(len(batch) - rank, 0)]
            share = log_density.reshape(outer + (1,) * rank) / site.batch_shape.numel()
            value = latents[name].reshape(outer + site.shape)
            latents[name] = declare(
                name, site, value, share.expand(outer + site.batch_shape), plates
            )
            log_density = torch.zeros_like(log_density)
        return latents


class _Vector(TorchDistribution):
    """The network's draw for one data set, as a site that adds nothing to the density.

    Rounding to integers has no gradient, so those need the score function instead.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = dist.constraints.real_vector

    def __init__(
        self, network: TorchDistribution, batch_shape: Sequence[int], has_rsample: bool
    ) -> None:
        self.network, self.has_rsample = network, has_rsample
        super().__init__(torch.Size(batch_shape), network.event_shape, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "_Vector":
        return _Vector(self.network, batch_shape, self.has_rsample)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.network.rsample((*sample_shape, *self.batch_shape)).squeeze(-2)

    def log_prob(self, value: Tensor) -> Tensor:
        return value.new_zeros(value.shape[:-1])

    def score_parts(self, value: Tensor) -> ScoreParts:
        nothing = self.log_prob(value)
        if self.has_rsample:
            return ScoreParts(nothing, 0, nothing)
        return ScoreParts(nothing, self.network.log_prob(value.unsqueeze(-2))[..., 0], 0)
