"""One forward run of a model."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from .sites import Site, as_output, fitted_to, free, is_improper, kind_of
from .workers import Values

_ROUNDS_TO_ZERO = (
    torch.distributions.HalfNormal,
    torch.distributions.HalfCauchy,
    torch.distributions.Exponential,
)


class Rules(NamedTuple):
    """What a run does with each site.

    Attributes:
        held: Observed or conditioned sites that keep their values.
        row_axes: For latents that may be given for the first rows only, the axis of the rows.
        has_posterior: Whether some latents come from a posterior, which accounts for factors.
    """

    sites: Mapping[str, Site]
    held: Collection[str]
    row_axes: Mapping[str, int]
    has_posterior: bool


def _extended(value: Tensor, fn: Any, axis: int) -> Tensor | None:
    """A latent's values for the first rows, followed by draws from its prior for the rest."""
    base = fn.base_dist if isinstance(fn, torch.distributions.Independent) else fn
    if value.dim() != len(fn.shape()) or axis >= len(base.batch_shape):
        return None  # along an event's axis, the new rows would depend on the old ones
    fresh, known = fn.sample(), value.shape[axis]
    if known > fresh.shape[axis]:
        return None
    return torch.cat([value.to(fresh), fresh.narrow(axis, known, fresh.shape[axis] - known)], axis)


class Drawing(Messenger):
    """One run in which observed sites are drawn afresh. It keeps values and distributions."""

    def __init__(self, rules: Rules, latents: Values) -> None:
        super().__init__()
        self.rules, self.latents = rules, latents
        self.values: Values = {}
        self.laws: dict[str, Any] = {}

    def _pyro_sample(self, msg: Any) -> None:
        name, rules = msg["name"], self.rules
        if site_is_subsample(msg) or name in rules.held:
            return
        kind = rules.sites[name].kind if name in rules.sites else kind_of(msg)
        if kind == "factor" and not rules.has_posterior and name not in rules.sites:
            raise ValueError(
                f"the factor {name!r} weights some draws, which drawing forward would ignore"
            )
        if kind in ("observed", "conditioned") and msg["is_observed"]:
            free(msg)
        elif kind == "latent" and name in self.latents:
            msg["value"] = fitted_to(self.latents[name], msg["fn"])
            if msg["value"] is None and name in rules.row_axes:
                msg["value"] = _extended(self.latents[name], msg["fn"], rules.row_axes[name])
            if msg["value"] is None:
                raise ValueError(
                    f"the posterior gives {name!r} shape {tuple(self.latents[name].shape)}, but "
                    f"the model wants {tuple(msg['fn'].shape())}; for new groups, pass "
                    f"resample=[{name!r}]"
                )
        elif kind == "latent" and is_improper(msg["fn"]):
            raise ValueError(
                f"{name!r} has an improper prior, which cannot be drawn from; pass a guide or "
                "posterior_samples"
            )

    def _pyro_post_sample(self, msg: Any) -> None:
        if isinstance(msg["fn"], _ROUNDS_TO_ZERO):
            # One float32 draw in ten million is exactly zero, which no scale may be.
            msg["value"] = msg["value"].masked_fill(
                msg["value"] == 0, torch.finfo(msg["value"].dtype).tiny ** 0.5
            )
        if (
            not site_is_subsample(msg)
            and kind_of(msg) != "factor"
            and (value := as_output(msg["value"])) is not None
        ):
            self.values[msg["name"]], self.laws[msg["name"]] = value, msg["fn"]
