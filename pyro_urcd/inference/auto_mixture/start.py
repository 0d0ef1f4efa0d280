"""What `AutoMixture` does on its first call: it checks the model, and searches for modes."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ...distributions.gaussian import triangular_factor
from ...execution.vmap import Values
from ...internals import Message
from ...model import LogJoint, ModelStructure
from ...model.target import ModelTarget, RandomDensity
from ...sampling.gaussians import Gaussian, Mixture, standard_normal
from ...sampling.modes import find_modes
from ...sampling.target import Budget
from .parameters import Start


def refuse_unsupported(
    structure: ModelStructure, sites: Mapping[str, Message], encoded: Mapping[str, nn.Module]
) -> None:
    others = set(structure.names("latent")) - (sites.keys() - encoded.keys())
    for name, site in sites.items():
        bounds_from = structure.sites[name].bounds_from
        is_mixed = set(bounds_from) & sites.keys() and structure.ancestors([name]) & others
        if set(bounds_from) & others or is_mixed or (bounds_from and name in encoded):
            raise ValueError(
                f"the bounds of {name!r} depend on the rows or on latents outside the mixture, "
                "which it cannot follow; sample a share of the range, and scale it"
            )
        frames = site["cond_indep_stack"]
        if name not in encoded and any(f.full_size not in (None, f.size) for f in frames):
            raise ValueError(
                f"{name!r} is in a subsampled plate; give it an encoder, or another guide in an "
                "AutoGuideList"
            )
        if site["fn"].support.is_discrete:
            raise ValueError(
                f"{name!r} is discrete; mark it for enumeration, or hide it with poutine.block, "
                "so that it is summed out"
            )


def search(joint: LogJoint, initial: Values, count: int, tempering: float) -> Mixture | None:
    """Gaussians on up to `count` modes; None if the density is random, or zero everywhere."""
    guesses = {name: initial[name][None] for name in joint.space.sites}
    with Budget(progress=None) as budget, torch.no_grad():
        try:
            target = ModelTarget(joint, guesses, tempering).prepared()
        except RandomDensity:
            return None
        modes = find_modes(target, budget, count, max_rounds=1)
    return modes and modes.mixture


def scattered(initial: Tensor, count: int) -> Mixture:
    """Narrow Gaussians around a point `(D,)`, for a start without a search."""
    locs = initial.double() + standard_normal(count, initial.double())
    return Mixture.of([Gaussian.diagonal(x, torch.full_like(x, 0.1)) for x in locs], [0.0] * count)


def spread_over(modes: Mixture, count: int, rank: int, like: Tensor) -> Start:
    """`count` components of this rank. Heavier modes get more, each nudged a little."""
    copies = torch.ones_like(modes.log_weights)
    for _ in range(count - len(copies)):
        copies[(modes.log_weights / 2 - copies.log()).argmax()] += 1
    locs, shapes = [], []
    for part, number in zip(modes.parts, copies.long().tolist(), strict=True):
        nudges = standard_normal(number, part.loc) * (number > 1) * 0.3 / len(part.loc) ** 0.5
        locs.append(part.loc + part.stretch(nudges))
        shapes += [_shape(part, rank)] * number
    log_masses = (modes.log_weights - copies.log()).repeat_interleave(copies.long())
    frames, factors = map(torch.stack, zip(*shapes, strict=True))
    return Start(*(own.to(like) for own in (log_masses, torch.cat(locs), frames, factors)))


def _shape(gaussian: Gaussian, rank: int) -> tuple[Tensor, Tensor]:
    """A Cholesky factor; or scales, and the widest axes in their units."""
    loc, scale, axes, spreads = gaussian
    if rank >= len(loc):
        return triangular_factor(gaussian.stretch(torch.eye(len(loc)).to(loc)).T), axes[:, :0]
    wide = spreads.argsort(descending=True)[: min(rank, int((spreads > 1).sum()))]
    # Where it lacks an axis, the ELBO is highest with the deviation given all other coordinates.
    precision = 1 + axes**2 @ (spreads**-2 - 1).index_fill(0, wide, 0)
    factor = axes[:, wide] * (spreads[wide] ** 2 - 1).sqrt() * precision.sqrt()[:, None]
    return scale * precision.rsqrt(), torch.nn.functional.pad(factor, (0, rank - len(wide)))
