"""Discrete latents, summed out or drawn given the data by Pyro's variable elimination.

See Obermeyer et al., "Tensor Variable Elimination for Plated Factor Graphs" (2019).
"""

from collections.abc import Collection, Mapping
from typing import Any

from pyro import poutine
from pyro.infer import infer_discrete
from pyro.infer.mcmc.util import TraceEinsumEvaluator
from pyro.poutine.util import prune_subsample_sites
from torch import Tensor

from .. import internals
from ..execution.isolation import is_numerical
from ..execution.vmap import Values
from .bound import BoundModel


def summed_log_density(
    model: BoundModel, given: Values, summed: Collection[str], options: Mapping[str, Any]
) -> Tensor:
    """`log Σ_k p(k, given, data)` over the latents `summed`."""
    nesting = model.structure.plate_nesting
    run = poutine.trace(poutine.enum(model.run, -1 - nesting))
    trace = prune_subsample_sites(run.get_trace(given, summed=summed, **options))
    return TraceEinsumEvaluator(trace, True, nesting).log_prob(trace)


def draw_given_data(model: BoundModel, given: Values, names: Collection[str]) -> Values:
    """One draw of discrete latents from `p(names | given, data)`."""
    run = infer_discrete(model.run, first_available_dim=-1 - model.structure.plate_nesting)
    try:
        with internals.validation(False):
            handler = run(given, summed=names, recorded=names)
    except Exception as error:
        if is_numerical(error) or internals.under_transform():
            raise
        raise ValueError(
            f"the posterior lacks {list(names)}, and the model fails when they are enumerated to "
            "be drawn given the data. Write it for parallel enumeration, add their draws to "
            "posterior_samples, or pass them as resample= to draw them from their prior"
        ) from error
    return {name: handler.values[name].reshape(handler.laws[name].shape()) for name in names}
