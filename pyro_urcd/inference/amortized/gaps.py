"""Correction for data with gaps, masks or fewer steps, at which the model is inspected anew."""

import dataclasses
from collections.abc import Sequence

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ...execution.vmap import Values
from ...internals import Message
from ...model import BoundModel
from ...model.handler import base_of
from ...sampling.target import Budget
from ..exact import from_density
from ..results import Posterior
from .queries import Query


class _Skipping(Messenger):
    """Leaves the `gaps` of observed sites out of the density, and makes the `freed` ones latent."""

    def __init__(self, gaps: Values, freed: set[str]) -> None:
        super().__init__()
        self.gaps, self.freed = gaps, freed

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.freed:
            msg["value"], msg["is_observed"] = None, False
        elif (gaps := self.gaps.get(msg["name"])) is not None:
            rank = len(msg["fn"].event_shape)
            if _are_whole_events(gaps, rank):
                mask = ~_by_event(gaps, rank).all(-1)
                msg["mask"] = mask if msg["mask"] is None else mask & msg["mask"]
            else:
                msg["fn"] = base_of(msg["fn"]).expand(gaps.shape).mask(~gaps).to_event(rank)


def _are_whole_events(gaps: Tensor, rank: int) -> bool:
    events = _by_event(gaps, rank)
    return torch.equal(events.all(-1), events.any(-1))


def _by_event(gaps: Tensor, rank: int) -> Tensor:
    return gaps.reshape(*gaps.shape[: gaps.dim() - rank], -1)


def can_skip(model: BoundModel, query: Query) -> bool:
    """Whether the density of the data that are there is known."""
    sites = model.structure.sites
    if not query.has_masks and any(sites[name].is_masked for name in query.data):
        return False  # the model's arguments hold the masks of other data
    if not query.gaps:
        return True
    needed = model.structure.needed()
    return all(
        gaps.all()
        or (
            name not in needed
            and (_are_whole_events(gaps, sites[name].event_dim) or not _base_rank(model, name))
        )
        for name, gaps in query.gaps.items()
    )


def _base_rank(model: BoundModel, name: str) -> int:
    return len(base_of(model.laws[name]).event_shape)


def corrected_anew(
    model: BoundModel,
    query: Query,
    guesses: Values,
    derived: Sequence[str],
    size: int,
    budget: Budget,
) -> Posterior:
    structure, needed = model.structure, model.structure.needed()
    freed = {name for name, gaps in query.gaps.items() if gaps.all() and name in needed}
    function = _Skipping(query.gaps, freed)(model.function)
    # The smallest datum fills the gaps, since it lies in the support of any row.
    given = {
        name: value.where(~value.isnan(), _least(value, model.example[name]))
        for name, value in query.data.items()
        if name not in freed and (name in query.gaps or not structure.sites[name].is_masked)
    }
    roles = dict.fromkeys(given, "observed") | dict.fromkeys(structure.names("fixed"), "fixed")
    bound = BoundModel.inspect(function, query.call, roles, known=model.latents)
    bound = dataclasses.replace(bound, vectorize=model.vectorize, allowance=model.allowance)
    derived = [name for name in derived if name in bound.structure.sites]
    return from_density(bound.at(bound.call, given), given, guesses, derived, size, budget)


def _least(value: Tensor, example: Tensor) -> Tensor:
    known = value[~value.isnan()]
    return known.min() if len(known) else example.nan_to_num(1).min().to(value)
