"""Reading the data set that an amortized guide is asked about."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...data.arrays import as_numbers, require_finite
from ...execution.runner import first_success
from ...execution.vmap import Values
from ...model import BoundModel
from ...model.call import Call, are_equal, leaves, parameters_of
from ...model.handler import RETURN, bounds_of, support_of
from ...model.tracing import Tracer
from .datasets import DataLayout


class Query(NamedTuple):
    """A model's arguments, and its observed sites' values."""

    call: Call
    data: Values


def read_query(
    model: BoundModel,
    layout: DataLayout,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    named: Mapping[str, Any] | None,
) -> Query:
    """The query, if the guide can answer it. Data are `named` by site, or are in the arguments."""
    trained, sites = model.call, model.structure.sites
    if unknown := [name for name in named or () if name not in layout.shapes]:
        raise ValueError(f"data names {unknown}, but the observed sites are {list(layout.shapes)}")
    if named is not None and not args and (missing := [n for n in layout.shapes if n not in named]):
        raise ValueError(f"data lacks the observed sites {missing}")
    # Arguments that are left out keep their training values, unless they hold the data.
    call, observed = model.bind(args, kwargs), model.structure.argument_names("observed")
    values = trained.values | dict.fromkeys(observed if named is None else ()) | call.values
    data = {}
    for name in layout.shapes:
        holder = sites[name].holder
        if (given := (named or {}).get(name, values.get(holder or ""))) is not None:
            data[name] = _checked(model, name, given)
            if name in (named or ()) and holder:
                values[holder] = data[name]
    originals = trained.originals | call.originals
    originals = {name: own for name, own in originals.items() if values[name] is not None}
    call = replace(call, values=values, originals=originals)
    call = replace(call, num_positional=max(len(args), trained.num_positional))
    _check_arguments(model, layout, call)
    # A costly model need not run, if nothing can have changed but the data's values.
    may_change = layout.covariates or layout.extras or layout.sizes_vary
    if data.keys() != layout.shapes.keys() or any(
        sites[name].has_density and (may_change or value.shape != sites[name].shape)
        for name, value in data.items()
    ):
        data = _as_the_model_reads(model, call, data)
    is_set = layout.kind == "set"
    for name, shape in layout.shapes.items():
        value = data[name]
        if value.shape[is_set:] != shape[is_set:] or value.dim() != len(shape) or not value.numel():
            raise ValueError(
                f"{name} has shape {tuple(value.shape)}, but the guide was trained on {shape}"
            )
    return Query(call, {name: data[name] for name in layout.shapes})


def _as_the_model_reads(model: BoundModel, call: Call, known: Values) -> Values:
    """All observed sites' values, from a run of the model."""
    structure, data = model.structure, {}
    with model.running():
        trace = first_success(
            lambda: Tracer(model.latents, structure.minibatches).run(model.function, call)
        )
    if changed := sorted(
        n for n in trace.nodes.keys() ^ structure.sites if not n.startswith(RETURN)
    ):
        raise ValueError(
            f"at these arguments the model's sites differ from those trained on, in {changed[:5]}"
        )
    for name in structure.names("observed"):
        site, node = structure.sites[name], trace.nodes[name]
        if name not in known and node.kind not in ("observed", "conditioned"):
            raise ValueError(
                f"these arguments give no data for {name!r}; pass them as in training. To predict "
                "new rows, use posterior_samples=guide.posterior(...)"
            )
        value = known[name] if name in known else _checked(model, name, trace.values[name])
        if site.holder and value.shape == (structure.arguments[site.holder].shape or ()):
            value = value.expand(site.shape)  # the model broadcasts it, as it did in training
        wanted = trace.laws[name].shape()
        sizes = zip(wanted[::-1], value.shape[::-1], strict=False)
        if value.numel() < wanted.numel() or any(size not in (1, own) for size, own in sizes):
            raise ValueError(
                f"{name} has shape {tuple(value.shape)}, but the model as trained on, or at these "
                f"arguments, wants {tuple(wanted)}"
            )
        data[name] = value
    return data


def _checked(model: BoundModel, name: str, given: Any) -> Tensor:
    holder = model.structure.sites[name].holder
    value = as_numbers(name, model.structure.ordered(holder, given))
    require_finite(value, name)
    law = model.laws.get(name)
    may_move = model.structure.sites[name].bounds or bounds_of(law, Tensor)
    support = None if may_move else support_of(law)
    if value.numel() and support is not None and not support.check(value).all():
        raise ValueError(f"{name} is outside its site's support, {support}")
    like = model.example[name]
    is_lossy = value.is_floating_point() and not like.is_floating_point() and (value % 1).any()
    return value.to(like.device, torch.get_default_dtype() if is_lossy else like.dtype)


def _check_arguments(model: BoundModel, layout: DataLayout, call: Call) -> None:
    """Refuse arguments that the network was not trained for."""
    arguments, defaults = model.structure.arguments, parameters_of(model.function)
    for name, new in call.values.items():
        old = model.call.values.get(name, defaults[name].default if name in defaults else None)
        role = arguments[name].role if name in arguments else "fixed"
        if role == "observed":
            is_known = new is None or _same_but_for_data(old, new, arguments[name].observed)
        elif name in layout.covariates + layout.extras:
            skip = name in layout.covariates
            is_known = new is not None and _shape(new)[skip:] == _shape(old)[skip:]
        else:
            is_known = (role == "row count" and layout.kind == "set") or are_equal(old, new)
        if not is_known:
            raise ValueError(
                f"{name} differs from what the guide was trained on. To cover other values, pass "
                "amortize a function that draws the model's arguments"
            )


def _shape(value: Any) -> torch.Size:
    return torch.as_tensor(value).shape


def _same_but_for_data(old: Any, new: Any, masks: Sequence[bool | Tensor]) -> bool:
    if all(mask is True for mask in masks):
        return True
    if len(leaves(old)) != len(leaves(new)):
        return False
    for first, second, mask in zip(leaves(old), leaves(new), masks, strict=True):
        if isinstance(mask, Tensor):
            if _shape(second) != mask.shape or not are_equal(first[~mask], second[~mask]):
                return False
        elif not mask and not are_equal(first, second):
            return False
    return True
