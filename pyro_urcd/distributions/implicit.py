"""Implicit reparameterisation of a Gaussian mixture's draws (Figurnov et al., 2018).

Each coordinate's cdf given the earlier ones, F(z; θ), is uniform whatever θ is. Holding it fixed
gives `dz = -(∂F/∂z)⁻¹ ∂F/∂θ dθ`, in which ∂F/∂z is triangular.
"""

import math
from typing import Any

import torch
from pyro.ops.provenance import detach_provenance
from torch import Tensor
from torch.autograd.function import once_differentiable

from .kernels import LOG_SQRT_2PI, whiten


def reparameterize(
    draws: Tensor, logits: Tensor, loc: Tensor, spread: Tensor, full: bool
) -> Tensor:
    """Give draws `(..., D)` their gradient to logits, means, and scales or whitening matrices."""
    # Pyro tracks dependencies with a tensor subclass, which custom functions would cut off.
    return draws + _Zero.apply(*map(detach_provenance, (draws, logits, loc, spread)), full)


class _Zero(torch.autograd.Function):
    """Zeros with the draws' gradient."""

    @staticmethod
    def forward(
        ctx: Any, draws: Tensor, logits: Tensor, loc: Tensor, spread: Tensor, full: bool
    ) -> Tensor:
        ctx.full = full
        ctx.save_for_backward(draws, logits, loc, spread)
        return torch.zeros_like(draws)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        draws, *saved = ctx.saved_tensors
        logits, loc, spread = parameters = [t.detach().requires_grad_() for t in saved]
        with torch.enable_grad():
            offsets = draws.unsqueeze(-2) - loc
            z = whiten(offsets, spread) if ctx.full else offsets / spread
            slopes = spread.diagonal(dim1=-2, dim2=-1) if ctx.full else 1 / spread
            scores = slopes.log() - 0.5 * z * z - LOG_SQRT_2PI
            earlier = torch.nn.functional.pad(scores[..., :-1], (1, 0)).cumsum(-1)
            log_shares = (logits.unsqueeze(-1) + earlier).log_softmax(-2)
            shares = log_shares.exp()
            # Use 1 - F above the median, where F itself would round to one.
            side = 1 - 2 * ((shares * (z > 0)).sum(-2, keepdim=True) > 0.5).to(z.dtype)
            tails = side * 0.5 * torch.erfc(-side * z / math.sqrt(2))
            cdf = (shares * tails).sum(-2)
        heights = (log_shares + scores).exp()
        density = heights.sum(-2).clamp(min=torch.finfo(z.dtype).tiny)
        if draws.shape[-1] > 1:
            pull = shares * (tails - cdf.unsqueeze(-2))  # of F_d, by the log-share of a component
            if ctx.full:
                by_earlier = torch.nn.functional.pad(
                    (z.unsqueeze(-1) * spread)[..., :-1, :], (0, 0, 1, 0)
                ).cumsum(-2)
                jacobian = (
                    (heights / slopes).unsqueeze(-1) * spread - pull.unsqueeze(-1) * by_earlier
                ).sum(-3)
            else:
                jacobian = -pull.mT @ (z * slopes)
            gradient = torch.linalg.solve_triangular(
                (jacobian / density.unsqueeze(-1)).mT,
                gradient.unsqueeze(-1),
                upper=True,
                unitriangular=True,
            ).squeeze(-1)
        return None, *torch.autograd.grad(cdf, parameters, -gradient / density), None
