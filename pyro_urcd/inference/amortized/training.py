"""`amortize`: train once on a model's simulations, and then answer any data set."""

import dataclasses
import numbers
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor, nn

from ...data.arrays import as_names, require_count
from ...execution.runner import resources_for
from ...model import BoundModel
from ...model.call import Call, Model
from ...model.describing import with_roles
from ...sampling.target import Budget
from ...seeding import seeded
from ..simulators.problem import choose_targets, refuse_unsupported
from ..simulators.running import Simulator, joined
from ..simulators.tables import WithStoredData, inspect_with_table, read_table
from .datasets import DataLayout
from .fitting import FAMILIES, Trainer
from .guide import AmortizedGuide
from .layouts import choose_layout, settle
from .queries import check_arguments
from .source import FIRST_BLOCK, ShorterSeries, Source, without_padding
from .stages import Plan, train_guide

_EXAMPLE_CALLS = 200  # drawn to see which arguments vary
_SLOW_BUDGET = 20_000  # simulations, by default, of a model that is not vectorised torch code


def amortize(
    model: Model,
    *args: Any,
    sites: Collection[str] = (),
    observed: Collection[str] = (),
    roles: Mapping[str, str] | None = None,
    encoder: str | nn.Module | None = None,
    missing: bool | float = False,
    family: str | None = None,
    num_simulations: int | None = None,
    simulations: Any = None,
    proposal: Any = None,
    guide: AmortizedGuide | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    steps: int | None = None,
    max_time: float | None = None,
    vectorize: bool = True,
    n_jobs: int = 1,
    folder: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    seed: int | None = None,
) -> AmortizedGuide:
    """Train a guide on the model's own simulations. Ctrl-C keeps the best weights so far.

    Args:
        model: A Pyro model. If an observed site is deterministic, it needs no density. With
            `simulations`, it may be only the prior.
        *args: Example arguments, whose data show which sites are observed and in what shape.
            Or one function without arguments that draws such a tuple, so that covariates
            and the number of rows vary.
        sites: The latent or deterministic sites to infer. Correction needs all the latents, which
            is the default.
        observed: Further sites to treat as observed, such as a `pyro.deterministic` one.
        roles: Overrides of what `describe` shows.
        encoder: "flat", "set", "series", or a module from data `(B, *site shape)` to features
            `(B, k)`. By default it is chosen from the model and its simulations.
        missing: The largest share of a data set that may be missing at random; True for a half.
            With it, NaN in simulated data is a gap too, and no failure.
        family: "joint" for one Gaussian mixture, "chain" for one for each coordinate given the
            earlier ones. By default a short trial of both decides.
        num_simulations: A fixed budget, in which runs that `folder` or `guide` holds count. By
            default every step sees fresh simulations; a model that is not vectorised torch code
            gets 20,000.
        simulations: A dict or frame of the sites' draws, to train on instead.
        proposal: The distribution from which `simulations` has its latent, if that is not the
            prior; or a dict with one for each latent.
        guide: An earlier result for this model, a copy of which is trained further.
        model_kwargs: The model's keyword arguments.
        steps: The most gradient steps.
        max_time: A limit on the seconds of training, which makes the result depend on timing.
        vectorize: False runs one draw at a time.
        n_jobs: How many joblib workers share the runs; -1 for all. The draws do not depend on it.
        folder: Keeps finished runs, so that a later call resumes or extends them. It implies a
            fixed budget.
        progress: Whether to show a bar. By default, on terminals and in notebooks.
        seed: Makes the guide repeatable, and leaves the global random state alone.
    """
    is_function = len(args) == 1 and callable(args[0]) and not isinstance(args[0], nn.Module)
    function = args[0] if is_function else None
    if family not in (None, *FAMILIES):
        raise ValueError(f"family must be one of {FAMILIES}, got {family!r}")
    if simulations is not None and (num_simulations or function or folder):
        raise ValueError(
            "simulations cannot go with num_simulations, folder, or a function that draws the "
            "arguments"
        )
    if proposal is not None and simulations is None:
        raise ValueError("proposal says what simulations were drawn from, so it needs them")
    if guide is not None and not isinstance(guide, AmortizedGuide):
        raise TypeError(f"guide must be a result of amortize, got {type(guide).__name__}")
    if guide is not None and (sites or encoder or family or missing is not False):
        raise ValueError("a guide keeps its sites, encoder, missing and family; leave them out")
    total = None if num_simulations is None else require_count("num_simulations", num_simulations)
    steps = None if steps is None else require_count("steps", steps)
    share, budget = _share_missing(missing), Budget(max_time)

    def draw_arguments() -> tuple[Any, ...]:
        drawn = args if function is None else function()
        return drawn if isinstance(drawn, tuple) else (drawn,)

    resources, seed = resources_for(n_jobs, folder, seed)
    with seeded(seed):
        drawn = [draw_arguments() for _ in range(1 if function is None else _EXAMPLE_CALLS)]
        example = _largest([Call.bind(model, arguments, model_kwargs) for arguments in drawn])
        if guide is None:
            bound = _inspected(model, example, with_roles(roles, observed=observed), simulations)
            bound = dataclasses.replace(bound, vectorize=vectorize)
            learned, derived = choose_targets(bound, as_names(sites))
            refuse_unsupported(bound, learned)
        else:
            bound, derived = guide.joint.model, guide.derived
            learned = list(guide.joint.space.sites)
            _refuse_other_problem(
                guide, model, bound.bind(drawn[0], model_kwargs), function, simulations
            )
        table = None if simulations is None else read_table(bound, learned, simulations)
        others = [bound.bind(arguments, model_kwargs) for arguments in drawn if function]
        others += [batch.call for batch in table or () if batch.call is not bound.call]
        if guide is None:
            layout = choose_layout(bound, learned, others, encoder, share)
            layout = layout if function else _with_lengths(bound, layout, can_run=table is None)
            _refuse_unannounced_gaps(bound, layout)
        else:
            layout = guide.datasets
            for call in others:
                check_arguments(bound, layout, call)

        recorded = layout.covariates + layout.extras if function else []
        simulator = Simulator(bound, learned, bool(sites) or guide is not None, recorded)
        simulator.claim(resources, "amortize", seed)
        draw_call = (lambda: bound.bind(draw_arguments(), model_kwargs)) if function else None
        if layout.kind == "series" and layout.sizes_vary and not function:
            draw_call = ShorterSeries(bound, layout)
        kept = [] if guide is None or folder or table else guide.batches
        source = Source(simulator, draw_call, resources, seed, kept)
        is_costly = isinstance(bound.function, WithStoredData) or not simulator.runner.is_cheap
        is_fixed = bool(total or folder or kept or table)
        is_fresh = not is_fixed and not is_costly
        if table:
            source.batches, trimmed = without_padding(table, layout)
            layout = layout if guide else trimmed
        else:
            _refuse_without_runs(bound, total, is_fixed)
            total = total or source.num_runs or (_pool_size(bound) if is_fresh else _SLOW_BUDGET)
            source.extend_to(min(total, FIRST_BLOCK))
        layouts = [layout]
        if guide is None and not others and not layout.sizes_vary:
            layouts = settle(bound, layout, encoder, joined(source.batches), learned)
        source.extend_to(total or 0, None if is_fixed else budget)

        if guide is None or num_simulations or folder:
            allowance = source.num_runs if is_costly and is_fixed else None
            bound = dataclasses.replace(bound, allowance=allowance)
        module = encoder if isinstance(encoder, nn.Module) else None
        trainer = Trainer(budget, module=module, family=family, progress=progress)
        plan = Plan(learned, derived, layouts, is_fresh, steps, encoder is None)
        bound = bound.with_obstacle(simulator.runner.obstacle)
        return train_guide(bound, source, plan, trainer, proposal, table is not None, guide)


