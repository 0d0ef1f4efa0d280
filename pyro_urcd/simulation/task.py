"""What a distilled law predicts, and from which inputs, as read from the model."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from ..nn.inputs import Argument, Signature
from .dataflow import Source, touched
from .program import Program
from .sites import RETURN, Site


def choose_targets(sites: Mapping[str, Site], wanted: list[str]) -> list[str]:
    """The named sites in execution order; else the one observed site, or the return value."""
    if unknown := [name for name in wanted if name not in sites or sites[name].kind == "factor"]:
        raise ValueError(f"site names {unknown}, but the model has {list(sites)}")
    if wanted:
        return [name for name in sites if name in wanted]
    observed = [n for n, site in sites.items() if site.kind in ("observed", "conditioned")]
    if len(observed) == 1:
        return observed
    returned = [n for n, s in sites.items() if RETURN in sites and s.value is sites[RETURN].value]
    used = {parent for site in sites.values() if site.kind != "factor" for parent in site.parents}
    unused = [n for n, site in sites.items() if site.kind == "latent" and n not in used]
    if not observed and len(unused) == 1 and RETURN not in sites:
        return unused
    # A site that nothing uses is an outcome too, as when a model returns only its mean.
    if returned and not set(unused + observed) - set(returned):
        return returned[:1]  # a returned site knows its support
    raise ValueError(f"site is needed, since the outcome could be any of {list(sites)}")


class Task:
    """The layout of a program's inputs and targets.

    Attributes:
        inputs: The model's arguments that the law takes.
        hidden: Other arguments with rows. They vary too, and the law averages over them.
        given: The sites that it takes after them.
        groups: For each input, its categorical columns and whether an unseen category is an error.
    """

    def __init__(
        self, program: Program, inputs: list[str], given: list[str], categorical: Collection[Any]
    ) -> None:
        self.program, self.given = program, given
        self._table_sizes: dict[tuple[str, int], int] = {}
        rows, call = program.rows, program.call
        if unknown := [
            n for n in given if n not in program.sites or n in program.targets or n in call.values
        ]:
            raise ValueError(
                f"given names {unknown}, which must be sites other than the target, and unlike "
                "any argument"
            )
        aligned = rows.layout.aligned if rows else ()
        self.inputs = [n for n in call.values if n in inputs] or [
            n for n in aligned if n not in program.observed_arguments
        ]
        for name in aligned:
            observed = program.observed_elements(call.values[name])
            if observed.any() and (
                name in inputs or not observed.reshape(len(observed), -1).any(0).all()
            ):
                raise ValueError(
                    f"{name} holds observed values, which cannot be inputs; pass the inputs as an "
                    "argument of their own"
                )
        if not given and not self.inputs:
            raise ValueError(
                f"no argument has one entry for each row of {program.targets}. Pass the inputs "
                "after the model, as a function x(n) or as arrays of numbers with rows first; "
                "observed arguments, text columns and dicts do not count"
            )
        self.hidden = [n for n in aligned if n not in self.inputs + program.observed_arguments]
        self.axes = dict(rows.axes) if rows else {}
        if rows is None:  # a simulator without inputs: any plate holds its rows
            for name in [*program.targets, *given]:
                site, outer = program.sites[name], program.sites[program.targets[0]].plates
                if dims := [dim for plate, dim in site.plates.items() if plate in outer]:
                    self.axes[name] = len(site.fn.batch_shape) + min(dims)
        elif missing := [name for name in program.targets if name not in self.axes]:
            raise ValueError(
                f"site {missing} has no axis with one entry for each row of {self.inputs}"
            )
        self.groups = {name: self._groups(name, categorical) for name in self.inputs + self.hidden}
        self._check_categorical(categorical)
        self._refuse_summaries()

    def by_row(self, name: str, draws: Tensor, num_rows: int) -> Tensor:
        """Draws `(S, *site shape)` as `(rows, S, *rest)`, without padding before the row axis."""
        axis = self.axes.get(name)
        if axis is None:
            return draws.expand(num_rows, *draws.shape)
        padding = [index + 1 for index in range(axis) if draws.shape[index + 1] == 1]
        return draws.movedim(axis + 1, 0)[:num_rows].squeeze([index + 1 for index in padding])

    @staticmethod
    def join(parts: list[Tensor]) -> Tensor:
        """One scalar site's draws `(rows, S)` as they are; any others joined as `(rows, S, D)`."""
        if len(parts) == 1 and parts[0].dim() == 2:
            return parts[0]
        return torch.cat([part.reshape(*part.shape[:2], -1) for part in parts], -1)

    def _refuse_summaries(self) -> None:
        """Runs on a few rows at a time would compute a prior from the wrong observations."""
        program = self.program
        for name, site in program.sites.items():
            if site.kind == "latent" and name not in program.replayed:
                for argument in program.observed_arguments:
                    if touched(site.reads, program.call.values[argument]).any():
                        raise ValueError(
                            f"the prior of {name!r} is computed from {argument}, which new rows "
                            "do not have; compute that number outside the model"
                        )

    def levels(self, name: str, column: int) -> Tensor:
        """A column's categories: those in its rows, and all that it can index from zero."""
        table = self.program.call.values[name]
        seen = table.reshape(len(table), -1)[:, column]
        count = self._table_sizes.get((name, column), 0)
        return torch.cat([seen, torch.arange(count).to(seen)]).unique()

    def _columns(self, name: str) -> list[str] | None:
        original: Any = self.program.call.originals.get(name)
        return (
            [str(column) for column in original.columns] if hasattr(original, "columns") else None
        )

    def _declared(self, name: str, key: Any) -> list[int]:
        size, columns = self.program.call.values[name][0].numel(), self._columns(name) or []
        if key == name:
            return list(range(size))
        if str(key) in columns:
            return [columns.index(str(key))]
        return (
            [key % size]
            if type(key) is int and len(self.inputs) == 1 and -size <= key < size
            else []
        )

    def _check_categorical(self, categorical: Collection[Any]) -> None:
        if unknown := [
            key for key in categorical if not any(self._declared(n, key) for n in self.inputs)
        ]:
            raise ValueError(
                f"categorical names {unknown}, which are neither among {self.inputs} nor their "
                "columns"
            )

    def _groups(self, name: str, categorical: Collection[Any]) -> dict[int, bool]:
        program, tensor = self.program, self.program.call.values[name]
        flat = tensor.reshape(len(tensor), -1)
        groups = {column: True for key in categorical for column in self._declared(name, key)}
        for index, table, shape in program.inspector.flow.lookups:
            used = touched({s for s in index if not s.indirect}, tensor).reshape(flat.shape).any(0)
            for column in used.nonzero().flatten().tolist():
                if (flat[:, column].double() % 1 == 0).all():
                    groups[column] = groups.get(column, False) or self._tells_apart(table, shape)
                    # Index 0 shows that the column indexes the table as it is, without an offset.
                    count = shape[0] if len(shape) == 1 and flat[:, column].min() == 0 else 0
                    self._table_sizes[name, column] = min(
                        count, self._table_sizes.get((name, column), count)
                    )
        return groups

    def _tells_apart(self, table: frozenset[Source], shape: torch.Size) -> bool:
        """Whether the groups of an indexed table differ in law, unlike those drawn afresh."""
        program, pending, seen = self.program, list(table), set()
        fixed = program.replayed | program.held | set(self.given)
        while pending:
            source = pending.pop()
            if source.site is None or source.site in fixed:
                if set(source.root.shape) & set(shape) - {1} and not _is_constant(source):
                    return True
            elif source.site not in seen:
                seen.add(source.site)
                pending += program.sites[source.site].reads
        return not seen

    def signature(self, values: Mapping[str, Tensor], ceiling: str | None) -> Signature:
        """The law's arguments, described from its training inputs."""
        arguments = []
        for name in [*self.inputs, *self.given]:
            groups = self.groups.get(name, {})
            if name in self.given and not values[name].is_floating_point():
                groups = dict.fromkeys(range(values[name][0].numel()), True)
            arguments.append(self.argument(name, values[name], groups))
        return Signature(
            arguments, self.given, None if ceiling is None else self.inputs.index(ceiling)
        )

    def argument(self, name: str, value: Tensor, groups: Mapping[int, bool]) -> Argument:
        argument = Argument.describe(name, value, list(groups))
        argument.columns, argument.closed = self._columns(name), [c for c in groups if groups[c]]
        for column in groups.keys() - argument.closed:
            del argument.levels[column][1:]  # all groups, seen or not, share one vector
        return argument


def _is_constant(source: Source) -> bool:
    """Whether a source is a plain tensor of one value, like the zeros of a prior's mean."""
    return source.site is None and bool((source.root == source.root.flatten()[0]).all())
