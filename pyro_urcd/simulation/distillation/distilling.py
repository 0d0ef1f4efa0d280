"""`distill`: a model's predictive distribution as a fast conditional law."""

import functools
import os
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.distributions import constraints

from ...data.arrays import as_names, require_count
from ...execution.isolation import isolated
from ...execution.runner import resources_for
from ...execution.vmap import Values
from ...model import BoundModel
from ...model.call import Call, Model
from ...model.describing import with_roles
from ...model.ensemble import as_model
from ...model.forward import refuse_unreadable_arguments, refuse_wrong_laws
from ...nn import Family, Labels
from ...seeding import seeded
from ...training.examples import Examples
from ...training.law_training import build_law, train_law
from ..predictor import Predictor
from ..sources import call_like, latent_source
from .blocks import OUTCOME, Blocks, Reader
from .examples import InputSource, draw_inputs, reference, require_randomness, training_examples
from .members import EnsembleLaw, has_exact_law
from .outcome_support import outcome_support
from .predictive import PredictiveLaw, fit_parts
from .report import measure
from .task import Task, choose_targets
from .uncertainty import Moments

_ROWS_PER_BLOCK = 32


def distill(
    model: Model | list[Any],
    *args: Any,
    site: str | Collection[str] | None = None,
    guide: Model | None = None,
    posterior_samples: Any = None,
    given: Collection[str] = (),
    inputs: Collection[str] = (),
    categorical: Collection[Any] = (),
    resample: Collection[str] = (),
    roles: Mapping[str, str] | None = None,
    extrapolate: bool = False,
    support: Any = None,
    uncertainty: bool = False,
    model_kwargs: Mapping[str, Any] | None = None,
    num_members: int | None = None,
    num_simulations: int = 1_000_000,
    components: Family | None = None,
    steps: int | None = None,
    max_time: float | None = None,
    vectorize: bool = True,
    n_jobs: int = 1,
    folder: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    seed: int | None = None,
) -> PredictiveLaw:
    """Simulate a model, and fit the law of one row's outcome given that row's inputs.

    The law is each row's *marginal* predictive. Rows that share parameters are not independent
    under it, so as a likelihood for many rows it needs those parameters in `given`.

    Args:
        model: A Pyro model, any stochastic callable, a list of ensemble members, or a factory.
        *args: The model's arguments. Those with one entry for each row, and not observed, become
            the law's inputs; it learns around those rows and a little beyond. The first may
            instead be a function `x(n)` that draws n rows of it, or of the first few as a tuple.
        site: The site to predict, or several for one joint vector in execution order. By
            default the one observed site, or else the model's only output.
        guide: A trained guide that supplies latents. The others follow their prior.
        posterior_samples: Draws that supply latents, as in `simulate`.
        given: Latent sites that the law takes as further inputs.
        inputs: The arguments that the law takes, if not all those described above. It
            averages over the others as they occur in the rows.
        categorical: Arguments or columns that are categories, beyond those used as indices.
        resample: Latents to redraw from their conditional prior, as for a new group.
        roles: Overrides of what `describe` shows.
        extrapolate: Lets the law answer at inputs beyond those that it learned.
        support: The outcome's constraint, or a list as in `fit`, in place of the sites' own.
        uncertainty: Also fits `law.mean_law` and `law.uncertainty`.
        model_kwargs: The model's keyword arguments.
        num_members: Makes `model` a factory, to be called this many times for an ensemble.
        num_simulations: How many outcomes to train on. The report draws some more.
        components: A family in place of the default. An ensemble of point or normal predictors
            needs none, as its members are the components; give one to train a network instead.
        steps: The most gradient steps, as in `fit`.
        max_time: A limit on the seconds of each fit, as in `fit`.
        vectorize: False runs one draw at a time.
        n_jobs: How many joblib workers share a model that runs one draw at a time; -1 for all.
            The draws do not depend on it.
        folder: Keeps finished chunks, so that the same call resumes a run that was killed.
        progress: Whether to show a bar. By default, on terminals and in notebooks.
        seed: Makes the law repeatable, and leaves the global random state alone.

    Returns:
        The law. `law.report` holds its distance to the model at held-out inputs.
    """
    budget = require_count("num_simulations", num_simulations)
    if budget < 100:
        raise ValueError(f"num_simulations must be at least 100, got {budget}")
    if uncertainty and given:
        raise ValueError("uncertainty splits a marginal predictive, so it cannot go with given=")
    categorical = [categorical] if isinstance(categorical, str | int) else list(categorical)
    resources, seed = resources_for(n_jobs, folder, seed)
    with seeded(seed):
        function = args[0] if args and callable(args[0]) else None
        if function is not None:
            args = (*draw_inputs(function, 257), *args[1:])
        model = as_model(model, bool(args), num_members)
        call = call_like(posterior_samples, model, args, model_kwargs)
        _check_arguments(call, as_names(inputs))
        roles = with_roles(roles, category=[key for key in categorical if key in call.tensors])
        with isolated(model, guide):
            source = latent_source(model, call, guide, posterior_samples)
            choose = functools.partial(choose_targets, wanted=as_names(site))
            bound = BoundModel.inspect(model, call, roles, known=source.example, targets=choose)
            predictor = Predictor(
                bound, source, as_names(resample), targets=choose(bound.structure)
            )
            refuse_wrong_laws(bound.structure, predictor.covered, predictor.fixed)
            refuse_unreadable_arguments(bound)
            task = Task(predictor, as_names(inputs), as_names(given), categorical)
            moments = Moments(predictor, support is constraints.simplex) if uncertainty else None
            size = 4 if given else _ROWS_PER_BLOCK
            blocks = Blocks(task, _reader(task, moments), size, seed, vectorize, resources)
            runner = blocks.runner
            runner.claim(
                resources.folder, task.call.values, function="distill", seed=seed, size=budget
            )
            rows = InputSource(blocks, function)
            num_checks = 1000 if runner.vectorized else min(max(budget // 1000, 20), 1000)
            blocks.require_separate_rows(rows.held_out(moved=False), num_checks)
            is_exact = support is None and components is None and has_exact_law(task)
            values, draws = ({}, {}) if is_exact else training_examples(blocks, rows, budget)
            held_out, fresh = reference(blocks, rows.held_out(moved=True), 5 * num_checks)
            require_randomness(task, fresh if is_exact else draws[OUTCOME])
        if is_exact:
            law: PredictiveLaw = EnsembleLaw.from_task(task)
        else:
            options = {"steps": steps, "max_time": max_time, "progress": progress}
            law = _trained(task, values, draws, support, components, moments, options)
        with torch.no_grad():
            batch = law(
                **{name: held_out[name] for name in task.inputs + task.given}, extrapolate=True
            )
            law.report = measure(batch, fresh, isinstance(law.components, Labels))
    law.structure = bound.with_obstacle(runner.obstacle).structure
    law.extrapolate = extrapolate
    predictor.warn_of_redrawing()
    _warn_of_shared_latents(task)
    # The model's draws at one value of a hidden argument do not follow the law, even at its best.
    if not law.report.is_close and not task.hidden:
        remedy = "train it with more num_simulations or steps, or on a narrower region"
        warnings.warn(f"{law.report}; {remedy}", stacklevel=2)
    return law


def _check_arguments(call: Call, inputs: list[str]) -> None:
    if unknown := [name for name in inputs if name not in call.tensors]:
        raise ValueError(
            f"inputs names {unknown}, but the model's array arguments are {list(call.tensors)}"
        )
    if empty := [name for name, tensor in list(call.tensors.items())[:1] if not len(tensor)]:
        raise ValueError(f"{empty[0]} has no rows")


def _reader(task: Task, moments: Moments | None) -> Reader:
    wanted = task.targets + task.given
    recorded = {*wanted, *(moments.parameters if moments else ())}

    def read(call: Call, stored: Values) -> Values:
        run = task.predictor.draw(stored, call, recorded=recorded)
        values = {name: run.values[name] for name in wanted if name in run.values}
        return values if moments is None else values | moments.read(run, call)

    return read


def _trained(
    task: Task,
    values: Values,
    draws: Values,
    support: Any,
    components: Family | None,
    moments: Moments | None,
    options: dict[str, Any],
) -> PredictiveLaw:
    outcomes, ceiling = draws[OUTCOME], None
    if support is None and components is None:
        support, ceiling = outcome_support(task, outcomes)
    signature = task.signature(values, ceiling)
    examples = Examples(list(values.values()), outcomes)
    law = build_law(signature, examples, support, components=components, kind=PredictiveLaw)
    train_law(law, examples, **options)
    if task.inputs:  # a small budget may have missed some of the given rows
        rows = [task.call.values[n] if n in task.inputs else v[:1] for n, v in values.items()]
        parts = [
            a.read(v, a.name in task.inputs)[0]
            for a, v in zip(signature.arguments, rows, strict=True)
        ]
        law.domain.include(
            torch.cat([part.double().expand(task.num_rows, -1) for part in parts], 1)
        )
    if moments is not None:
        fit_parts(law, task, moments, list(values.values()), draws, support, options)
    return law


def _warn_of_shared_latents(task: Task) -> None:
    """With `given`, the user wants a likelihood, which needs every latent that rows share."""
    sites = task.structure.sites
    if not task.given or not set(task.targets) & task.axes.keys():
        return
    computed = [name for name in task.given if sites[name].role == "deterministic"]
    known = {*task.given, *task.predictor.fixed, *(p for n in computed for p in sites[n].parents)}
    shared, pending = set(), set(task.targets)
    for name in reversed(list(sites)):
        if name in pending - known:
            if name in task.axes:
                pending |= set(sites[name].parents)
            else:
                shared.add(name)
    if shared:
        warnings.warn(
            f"rows also share {sorted(shared)}, which given= leaves out, so the law is not a valid "
            "likelihood for several rows at once",
            stacklevel=3,
        )
