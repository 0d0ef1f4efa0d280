"""What a distilled law predicts, and from which inputs."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from ...data.inputs import Argument, Signature
from ...model import ModelStructure
from ...model.handler import RETURN
from ...model.structure import Category
from ..predictor import Predictor


def choose_targets(structure: ModelStructure, wanted: list[str]) -> list[str]:
    """The named sites in execution order; else the one observed site, or the return value."""
    sites = structure.sites
    if unknown := [name for name in wanted if name not in sites or sites[name].role == "factor"]:
        raise ValueError(f"site names {unknown}, but the model has {list(sites)}")
    if wanted:
        return [name for name in sites if name in wanted]
    observed = structure.names("observed")
    if len(observed) == 1:
        return observed
    used = {parent for site in sites.values() if site.role != "factor" for parent in site.parents}
    unused = [name for name in structure.names("latent") if name not in used]
    if not observed and len(unused) == 1 and RETURN not in sites:
        return unused
    # A site that nothing uses is an outcome too, as when a model returns only its mean.
    returned = structure.returned or RETURN
    if RETURN in sites and set(unused + observed) <= {returned}:
        return [returned]  # a returned site knows its support
    raise ValueError(f"site is needed, since the outcome could be any of {list(sites)}")


class Task:
    """The layout of a predictor's inputs and targets.

    Attributes:
        rows: The arguments that hold or count the targets' rows; there may be none.
        inputs: Those of them that the law takes.
        hidden: The other unobserved arrays among them. The law averages over these.
        given: The sites that the law takes after its inputs.
        axes: The axis of the rows, for each site that has them.
        categories: The categorical columns of the inputs and the hidden arguments.
    """

    def __init__(
        self,
        predictor: Predictor,
        inputs: list[str],
        given: list[str],
        categorical: Collection[object],
    ) -> None:
        self.predictor, self.targets, self.given = predictor, predictor.targets, given
        structure = self.structure = predictor.structure
        self.call, sites = predictor.model.call, structure.sites
        taken = [*self.targets, *self.call.values]
        if unknown := [name for name in given if name not in sites or name in taken]:
            raise ValueError(
                f"given names {unknown}, which must be sites other than the target, and unlike "
                "any argument"
            )
        self.rows = max((sites[name].rows for name in self.targets), key=len)
        arrays = [name for name in self.call.tensors if name in self.rows]
        self.num_rows = len(self.call.values[arrays[0]]) if arrays else 0
        self._refuse_observed_inputs(arrays, inputs)
        if stray := [name for name in inputs if name not in arrays]:
            raise ValueError(
                f"inputs names {stray}, which do not have one entry for each row of "
                f"{self.targets}; if they do, give them the role 'row-aligned' in roles="
            )
        unobserved = [name for name in arrays if structure.arguments[name].role != "observed"]
        self.inputs = [name for name in unobserved if name in (inputs or unobserved)]
        self.hidden = [name for name in unobserved if name not in self.inputs]
        if not given and not self.inputs:
            raise ValueError(
                f"no argument has one entry for each row of {self.targets}. Pass the inputs "
                "after the model, as a function x(n) or as arrays of numbers with rows first; "
                "observed arguments, text columns and dicts do not count"
            )
        self.axes = self._row_axes()
        self.categories = {n: dict(structure.arguments[n].categories) for n in unobserved}
        for key in categorical:
            self._declare(key)
        self._refuse_what_blocks_would_change()

    def _refuse_observed_inputs(self, arrays: list[str], inputs: list[str]) -> None:
        for name in arrays:
            argument = self.structure.arguments[name]
            masks = [mask for mask in argument.observed if isinstance(mask, Tensor)]
            is_mixed = any(not mask.reshape(len(mask), -1).any(0).all() for mask in masks)
            if argument.role == "observed" and (name in inputs or is_mixed):
                raise ValueError(
                    f"{name} holds observed values, which cannot be inputs; pass the inputs as an "
                    "argument of their own"
                )

    def _row_axes(self) -> dict[str, int]:
        sites = self.structure.sites
        if not self.rows:  # a simulator without inputs: any plate holds its rows
            outer = sites[self.targets[0]].plates
            found = {
                name: [axis for plate, axis in sites[name].plate_axes.items() if plate in outer]
                for name in sites
            }
            return {name: min(axes) for name, axes in found.items() if axes}
        axes = {
            n: s.row_axis
            for n, s in sites.items()
            if s.rows == self.rows and s.row_axis is not None
        }
        if missing := [name for name in self.targets if name not in axes]:
            raise ValueError(
                f"site {missing} has no axis with one entry for each row of {self.inputs}"
            )
        return axes

    def _declare(self, key: object) -> None:
        """Make an argument, or a column given by its name or position, categorical."""
        found = []
        for name in self.inputs + self.hidden:
            size, columns = self.call.values[name][0].numel(), self.call.columns(name) or ()
            if key == name:
                found += [(name, column) for column in range(size)]
            elif str(key) in columns:
                found.append((name, columns.index(str(key))))
            elif type(key) is int and self.inputs == [name] and -size <= key < size:
                found.append((name, key % size))
        if not found:
            raise ValueError(
                f"categorical names {key!r}, which is neither among {self.inputs} nor their columns"
            )
        for name, column in found:
            known = self.categories[name].get(column, Category())
            self.categories[name][column] = known._replace(differ=True)

    def _refuse_what_blocks_would_change(self) -> None:
        """The model will run on a few new rows at a time."""
        predictor = self.predictor
        for name, site in self.structure.sites.items():
            data = [a for other in site.reads_data for a in self.structure.sites[other].data_from]
            if site.role == "latent" and name not in predictor.covered and data:
                raise ValueError(
                    f"the prior of {name!r} is computed from {data[0]}, which new rows do not "
                    "have; compute that number outside the model"
                )
            if site.is_unsure and name in predictor.offered and name not in predictor.resample:
                raise ValueError(
                    f"{name!r} has as many values as there are rows. If it has one for each row, "
                    f"pass resample=[{name!r}]; if all rows share it, roles={{{name!r}: 'latent'}}"
                )
            is_shared = name in predictor.replayed and not site.has_rows
            if is_shared and predictor.source.arguments_read(name) & set(self.rows):
                raise ValueError(
                    f"guide computes {name!r} from the rows, so it changes with them; pass its "
                    "draws as posterior_samples="
                )

    def by_row(self, name: str, draws: Tensor, num_rows: int) -> Tensor:
        """Draws `(S, *site shape)` as `(rows, S, *rest)`, without padding before the row axis."""
        axis = self.axes.get(name)
        if axis is None:
            return draws.expand(num_rows, *draws.shape)
        padding = [index + 2 for index in range(axis) if draws.shape[index + 1] == 1]
        return draws.movedim(axis + 1, 0)[:num_rows].squeeze(padding)

    @staticmethod
    def join(parts: list[Tensor]) -> Tensor:
        """One scalar site's draws `(rows, S)` as they are; any others joined as `(rows, S, D)`."""
        if len(parts) == 1 and parts[0].dim() == 2:
            return parts[0]
        return torch.cat([part.reshape(*part.shape[:2], -1) for part in parts], -1)

    def levels(self, name: str) -> dict[int, Tensor]:
        """Each categorical column's values: those in its rows, and all that it can index."""
        flat = self.call.values[name].reshape(self.num_rows, -1)
        return {
            column: torch.cat([flat[:, column], torch.arange(category.size).to(flat)]).unique()
            for column, category in self.categories[name].items()
        }

    def signature(self, values: Mapping[str, Tensor], ceiling: str | None) -> Signature:
        """The law's arguments, described from its training inputs."""
        arguments = []
        for name in [*self.inputs, *self.given]:
            categories = self.categories.get(name, {})
            if name in self.given and not values[name].is_floating_point():
                categories = dict.fromkeys(range(values[name][0].numel()), Category())
            arguments.append(self.argument(name, values[name], categories))
        position = None if ceiling is None else self.inputs.index(ceiling)
        return Signature(arguments, self.given, position)

    def argument(self, name: str, value: Tensor, categories: Mapping[int, Category]) -> Argument:
        argument = Argument.describe(name, value, list(categories))
        argument.columns = list(self.call.columns(name) or ()) or None
        known = self.predictor.covered | self.predictor.fixed | set(self.given)
        argument.closed = [c for c, own in categories.items() if own.differ or known & {*own.sites}]
        for column in categories.keys() - argument.closed:
            argument.levels[column] = []  # groups that are drawn afresh are all unknown
        return argument
