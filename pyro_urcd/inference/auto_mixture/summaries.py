"""Medians and quantiles of latents whose unconstrained vector follows a mixture."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...distributions import GaussianMixture, SoftmaxMixture
from ...execution.vmap import Values
from ...model import LatentSpace
from ...model.codings import CIRCLE, wrap
from ...seeding import seeded

NUM_DRAWS = 10_000  # for what has no closed form


def _coordinates(law: SoftmaxMixture) -> GaussianMixture:
    """The marginals of all coordinates, as a batch of scalar mixtures."""
    loc, scale = law.components.mean.mT, law.components.stddev.mT
    return GaussianMixture(law.logits.unsqueeze(-2), loc, scale, validate_args=False)


def medians(space: LatentSpace, law: SoftmaxMixture) -> Values:
    found = space.decode(_coordinates(law).icdf(torch.tensor(0.5)))[0]
    angles = [name for name, site in space.sites.items() if site.support == CIRCLE]
    drawn = quantiles_of(space, law, [0.5]) if angles else {}
    return found | {name: drawn[name][0] for name in angles}


def quantiles_of(space: LatentSpace, law: SoftmaxMixture, levels: Sequence[float]) -> Values:
    shaped = torch.as_tensor(levels).to(law.logits).reshape(-1, *(1 for _ in law.shape()))
    lower, upper = (space.decode(_coordinates(law).icdf(q))[0] for q in (shaped, 1 - shaped))
    found, draws = {}, None
    for name, coding in space.codings.items():
        try:
            rises = torch.as_tensor(coding.transform.sign > 0)  # type: ignore[attr-defined]
            found[name] = torch.where(rises, lower[name], upper[name])
        except (AttributeError, NotImplementedError):  # it winds, or mixes coordinates
            with seeded(0):
                draws = draws or space.decode(law.sample((NUM_DRAWS,)))[0]
            found[name] = drawn_quantiles(draws[name], levels, space.sites[name].support == CIRCLE)
    return found


def drawn_quantiles(draws: Tensor, levels: Sequence[float], are_angles: bool) -> Tensor:
    q = torch.as_tensor(levels).to(draws)
    if not are_angles:
        return draws.quantile(q, 0)
    centre = torch.atan2(draws.sin().mean(0), draws.cos().mean(0))
    return wrap(centre + wrap(draws - centre).quantile(q, 0))
