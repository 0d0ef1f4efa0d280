"""`to_arviz`: every group that a result and its model define."""

import dataclasses
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import pyro
import torch
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.poutine.block_messenger import BlockMessenger

from .. import internals
from ..data.arrays import as_names, require_count
from ..execution.isolation import is_numerical, isolated
from ..execution.runner import Job, Runner
from ..execution.vmap import Values
from ..inference import AmortizedGuide, Posterior
from ..model import BoundModel, LatentSpace, LogJoint, ModelStructure
from ..model.call import Call, Model
from ..model.describing import with_roles
from ..model.forward import ignored_weights
from ..model.handler import RETURN, can_score
from ..nn import ConditionalMixture
from ..nn.regions import outcomes_for
from ..seeding import draw_seed, seeded
from ..simulation import Simulation
from ..simulation.predictor import Predictor
from ..simulation.sources import LatentSource, latent_source
from .arviz_data import Dims, from_groups


def to_arviz(
    result: Any,
    *args: Any,
    model: Model | None = None,
    y: Any = None,
    log_likelihood: Collection[str] | None = None,
    roles: Mapping[str, str] | None = None,
    num_samples: int = 1000,
    model_kwargs: Mapping[str, Any] | None = None,
    seed: int | None = None,
) -> Any:
    """An `InferenceData` (ArviZ 0.23) or a `DataTree` (1.x), with plates as named dimensions.

    Args:
        result: A `Posterior` or a `Simulation`; an `MCMC` that has run, any trained guide, or a
            dict of posterior draws; or a law.
        *args: The model's or the law's arguments. An MCMC and most autoguides know their own.
        model: The model, for a dict or a guide that was written by hand.
        y: The outcomes, for a law.
        log_likelihood: The sites and factors that make up the likelihood. By default all
            observed sites, and the factors that involve data or a plate.
        roles: Overrides of what `describe` shows.
        num_samples: The number of draws from a guide, from a law, and from the prior.
        model_kwargs: The model's keyword arguments.
        seed: Makes the draws repeatable, and leaves the global random state alone.
    """
    size = require_count("num_samples", num_samples)
    with seeded(draw_seed() if seed is None else seed), torch.no_grad():
        if isinstance(result, ConditionalMixture):
            return _from_law(result, args, y, size)
        if isinstance(result, Simulation | Posterior) and result.model is None:
            raise ValueError(
                "result lost its model when it was pickled; pass its draws with model="
            )
        function = model or _model_of(result)
        with isolated(function, result):
            if isinstance(result, Simulation):
                export = _Export(result.model, {}, log_likelihood)  # type: ignore[arg-type]
                export.add(dict(result), result.replayed, size)
                return export.converted(result.num_chains)
            kwargs = {**(model_kwargs or {}), **({} if y is None else {"y": y})}
            return _from_fit(
                result, function, args, kwargs, with_roles(roles), log_likelihood, size
            )


def _from_law(law: ConditionalMixture, args: Any, y: Any, size: int) -> Any:
    batch = law(*args)
    groups = {"posterior_predictive": {"y": batch.sample((size,))}}
    if y is not None:
        groups["observed_data"] = {"y": outcomes_for(batch, law.read_outcomes(y))}
    return from_groups(groups, {"y": ["row" for _ in batch.batch_shape[:1]]})


def _model_of(result: Any) -> Model:
    found = (
        result.joint.model if isinstance(result, AmortizedGuide) else getattr(result, "model", None)
    )
    found = getattr(result.kernel, "model", None) if isinstance(result, pyro.infer.MCMC) else found
    if isinstance(found, BoundModel):
        return found.function
    if callable(found):
        return internals.unwrapped(found, (InitMessenger, BlockMessenger))
    if callable(result) or isinstance(result, Mapping | pyro.infer.MCMC):
        raise ValueError("result does not know its model; pass it as model=, with its arguments")
    raise TypeError(
        "result must be a Posterior, a Simulation, an MCMC, a guide, a dict of draws or a law, got "
        f"{type(result).__name__}"
    )


