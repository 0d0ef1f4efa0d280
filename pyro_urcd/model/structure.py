"""`ModelStructure`: the one description of a model. It holds facts, and no code or data."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .. import frames
from .call import Call

SiteRole = Literal["latent", "observed", "fixed", "deterministic", "factor"]
ArgumentRole = Literal["observed", "row-aligned", "category", "row count", "fixed"]
Names = tuple[str, ...]


class Site(NamedTuple):
    """A sample site, or a return value.

    Attributes:
        plates: The dimension of each vectorised plate around it, by name.
        statement: Sites that one statement makes, as in a loop, share this number.
        parents: The sites that its distribution or its observed value was computed from.
        arguments: The arguments that its distribution was computed from.
        outside_sizes: The sizes of the other arrays that went into it, if they are not uniform.
        bounds: For each bound of its support that is not constant, the sites and arguments that
            set it.
        reads_data: The observed sites whose data its distribution reads outside `obs=`.
        data_from: The arguments that its observed value comes from.
        holder: The argument that is that value, just as it is.
        observes_draws: Whether that value was computed from other sites.
        auxiliary_of: The site that a reparameteriser made this one for.
        rows: The arguments with whose rows it grows. It may have rows that no array holds.
        row_axis: The axis that grows; None if a loop makes one such site for each row.
        is_unsure: Whether only a size suggests that it has rows.
        mask_from: The arguments that its mask comes from.
    """

    role: SiteRole
    shape: tuple[int, ...]
    event_dim: int
    support: str
    plates: dict[str, int]
    statement: int
    is_masked: bool
    is_scaled: bool
    is_improper: bool
    is_enumerable: bool
    has_density: bool
    parents: Names
    arguments: Names
    outside_sizes: tuple[int, ...]
    bounds: dict[str, Names]
    reads_data: Names
    data_from: Names
    holder: str | None
    observes_draws: bool
    auxiliary_of: str | None
    rows: Names = ()
    row_axis: int | None = None
    is_unsure: bool = False
    mask_from: Names = ()

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size(self.shape[: len(self.shape) - self.event_dim])

    @property
    def has_rows(self) -> bool:
        return bool(self.rows) or self.row_axis is not None

    @property
    def bounds_from(self) -> Names:
        return tuple(sorted({name for names in self.bounds.values() for name in names}))

    @property
    def plate_axes(self) -> dict[str, int]:
        return {plate: len(self.batch_shape) + dim for plate, dim in self.plates.items()}


class Category(NamedTuple):
    """A column whose values name groups.

    Attributes:
        size: The number of groups in the table that it indexes from zero; 0 if that is unknown.
        sites: The sites that have a value for each group.
        differ: Whether the groups differ in law even if those sites are drawn afresh.
    """

    size: int = 0
    sites: Names = ()
    differ: bool = True


class ModelArgument(NamedTuple):
    """One argument of a model.

    Attributes:
        shape: An array's shape; None for anything else.
        columns: A frame's column names, by which later frames are matched.
        observed: For each of its `leaves`: whether it is observed, or which elements are.
        categories: Its categorical columns, by position.
        is_used: Whether its values reach a site, or it was given a role.
        is_compared: Whether its values are compared or rounded, rather than only computed with.
    """

    role: ArgumentRole
    shape: tuple[int, ...] | None
    columns: Names | None
    observed: tuple[bool | Tensor, ...]
    categories: dict[int, Category]
    is_used: bool
    is_compared: bool
    has_rows: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class ModelStructure:
    """What the package takes each site and argument of a model to be. Print it to read it.

    Attributes:
        sites: The sites in execution order, then the return value. Each has a `role`.
        arguments: The arguments in order. Each has a `role`.
        minibatches: The plates that only scale a batch that the caller took. Others run whole.
        parameters: The names of its learnable parameters.
        returned: The site whose value the model returns, if there is one.
        edits_values: Whether the model writes into a value that a site gave it.
        resizable: Whether the model takes other numbers of rows.
        obstacle: Why the model cannot run under `torch.vmap`, or None if it can.
    """

    sites: Mapping[str, Site]
    arguments: Mapping[str, ModelArgument]
    minibatches: Names = ()
    parameters: Names = ()
    returned: str | None = None
    edits_values: bool = False
    resizable: bool = True
    obstacle: str | None = None

    @property
    def vectorized(self) -> bool:
        return self.obstacle is None

    @property
    def has_density(self) -> bool:
        """Whether every latent and observed site can be scored, unlike a simulator's output."""
        return all(self.sites[name].has_density for name in self.names("latent", "observed"))

    @property
    def plate_nesting(self) -> int:
        return max(
            (-dim for site in self.sites.values() for dim in site.plates.values()), default=0
        )

    def names(self, *roles: SiteRole) -> list[str]:
        return [name for name, site in self.sites.items() if site.role in roles]

    def argument_names(self, *roles: ArgumentRole) -> list[str]:
        return [name for name, argument in self.arguments.items() if argument.role in roles]

    def ancestors(self, names: Iterable[str]) -> set[str]:
        """All the sites that these were computed from."""
        found = {parent for name in names for parent in self.sites[name].parents}
        for name in reversed(list(self.sites)):
            found |= set(self.sites[name].parents if name in found else ())
        return found

    def needed(self) -> set[str]:
        """The sites that a random site or a factor was computed from."""
        return self.ancestors(self.names("latent", "observed", "fixed", "factor"))

    def with_auxiliaries(self, names: Collection[str]) -> set[str]:
        """These sites, and those that stand in for the reparameterised ones among them."""
        return {*names, *(n for n, site in self.sites.items() if site.auxiliary_of in names)}

    def reparameterized(self) -> list[str]:
        """The latents that a reparameteriser computes from auxiliary ones."""
        made_for = {site.auxiliary_of for site in self.sites.values()}
        return [name for name in self.names("deterministic") if name in made_for]

    def imputed(self) -> dict[str, str]:
        """For each observed site that `obs_mask=` made, the name that the model gave it."""
        stems = {name: name.removesuffix("_observed") for name in self.names("observed")}
        return {n: s for n, s in stems.items() if n != s and f"{s}_unobserved" in self.sites}

    def ordered(self, name: str | None, value: Any) -> Any:
        """A frame with its columns as they are in the argument of this name."""
        columns = self.arguments[name].columns if name and name in self.arguments else None
        return frames.select(name or "", value, columns)

    def as_record(self) -> dict[str, Any]:
        """Plain containers, for a file."""
        sites = {name: site._asdict() for name, site in self.sites.items()}
        arguments = {name: argument._asdict() for name, argument in self.arguments.items()}
        return vars(self) | {"sites": sites, "arguments": arguments}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "ModelStructure":
        sites = {name: Site(**site) for name, site in record["sites"].items()}
        arguments = {}
        for name, argument in record["arguments"].items():
            categories = {column: Category(*own) for column, own in argument["categories"].items()}
            arguments[name] = ModelArgument(**argument | {"categories": categories})
        return cls(**{**record, "sites": sites, "arguments": arguments})

    def __repr__(self) -> str:
        groups: dict[object, list[str]] = {}
        for name, site in self.sites.items():
            groups.setdefault((site.statement, site.role, site.shape), []).append(name)
        sites: list[Names] = [("Site", "Role", "Shape", "Support", "Plates", "Notes")]
        for names in groups.values():
            titles = names if len(names) < 4 else [f"{names[0]} … {names[-1]} ({len(names)})"]
            sites += [(t, *_site_cells(self.sites[n])) for t, n in zip(titles, names, strict=False)]
        arguments: list[Names] = [("Argument", "Role", "Shape", "Notes")]
        arguments += [(name, *_argument_cells(own)) for name, own in self.arguments.items()]
        unscored = [n for n in self.names("latent", "observed") if not self.sites[n].has_density]
        facts = [
            f"Density: no, not at {', '.join(unscored[:5])}" if unscored else "Density: yes",
            f"Vectorises: no, {self.obstacle}" if self.obstacle else "Vectorises: yes",
            *["The number of rows is written into the model"] * (not self.resizable),
            *(f"Plate {name} scales a batch that the caller took" for name in self.minibatches),
        ]
        tables = [_table(rows) for rows in (sites, arguments) if rows[1:]]
        return "\n\n".join([*tables, "\n".join(facts)])


