"""How observed sites and varying arguments are laid out for an encoder."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from ...execution.vmap import Values
from ...model import BoundModel
from ...model.call import Call, are_equal
from ...model.structure import select_rows
from .encoders import Data, Encoder, OwnEncoder, SeriesEncoder, SetEncoder

KINDS = ("flat", "set", "series")
_MANY_STEPS = 16


class DataLayout(NamedTuple):
    """Turns observations and arguments into an encoder's `Data`.

    Attributes:
        kind: "flat", "set", "series", or "own" for the user's module.
        shapes: The shape of each observed site.
        in_steps: Whether a series has one site for each step.
        covariates: The arguments that vary, and go with the rows of a set.
        extras: The other arguments that vary, and so are inputs of the network.
        max_rows: The largest set that training shows.
        sizes_vary: Whether the user's function draws sets of several sizes.
    """

    kind: str
    shapes: dict[str, tuple[int, ...]]
    in_steps: bool
    covariates: list[str]
    extras: list[str]
    max_rows: int
    sizes_vary: bool

    def encoder(self, example: Data, module: nn.Module | None) -> Encoder:
        length, columns = example.rows.shape[1:]
        if module is not None:
            shapes = list(self.shapes.values())
            return OwnEncoder(module, torch.Size(shapes[0] if len(shapes) == 1 else [length]))
        if self.kind == "flat":
            return Encoder()
        return SetEncoder(columns) if self.kind == "set" else SeriesEncoder(columns, length)

    def data(self, call: Call, observations: Values) -> Data:
        """Stacked observations `(B, *shape)`, all made at one call's arguments."""
        values = [observations[name] for name in self.shapes]
        size, dtypes = len(values[0]), (value.dtype for value in values)
        dtype = functools.reduce(torch.promote_types, dtypes, torch.get_default_dtype())
        values += [call.values[n].expand(size, *call.values[n].shape) for n in self.covariates]
        if self.kind == "series" and self.in_steps:
            rows = torch.stack([value.reshape(size, -1) for value in values], 1).to(dtype)
        elif self.kind in ("set", "series"):
            rows = torch.cat([v.reshape(size, v.shape[1], -1).to(dtype) for v in values], 2)
        else:
            rows = torch.cat([value.reshape(size, -1, 1).to(dtype) for value in values], 1)
        extras = [torch.as_tensor(call.values[name]).to(rows).flatten() for name in self.extras]
        present = torch.ones(rows.shape[:2], dtype=torch.bool, device=rows.device)
        if self.kind == "set":  # padded, or cut short, to one length
            padding = self.max_rows - rows.shape[1]
            rows = nn.functional.pad(rows, (0, 0, 0, padding))
            present = nn.functional.pad(present, (0, padding))
        return Data(rows, present, torch.cat([rows.new_zeros(0), *extras]).expand(size, -1))

    def with_smaller_sets(self, data: Data) -> Data:
        """Keep only the first rows of half of the sets, so that training shows every size."""
        if self.kind != "set" or self.sizes_vary:
            return data
        draws = torch.rand(len(data.rows), 1, device=data.rows.device)
        sizes = ((self.max_rows + 1) ** (2 * draws)).floor()
        is_kept = torch.arange(self.max_rows, device=draws.device) < sizes
        return data._replace(present=data.present & is_kept)


