"""Choosing a `DataLayout`: from a model's structure, and then from its first simulations."""

import math
from collections.abc import Sequence

from torch import nn

from ...execution.vmap import Values
from ...model import BoundModel
from ...model.call import Call, are_equal
from ..simulators.tables import WithStoredData
from .datasets import DataLayout
from .encoders import takes_mask
from .exchangeability import look_exchangeable, terms_are_exchangeable

KINDS = ("flat", "set", "series")
LONG = 64  # rows, beyond which the flat encoder needs a reason
_MANY_STEPS = 16

Encoding = str | nn.Module | None


def choose_layout(
    model: BoundModel,
    targets: Sequence[str],
    others: Sequence[Call],
    encoder: Encoding,
    missing: float | None,
) -> DataLayout:
    """The layout for this `encoder=`. Arguments that differ among the `others` become inputs."""
    if not isinstance(encoder, nn.Module | None) and encoder not in KINDS:
        raise ValueError(f"encoder must be a module or one of {KINDS}, got {encoder!r}")
    structure, example = model.structure, model.call.values
    sites = {name: structure.sites[name] for name in structure.names("observed")}
    shapes, num_rows = {name: site.shape for name, site in sites.items()}, _num_rows(model)
    observed = structure.argument_names("observed")
    unobserved = [name for name in example if name not in observed + mask_arguments(model)]
    varying = [n for n in unobserved if not all(are_equal(example[n], o.values[n]) for o in others)]
    mixed = [n for n in observed if any(m is not True for m in structure.arguments[n].observed)]
    if others and (mixed := [name for name in mixed if name in model.call.tensors]):
        raise ValueError(
            f"{mixed} mix covariates with observations; pass them as separate arguments"
        )
    rows = [name for name, argument in structure.arguments.items() if argument.has_rows]
    aligned = [name for name in unobserved if name in rows and name in model.call.tensors]
    drawn = [name for name in aligned if name in varying]

    is_scored = _is_scored(model)
    covariates = aligned if encoder == "set" or not is_scored else drawn
    covariates = [name for name in covariates if len(example[name]) == num_rows]
    if is_scored:
        is_set = bool(num_rows) and terms_are_exchangeable(model, num_rows, covariates)
    else:
        is_plated = all(0 in site.plate_axes.values() for site in sites.values())
        is_set = bool(num_rows) and (is_plated or encoder == "set")
        is_set &= not any(structure.sites[name].has_rows for name in targets) or not rows
    is_alike = len(shapes) > 1 and len(set(shapes.values())) == 1
    is_looped = all(site.rows and site.row_axis is None for site in sites.values())
    is_table = isinstance(model.function, WithStoredData) and encoder is None  # it has no steps
    is_long = is_alike and len(shapes) > _MANY_STEPS and not is_table
    in_steps = is_long or (is_alike and (is_looped or not num_rows))
    sizes = {
        len(other.values[name]) if name in other.tensors else other.values[name]
        for other in others
        for name in rows[:1]
    }
    kind = "set" if is_set else "series" if is_long or len(sizes) > 1 else "flat"
    if is_own := isinstance(encoder, nn.Module):
        kind = kind if takes_mask(encoder) else "flat"
        if missing is not None and not takes_mask(encoder):
            raise ValueError("to see gaps, the encoder's forward must take an argument named mask")
    kind = encoder if isinstance(encoder, str) else kind
    if kind == "set" and not is_set:
        raise ValueError(
            "encoder='set' needs observed sites whose first axis counts rows that are alike but "
            "for covariates in the arguments, and no latent of each row to be inferred"
        )
    if kind == "series" and not (in_steps or num_rows):
        raise ValueError(
            "encoder='series' needs one site for each step, or sites with time as their first axis"
        )
    if len(sizes) > 1 and (
        kind == "flat" or (kind == "series" and encoder is None and not is_long)
    ):
        raise ValueError(
            "the drawn arguments vary in size, but the rows are not known to be a set or a "
            "series; pass encoder='set' or 'series', or a module that takes a mask"
        )
    layout = DataLayout(kind, shapes, extras=varying, missing=missing, is_own=is_own)
    if kind == "flat":
        return layout
    in_steps, covariates = (False, covariates) if kind == "set" else (in_steps, drawn)
    longest = max([len(shapes) if in_steps else num_rows, *sizes])
    shortest = 1 if kind == "set" else min(sizes, default=max(longest // 10, min(4, longest)))
    if kind == "series" and any(structure.sites[name].has_rows for name in targets):
        shortest = longest
    return layout._replace(
        in_steps=in_steps,
        covariates=covariates,
        extras=[name for name in varying if name not in rows],
        max_rows=longest,
        min_rows=shortest,
        sizes_vary=len(sizes) > 1,
    )


def mask_arguments(model: BoundModel) -> list[str]:
    """The arguments that only say which data are missing."""
    structure = model.structure
    random = [structure.sites[name] for name in structure.names("latent", "observed")]
    read = {name for site in random for name in (*site.arguments, *site.data_from)}
    return [
        argument
        for name in structure.names("observed")
        for argument in structure.sites[name].mask_from
        if argument not in read or name in structure.imputed()
        if structure.arguments[argument].role != "observed"
    ]


def _num_rows(model: BoundModel) -> int:
    """The length of the first axis, if the observed sites share it."""
    sites = model.structure.sites
    leading = {sites[name].shape[:1] for name in model.structure.names("observed")}
    return leading.pop()[0] if len(leading) == 1 and () not in leading else 0


def _is_scored(model: BoundModel) -> bool:
    sites = [model.structure.sites[name] for name in model.structure.names("observed")]
    return all(site.has_density and site.batch_shape for site in sites)


def settle(
    model: BoundModel, layout: DataLayout, encoder: Encoding, values: Values, targets: list[str]
) -> list[DataLayout]:
    """The layouts that are worth trying, in the light of some runs at the model's own call."""
    num_rows, flat = _num_rows(model), layout._replace(kind="flat", max_rows=0, min_rows=0)
    as_set = layout._replace(kind="set", max_rows=num_rows, min_rows=1)

    def is_set() -> bool:
        data = as_set.data(model.call, values)
        is_whole = as_set.is_valid(data) & data.present.all(1)
        return look_exchangeable(data.rows[is_whole], [values[n][is_whole] for n in targets])

    if layout.kind == "set":
        if _is_scored(model) or layout.covariates or layout.sizes_vary or is_set():
            return [layout]
        if encoder == "set":
            raise ValueError(
                "encoder='set' needs exchangeable rows, but the simulated rows differ by their "
                "position or follow one another. Pass whatever tells them apart as an argument"
            )
    elif layout.kind == "series" or encoder is not None or num_rows <= LONG or _is_scored(model):
        return [layout]
    elif not layout.extras and is_set():
        return [as_set._replace(min_rows=num_rows)]  # their law might depend on their number
    is_wide = math.prod(next(iter(layout.shapes.values()))[1:]) > LONG
    if encoder is not None or num_rows <= LONG or is_wide:
        return [flat]
    return [flat, layout._replace(kind="series", max_rows=num_rows, min_rows=num_rows)]