def _from_fit(
    result: Any,
    function: Model,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    roles: dict[str, str],
    terms: Collection[str] | None,
    size: int,
) -> Any:
    data: Values = {}
    if isinstance(result, Posterior) and result.model is not None:
        call, data, sites = result.model.call, result.data, result.structure.sites
        roles = {n: sites[n].role for n in result.structure.names("observed", "fixed")} | roles
    else:
        known = None if args or kwargs else internals.training_arguments(result)
        call = Call.bind(function, *known or (args, kwargs))
    guide, samples = (result, None) if callable(result) else (None, result)
    source = latent_source(function, call, guide, samples)
    source.trained_on = source.trained_on or call
    model = BoundModel.inspect(function, call, roles, known=source.example, thorough=False)
    export = _Export(model, data, terms)
    predictor = Predictor(model, source, keep=export.undrawable)
    size_of_posterior = source.size or size
    stored = source.schedule(size_of_posterior, predictor.stored_names)

    def run(stored: Values) -> Values:
        return predictor.draw(stored).values

    (draws,) = predictor.runner(run, True).map(
        [Job(run, size_of_posterior, stored, (draw_seed(),))]
    )
    export.add(draws, [*predictor.replayed, *predictor.inferred], size)
    if isinstance(result, pyro.infer.MCMC):
        diverging = torch.zeros(result.num_chains, result.num_samples, dtype=torch.bool)
        for chain, steps in enumerate(internals.divergences(result)):
            diverging[chain, steps] = True
        export.groups["sample_stats"] = {"diverging": diverging.flatten()}
    return export.converted(source.num_chains)