def choose_layout(
    model: BoundModel, others: Sequence[Call], encoder: str | nn.Module | None
) -> DataLayout:
    """The layout for this `encoder=`. Arguments that differ among the `others` become inputs."""
    if not isinstance(encoder, nn.Module | None) and encoder not in KINDS:
        raise ValueError(f"encoder must be a module or one of {KINDS}, got {encoder!r}")
    structure, example = model.structure, model.call.values
    shapes = {name: structure.sites[name].shape for name in structure.names("observed")}
    observed = structure.argument_names("observed")
    unobserved = [name for name in example if name not in observed]
    varying = [n for n in unobserved if not all(are_equal(example[n], o.values[n]) for o in others)]
    mixed = [n for n in observed if any(m is not True for m in structure.arguments[n].observed)]
    if others and (mixed := [name for name in mixed if name in model.call.tensors]):
        raise ValueError(
            f"{mixed} mix covariates with observations; pass them as separate arguments"
        )
    leading = {shape[:1] for shape in shapes.values()}
    num_rows = leading.pop()[0] if len(leading) == 1 and () not in leading else 0
    rows = [name for name, argument in structure.arguments.items() if argument.has_rows]
    covariates = [name for name in varying if name in rows and name in model.call.tensors]
    is_set = bool(num_rows) and _rows_are_exchangeable(model, num_rows, covariates)
    is_alike = len(shapes) > 1 and len(set(shapes.values())) == 1
    is_long = is_alike and len(shapes) > _MANY_STEPS
    is_looped = all(structure.sites[n].rows and structure.sites[n].row_axis is None for n in shapes)
    in_steps = is_long or (is_alike and (is_looped or not num_rows))
    kind = "set" if is_set else "series" if is_long else "flat"
    kind = "own" if isinstance(encoder, nn.Module) else encoder or kind
    if kind == "set" and not is_set:
        raise ValueError(
            "encoder='set' needs observed rows that are independent given the latents, and alike "
            "but for covariates that a function draws"
        )
    if kind == "series" and not (in_steps or num_rows):
        raise ValueError(
            "encoder='series' needs one site for each step, or sites with time as their first axis"
        )
    sizes = {
        len(other.values[name]) if name in other.tensors else other.values[name]
        for other in others
        for name in rows[:1]
    }
    if len(sizes) > 1 and kind != "set":
        raise ValueError(
            "only sets of independent rows may vary in size, but the drawn arguments do"
        )
    if kind != "set":
        return DataLayout(kind, shapes, in_steps, [], varying, num_rows, False)
    extras = [name for name in varying if name not in rows]
    return DataLayout(
        kind, shapes, False, covariates, extras, max([num_rows, *sizes]), len(sizes) > 1
    )


def _rows_are_exchangeable(model: BoundModel, size: int, covariates: list[str]) -> bool:
    """Whether the observed sites' first axis counts independent rows with one law."""
    structure = model.structure
    sites = {name: structure.sites[name] for name in structure.names("observed")}
    for site in sites.values():
        if (
            not site.has_density
            or not site.batch_shape
            or site.row_axis
            or size in site.outside_sizes
        ):
            return False
        parents = [structure.sites[name] for name in site.parents]
        if any(own.rows if site.rows else size in own.shape for own in parents):
            return False
        tables = [model.call.tensors.get(n) for n in site.arguments if n in site.rows]
        fixed = [
            t
            for t in tables
            if t is not None and not any(t is model.call.values[n] for n in covariates)
        ]
        if any((table != table[:1]).any() for table in fixed):
            return False
    # The terms must follow the rows when these are reordered, and stay when one is added.
    rows = {name for site in sites.values() for name in site.rows}
    can_grow = bool(rows) and structure.resizable
    order = (torch.arange(size + can_grow) + 1) % size
    latents = {name: own for name, own in model.latents.items() if not structure.sites[name].rows}
    scored = [*latents, *sites] if structure.has_density else list(sites)
    data = {name: model.example[name] for name in sites}
    moved = {name: value[order] for name, value in data.items()}
    with model.running():
        before = model.run(latents | data, scored=scored).terms
        after = model.run(
            latents | moved, select_rows(model.call, rows, order), scored=scored
        ).terms
    for name in scored:
        expected = before[name].log_prob[order] if name in sites else before[name].log_prob
        if not torch.allclose(after[name].log_prob, expected, 1e-5, 1e-6, equal_nan=True):
            return False
    return True
