"""The one row finder. It adds a row to the arguments, and sees what grows."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import replace

import torch

from .call import Call, leaves
from .probes import Rerun
from .structure import ModelStructure, Names, Site, select_rows
from .tracing import Tracer

ROW_ROLES = "row-aligned", "category", "row count"
_MAX_GUESSES = 40
Growth = dict[str, int | None]  # for each site that grew, its axis; None for the sites of a loop


def likely_outcomes(structure: ModelStructure) -> list[list[str]]:
    """The sites whose rows count, if the user names none. The first list that has rows does."""
    if observed := structure.names("observed"):
        return [observed]
    used, needed = structure.ancestors(structure.sites), structure.needed()
    latents = structure.names("latent")
    ends = [name for name in latents if name not in used] + list(structure.sites)[-1:]
    return [ends, [name for name in latents if name in used - needed]]


def with_rows(
    structure: ModelStructure,
    call: Call,
    trace: Tracer,
    rerun: Rerun,
    outcomes: Collection[str],
    roles: Mapping[str, str],
) -> ModelStructure:
    """Mark the fewest arguments with which the `outcomes` grow, and the sites that grow too."""
    sites, arguments, resizable = dict(structure.sites), dict(structure.arguments), True
    lengths = {n: len(v) for n, v in call.tensors.items() if roles.get(n) != "fixed" and len(v)}
    pinned = [n for n in arguments if roles.get(n) in ROW_ROLES]
    first = [n for n in [*pinned, *structure.argument_names("observed")] if n in lengths]
    sizes = list(dict.fromkeys(lengths[name] for name in [*first, *lengths]))
    for by_size, size in itertools.product((False, True), sizes):
        waiting = [name for name in outcomes if not sites[name].rows]
        has_rows = len(waiting) < len(outcomes)
        if (has_rows and by_size) or (
            (has_rows or by_size) and not any(size in sites[name].shape for name in waiting)
        ):
            continue
        names = tuple(name for name in lengths if lengths[name] == size)
        if by_size:  # the number of rows is written into the model
            sites |= _rows_by_size(structure, names, size, waiting, roles)
            resizable = False
        else:
            counts = [n for n, v in call.numbers.items() if v == size and roles.get(n) != "fixed"]
            search = _Search(call, trace, rerun, size, waiting)
            masks = {name for site in sites.values() for name in site.mask_from}
            unused = [name for name in names if not arguments[name].is_used or name in masks]
            names, growth = search.fewest((*names, *counts), pinned, unused)
            for name, axis in growth.items():
                sites[name] = sites[name]._replace(rows=names, row_axis=axis)
        for name in names:
            own = arguments[name]
            is_category = len(own.categories) == call.tensors.get(name, torch.ones(1))[0].numel()
            role = "category" if is_category else "row-aligned" if name in lengths else "row count"
            role = "observed" if own.role == "observed" else role
            is_used = own.is_used or role == "row count"
            arguments[name] = own._replace(role=role, has_rows=True, is_used=is_used)  # type: ignore[arg-type]
    return replace(structure, sites=sites, arguments=arguments, resizable=resizable)


class _Search:
    """Tries sets of arguments that all have `size` rows, or equal it, if only by chance."""

    def __init__(
        self, call: Call, trace: Tracer, rerun: Rerun, size: int, outcomes: Collection[str]
    ) -> None:
        self.call, self.trace, self.rerun = call, trace, rerun
        self.size, self.outcomes = size, outcomes

    def growth(self, names: Names) -> Growth | None:
        # A repeated row leaves any count of groups that the model takes from its data alone.
        grown = self.rerun(select_rows(self.call, names, torch.arange(self.size + 1) % self.size))
        if grown is None:
            return None
        nodes = self.trace.nodes
        loops = {node.statement for name, node in grown.nodes.items() if name not in nodes}
        growth: Growth = {name: None for name, node in nodes.items() if node.statement in loops}
        for name in nodes.keys() & grown.nodes.keys():
            pairs = zip(self.trace.values[name].shape, grown.values[name].shape, strict=False)
            if axes := [axis for axis, (before, after) in enumerate(pairs) if before != after]:
                growth[name] = axes[0]
            frames = (own[name].msg["cond_indep_stack"] for own in (nodes, grown.nodes))
            for before, after in zip(*frames, strict=False):  # a subsample may keep its size
                is_subsampled = before.dim is not None and before.name in self.trace.subsamples
                if is_subsampled and before.full_size != after.full_size:
                    growth.setdefault(name, len(nodes[name].msg["fn"].batch_shape) + before.dim)
        return growth

    def fewest(
        self, candidates: Names, pinned: Collection[str], unused: Collection[str]
    ) -> tuple[Names, Growth]:
        """The largest set that runs, without all that the outcomes grow without."""
        optional = [name for name in reversed(candidates) if name not in pinned]
        omissions = (
            left_out
            for count in range(min(len(optional), len(candidates) - 1) + 1)
            for left_out in itertools.combinations(optional, count)
        )
        for left_out in itertools.islice(omissions, _MAX_GUESSES):
            names = tuple(name for name in candidates if name not in left_out)
            if (growth := self.growth(names)) is not None:
                break
        if not growth or not (grown := growth.keys() & self.outcomes):
            return (), {}
        for name in optional:
            fewer = tuple(other for other in names if other != name)
            # A single row broadcasts, so only a number can be shown to be needless then.
            if fewer in (names, ()) or (self.size == 1 and name in self.call.tensors):
                continue
            without = self.growth(fewer)
            is_idle = name in unused and without == growth  # as good as aligned
            if without and grown <= without.keys() and not is_idle:
                names, growth = fewer, without
        return names, growth


def _rows_by_size(
    structure: ModelStructure,
    names: Names,
    size: int,
    outcomes: Collection[str],
    roles: Mapping[str, str],
) -> dict[str, Site]:
    """The outcomes of this size, the sites in their plates, and perhaps others of that size."""
    sized = {name: site for name, site in structure.sites.items() if size in site.shape}
    axes = {
        name: {plate: axis for plate, axis in site.plate_axes.items() if site.shape[axis] == size}
        for name, site in sized.items()
    }
    plates = {plate for name in outcomes for plate in axes.get(name, ())}
    found = {}
    for name, site in sized.items():
        shared = [axis for plate, axis in axes[name].items() if plate in plates]
        is_sure = bool(shared) or name in outcomes or roles.get(name) == "row-aligned"
        if is_sure or not (roles.get(name) == "latent" or (plates and axes[name])):
            axis = min(shared, default=site.shape.index(size))
            is_unsure = not is_sure and site.role == "latent"
            found[name] = site._replace(rows=names, row_axis=axis, is_unsure=is_unsure)
    return found


def with_plated_rows(
    structure: ModelStructure, call: Call, outcomes: Collection[str], roles: Mapping[str, str]
) -> ModelStructure:
    """Where no array holds the rows, but a dict or a count might, the outcomes' plates do."""
    sites = dict(structure.sites)
    plated = [sites[name] for name in outcomes if sites[name].plates]
    sizes = {site.shape[axis] for site in plated for axis in site.plate_axes.values()}
    items = leaves(call.values)
    may_hold_rows = len(items) > 2 * len(call.values) or any(getattr(v, "ndim", 0) for v in items)
    may_hold_rows |= bool(sizes & set(call.numbers.values()))
    for name, site in sites.items():
        is_plated = may_hold_rows and any(site.plates == outcome.plates for outcome in plated)
        is_declared = site.role == "latent" and roles.get(name) == "row-aligned" and site.shape
        if not site.has_rows and (is_declared or (is_plated and roles.get(name) != "latent")):
            sites[name] = site._replace(row_axis=min(site.plate_axes.values(), default=0))
    return replace(structure, sites=sites)
