"""Where a site's density is zero although torch, without validation, would give a number."""

import functools
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch.distributions import Independent, TransformedDistribution, constraints
from torch.distributions.utils import lazy_property

from .. import internals
from ..distributions.tensors import element_support


def validity(fn: Any, value: Tensor) -> list[Tensor]:
    """Conditions that broadcast to the site's batch: its value and parameters are within bounds.

    Whether a count is whole is left open, as some models score fractions on purpose.
    """
    if isinstance(fn, dist.MaskedDistribution):
        mask = internals.own_mask(fn)
        conditions = [] if mask is False else validity(fn.base_dist, value)
        return [own | ~mask for own in conditions] if isinstance(mask, Tensor) else conditions
    if isinstance(fn, Independent):
        return [_all(own, fn.reinterpreted_batch_ndims) for own in validity(fn.base_dist, value)]
    if isinstance(fn, ExpandedDistribution):
        return validity(fn.base_dist, value)
    if type(fn) in (TransformedDistribution, dist.TransformedDistribution):
        for transform in reversed(fn.transforms):  # its declared support ignores its base's
            value = transform.inv(value)
        rank = len(fn.event_shape) - len(fn.base_dist.event_shape)
        return [_all(own, rank) for own in validity(fn.base_dist, value)]
    try:
        support, parameters = fn.support, fn.arg_constraints
    except (AttributeError, NotImplementedError):
        return []
    conditions = _within(support, value, len(fn.event_shape))
    for name, constraint in parameters.items():
        is_unread = name not in vars(fn) and isinstance(
            getattr(type(fn), name, None), lazy_property
        )
        if not is_unread and isinstance(own := getattr(fn, name, None), Tensor):
            conditions += _within(constraint, own, own.dim() - len(fn.batch_shape))
    return conditions


def _within(constraint: Any, tensor: Tensor, rank: int) -> list[Tensor]:
    if constraints.is_dependent(constraint):
        return []
    support = element_support(constraint)
    low = 0 if support is constraints.simplex else getattr(support, "lower_bound", None)
    high = getattr(support, "upper_bound", None)
    sides = [*([] if low is None else [tensor >= low]), *([] if high is None else [tensor <= high])]
    return [_all(side, max(rank, constraint.event_dim)) for side in sides]


def _all(condition: Tensor, rank: int) -> Tensor:
    rank = min(rank, condition.dim())
    return condition.flatten(-rank).all(-1) if rank > 0 else condition


def restricted(log_prob: Tensor, fn: Any, value: Tensor) -> Tensor:
    """The site's log-density, with −inf where it is not valid."""
    conditions = validity(fn, value)
    if not conditions:
        return log_prob
    return log_prob.where(functools.reduce(torch.logical_and, conditions), -torch.inf)