def _pool_size(model: BoundModel) -> int:
    """How many fresh simulations are made at a time."""
    size = sum(model.example[name].numel() for name in model.structure.names("observed"))
    return min(max(2**23 // size, 4096), 2**15)


def _refuse_without_runs(model: BoundModel, total: int | None, is_fixed: bool) -> None:
    is_stored = isinstance(model.function, WithStoredData)
    if is_stored and total:
        raise ValueError("num_simulations needs a simulator, but the model is only a prior")
    if not is_fixed and model.allowance is not None:
        raise ValueError(
            "the guide holds no simulations, as it was loaded or had a proposal; pass simulations="
            + ", folder= or num_simulations=" * (not is_stored)
        )


def _share_missing(missing: Any) -> float | None:
    if isinstance(missing, bool):
        return 0.5 if missing else None
    if not isinstance(missing, numbers.Real) or not 0 <= float(missing) < 1:
        raise ValueError(f"missing must be True, or a share from 0 to below 1, got {missing!r}")
    return float(missing)


def _largest(calls: list[Call]) -> Call:
    """It is copied, so that later changes in place cannot pass for the arguments of training."""
    call = max(calls, key=lambda own: sum(t.numel() for t in own.tensors.values()))
    return call.with_values({name: own.detach().clone() for name, own in call.tensors.items()})


def _inspected(model: Model, call: Call, roles: dict[str, str], table: Any) -> BoundModel:
    if table is None:
        return BoundModel.inspect(model, call, roles)
    return inspect_with_table(model, call, roles, table)


def _with_lengths(model: BoundModel, layout: DataLayout, can_run: bool) -> DataLayout:
    """A series that takes its length from the arguments is run at other lengths, and never cut."""
    structure = model.structure
    if layout.kind != "series" or layout.min_rows == layout.max_rows:
        return layout
    is_resizable = structure.resizable and any(structure.sites[n].rows for n in layout.shapes)
    if is_resizable and can_run:
        return layout._replace(sizes_vary=True)
    return layout._replace(min_rows=layout.max_rows) if is_resizable or layout.in_steps else layout


def _refuse_unannounced_gaps(model: BoundModel, layout: DataLayout) -> None:
    """Now, rather than when the trained guide is asked."""
    for name in layout.shapes if layout.missing is None and layout.kind != "set" else ():
        site = model.structure.sites[name]
        data = model.call.values.get(site.holder or "")
        has_gaps = isinstance(data, Tensor) and 0 < data.isnan().sum() < data.numel()
        if site.is_masked or has_gaps:
            raise ValueError(
                f"{name!r} is masked or has NaN, and is not a set of rows; pass missing=True, so "
                "that training expects gaps"
            )


def _refuse_other_problem(
    guide: AmortizedGuide, model: Model, call: Call, function: Callable[[], Any] | None, table: Any
) -> None:
    trained, layout = guide.joint.model, guide.datasets
    own = trained.function
    if model != (own.prior if isinstance(own, WithStoredData) else own):
        raise ValueError("guide was trained on another model; load it with this one as model=")
    check_arguments(trained, layout, call)
    varies = layout.extras or (layout.kind == "set" and layout.sizes_vary)
    if varies and function is None and table is None:
        raise ValueError("guide was trained on drawn arguments; pass the function that draws them")
