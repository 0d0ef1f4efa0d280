"""`distill`: a model's predictive distribution as a fast conditional law."""

import os
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from ..nn import ConditionalMixture, Family, Labels
from ..seeding import seeded
from ..training.law_training import build_law, train_law
from .blocks import OUTCOME, Blocks
from .call import Call
from .ensemble import as_model
from .examples import InputSource, draw_inputs, reference, require_randomness, training_examples
from .members import EnsembleLaw, has_exact_law
from .outcome_support import support_of
from .pitfalls import refuse_unreadable_arguments, refuse_wrong_laws, warn_of_redrawing
from .predictive import PredictiveLaw, fit_parts
from .program import Program
from .report import Report, measure
from .runner import Values, claim, resources_for
from .simulating import as_names, require_count
from .sites import isolated
from .task import Task, choose_targets
from .uncertainty import Moments

_ROWS_PER_BLOCK = 32


def distill(
    model: Callable[..., Any] | list[Any],
    *args: Any,
    site: str | Collection[str] | None = None,
    guide: Callable[..., Any] | None = None,
    posterior_samples: Mapping[str, Any] | None = None,
    given: Collection[str] = (),
    inputs: Collection[str] = (),
    categorical: Collection[Any] = (),
    resample: Collection[str] = (),
    support: constraints.Constraint | None = None,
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
            the law's inputs; it learns at and around those rows. The first may instead be a
            function `x(n)` that draws n rows of it, or a tuple of the first few arguments.
        site: The site to predict, or several for one joint vector in execution order. By
            default the one observed site, or else the model's only output.
        guide: A trained guide that supplies latents. The others follow their prior.
        posterior_samples: Draws that supply latents, such as `MCMC.get_samples()`.
        given: Latent sites that the law takes as further inputs.
        inputs: The arguments that the law takes, if not all those described above. It
            averages over the others as they occur in the rows.
        categorical: Arguments or columns that are categories, beyond those used as indices.
        resample: Latents to redraw from their conditional prior, as for a new group.
        support: The outcome's constraint, in place of the site's own.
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
    resources, seed = resources_for(n_jobs, folder, seed)
    with seeded(seed):
        function = args[0] if args and callable(args[0]) else None
        if function is not None:
            args = (*draw_inputs(function, 257), *args[1:])
        model = as_model(model, bool(args), num_members)
        call = Call.bind(model, args, model_kwargs)
        if unknown := [name for name in as_names(inputs) if name not in call.tensors]:
            raise ValueError(
                f"inputs names {unknown}, but the model's array arguments are {list(call.tensors)}"
            )
        if empty := [name for name, tensor in list(call.tensors.items())[:1] if not len(tensor)]:
            raise ValueError(f"{empty[0]} has no rows")
        with isolated(call, model, guide):
            program = Program(
                model,
                call,
                guide,
                posterior_samples,
                as_names(resample),
                targets=lambda sites: choose_targets(sites, as_names(site)),
                inputs=as_names(inputs),
            )
            refuse_unreadable_arguments(refuse_wrong_laws(program))
            task = Task(program, as_names(inputs), as_names(given), as_names(categorical))
            moments = Moments(program, support is constraints.simplex) if uncertainty else None
            source = InputSource(task, function, num_held_out=64)
            size = 4 if given else _ROWS_PER_BLOCK
            blocks = Blocks(task, _reader(task, moments), size, seed, vectorize, resources)
            claim(resources, blocks.runner, "distill", program.call, seed, budget)
            num_checks = 1000 if blocks.runner.vectorized else min(max(budget // 1000, 20), 1000)
            blocks.require_separate_rows(source.held_out, num_checks)
            held_out = reference(blocks, source.held_out, 5 * num_checks)
            if support is None and components is None and has_exact_law(task):
                require_randomness(task, held_out[1])
                law = EnsembleLaw.from_task(task)
                law.report = _report(law, *held_out)
                return law
            values, draws = training_examples(blocks, source, budget)
        outcomes, ceiling = draws[OUTCOME], None
        if support is None and components is None:
            support, ceiling = support_of(task, outcomes)
        signature = task.signature(values, ceiling)
        options: dict[str, Any] = {"steps": steps, "max_time": max_time, "progress": progress}
        law = build_law(signature, outcomes, support, components=components, kind=PredictiveLaw)
        train_law(law, list(values.values()), outcomes, **options)
        if moments is not None:
            fit_parts(law, task, moments, list(values.values()), draws, options)
        law.report = _report(law, *held_out)
    warn_of_redrawing(program, as_names(resample))
    _warn_of_shared_latents(task)
    return law


def _reader(task: Task, moments: Moments | None) -> Callable[[Call, Values], Values]:
    program, wanted = task.program, task.program.targets + task.given

    def read(call: Call, stored: Values) -> Values:
        drawing = program.draw(stored, call)
        values = {name: drawing.values[name] for name in wanted if name in drawing.values}
        return values if moments is None else values | moments.read(drawing, call)

    return read


def _report(law: ConditionalMixture, values: Values, draws: Tensor) -> Report:
    with torch.no_grad():
        arguments = {argument.name: values[argument.name] for argument in law.signature.arguments}
        return measure(law(**arguments), draws, isinstance(law.components, Labels))


def _warn_of_shared_latents(task: Task) -> None:
    """With `given`, the user wants a likelihood, which needs every latent that rows share."""
    program = task.program
    if not task.given or not set(program.targets) & task.axes.keys():
        return
    covered = {
        p
        for name in task.given
        if program.sites[name].kind == "deterministic"
        for p in program.sites[name].parents
    }
    shared, pending = set(), set(program.targets)
    for name in reversed(program.sites):
        if name in pending and name not in {*task.given, *covered, *program.held}:
            if name in task.axes:
                pending |= program.sites[name].parents
            else:
                shared.add(name)
    if shared:
        warnings.warn(
            f"rows also share {sorted(shared)}, which given= leaves out, so the law is not a valid "
            "likelihood for several rows at once",
            stacklevel=3,
        )
