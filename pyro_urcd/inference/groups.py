"""Finds local latents: those that are independent across a plate, given the others."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import coding
from .coding import Layout
from .density import Scoring
from .problem import Problem

_MAX_GROUPS = 2000


class Groups(NamedTuple):
    """Positions in the latent vector of the `shared` `(k,)` and the `local` `(G, j)` coordinates.

    `members` gives each observed number's group, or G if it has none.
    """

    shared: Tensor
    local: Tensor
    members: Tensor


def find_groups(problem: Problem, layout: Layout) -> Groups | None:
    """Try the plate with the most latent coordinates."""
    sites = problem.sites
    if not problem.has_density or not problem.is_static:
        return None
    plates = {
        plate: [n for n in problem.latents if plate in sites[n].plates]
        for name in problem.latents
        for plate in sites[name].plates
    }
    if not plates:
        return None
    plate = max(
        plates, key=lambda plate: sum(layout.shapes[name].numel() for name in plates[plate])
    )
    axes = {
        name: len(sites[name].fn.batch_shape) + sites[name].plates[plate] for name in plates[plate]
    }
    parts = [layout.positions(name).movedim(axis, 0) for name, axis in axes.items()]
    local = torch.cat([part.reshape(len(part), -1) for part in parts], 1)
    shared = torch.arange(layout.size)[~torch.isin(torch.arange(layout.size), local)]
    if not len(shared) or not 4 <= len(local) <= _MAX_GROUPS:
        return None

    def terms(vector: Tensor) -> Tensor:
        """Each term of the density; an observed site's are repeated for each of its numbers."""
        encoded = layout.split(vector[None])[0]
        values = {
            n: coding.decode(sites[n].fn, v[0], sites[n].value)[0] for n, v in encoded.items()
        }
        with (
            problem.running(problem.call),
            Scoring(values | {n: sites[n].value for n in problem.observed}) as scoring,
        ):
            problem.call(problem.model)
        found = {msg["name"]: term.flatten() for msg, term in scoring.terms}
        observed = [
            found.pop(n).repeat_interleave(sites[n].fn.event_shape.numel())
            for n in problem.observed
        ]
        return torch.cat([*observed, *found.values()])

    start = layout.centre.new_full((layout.size,), -0.6)
    base = terms(start)
    moved = torch.stack(
        [terms(start.index_fill(0, rows.to(start.device), 1.1)) != base for rows in local]
    )
    if not base.isfinite().all() or (moved.sum(0) > 1).any():
        return None
    moved = moved[:, : sum(sites[name].value.numel() for name in problem.observed)]
    return Groups(shared, local, torch.where(moved.any(0), moved.long().argmax(0), len(local)))
