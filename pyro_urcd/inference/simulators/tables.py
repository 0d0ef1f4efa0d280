"""Stored simulations: reading them, and checking what they were drawn from."""

import inspect
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pyro
import torch
from torch import Tensor

from ... import frames
from ...data.arrays import as_numbers, narrow_columns
from ...execution.isolation import unchecked
from ...execution.vmap import Values
from ...model import BoundModel
from ...model.call import Call, Model, parameters_of
from ...model.handler import fitted_to, support_of
from ...transport.line import sort
from .prior import Prior
from .running import Batch, as_floats, joined

_NUM_REFERENCE = 10_000
_FALSE_ALARMS, _LEAST_DISTANCE = 1e-6, 0.03  # between distribution functions


class WithStoredData:
    """A prior as a model, whose observed sites have a shape and no simulator."""

    def __init__(self, prior: Model, placeholders: Values) -> None:
        self.prior, self.placeholders = prior, placeholders
        self.__signature__ = inspect.Signature(list(parameters_of(prior).values()))

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.prior(*args, **kwargs)
        for name, value in self.placeholders.items():
            pyro.deterministic(name, value)


def inspect_with_table(
    model: Model, call: Call, roles: Mapping[str, str], table: Any
) -> BoundModel:
    """The model; or, if it is only a prior, that with the table's data as observed sites."""
    columns = _names_in(table)
    observed = [name for name, role in roles.items() if role == "observed"]
    bound = BoundModel.inspect(model, call, {n: r for n, r in roles.items() if n not in observed})
    if bound.structure.names("observed") or set(observed) & bound.structure.sites.keys():
        return BoundModel.inspect(model, call, roles) if observed else bound
    others = [name for name in columns if name not in bound.structure.sites]
    if not others:
        return bound
    if (not observed and len(others) > 1) or set(observed) - set(others):
        raise ValueError(
            f"the model has no sites {others}; name those of them that are the data in observed="
        )
    placeholders = {}
    for name in observed or others:
        values = as_floats(as_numbers(f"simulations[{name!r}]", table[name]))
        placeholders[name] = torch.zeros_like(narrow_columns(values.nan_to_num())[0])
    roles = {**roles, **dict.fromkeys(placeholders, "observed")}
    return BoundModel.inspect(WithStoredData(model, placeholders), call, roles)


def _names_in(table: Any) -> list[str]:
    names = frames.column_names("simulations", table) if frames.is_tabular(table) else None
    if names is None and not isinstance(table, Mapping):
        raise TypeError(
            f"simulations must be a dict or a frame of draws by site, got {type(table).__name__}"
        )
    return list(names or table)


def read_table(model: BoundModel, targets: list[str], table: Any) -> list[Batch]:
    """The table as the model's own runs would give it. Columns may also hold its arguments."""
    values, arguments = _site_columns(model, targets, table), _argument_columns(model, table)
    if len(sizes := {len(value) for value in (values | arguments).values()}) > 1:
        raise ValueError(f"simulations must have as many draws of each site, got {sorted(sizes)}")
    if not arguments:
        return [Batch(model.call, values)]
    return [
        Batch(
            model.call.with_values({name: own[run] for name, own in arguments.items()}),
            {name: own[run : run + 1] for name, own in (values | arguments).items()},
        )
        for run in range(sizes.pop())
    ]


def _argument_columns(model: BoundModel, table: Any) -> Values:
    structure, columns = model.structure, {}
    for name in model.call.values.keys() & _names_in(table) - structure.sites.keys():
        if structure.arguments[name].role != "observed":
            like = torch.as_tensor(model.call.values[name])
            columns[name] = _column(name, structure.ordered(name, table[name]), like)
    return columns


def _column(name: str, column: Any, like: Tensor) -> Tensor:
    title = f"simulations[{name!r}]"
    given = as_numbers(title, column).detach()
    if not given.dim() or (value := fitted_to(given, (len(given), *like.shape))) is None:
        raise ValueError(
            f"{title} must have shape (n, *{tuple(like.shape)}), got {tuple(given.shape)}"
        )
    return value.to(like.device, like.dtype if like.is_floating_point() else None)


def _site_columns(model: BoundModel, targets: list[str], table: Any) -> Values:
    structure, columns, draws = model.structure, _names_in(table), {}
    for name in [*targets, *structure.names("observed")]:
        source = structure.imputed().get(name, name)
        source = source if source in columns else name
        if source not in columns:
            raise ValueError(f"simulations lacks the site {name!r}; use sites= to infer only some")
        column = structure.ordered(structure.sites[name].holder, table[source])
        value = _column(name, column, model.example[name])
        draws[name] = value if name in targets else as_floats(value)
    return draws


def outside_support(model: BoundModel, values: Values, names: Collection[str]) -> Tensor:
    """Which draws have a latent outside its support, where that is fixed. NaN is not."""
    flags = torch.zeros(len(next(iter(values.values()))), dtype=torch.bool)
    for name in names:
        value, site = values[name], model.structure.sites[name]
        if site.role == "latent" and not site.bounds_from and support_of(model.laws[name]):
            rows = value.reshape(len(value), -1)
            is_inside = model.laws[name].support.check(value).reshape(len(value), -1).all(1)
            flags = flags.to(rows.device) | (~is_inside & ~rows.isnan().any(1))
    return flags


