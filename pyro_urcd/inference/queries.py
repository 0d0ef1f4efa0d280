"""Reading the data set that an amortized guide is asked about."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyro.distributions as dist
from torch import Tensor

from ..nn.arrays import as_numbers, require_finite
from ..simulation.call import Call
from ..simulation.dataflow import tensors_in
from ..simulation.runner import Values
from ..simulation.sites import RETURN, Inspector
from . import coding
from .datasets import DataLayout
from .problem import Problem

Query = tuple[Call, Values]


def read_query(
    datasets: DataLayout,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    data: Mapping[str, Any] | None,
) -> Query:
    """The model's arguments and the observed sites' values, if the guide can answer for them."""
    problem = datasets.problem
    trained = problem.call
    call = Call.bind(problem.model, args, kwargs)
    # Arguments that are left out keep their training values, unless they hold the data.
    kept = {
        n: v
        for n, v in trained.values.items()
        if data is not None or n not in datasets.data_arguments
    }
    values = dict.fromkeys(trained.values) | kept | call.values
    for name, like in trained.values.items():
        is_converted = name in call.originals or isinstance(values[name], int | float)
        if isinstance(like, Tensor) and is_converted:
            value = as_numbers(name, call.originals.get(name, values[name]))
            values[name] = value.to(like.device, like.dtype if like.is_floating_point() else None)
    call = Call(values, max(len(args), trained.num_positional))
    if (
        data is not None
        and not args
        and (missing := [n for n in problem.observed if n not in data])
    ):
        raise ValueError(f"data lacks the observed sites {missing}")
    call, observations = _with_data(problem, call, data or {})
    datasets.check(call, observations)
    return call, observations


def _with_data(problem: Problem, call: Call, given: Mapping[str, Any]) -> tuple[Call, Values]:
    """The observed sites' values: those given by name, and the rest as the model reads them.

    Named data also go into the argument that held them in training, if one did.
    """
    if unknown := [name for name in given if name not in problem.observed]:
        raise ValueError(f"data names {unknown}, but the observed sites are {problem.observed}")
    named = {
        n: call.values.get(n) for n in problem.observed if problem.sites[n].kind == "deterministic"
    }
    data = {n: _checked(problem, n, v) for n, v in (named | dict(given)).items() if v is not None}
    holders = {
        a: n
        for n in data
        for a, v in problem.call.values.items()
        if v is problem.sites[n].observation
    }
    call = call.with_values({argument: data[name] for argument, name in holders.items()})
    for name in problem.observed:
        for argument, value in problem.call.values.items():
            if value is problem.sites[name].observation and call.values.get(argument) is not None:
                data.setdefault(name, _checked(problem, name, call.values[argument]))
    # A costly model need not run, if nothing can have changed but the data's values.
    if data.keys() == set(problem.observed) and all(
        not problem.sites[n].has_density
        or (not problem.arguments_vary and value.shape == problem.sites[n].value.shape)
        for n, value in data.items()
    ):
        return call, {name: data[name] for name in problem.observed}
    with problem.running(call):
        known = {
            n: s.value
            for n, s in problem.sites.items()
            if s.kind == "latent" and n not in problem.observed
        }
        sites = Inspector(known, keep_data=True).run(problem.model, call, follow=False).sites
    if changed := sorted(
        n for n in sites.keys() ^ problem.sites.keys() if not n.startswith(RETURN)
    ):
        raise ValueError(
            f"at these arguments the model's sites differ from those trained on, in {changed[:5]}"
        )
    for name in problem.observed:
        site, trained = sites[name], problem.sites[name]
        if name not in data and site.kind not in ("observed", "conditioned"):
            raise ValueError(
                f"these arguments give no data for {name!r}; pass them as in training. To predict "
                "new rows, use posterior_samples=guide.posterior(...)"
            )
        data[name] = data[name] if name in data else _checked(problem, name, site.value)
        if (
            trained.kind == "observed"
            and np.shape(trained.observation) == data[name].shape != trained.value.shape
        ):
            data[name] = data[name].expand(trained.value.shape)  # the model broadcasts it
        wanted = site.fn.batch_shape + site.fn.event_shape
        if any(
            a not in (1, b)
            for a, b in zip(
                wanted[::-1], (*data[name].shape[::-1], *(1,) * len(wanted)), strict=False
            )
        ):
            raise ValueError(
                f"{name} has shape {tuple(data[name].shape)}, but the model as trained on, or "
                f"at these arguments, wants {tuple(wanted)}"
            )
    return call, {name: data[name] for name in problem.observed}


def _checked(problem: Problem, name: str, given: Any) -> Tensor:
    site, value = problem.sites[name], as_numbers(name, given)
    require_finite(value, name)
    support = coding.element_support(getattr(site.fn, "support", dist.constraints.real))
    if value.numel() and not list(tensors_in(vars(support))) and not support.check(value).all():
        raise ValueError(f"{name} is outside its site's support, {support}")
    return value.to(site.value)
