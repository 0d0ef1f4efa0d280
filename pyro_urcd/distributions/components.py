"""What a mixture needs from its components and torch's distributions do not offer.

The last batch dimension of `components` counts the components.
"""

from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions import Distribution, biject_to, constraints

from ..internals import under_transform
from .tensors import broadcast_shapes, element_support, row_numbers, take

# Families that are rebuilt from these parameters, so that only the picked component is drawn.
_PARAMETERS = {
    family: names
    for names, families in {
        ("loc", "scale"): ("Normal", "LogNormal", "Laplace", "Cauchy", "Gumbel"),
        ("df", "loc", "scale"): ("StudentT",),
        ("loc", "scale_tril"): ("MultivariateNormal",),
        ("concentration", "rate"): ("Gamma",),
        ("concentration1", "concentration0"): ("Beta",),
        ("concentration",): ("Dirichlet",),
        ("low", "high"): ("Uniform",),
        ("rate",): ("Poisson", "Exponential"),
        ("total_count", "logits"): ("NegativeBinomial", "Binomial"),
    }.items()
    for name in families
    for family in (getattr(td, name), getattr(dist, name))
}

# SciPy's name and arguments for the families whose cdf torch lacks.
_SCIPY: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    td.StudentT: lambda d: ("t", d.df, d.loc, d.scale),
    td.Beta: lambda d: ("beta", d.concentration1, d.concentration0),
    td.Poisson: lambda d: ("poisson", d.rate),
    td.Bernoulli: lambda d: ("bernoulli", d.probs),
    td.Binomial: lambda d: ("binom", d.total_count, d.probs),
    td.NegativeBinomial: lambda d: ("nbinom", d.total_count, torch.sigmoid(-d.logits)),
}


def draw(components: Distribution, index: Tensor) -> Tensor:
    """One independent draw from component `index[i]` for each position i."""
    base, event_dim = components, 0
    while isinstance(base, td.Independent):
        base, event_dim = base.base_dist, event_dim + base.reinterpreted_batch_ndims
    if type(base) in _PARAMETERS:
        picked = {}
        for name in _PARAMETERS[type(base)]:
            value = getattr(base, name)
            picked[name] = take(value, index, value.dim() - len(components.batch_shape))
        family: Any = type(base)
        return family(**picked, validate_args=False).sample()
    if under_transform():
        return draw_chosen(components, index, differentiable=False)
    # Any other family: draw all components as often as the busiest one is picked.
    *batch, size = components.batch_shape
    slots = (row_numbers(batch, index.device) * size + index).flatten()
    ordered, order = slots.sort()
    turn = torch.empty_like(order)
    turn[order] = row_numbers(order.shape, order.device) - torch.searchsorted(ordered, ordered)
    draws = components.sample((int(turn.max()) + 1 if len(turn) else 1,))
    draws = draws.reshape(len(draws), -1, *components.event_shape)
    return draws[turn, slots].reshape(index.shape + components.event_shape)


def draw_chosen(components: Distribution, index: Tensor, differentiable: bool = True) -> Tensor:
    """The same by drawing from every component, which `vmap` and autograd can follow."""
    each, axis = components.expand(index.shape + components.batch_shape[-1:]), index.dim()
    draws = each.rsample() if differentiable else each.sample()
    index = index.reshape(index.shape + (1,) * (draws.dim() - axis))
    return draws.take_along_dim(index, axis).squeeze(axis)


def _varying_bounds(support: Any) -> bool:
    bounds = (
        getattr(element_support(support), name, None) for name in ("lower_bound", "upper_bound")
    )
    return any(isinstance(bound, Tensor) and bound.dim() > 0 for bound in bounds)


def joint_support(components: Distribution) -> constraints.Constraint:
    """The smallest constraint of the components' kind that holds all of their supports."""
    support: Any = components.support
    if not _varying_bounds(support):
        return support
    base, event_dim = element_support(support), len(components.event_shape)
    shape = components.batch_shape + components.event_shape
    bounds = [
        reduce(torch.as_tensor(getattr(base, name)).expand(shape), -1 - event_dim)
        for name, reduce in (("lower_bound", torch.amin), ("upper_bound", torch.amax))
        if hasattr(base, name)
    ]
    joint = type(base)(*bounds)
    return constraints.independent(joint, event_dim) if event_dim else joint


def _move_inside(components: Distribution, value: Tensor) -> tuple[Tensor, Tensor]:
    """Replace values outside a component's support; also return which were inside."""
    support = element_support(components.support)
    inside = support.check(value)
    point = support.lower_bound if support.is_discrete else biject_to(support)(value.new_zeros(()))
    return torch.where(inside, value, point), inside


