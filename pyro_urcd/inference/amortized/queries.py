"""Reading the data set that an amortized guide is asked about."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import internals
from ...data.arrays import as_numbers, narrow_columns, require
from ...execution.runner import first_success
from ...execution.vmap import Values
from ...model import BoundModel
from ...model.call import Call, are_equal, leaves, parameters_of
from ...model.handler import RETURN, bounds_of, support_of
from ...model.latents import hidden_entries
from ...model.structure import Site
from ...model.tracing import Tracer
from ..simulators.running import as_floats
from ..simulators.tables import WithStoredData
from .datasets import DataLayout
from .layouts import mask_arguments


class Query(NamedTuple):
    """A model's arguments, and its observed sites' values, with NaN where they are missing.

    Attributes:
        gaps: For a site, its missing entries that the model does not mask itself.
        has_masks: Whether the model's own masks were read.
    """

    call: Call
    data: Values
    gaps: Values
    has_masks: bool


def read_query(
    model: BoundModel,
    layout: DataLayout,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    named: Mapping[str, Any] | None,
) -> Query:
    """The query, if the guide can answer it. Data are `named` by site, or are in the arguments."""
    trained, sites = model.call, model.structure.sites
    named = None if named is None else dict(named)
    if isinstance(model.function, WithStoredData) and not trained.values and named is None:
        if len(args) != len(layout.shapes):
            raise ValueError(f"pass the data of {list(layout.shapes)} in that order, or as data=")
        args, named = (), dict(zip(layout.shapes, args, strict=True))
    if unknown := [name for name in named or () if name not in layout.shapes]:
        raise ValueError(f"data names {unknown}, but the observed sites are {list(layout.shapes)}")
    if named is not None and not args and (missing := [n for n in layout.shapes if n not in named]):
        raise ValueError(f"data lacks the observed sites {missing}")
    # Arguments that are left out keep their training values, unless they hold the data.
    call, observed = model.bind(args, kwargs), model.structure.argument_names("observed")
    has_masks = (named is None or bool(args)) and any(sites[n].is_masked for n in layout.shapes)
    if has_masks and (stale := sorted(set(mask_arguments(model)) - call.values.keys())):
        raise ValueError(f"the masks {stale} of these data are missing from the arguments")
    values = trained.values | dict.fromkeys(observed if named is None else ()) | call.values
    data = {}
    for name in layout.shapes:
        holder = sites[name].holder
        held = call.originals.get(holder or "", values.get(holder or ""))  # before any rounding
        if (given := (named or {}).get(name, held)) is not None:
            data[name] = _read(model, name, given)
            if name in (named or ()) and holder:
                values[holder] = data[name]
    originals = trained.originals | call.originals
    originals = {name: own for name, own in originals.items() if values[name] is not None}
    call = replace(call, values=values, originals=originals)
    call = replace(call, num_positional=max(len(args), trained.num_positional))
    check_arguments(model, layout, call)
    # A costly model need not run, if nothing can have changed but the data's values.
    may_change, hidden = layout.covariates or layout.extras or layout.sizes_vary, Values()
    if (
        has_masks
        or data.keys() != layout.shapes.keys()
        or any(
            sites[name].has_density
            and (args or not sites[name].is_masked)
            and (may_change or value.shape != sites[name].shape)
            for name, value in data.items()
        )
    ):
        data, hidden = _as_the_model_reads(model, layout, call, data, has_masks)
    gaps = {
        name: value.isnan() & ~hidden.get(name, value.new_zeros(()).bool())
        for name, value in data.items()
    }
    data |= {
        name: as_floats(data[name]).masked_fill(own, torch.nan) for name, own in hidden.items()
    }
    query = Query(
        call,
        {name: data[name] for name in layout.shapes if name in data},
        {name: own for name, own in gaps.items() if own.any()},
        has_masks,
    )
    _check_shapes(layout, query)
    _check_values(model, layout, query)
    return query


def _as_the_model_reads(
    model: BoundModel, layout: DataLayout, call: Call, known: Values, has_masks: bool
) -> tuple[Values, Values]:
    """The observed sites' values from a run of the model, and the entries that it masks."""
    structure, data, hidden = model.structure, {}, {}
    with model.running():
        trace = first_success(
            lambda: Tracer(model.latents, structure.minibatches).run(model.function, call)
        )
    may_end = layout.in_steps and layout.min_rows < layout.max_rows
    lacking = {
        n for n in structure.sites.keys() - trace.nodes if may_end and structure.sites[n].rows
    }
    if changed := sorted(
        n for n in (trace.nodes.keys() ^ structure.sites) - lacking if not n.startswith(RETURN)
    ):
        raise ValueError(
            f"at these arguments the model's sites differ from those trained on, in {changed[:5]}"
        )
    names = [name for name in structure.names("observed") if name not in lacking]
    unseen = [
        n for n in names if n not in known and trace.nodes[n].kind in ("latent", "deterministic")
    ]
    if unseen and (unseen == names or not layout.in_steps):
        raise ValueError(
            f"these arguments give no data for {unseen[0]!r}; pass them as in training. To predict "
            "new rows, use posterior_samples=guide.posterior(...)"
        )
    for name in names:
        site, law = structure.sites[name], trace.laws[name]
        value = known[name] if name in known else _read(model, name, trace.values[name])
        value = as_floats(value) * torch.nan if name in unseen else value
        if site.holder and value.shape == (structure.arguments[site.holder].shape or ()):
            value = value.expand(site.shape)  # the model broadcasts it, as it did in training
        wanted = law.shape() if site.has_density else value.shape
        sizes = zip(wanted[::-1], value.shape[::-1], strict=False)
        if value.numel() < wanted.numel() or any(size not in (1, own) for size, own in sizes):
            raise ValueError(
                f"{name} has shape {tuple(value.shape)}, but the model as trained on, or at these "
                f"arguments, wants {tuple(wanted)}"
            )
        data[name] = value
        if has_masks and site.is_masked:
            hidden[name] = _masked_out(site, trace.nodes[name].msg["mask"], law, value)
    return data, hidden


