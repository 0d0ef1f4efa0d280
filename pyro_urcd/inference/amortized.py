"""A trained amortized guide: posteriors for new data, and an ordinary Pyro guide."""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions.score_parts import ScoreParts
from torch import Tensor, nn

from ..seeding import seeded
from ..simulation.runner import Values
from ..simulation.simulating import require_count
from ..transport.clusters import nearest
from .coding import Layout
from .correction import MAX_PARETO_K, correct
from .datasets import DataLayout
from .encoders import Data
from .estimator import Estimator
from .problem import Problem
from .queries import Query, read_query
from .results import Posterior
from .weights import pareto_smooth, resample


class AmortizedGuide(nn.Module):
    """What `amortize` returns. Called like the model, it is a guide for any Pyro inference.

    Attributes:
        history: The training losses.
        failure_rate: The share of simulations that gave NaN or inf, and were left out.
        family: The family that was trained: "joint" or "chain".
    """

    def __init__(
        self, problem: Problem, layout: Layout, datasets: DataLayout, estimator: Estimator
    ) -> None:
        super().__init__()
        self.problem, self.layout, self.datasets, self.estimator = (
            problem,
            layout,
            datasets,
            estimator,
        )
        self.history: Any = None
        self.failure_rate, self.family = 0.0, "joint"
        self.known: Tensor = nn.Buffer(torch.zeros(0, 0))
        self.radius: Tensor = nn.Buffer(torch.zeros(()))

    @torch.no_grad()
    def remember(self, simulated: Data) -> None:
        """Data are unusual if well further from half of these than any of the other half."""
        self.known, probes = self.estimator.statistics(simulated).chunk(2)
        self.radius = 1.5 * nearest(probes, self.known)[0].quantile(0.999)

    def _data(self, queries: Sequence[Query]) -> Data:
        parts = [
            self.datasets.data(call, {n: v[None] for n, v in data.items()})
            for call, data in queries
        ]
        return Data(*map(torch.cat, zip(*parts, strict=True)))

    def posterior(
        self,
        *args: Any,
        data: Mapping[str, Any] | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
        num_samples: int = 10_000,
        correct: bool = True,
        max_time: float = 8.0,
        seed: int | None = None,
    ) -> Posterior:
        """The posterior for one data set.

        Args:
            *args: The model's arguments, with the new data.
            data: Observed sites' values by name, in place of those in the arguments.
            model_kwargs: The model's keyword arguments; by default those of training.
            num_samples: The number of draws, and the effective size that correction aims for.
            correct: False gives the network's own draws, even if the model has a density.
            max_time: The seconds after which correction starts no further round.
            seed: Makes the draws repeatable, unless `max_time` is reached.
        """
        with seeded(seed):
            query = read_query(self.datasets, args, model_kwargs, data)
            return self._answer([query], num_samples, correct, max_time)[0]

    def posteriors(
        self,
        datasets: Sequence[Sequence[Any] | Mapping[str, Any]],
        *,
        num_samples: int = 1000,
        correct: bool = True,
        max_time: float = 8.0,
        seed: int | None = None,
    ) -> list[Posterior]:
        """`posterior` for many data sets, each a tuple of arguments or a dict like `data`.

        The network answers them in one batch. Each is then corrected by itself.
        """
        if not all(isinstance(item, Mapping | tuple) for item in datasets):
            raise TypeError("datasets must hold tuples of arguments, or dicts of observed sites")
        with seeded(seed):
            queries = [
                read_query(self.datasets, (), None, item)
                if isinstance(item, Mapping)
                else read_query(self.datasets, item, None, None)
                for item in datasets
            ]
            return self._answer(queries, num_samples, correct, max_time) if queries else []

    @torch.no_grad()
    def _answer(
        self, queries: Sequence[Query], size: int, weigh: bool, max_time: float
    ) -> list[Posterior]:
        size, data = require_count("num_samples", size), self._data(queries)
        weigh = weigh and self.problem.has_density
        if not weigh:
            self._refuse_large_sets(queries)
        unusual = (nearest(self.estimator.statistics(data), self.known)[0] > self.radius).tolist()
        step, results = 1 if weigh else max(2**17 // size, 1), []
        for start in range(0, len(queries), step):
            network = self.estimator(data.take(slice(start, start + step)))
            draws = [None] if weigh else network.sample((size,)).unbind(1)
            for index, vectors in enumerate(draws, start):
                problems = ["the data are unlike any that the model simulated"] * unusual[index]
                quality: tuple[Any, ...] = False, None, None, None
                if vectors is None:
                    vectors, quality = self._corrected(
                        network, queries[index], size, max_time, problems
                    )
                results.append(self._result(queries[index], vectors, quality, problems))
        for problem in dict.fromkeys(problem for result in results for problem in result.problems):
            warnings.warn(f"the posterior is unreliable: {problem}", stacklevel=4)
        return results

    def _refuse_large_sets(self, queries: Sequence[Query]) -> None:
        if self.datasets.kind == "set":
            largest, limit = (
                max(len(next(iter(d.values()))) for _, d in queries),
                self.datasets.max_rows,
            )
            if largest > limit:
                raise ValueError(
                    f"the data have {largest} rows, but the network knows sets of up to {limit}; "
                    "only correction can answer for more"
                )

    def _corrected(
        self, network: Any, query: Query, size: int, max_time: float, problems: list[str]
    ) -> tuple[Tensor, tuple[Any, ...]]:
        def log_density(vectors: Tensor) -> Tensor:
            encoded, log_jacobian = self.layout.split(vectors)
            return self.problem.log_density(*query, encoded) + log_jacobian

        smooth = not self._has_integers and self.problem.simulator.vectorized
        pool, proposal = correct(network, log_density, max(size, 1000), max_time, smooth)
        (weights, pareto_k), ess = pareto_smooth(pool.log_weights), pool.ess
        usable = ess >= max(200, size / 20)
        if proposal.misses_modes:
            problems.append("the posterior has more modes than adaptation could follow")
        if not usable:
            problems.append(
                f"importance weights have an effective size of {ess:.0f}, so the draws are "
                "uncorrected"
            )
            vectors = proposal.guess.sample((size,)).reshape(size, -1)
        else:
            vectors = pool.points[resample(weights, size)]
            if pareto_k > MAX_PARETO_K:
                problems.append(
                    f"Pareto k is {pareto_k:.2f}, so the weights may miss part of the posterior"
                )
        return vectors, (usable, pareto_k, ess, pool.log_evidence)

    def _result(
        self, query: Query, vectors: Tensor, quality: tuple[Any, ...], problems: list[str]
    ) -> Posterior:
        call, data = query
        latents = self.problem.decode(call, self.layout.split(vectors)[0])[0]
        samples = latents | self.problem.derived(call, data, latents)
        corrected, pareto_k, ess, log_evidence = quality
        source = self.problem.model, call
        return Posterior(
            samples, corrected, pareto_k, ess, log_evidence, tuple(problems), data, source
        )

    @property
    def _has_integers(self) -> bool:
        return any(self.problem.sites[name].fn.support.is_discrete for name in self.problem.latents)

    def forward(self, *args: Any, **kwargs: Any) -> Values:
        """Draw the latents from the network, as a Pyro guide."""
        query = read_query(self.datasets, args, kwargs, None)
        self._refuse_large_sets([query])
        if pyro.poutine.runtime.am_i_wrapped():
            pyro.module(f"AmortizedGuide{id(self)}", self.estimator)
        site = _Vector(self.estimator(self._data([query])), (), not self._has_integers)
        vectors = pyro.sample("_amortized_latent", site, infer={"is_auxiliary": True})
        batch = vectors.shape[:-1]
        encoded, log_jacobian = self.layout.split(vectors.reshape(-1, self.layout.size))
        latents, more = self.problem.decode(query[0], encoded)
        # The first site carries the whole density, since Pyro's score function skips auxiliary
        # ones.
        log_density = site.network.log_prob(vectors.unsqueeze(-2))[..., 0] - (
            log_jacobian + more
        ).reshape(batch)
        plates: dict[str, Any] = {}
        for name, value in latents.items():
            known = self.problem.sites[name]
            shape, rank = known.value.shape, len(known.fn.batch_shape)
            outer = batch[: max(len(batch) - rank, 0)]
            share = log_density.reshape(outer + (1,) * rank) / known.fn.batch_shape.numel()
            with ExitStack() as stack:
                for plate, dim in known.plates.items():
                    if plate not in plates:
                        plates[plate] = pyro.plate(plate, known.fn.batch_shape[dim], dim=dim)
                    stack.enter_context(plates[plate])
                delta = dist.Delta(
                    value.reshape(outer + shape),
                    share.expand(outer + known.fn.batch_shape),
                    len(shape) - rank,
                    validate_args=False,
                )
                latents[name], log_density = pyro.sample(name, delta), torch.zeros_like(log_density)
        return latents


class _Vector(dist.TorchDistribution):
    """The network's draw for one data set, as a site that adds nothing to the density.

    Rounding to integers has no gradient, so those need the score function instead.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    support = dist.constraints.real_vector

    def __init__(self, network: Any, batch_shape: Sequence[int], has_rsample: bool) -> None:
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
