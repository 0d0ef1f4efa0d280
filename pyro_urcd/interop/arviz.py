"""`to_arviz`: every group that a result and its model define."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import pyro
import torch
from pyro.infer.autoguide.initialization import InitMessenger
from pyro.poutine.block_messenger import BlockMessenger

from .. import internals
from ..data.arrays import require_count
from ..execution.isolation import isolated
from ..execution.runner import Job
from ..execution.vmap import Values
from ..inference import AmortizedGuide, Posterior
from ..inference.simulators.tables import WithStoredData
from ..model import BoundModel
from ..model.call import Call, Model, parameters_of
from ..model.describing import with_roles
from ..nn import ConditionalMixture
from ..nn.regions import outcomes_for
from ..seeding import draw_seed, seeded
from ..simulation import Simulation
from ..simulation.predictor import Predictor
from ..simulation.sources import latent_source
from .arviz_data import from_groups
from .arviz_groups import Groups, plate_dims


def to_arviz(
    result: Any,
    *args: Any,
    model: Model | None = None,
    y: Any = None,
    log_likelihood: Collection[str] | None = None,
    roles: Mapping[str, str] | None = None,
    num_samples: int | None = None,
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
            observed sites, and the factors that involve the data.
        roles: Overrides of what `describe` shows.
        num_samples: The number of draws from a guide, from a law, and from the prior; by default
            1000. A costly model with a budget runs only if this is given, for as many draws.
        model_kwargs: The model's keyword arguments.
        seed: Makes the draws repeatable, and leaves the global random state alone.
    """
    size = require_count("num_samples", 1000 if num_samples is None else num_samples)
    with seeded(draw_seed() if seed is None else seed), torch.no_grad():
        if isinstance(result, ConditionalMixture):
            return _from_law(result, args, y, size)
        if isinstance(result, Simulation | Posterior) and result.model is None:
            raise ValueError(
                "result lost its model when it was pickled; pass its draws with model="
            )
        kwargs = {**(model_kwargs or {}), **({} if y is None else {"y": y})}
        if isinstance(result, AmortizedGuide) and result.joint.model.allowance is not None:
            result, args = result.posterior(*args, model_kwargs=kwargs, num_samples=size), ()
        if isinstance(result, Posterior) and result.model and result.model.allowance is not None:
            if num_samples is None or isinstance(result.model.function, WithStoredData):
                return _without_runs(result)
            result = _thinned(result, size)
        function = model or _model_of(result)
        with isolated(function, result):
            if isinstance(result, Simulation):
                export = Groups(result.model, {}, log_likelihood)  # type: ignore[arg-type]
                export.add(dict(result), result.replayed, result.summed_out, size)
                return export.converted(result.num_chains)
            return _from_fit(
                result, function, args, kwargs, with_roles(roles), log_likelihood, size
            )


def _from_law(law: ConditionalMixture, args: Any, y: Any, size: int) -> Any:
    batch = law(*args)
    groups = {"posterior_predictive": {"y": batch.sample((size,))}}
    if y is not None:
        groups["observed_data"] = {"y": outcomes_for(batch, law.read_outcomes(y))}
    return from_groups(groups, {"y": ["row" for _ in batch.batch_shape[:1]]})


def _without_runs(result: Posterior) -> Any:
    groups = {"posterior": result.samples, "observed_data": result.data}
    return from_groups(groups, plate_dims(result.structure), result.num_chains)


def _thinned(result: Posterior, size: int) -> Posterior:
    count = len(next(iter(result.samples.values())))
    kept = torch.arange(min(size, count)) * count // min(size, count)
    samples = {name: value[kept] for name, value in result.samples.items()}
    return dataclasses.replace(result, samples=samples, num_chains=1, diverged=None)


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
    required = [
        n
        for n, p in parameters_of(function).items()
        if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD
    ]
    if missing := [name for name in required if name not in call.values]:
        raise ValueError(f"the model needs the arguments {missing}; pass them after result")
    guide, samples = (result, None) if callable(result) else (None, result)
    source = latent_source(function, call, guide, samples)
    source.trained_on = source.trained_on or call
    model = BoundModel.inspect(function, call, roles, known=source.example, thorough=False)
    export = Groups(model, data, terms)
    predictor = Predictor(model, source, keep=export.undrawable)
    if predictor.offered and not predictor.replayed:
        raise ValueError(
            f"{predictor.offered} were fitted to other rows; pass the training arguments"
        )
    size_of_posterior = source.size or size
    stored = source.schedule(size_of_posterior, predictor.stored_names)

    def run(stored: Values) -> Values:
        return predictor.draw(stored).values

    (draws,) = predictor.runner(run, True).map(
        [Job(run, size_of_posterior, stored, (draw_seed(),))]
    )
    export.add(draws, [*predictor.replayed, *predictor.inferred], predictor.inferred, size)
    if isinstance(result, pyro.infer.MCMC):
        diverging = torch.zeros(result.num_chains, result.num_samples, dtype=torch.bool)
        for chain, steps in enumerate(internals.divergences(result)):
            diverging[chain, steps] = True
        export.groups["sample_stats"] = {"diverging": diverging.flatten()}
    elif isinstance(result, Posterior) and result.diverged is not None:
        export.groups["sample_stats"] = {"diverging": result.diverged}
    return export.converted(source.num_chains)