def _masked_out(site: Site, mask: Tensor | bool | None, law: Any, value: Tensor) -> Tensor:
    if mask is False or (site.has_density and internals.own_mask(law) is False):
        return torch.ones_like(value, dtype=torch.bool)
    if site.has_density or not isinstance(mask, Tensor):
        return hidden_entries(mask, law).expand(value.shape) & site.has_density
    return ~mask[(..., *[None] * (value.dim() - mask.dim()))].expand(value.shape)


def _read(model: BoundModel, name: str, given: Any) -> Tensor:
    holder, like = model.structure.sites[name].holder, model.example[name]
    value = as_numbers(name, model.structure.ordered(holder, given))
    is_lossy = value.is_floating_point() and not like.is_floating_point() and (value % 1 != 0).any()
    if like.dtype == torch.float32 and value.dtype == torch.float64:
        return narrow_columns(value).to(like.device)
    return value.to(like.device, torch.get_default_dtype() if is_lossy else like.dtype)


def _check_shapes(layout: DataLayout, query: Query) -> None:
    has_rows = layout.kind != "flat" and not layout.in_steps
    for name, value in query.data.items():
        shape = layout.shapes[name]
        if (
            value.shape[has_rows:] != shape[has_rows:]
            or value.dim() != len(shape)
            or not value.numel()
        ):
            raise ValueError(
                f"{name} has shape {tuple(value.shape)}, but the guide was trained on {shape}"
            )
    arrays = {name: query.call.values[name] for name in layout.covariates}
    lengths = {
        name: len(own) for name, own in (arrays | query.data if has_rows else arrays).items()
    }
    lengths |= {"the series": len(query.data)} if layout.in_steps and layout.kind != "flat" else {}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the data and their covariates differ in length: {lengths}")
    length = max(lengths.values(), default=0)
    if layout.kind == "series" and not layout.min_rows <= length <= layout.max_rows:
        raise ValueError(
            f"the series has {length} steps, but the guide was trained on {layout.min_rows} to "
            f"{layout.max_rows}"
        )


def _check_values(model: BoundModel, layout: DataLayout, query: Query) -> None:
    for name, value in query.data.items():
        require(~value.isinf(), name, "has inf")
        law, site = model.laws.get(name), model.structure.sites[name]
        support = None if site.bounds or bounds_of(law, Tensor) else support_of(law)
        if support is not None:
            is_gap = value.isnan().reshape(*value.shape[: value.dim() - support.event_dim], -1)
            if not (support.check(value) | is_gap.any(-1)).all():
                raise ValueError(f"{name} is outside its site's support, {support}")
    data = layout.data(query.call, {name: value[None] for name, value in query.data.items()})
    if not data.known[..., : layout.num_observed].any():
        raise ValueError(f"all the data of {list(query.data)[:5]} are missing")
    if data.rows[..., layout.num_observed :].isnan().any() or data.rest.isnan().any():
        raise ValueError(f"the covariates {layout.covariates + layout.extras} have NaN")
    if layout.missing is None and layout.kind == "set" and data.present.sum() < layout.min_rows:
        raise ValueError(
            f"the data have {int(data.present.sum())} rows, but the guide was trained on "
            f"{layout.min_rows}; train with encoder='set' to allow fewer"
        )
    if layout.missing is None and data.rows.isnan().any():
        names = [name for name, value in query.data.items() if value.isnan().any()]
        where = "within some rows" if layout.kind == "set" else "and are not a set of rows"
        raise ValueError(
            f"the data of {names[:5]} have NaN or are masked {where}; train with missing=True, so "
            "that the guide expects gaps"
        )


def check_arguments(model: BoundModel, layout: DataLayout, call: Call) -> None:
    """Refuse arguments that the network was not trained for."""
    arguments, defaults = model.structure.arguments, parameters_of(model.function)
    masks, varies = mask_arguments(model), layout.min_rows < layout.max_rows
    for name, new in call.values.items():
        old = model.call.values.get(name, defaults[name].default if name in defaults else None)
        role = arguments[name].role if name in arguments else "fixed"
        if role == "observed":
            is_known = new is None or _same_but_for_data(old, new, arguments[name].observed)
        elif name in layout.covariates + layout.extras:
            skip = name in layout.covariates
            is_known = new is not None and _shape(new)[skip:] == _shape(old)[skip:]
        elif varies and layout.kind == "series" and role in ("row-aligned", "category"):
            is_known = name in masks or (
                new is not None and are_equal(model.call.values[name][: len(new)], new)
            )
        else:
            is_known = name in masks or (role == "row count" and varies) or are_equal(old, new)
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