def _reads_arguments(prior: Prior, batches: Sequence[Batch]) -> bool:
    """Whether the prior may differ from run to run."""
    structure = prior.model.structure
    names = {*prior.names, *structure.ancestors(prior.names)}
    return any(set(structure.sites[name].arguments) & batches[0].values.keys() for name in names)


def refuse_unless_from_prior(prior: Prior, batches: Sequence[Batch]) -> None:
    if _reads_arguments(prior, batches):
        return
    values = joined(batches, prior.names)
    if outside_support(prior.model, values, prior.names).any():
        raise ValueError(
            f"simulations has values of {prior.names} outside the prior's support; if they were "
            "drawn from another distribution, pass it as proposal="
        )
    if not prior.obstacle and (found := _difference(values, prior.draw(_NUM_REFERENCE))):
        raise ValueError(
            f"simulations are not draws of the prior: {found}. Pass the distribution that they "
            "came from as proposal=. Keep runs that failed in the table, with NaN as their data"
        )


def proposal_log_weights(
    prior: Prior, batches: Sequence[Batch], proposal: Any
) -> tuple[Tensor, float]:
    """Each draw's log-ratio of prior to proposal, and the share of the prior that they miss."""
    if prior.obstacle or not prior.is_scored or _reads_arguments(prior, batches):
        reason = prior.obstacle or "sites must hold all that it depends on, and only latents"
        raise ValueError(f"proposal needs the density of the prior: {reason}")
    law = _Proposal(proposal, prior)
    latents = joined(batches, prior.names)
    if found := _difference(latents, law.draw()):
        raise ValueError(f"simulations are not draws of proposal: {found}")
    log_weights = (prior.score(latents) - law.score(latents)).nan_to_num(*[-math.inf] * 3)
    log_weights[outside_support(prior.model, latents, prior.names)] = -math.inf
    fresh = prior.draw(_NUM_REFERENCE)
    is_missed = prior.score(fresh) - law.score(fresh) > log_weights.max() + 0.1
    return log_weights, float(is_missed.double().mean())


class _Proposal:
    """A distribution of the one latent, or a dict with one for each."""

    def __init__(self, given: Any, prior: Prior) -> None:
        names, self.example = prior.names, prior.model.example
        self.laws = given if isinstance(given, Mapping) else dict.fromkeys(names[:1], given)
        are_laws = all(isinstance(v, torch.distributions.Distribution) for v in self.laws.values())
        if not are_laws or self.laws.keys() != set(names):
            raise TypeError(f"proposal must be a dict with a distribution for each of {names}")
        for name, law in self.laws.items():
            shape, own = self.example[name].shape, law.batch_shape + law.event_shape
            if own != shape[len(shape) - len(own) :]:
                raise ValueError(
                    f"proposal draws shape {tuple(own)}, but {name!r} has {tuple(shape)}"
                )

    def draw(self) -> Values:
        draws = {}
        for name, law in self.laws.items():
            shape, rank = self.example[name].shape, len(law.batch_shape + law.event_shape)
            draws[name] = law.sample((_NUM_REFERENCE, *shape[: len(shape) - rank]))
        return draws

    def score(self, values: Values) -> Tensor:
        total = torch.zeros((), dtype=torch.float64)
        for name, law in self.laws.items():
            is_inside = law.support.check(values[name])
            mask = is_inside[(..., *[None] * len(law.event_shape))]
            with unchecked():  # a law that was made with validation would still refuse
                terms = law.log_prob(torch.where(mask, values[name], law.sample()))
            total = total + terms.where(is_inside, -math.inf).reshape(len(terms), -1).sum(1)
        return total


def _difference(values: Values, reference: Values) -> str | None:
    """Says where two samples plainly differ, by Kolmogorov–Smirnov tests.

    Besides each coordinate, the products of neighbours are tested, which show dependence.
    """
    titles = [
        f"{name}[{index}]" if value[0].numel() > 1 else name
        for name, value in reference.items()
        for index in range(value[0].numel())
    ]
    samples = [
        torch.cat([own[name].reshape(len(own[name]), -1).double() for name in reference], 1)
        for own in (values, reference)
    ]
    first, second = (own[own.isfinite().all(1)] for own in samples)
    if min(len(first), len(second)) < 2:
        return None
    centre = second.median(0).values
    titles += [f"{a} given {b}" for a, b in zip(titles, titles[-1:] + titles, strict=False)]
    a, b = (
        sort(torch.cat([own, (own - centre) * (own - centre).roll(1, 1)], 1).float().T)
        for own in (first, second)
    )
    below = [torch.searchsorted(own, a, right=True) / own.shape[1] for own in (a, b)]
    before = [torch.searchsorted(own, a) / own.shape[1] for own in (a, b)]
    distances = torch.maximum(below[0] - below[1], before[1] - before[0]).amax(1)
    noise = math.log(2 * len(a) / _FALSE_ALARMS) * (1 / len(first) + 1 / len(second)) / 2
    lost = 1 - len(first) / len(samples[0])  # a run that raised an error has no latents
    if distances.max() <= max(noise**0.5, _LEAST_DISTANCE) + lost / (1 - lost):
        return None
    own = distances[: len(a) // 2]
    worst = int((own if own.max() > distances.max() / 2 else distances).argmax())
    return f"the distribution function of {titles[worst]} is off by {distances[worst]:.2f}"
