"""Discrete latents, summed out or drawn given the data by Pyro's variable elimination.

See Obermeyer et al., "Tensor Variable Elimination for Plated Factor Graphs" (2019).
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer import infer_discrete
from pyro.infer.mcmc.util import TraceEinsumEvaluator
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import prune_subsample_sites, site_is_subsample
from torch import Tensor
from torch.distributions import constraints

from .. import internals
from ..execution.isolation import is_numerical
from ..execution.precision import DoublePrecision
from ..execution.vmap import Values
from .bound import BoundModel
from .call import Call
from .handler import Term, base_of, support_of, without_gaps
from .validity import restricted


class _Absent(dist.TorchDistribution):
    """A discrete law that is uniform where it is masked. A log-mass of 0 would add up to log K."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    has_enumerate_support, support = True, property(lambda self: self.law.support)

    def __init__(self, law: dist.TorchDistribution, mask: Tensor | bool) -> None:
        self.law, self.counted = law, torch.as_tensor(mask)
        super().__init__(law.batch_shape, law.event_shape, validate_args=False)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self.law.enumerate_support(expand)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.law.log_prob(value).where(self.counted, _log_uniform(self.law))


def _log_uniform(law: dist.TorchDistribution) -> float:
    return -math.log(len(law.enumerate_support(False)))


class _Restricted(dist.TorchDistribution):
    """An observed or given site's law, with gaps filled and no density out of bounds."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, msg: internals.Message) -> None:
        self.msg = dict(msg)
        super().__init__(msg["fn"].batch_shape, msg["fn"].event_shape, validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        fn, value = self.msg["fn"], without_gaps(self.msg | {"value": value})
        return restricted(fn.log_prob(value), fn, value)


class _ForElimination(Messenger):
    """Stands between a run and Pyro's enumeration, and gives that each site in the right form.

    Args:
        power: Divides every scale, since scaling a row means a power of its sum, not of its terms.
    """

    def __init__(self, summed: Collection[str], power: float = 1.0) -> None:
        super().__init__()
        self.summed, self.power = summed, power
        self.originals: dict[str, Any] = {}

    def _pyro_sample(self, msg: internals.Message) -> None:
        fn = msg["fn"]
        if site_is_subsample(msg) or not isinstance(fn, torch.distributions.Distribution):
            return
        self.originals[msg["name"]], msg["scale"] = fn, msg["scale"] / self.power
        if msg["name"] not in self.summed:
            msg["fn"] = fn if internals.is_deterministic(msg) else _Restricted(msg)
            return
        if support_of(fn) is constraints.one_hot:  # Pyro can draw only scalars given the data
            msg["fn"] = dist.Categorical(logits=base_of(fn).logits).expand(fn.batch_shape)
        mask = internals.own_mask(fn) if msg["mask"] is None else msg["mask"]
        if mask is not None:
            msg["fn"], msg["mask"] = _Absent(msg["fn"], mask), None

    def _pyro_post_sample(self, msg: internals.Message) -> None:
        fn: Any = self.originals.get(msg["name"], msg["fn"])
        msg["fn"] = fn
        if msg["name"] in self.summed and support_of(fn) is constraints.one_hot:
            msg["value"] = torch.eye(fn.event_shape[0]).to(base_of(fn).logits)[msg["value"]]


def _power(
    model: BoundModel, given: Values, summed: Collection[str], options: Mapping[str, Any]
) -> float:
    """The one scale that the summed latents have at a call."""
    if not any(model.structure.sites[name].is_scaled for name in summed):
        return 1.0
    own = {key: options[key] for key in ("call", "minibatches") if key in options}
    with internals.no_handlers():
        terms = model.run(given, scored=summed, last=list(summed)[-1], **own).terms
    scales = torch.cat([torch.as_tensor(terms[name].scale).double().flatten() for name in summed])
    if (scales != scales[0]).any():
        raise ValueError(
            f"the discrete latents {list(summed)[:5]} have different scales, so they cannot be "
            "summed out; write their sum with MixtureSameFamily"
        )
    return float(scales[0])


def summed_log_density(
    model: BoundModel,
    given: Values,
    summed: Collection[str],
    options: Mapping[str, Any],
    only: Values | None = None,
) -> Tensor:
    """`log Σ_k p(k, given, data)` over the latents `summed`; or `only` one term of that sum."""
    nesting = model.structure.plate_nesting
    power = _power(model, given, summed, options)
    run = poutine.trace(poutine.enum(_ForElimination(summed, power)(model.run), -1 - nesting))
    trace = prune_subsample_sites(run.get_trace(given, summed=summed, **options))
    trace.compute_log_prob()
    for name, value in (only or {}).items():
        site = trace.nodes[name]
        index = value.argmax(-1) if model.structure.sites[name].event_dim else value
        site["log_prob"] = torch.where(site["value"] != index, -torch.inf, site["log_prob"])
    return power * TraceEinsumEvaluator(trace, True, nesting).log_prob(trace)


def summable(model: BoundModel, data: Values) -> list[str]:
    """The enumerable latents, if the model gives each of their values its own density.

    A model that was not written for enumeration may fail under it, or sum over the wrong axis.
    """
    sites, latents = model.structure.sites, model.structure.names("latent")
    names = [name for name in latents if sites[name].is_enumerable]
    if not names or any(set(sites[name].bounds_from) & set(names) for name in latents):
        return []
    given = {name: model.example[name] for name in latents if name not in names} | data
    with model.running():
        _power(model, given, names, {})
    try:
        with model.running(), DoublePrecision():
            for _ in range(2):
                drawn = model.run(given, recorded=names).values
                only = {name: drawn[name] for name in names}
                plain = model.run(given | only, scored=None, strict=True)
                expected: Any = sum(term.weighted().sum() for term in plain.terms.values())
                expected += sum(_log_absent(plain.terms[k], plain.laws[k]) for k in names)
                expected = expected if all(plain.conditions) else -math.inf
                found = summed_log_density(model, given, names, {}, only)
                if found.shape or not torch.isclose(
                    found, torch.as_tensor(expected).to(found), 1e-9, 1e-9
                ):
                    return []
    except Exception:  # the plain run, which comes next, raises what is a bug
        return []
    return names


def _log_absent(term: Term, law: dist.TorchDistribution) -> Tensor | float:
    mask = internals.own_mask(law) if term.mask is None else term.mask
    if mask is None:
        return 0.0
    return (~torch.as_tensor(mask).expand(term.log_prob.shape) * term.scale).sum() * _log_uniform(
        law
    )


def draw_given_data(
    model: BoundModel, given: Values, names: Collection[str], call: Call | None = None
) -> Values:
    """One draw of discrete latents from `p(names | given, data)`."""
    prepared = _ForElimination(names, _power(model, given, names, {"call": call}))(model.run)
    run = infer_discrete(prepared, first_available_dim=-1 - model.structure.plate_nesting)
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