class _Export:
    """Collects the groups of one model and data set.

    Attributes:
        terms: The observed sites and factors of the likelihood.
        undrawable: The observed sites that cannot be drawn afresh.
    """

    def __init__(self, model: BoundModel, data: Values, terms: Collection[str] | None) -> None:
        structure = self.structure = model.structure
        self.model, self.observed = model, structure.names("observed")
        self.data = {name: model.example[name] for name in self.observed} | data
        self.joint = LogJoint(model, LatentSpace(model, [])).at(model.call, self.data)
        scorable = [n for n in self.observed if can_score(model.laws.get(n), self.data[n])]
        self.terms = scorable + [n for n in structure.names("factor") if _is_of_data(structure, n)]
        if terms is not None:
            self.terms, known = as_names(terms), scorable + structure.names("factor")
            if unknown := [name for name in self.terms if name not in known]:
                raise ValueError(
                    f"log_likelihood names {unknown}, but the model's terms are {known}"
                )
        stuck = {name for name in self.observed if _needs_data(model, name)}
        self.undrawable = [n for n in self.observed if stuck & {n, *structure.ancestors([n])}]
        self.dims: dict[str, list[str | None]] = {}
        for name, site in structure.sites.items():
            plates = {axis: plate for plate, axis in site.plate_axes.items()}
            self.dims[name] = [plates.get(axis) for axis in range(len(site.batch_shape))]
        constants = (
            structure.arguments.keys()
            - structure.argument_names("observed")
            - structure.sites.keys()
        )
        self.likelihood_dims: Dims = {}
        self.groups = {
            "observed_data": dict(self.data),
            "constant_data": {n: v for n, v in model.call.tensors.items() if n in constants},
        }

    def add(self, draws: Values, replayed: Collection[str], num_prior: int) -> None:
        """Sort the draws of a forward run into groups, and add those that follow from them."""
        structure = self.structure
        draws = {n: v for n, v in draws.items() if not n.startswith(RETURN)} or draws
        draws = {name: value for name, value in draws.items() if name not in self.undrawable}
        if not replayed:
            return self._add_prior(draws)
        known = structure.with_auxiliaries([*replayed, *structure.names("fixed")])
        random = set(structure.names("latent", "observed"))
        computed = [name for name in structure.names("deterministic") if name in draws]
        follows = [n for n in computed if structure.ancestors([n]) & random <= known]
        posterior = {name: value for name, value in draws.items() if name in (*replayed, *follows)}
        self.groups["posterior"] = posterior
        latents = {name: draws[name] for name in replayed if name in draws}
        needed = structure.ancestors([*self.observed, *self.terms]) & set(structure.names("latent"))
        if needed <= structure.with_auxiliaries(latents):
            drawn = [name for name in draws if name in random or name in computed]
            self.groups["posterior_predictive"] = {n: draws[n] for n in drawn if n not in posterior}
            with_data = known | set(self.observed)
            later = [
                n
                for n in computed
                if n not in posterior and structure.ancestors([n]) & random <= with_data
            ]
            posterior |= self.joint.derive(latents, later) if latents else {}
            if self.terms and latents:
                self._add_likelihood(self.joint.pointwise(latents, self.terms))
        else:
            warnings.warn(
                f"the posterior lacks {sorted(needed - latents.keys())[:5]}, so there is no "
                "posterior_predictive or log_likelihood",
                stacklevel=3,
            )
        self._draw_prior(num_prior)

    def _draw_prior(self, size: int) -> None:
        """The prior exists unless it is flat, or is weighted by a factor or a fixed site."""
        structure = self.structure
        rest = {n: site for n, site in structure.sites.items() if n not in self.terms}
        weighted = ignored_weights(
            dataclasses.replace(structure, sites=rest), (), structure.names("fixed")
        )
        if weighted or any(site.is_improper for site in structure.sites.values()):
            return
        predictor = Predictor(self.model, LatentSource(), keep=self.undrawable)

        def run(_: Values) -> Values:
            return predictor.run({}).values

        with internals.validation(False):  # a vague prior may give some impossible runs
            draws = Runner(run, {}, [self.model.function], "nan")(run, {}, size)
        is_free = {n: not structure.ancestors([n]) & set(self.undrawable) for n in structure.sites}
        names = [n for n in draws if is_free.get(n) and not n.startswith(RETURN)]
        self._add_prior({name: draws[name] for name in names if name not in self.undrawable})

    def _add_prior(self, draws: Values) -> None:
        self.groups["prior"] = {n: v for n, v in draws.items() if n not in self.observed}
        self.groups["prior_predictive"] = {n: v for n, v in draws.items() if n in self.observed}

    def _add_likelihood(self, terms: Mapping[str, torch.Tensor]) -> None:
        """One variable for each site; but a single one if factors or masks split the data.

        The terms within the same plates are then added, and masked-out entries are dropped.
        """
        sites = self.structure.sites
        if not any(sites[name].is_masked or sites[name].role == "factor" for name in terms):
            self.groups["log_likelihood"] = dict(terms)
            return
        rows: dict[object, list[torch.Tensor]] = {}
        for name, term in terms.items():
            plates = tuple(sites[name].plates)
            rows.setdefault((plates, term.shape) if plates else name, []).append(term)
            if name in self.data and self.data[name].is_floating_point():
                absent = term[0].isnan().reshape(term.shape[1:] + (1,) * sites[name].event_dim)
                self.groups["observed_data"][name] = self.data[name].masked_fill(absent, torch.nan)
        stacks = [torch.stack(own) for own in rows.values()]
        parts = [
            own.nansum(0).reshape(own.shape[1], -1)[:, ~own.isnan().all(0).all(0).flatten()]
            for own in stacks
        ]
        title, joined = next(iter(terms)) if len(terms) == 1 else "all", torch.cat(parts, 1)
        is_whole = len(stacks) == 1 and joined.numel() == stacks[0][0].numel()
        self.likelihood_dims = {
            title: self.dims[next(iter(terms))] if is_whole else ["observation"]
        }
        self.groups["log_likelihood"] = {
            title: joined.reshape_as(stacks[0][0]) if is_whole else joined
        }

    def converted(self, num_chains: int) -> Any:
        return from_groups(self.groups, self.dims, num_chains, self.likelihood_dims)


def _is_of_data(structure: ModelStructure, name: str) -> bool:
    """Whether a factor is a likelihood term. One number from the latents alone is a prior's."""
    site = structure.sites[name]
    reads_observed = set(site.parents) & set(structure.names("observed"))
    return bool(site.shape or site.arguments or site.outside_sizes or reads_observed)


def _needs_data(model: BoundModel, name: str) -> bool:
    """Whether an observed site has to keep its data: it reads them, or has no sampler."""
    site, law = model.structure.sites[name], model.laws.get(name)
    try:
        with model.running():
            law and law()
    except NotImplementedError:
        return True
    except Exception as error:
        if not is_numerical(error):
            raise
    return bool(site.reads_data) or site.observes_draws