def select_rows(call: Call, names: Iterable[str], rows: Tensor) -> Call:
    """The call at these rows of the named arrays. Named numbers count the rows."""
    arrays = call.tensors
    return call.with_values(
        {n: arrays[n][rows.to(arrays[n].device)] if n in arrays else len(rows) for n in names}
    )


def _site_cells(site: Site) -> tuple[str, ...]:
    notes = {
        f"{'perhaps ' * site.is_unsure}row-aligned": site.has_rows,
        "masked": site.is_masked,
        "scaled": site.is_scaled,
        "improper": site.is_improper,
        f"data from {', '.join(site.data_from)}": site.data_from,
        f"bounded by {', '.join(site.bounds_from)}": site.bounds_from,
        f"auxiliary of {site.auxiliary_of}": site.auxiliary_of,
        "reads data outside obs=": site.reads_data,
    }
    return site.role, str(site.shape), site.support, ", ".join(site.plates), _joined(notes)


def _argument_cells(argument: ModelArgument) -> tuple[str, ...]:
    columns = [argument.columns[c] if argument.columns else str(c) for c in argument.categories]
    notes = {
        "row-aligned": argument.has_rows and argument.role == "observed",
        "in part": any(isinstance(mask, Tensor) for mask in argument.observed),
        f"columns {', '.join(argument.columns or ())}": argument.columns,
        f"categories in column {', '.join(columns)}": columns and argument.role != "category",
        "reaches no site": not argument.is_used,
    }
    return argument.role, "" if argument.shape is None else str(argument.shape), _joined(notes)


def _joined(notes: Mapping[str, object]) -> str:
    return "; ".join(note for note, holds in notes.items() if holds)


def _table(rows: list[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
