"""What `AutoMixture` does on its first call: it checks the model, and searches for modes."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ...internals import Message
from ...model import LogJoint, ModelStructure
from ...sampling.modes import Gaussians, fit_modes


def refuse_unsupported(
    structure: ModelStructure, sites: Mapping[str, Message], encoded: Mapping[str, nn.Module]
) -> None:
    for name, site in sites.items():
        bounds_from = structure.sites[name].bounds_from
        if set(bounds_from) & set(structure.names("latent")) or (bounds_from and name in encoded):
            raise ValueError(
                f"the bounds of {name!r} depend on other latents or on the rows, which an "
                "autoguide cannot follow; sample a share of the range, and scale it"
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


def search(joint: LogJoint, initial: Tensor, count: int, full: bool) -> Gaussians | None:
    """Gaussians on the modes that are reached from `initial` and from draws of the prior."""
    joint(initial)
    chunk_size = joint.runner.chunk_size if joint.runner.vectorized else 0
    is_cheap = chunk_size >= 256  # a costly model gets fewer starts and steps
    size = count * (32 if chunk_size >= 1024 else 4 if is_cheap else 1)
    # A quarter of the starts, and any draws that fail, come from a box around `initial`.
    offsets = 4 * torch.rand(size, initial.shape[1]).to(initial) - 2
    offsets[1::2] = -offsets[:-1:2]  # in mirrored pairs, so that a few cannot all fall on one side
    boxed = initial + offsets
    drawn = joint.draw_prior(boxed)
    usable = drawn.isfinite().all(1) & (torch.arange(size, device=drawn.device) % 4 > 0)
    starts = torch.cat([initial, torch.where(usable.unsqueeze(1), drawn, boxed)])
    effort, num_draws = (1, 8) if is_cheap else (0.6, 4)
    return fit_modes(joint, starts, count, full, effort, num_draws)
