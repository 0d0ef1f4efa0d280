"""From one traced run to the role of each site and argument."""

from collections.abc import Container, Iterable, Mapping
from typing import Any, get_args

import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from .. import internals
from .call import Call, leaves
from .codings import CIRCLE, is_circular
from .dataflow import Source, touched
from .handler import base_of, can_score, is_improper, support_of, without_gaps
from .probes import Numbers
from .structure import ArgumentRole, Category, ModelArgument, ModelStructure, Names, Site, SiteRole
from .tracing import Tracer

# The roles that a site of each kind can be given; "row-aligned" is a latent of the rows.
_ALLOWED = {
    "latent": ("latent", "observed", "row-aligned"),
    "observed": ("latent", "observed", "fixed"),
    "conditioned": ("latent", "observed", "fixed"),
    "deterministic": ("observed",),
    "factor": (),
}


class Roles:
    """Reads a trace. Where the user gave a role, that stands.

    Args:
        given: The user's `roles=`.
    """

    def __init__(
        self, call: Call, trace: Tracer, given: Mapping[str, str], numbers: Numbers
    ) -> None:
        self.call, self.trace, self.given = call, trace, given
        self.nodes, self.numbers = trace.nodes, numbers
        self._check_given()
        self.owners = {
            id(leaf): name
            for name, value in call.values.items()
            for leaf in leaves(value)
            if isinstance(leaf, Tensor)
        }
        self.read = {source for node in self.nodes.values() for source in node.reads | node.weights}
        self.read |= trace.flow.escaped | trace.flow.tested
        self.parents = {
            name: _sites_of(node.reads | node.data | node.hints)
            for name, node in self.nodes.items()
        }
        self.roles = self._site_roles()
        self.data = {
            name: self._data(name) for name in self.nodes if self.roles[name] == "observed"
        }
        # For each observed tensor, the number of the site that observes each element, or -1.
        self.observers: dict[int, Tensor] = {}
        for number, sources in enumerate(self.data.values()):
            for source in sources:
                own = self.observers.setdefault(id(source.root), torch.full(source.root.shape, -1))
                own[touched([source], source.root)] = number

    def _check_given(self) -> None:
        for name, role in self.given.items():
            if name not in self.nodes and name not in self.call.values:
                raise ValueError(
                    f"roles or observed names {name!r}, but the model has the sites "
                    f"{list(self.nodes)} and the arguments {list(self.call.values)}"
                )
            allowed = _ALLOWED[self.nodes[name].kind] if name in self.nodes else ()
            if name in self.call.values:  # it is a site that is declared to be observed
                allowed += tuple(own for own in get_args(ArgumentRole) if own != "observed")
            if role not in allowed:
                raise ValueError(f"{name!r} can have the roles {sorted({*allowed})}, not {role!r}")

    def _site_roles(self) -> dict[str, SiteRole]:
        random = [name for name, node in self.nodes.items() if node.kind != "deterministic"]
        needed = {parent for name in random for parent in self.parents[name]}
        used = {parent for parents in self.parents.values() for parent in parents}
        seen = self.read.union(*(own.data for own in self.nodes.values() if own.kind == "observed"))
        unread = set(self.call.values) - set(self._arguments_of(seen))
        roles: dict[str, Any] = {}
        for name, node in self.nodes.items():
            roles[name] = node.kind
            # Where data share their site's name, it is the argument that can be fixed.
            is_argument = node.kind == "observed" and name in self.call.values
            if self.given.get(name) in _ALLOWED[node.kind] and not (
                is_argument and self.given[name] == "fixed"
            ):
                roles[name] = self.given[name].replace("row-aligned", "latent")
            elif node.kind == "conditioned":  # a parameter of later sites, or else data
                is_parameter = name in needed or (name in used and not self.parents[name])
                roles[name] = "fixed" if is_parameter else "observed"
            elif node.kind == "deterministic" and name in unread and name not in self.given:
                # A simulator's data may be passed in an argument named like its site.
                is_traced = (
                    isinstance(self.call.values[name], Tensor) and name not in self.call.opaque
                )
                is_data = is_traced or name in self.numbers.idle
                roles[name] = "observed" if is_data else "deterministic"
        return roles

    def _holder(self, name: str) -> str | None:
        node, values = self.nodes[name], self.call.values
        if self.roles[name] != "observed":
            return None
        if node.kind in ("latent", "deterministic"):
            return name if name in values else None
        holders = [
            n for n in self.numbers.observed.get(name, values) if values[n] is node.observation
        ]
        holders = [holder for holder in holders if self.given.get(holder) != "fixed"]
        is_traced = name in self.numbers.observed or isinstance(node.observation, Tensor)
        return holders[0] if holders and is_traced else None

    def _data(self, name: str) -> list[Source]:
        """An observed site's data. Small arrays beside them, such as a scale, are not observed."""
        if isinstance(held := self.call.values.get(self._holder(name) or ""), Tensor):
            return [Source(held)]
        if self.nodes[name].kind in ("latent", "deterministic"):
            return []
        sources = [s for s in self.nodes[name].data if not s.indirect and not s.site]
        sources = [s for s in sources if self.given.get(self.owners.get(id(s.root), "")) != "fixed"]
        sizes = [(s.root if s.positions is None else s.positions).numel() for s in sources]
        largest = max(sizes, default=0)
        return [s for s, size in zip(sources, sizes, strict=True) if size == largest or size > 1]

    def _arguments_of(self, sources: Iterable[Source]) -> Names:
        return tuple(
            sorted({self.owners[id(s.root)] for s in sources if id(s.root) in self.owners})
        )

    def _outside_sizes(self, sources: Iterable[Source], arguments_too: bool = False) -> set[int]:
        """Uniform arrays and a plate's own indices tell no elements apart."""
        return {
            size
            for source in sources
            if not source.site and (arguments_too or id(source.root) not in self.owners)
            if source.root.numel() > 1 and _tells_apart(source)
            for size in source.root.shape
        }

    def _reads_data(self, name: str, is_simulated: bool) -> Names:
        node, names = self.nodes[name], list(self.data)
        sources = node.reads | node.hints if is_simulated else node.reads
        roots = {id(s.root): s.root for s in sources if id(s.root) in self.observers}
        found = {
            number
            for key, root in roots.items()
            for number in self.observers[key][touched(sources, root)].unique().tolist()
        }
        holder = self._holder(name)
        if (
            node.kind == "deterministic"
            and holder in self.call.opaque
            and holder not in self.numbers.idle
        ):
            found.add(names.index(name))
        found |= {names.index(site) for site in self.numbers.read.get(name, ()) if site in names}
        return tuple(names[number] for number in sorted(found - {-1}))

    def _site(self, name: str, statement: int, auxiliary_of: str | None, scored: bool) -> Site:
        node, role, value = self.nodes[name], self.roles[name], self.trace.values[name]
        fn, scale = node.msg["fn"], node.msg["scale"]
        event_dim = 0 if role == "factor" else len(getattr(fn, "event_shape", ()))
        frames = [frame for frame in node.msg["cond_indep_stack"] if frame.dim is not None]
        is_random = node.kind != "deterministic"
        is_in_plate = len(frames) == 1 and value.shape[:1] == (frames[0].size,)
        if isinstance(base_of(fn), dist.Delta) and role == "observed" and is_in_plate:
            # By default a deterministic site is one event, but this one has a row for each index.
            event_dim = min(event_dim, value.dim() - 1)
        batch = value.shape[: value.dim() - event_dim]
        is_simulated = isinstance(base_of(fn), dist.Delta)
        holder = self._holder(name)
        data_from = {
            *self._arguments_of(self.data.get(name, ())),
            *self.numbers.observed.get(name, ()),
        }
        has_mask = node.msg["mask"] is not None or isinstance(internals.own_mask(fn), Tensor)
        has_mask |= role != "latent" and internals.own_mask(fn) is False and not is_simulated
        bounds = {
            end: _sites_of(own) + self._arguments_of(own) + self.numbers.bounds.get((name, end), ())
            for end, own in node.bounds.items()
        }
        bounds = {end: names for end, names in bounds.items() if names}
        return Site(
            role=role,
            shape=tuple(value.shape),
            event_dim=event_dim,
            support="" if is_simulated or role == "factor" else _support_name(fn, bounds),
            plates={
                frame.name: frame.dim
                for frame in sorted(frames, key=lambda frame: frame.dim)
                if -frame.dim <= len(batch) and frame.size in (-1, batch[frame.dim])
            },
            statement=statement,
            is_masked=(is_random or role == "observed") and has_mask,
            is_scaled=is_random and bool((torch.as_tensor(scale) != 1).any()),
            is_improper=role == "latent" and is_improper(fn),
            is_enumerable=role == "latent" and getattr(fn, "has_enumerate_support", False),
            has_density=is_random
            and not is_simulated
            and (not scored or can_score(fn, without_gaps(node.msg) if has_mask else value)),
            parents=self.parents[name],
            arguments=self._arguments_of(node.reads),
            outside_sizes=tuple(sorted(self._outside_sizes(node.reads))),
            bounds=bounds,
            reads_data=self._reads_data(name, is_simulated and role == "observed"),
            data_from=tuple(sorted(data_from | {holder} if holder else data_from)),
            holder=holder,
            observes_draws=is_random and any(s.site and not s.indirect for s in node.data),
            auxiliary_of=auxiliary_of,
            mask_from=self._arguments_of(node.weights) if has_mask else (),
        )

    def structure(self, minibatches: Names, scored: bool) -> ModelStructure:
        """The structure, without rows. Unless it is `scored`, densities are taken on trust."""
        made_for: dict[str, str | None] = {}
        owner = None
        for name in reversed(self.nodes):  # auxiliary sites come just before their own
            made_for[name] = owner if self.nodes[name].is_auxiliary else None
            owner = made_for[name] or name
        numbers: dict[object, int] = {}
        sites = {
            name: self._site(
                name, numbers.setdefault(n.statement, len(numbers)), made_for[name], scored
            )
            for name, n in self.nodes.items()
        }
        structure = ModelStructure(sites, {}, minibatches)
        arguments = {name: self._argument(name, structure) for name in self.call.values}
        parameters = tuple(self.trace.parameters)
        return ModelStructure(
            sites, arguments, minibatches, parameters, self.trace.returned, self.trace.edits_values
        )

    def _argument(self, name: str, structure: ModelStructure) -> ModelArgument:
        value = self.call.values[name]
        is_data = any(name in site.data_from for site in structure.sites.values())
        observed: list[bool | Tensor] = []
        for leaf in leaves(value):
            mask = self.observers.get(id(leaf), torch.tensor(-1)) >= 0
            observed.append(mask if mask.any() and not mask.all() else bool(mask.any()))
        sources = self.read.union(*(node.data for node in self.nodes.values()))
        own = [source for source in sources if self.owners.get(id(source.root)) == name]
        is_traced = isinstance(value, Tensor) and name not in self.call.opaque
        is_idle = name in self.numbers.idle or (is_traced and not own)
        return ModelArgument(
            role="observed" if is_data else "fixed",
            shape=tuple(value.shape) if isinstance(value, Tensor) else None,
            columns=self.call.columns(name),
            observed=tuple(observed) if any(m is not False for m in observed) else (),
            categories={} if is_data else self._categories(name, structure),
            is_used=is_data or name in self.given or not is_idle,
            is_compared=any(source.indirect for source in own),
        )

    def _categories(self, name: str, structure: ModelStructure) -> dict[int, Category]:
        """The columns that the model uses as indices."""
        tensor, role = self.call.tensors.get(name), self.given.get(name)
        if tensor is None or not tensor.numel() or role in ("row-aligned", "fixed"):
            return {}
        flat = tensor.reshape(len(tensor), -1)
        found = dict.fromkeys(range(flat.shape[1]), Category()) if role == "category" else {}
        for index, table, shape in self.trace.flow.lookups:
            if not (direct := [s for s in index if not s.indirect and s.root is tensor]):
                continue
            behind = {*_sites_of(table), *structure.ancestors(_sites_of(table))}
            reads = table.union(*(self.nodes[site].reads for site in behind))
            sizes = set(shape) - {1}
            grouped = {site for site in behind if sizes & set(structure.sites[site].shape)}
            differ = not behind or bool(sizes & self._outside_sizes(reads, arguments_too=True))
            for column in (
                touched(direct, tensor).reshape(flat.shape).any(0).nonzero()[:, 0].tolist()
            ):
                if (flat[:, column].double() % 1 == 0).all():
                    # Index 0 shows that the column indexes the table as it is, without an offset.
                    size = shape[0] if len(shape) == 1 and flat[:, column].min() == 0 else 0
                    old = found.get(column, Category(size, (), False))
                    sites = tuple(sorted(grouped | set(old.sites)))
                    found[column] = Category(
                        min(size, old.size or size), sites, differ or old.differ
                    )
        return found


def _sites_of(sources: Iterable[Source]) -> Names:
    return tuple(sorted({source.site for source in sources if source.site}))


def _tells_apart(source: Source) -> bool:
    flat = source.root.flatten()
    is_index = source.indirect and torch.equal(flat, torch.arange(len(flat)).to(flat))
    return not is_index and not bool((flat == flat[0]).all())


def _support_name(fn: TorchDistribution, moving: Container[str]) -> str:
    support = support_of(fn)
    if support is None or is_circular(fn):
        return "" if support is None else CIRCLE
    if not hasattr(support, "lower_bound") and not hasattr(support, "upper_bound"):
        return type(support).__name__.strip("_").lower()
    ends = []
    for end, default in (("lower_bound", -torch.inf), ("upper_bound", torch.inf)):
        bounds = torch.as_tensor(getattr(support, end, default)).flatten()
        is_one = end not in moving and (bounds == bounds[0]).all()
        ends.append(f"{float(bounds[0]):g}" if is_one else "…")
    return f"{'integers ' * support.is_discrete}{ends[0]} to {ends[1]}"