def log_prob(components: Distribution, value: Tensor) -> Tensor:
    """Each component's log-density, which is -inf outside that component's own support."""
    support: Any = components.support
    if not _varying_bounds(support):
        return components.log_prob(value)
    scores = components.log_prob(_move_inside(components, value)[0])
    return scores.masked_fill(~support.check(value), -torch.inf)


def cdf(components: Distribution, value: Tensor) -> Tensor:
    """Each component's cdf, on the whole real line."""
    while isinstance(components, td.Independent):
        components = components.base_dist
    support: Any = components.support
    for family, describe in _SCIPY.items():
        if isinstance(components, family):
            name, *parameters = describe(components)
            return _ScipyCdf.apply(name, value, *parameters)
    if isinstance(components, td.Categorical):
        labels = torch.arange(components.probs.shape[-1], device=value.device)
        return (components.probs * (labels <= value.unsqueeze(-1))).sum(-1)
    if support.is_discrete or not hasattr(support, "lower_bound"):
        return components.cdf(value)
    moved, inside = _move_inside(components, value)
    result = components.cdf(moved)
    return torch.where(inside, result, (value > support.lower_bound).to(result.dtype))


class _ScipyCdf(torch.autograd.Function):
    """A cdf from SciPy, which refuses to be differentiated instead of giving zero."""

    @staticmethod
    def forward(ctx: Any, name: str, *arguments: Tensor) -> Tensor:
        from scipy import stats

        result = getattr(stats, name).cdf(*(a.detach().cpu().numpy() for a in arguments))
        return torch.as_tensor(result).to(arguments[-1])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError("the cdf of this component family has no gradient")


def covariance(components: Any) -> Tensor:
    """Each component's covariance matrix, for vector events."""
    if hasattr(components, "covariance_matrix"):
        return components.covariance_matrix
    if isinstance(components, dist.Delta) or (
        isinstance(components, td.Independent) and not components.base_dist.event_shape
    ):
        return torch.diag_embed(components.variance)
    if isinstance(components, td.Dirichlet):
        probs, factor = components.mean, 1 / (components.concentration.sum(-1) + 1)
    elif isinstance(components, td.Multinomial | td.OneHotCategorical):
        probs, factor = components.probs, torch.as_tensor(getattr(components, "total_count", 1))
    else:
        raise NotImplementedError(f"no covariance is known for {type(components).__name__}")
    return factor[..., None, None] * (probs.diag_embed() - probs[..., None] * probs[..., None, :])


def marginal(components: Any, index: int | list[int]) -> Distribution:
    """Each component's law of one coordinate, or of a list of them."""
    if hasattr(components, "marginal"):
        return components.marginal(index)
    if isinstance(components, td.MultivariateNormal | td.LowRankMultivariateNormal):
        loc = components.mean[..., index]
        if isinstance(index, int):
            return dist.Normal(loc, components.stddev[..., index])
        return dist.MultivariateNormal(loc, components.covariance_matrix[..., index, :][..., index])
    if isinstance(components, td.Dirichlet) and isinstance(index, int):
        own = components.concentration[..., index]
        return dist.Beta(own, components.concentration.sum(-1) - own)
    base = getattr(components, "base_dist", None)
    if isinstance(components, td.Independent) and hasattr(base, "coordinates"):
        part = components.base_dist.coordinates(index)
    elif isinstance(components, td.Independent) and type(base) in _PARAMETERS:
        names = _PARAMETERS[type(base)]
        part = type(base)(**{name: getattr(base, name)[..., index] for name in names})
    else:
        raise NotImplementedError(f"no marginal is known for {type(components).__name__}")
    return part if isinstance(index, int) else dist.Independent(part, 1)


def mixture_batch_shape(logits: Tensor, component_shape: torch.Size, name: str) -> torch.Size:
    """The mixture's batch shape, given the components' batch shape (..., N)."""
    if logits.dim() == 0 or logits.shape[-1] == 0:
        raise ValueError(f"logits must have shape (..., N) with N > 0, got {tuple(logits.shape)}")
    shapes = f"logits has shape {tuple(logits.shape)}, {name} gives {tuple(component_shape)}"
    if component_shape[-1:] != logits.shape[-1:]:
        raise ValueError(f"logits and {name} disagree on the number of components: {shapes}")
    try:
        return broadcast_shapes(logits.shape[:-1], component_shape[:-1])
    except ValueError:
        raise ValueError(f"logits and {name} do not broadcast: {shapes}") from None
