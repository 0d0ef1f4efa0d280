"""Finds local latents: those that are independent across a plate, given the others."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...model import LogJoint
from .scaling import LatentScaling

_MAX_GROUPS = 2000


class Groups(NamedTuple):
    """Positions in the latent vector of the `shared` `(k,)` and the `local` `(G, j)` coordinates.

    `members` gives each observed number's group, or G if it has none.
    """

    shared: Tensor
    local: Tensor
    members: Tensor


def find_groups(joint: LogJoint, scaling: LatentScaling) -> Groups | None:
    """Try the plate with the most latent coordinates, by moving one group at a time."""
    model, space = joint.model, joint.space
    sites, observed = model.structure.sites, model.structure.names("observed")
    positions = space.split(torch.arange(space.size))
    plates: dict[str, list[Tensor]] = {}
    for name, site in space.sites.items():
        for plate, axis in site.plate_axes.items():
            plates.setdefault(plate, []).append(positions[name].movedim(axis, 0))
    if not plates or not space.is_static:
        return None
    parts = max(plates.values(), key=lambda parts: sum(part.numel() for part in parts))
    local = torch.cat([part.reshape(len(part), -1) for part in parts], 1)
    shared = torch.arange(space.size)[~torch.isin(torch.arange(space.size), local)]
    if not len(shared) or not 4 <= len(local) <= _MAX_GROUPS:
        return None
    data = {name: model.example[name] for name in observed}

    def terms(vector: Tensor) -> Tensor:
        """Each term of the density; an observed site's are repeated for each of its numbers."""
        latents = space.decode(scaling.inverse(vector)[0])[0]
        with model.running():
            run = model.run(latents | data, scored=None, recorded=())
        found = {name: term.weighted().flatten() for name, term in run.terms.items()}
        sizes = {name: data[name].numel() // sites[name].batch_shape.numel() for name in data}
        repeated = [found.pop(name).repeat_interleave(size) for name, size in sizes.items()]
        return torch.cat([*repeated, *found.values()])

    start = scaling.centre.new_full((space.size,), -0.6)
    base = terms(start)
    moved = torch.stack(
        [terms(start.index_fill(0, own.to(start.device), 1.1)) != base for own in local]
    )
    if not base.isfinite().all() or (moved.sum(0) > 1).any():
        return None
    moved = moved[:, : sum(value.numel() for value in data.values())]
    return Groups(shared, local, torch.where(moved.any(0), moved.long().argmax(0), len(local)))
