"""Discrete latents, summed out or drawn given the data by Pyro's variable elimination.

See Obermeyer et al., "Tensor Variable Elimination for Plated Factor Graphs" (2019).
"""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from pyro import poutine
from pyro.infer import infer_discrete
from pyro.infer.mcmc.util import TraceEinsumEvaluator
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor

from .. import internals
from ..execution.isolation import is_numerical
from ..execution.precision import DoublePrecision
from ..execution.vmap import Values
from .bound import BoundModel
from .call import Call
from .handler import without_gaps


def summed_log_density(
    model: BoundModel,
    given: Values,
    summed: Collection[str],
    options: Mapping[str, Any],
    only: Values | None = None,
) -> Tensor:
    """`log Σ_k p(k, given, data)` over the latents `summed`; or `only` one term of that sum."""
    nesting = model.structure.plate_nesting
    run = poutine.trace(poutine.enum(model.run, -1 - nesting))
    trace = prune_subsample_sites(run.get_trace(given, summed=summed, **options))
    for site in (site for site in trace.nodes.values() if site["type"] == "sample"):
        site["value"] = without_gaps(site)
    trace.compute_log_prob()
    for name, value in (only or {}).items():
        site = trace.nodes[name]
        differs = site["value"] != value
        differs = differs.any(-1) if site["fn"].event_shape else differs
        site["log_prob"] = torch.where(differs, -torch.inf, site["log_prob"])
    return TraceEinsumEvaluator(trace, True, nesting).log_prob(trace)


def summable(model: BoundModel, data: Values) -> list[str]:
    """The enumerable latents, if the model gives each of their values its own density.

    A model that was not written for enumeration may fail under it, or sum over the wrong axis.
    """
    sites, latents = model.structure.sites, model.structure.names("latent")
    names = [name for name in latents if sites[name].is_enumerable]
    if not names or any(set(sites[name].bounds_from) & set(names) for name in latents):
        return []
    given = {name: model.example[name] for name in latents if name not in names} | data
    try:
        with model.running(), DoublePrecision():
            for _ in range(2):
                drawn = model.run(given, recorded=names).values
                only = {name: drawn[name] for name in names}
                terms = model.run(given | only, scored=None).terms.values()
                expected = sum(term.weighted().sum() for term in terms)
                found = summed_log_density(model, given, names, {}, only)
                if found.shape or not torch.isclose(found, torch.as_tensor(expected), 1e-9, 1e-9):
                    return []
    except Exception:  # the plain run, which comes next, raises what is a bug
        return []
    return names


def draw_given_data(
    model: BoundModel, given: Values, names: Collection[str], call: Call | None = None
) -> Values:
    """One draw of discrete latents from `p(names | given, data)`."""
    run = infer_discrete(model.run, first_available_dim=-1 - model.structure.plate_nesting)
    try:
        with internals.validation(False):
            handler = run(given, call, summed=names, recorded=names)
    except Exception as error:
        if is_numerical(error) or internals.under_transform():
            raise
        raise ValueError(
            f"the posterior lacks {list(names)}, and the model fails when they are enumerated to "
            "be drawn given the data. Write it for parallel enumeration, add their draws to "
            "posterior_samples, or pass them as resample= to draw them from their prior"
        ) from error
    return {name: handler.values[name].reshape(handler.laws[name].shape()) for name in names}
