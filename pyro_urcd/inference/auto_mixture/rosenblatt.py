"""A Gaussian mixture as a bijection of standard normal noise."""

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Transform, constraints

from ...distributions import GaussianMixture
from ...distributions.kernels import LOG_SQRT_2PI

_BISECTIONS = 40


class Rosenblatt(Transform):
    """The triangular map of Rosenblatt (1952): each coordinate's quantile given the earlier ones.

    For one Gaussian it is affine. Gradients reach the noise, and not the mixture.
    """

    domain = codomain = constraints.real_vector
    bijective = True

    def __init__(self, mixture: GaussianMixture) -> None:
        super().__init__()
        self.log_weights = mixture.logits.detach().double().log_softmax(-1)
        self.loc, self.factors = mixture.loc.detach().double(), mixture.scale_tril.detach().double()
        self.parts = dist.MultivariateNormal(self.loc, scale_tril=self.factors, validate_args=False)

    def _call(self, noise: Tensor) -> Tensor:
        if len(self.loc) == 1:
            return (self.loc[0] + noise.double() @ self.factors[0].T).to(noise)
        return self._sweep(noise, is_noise=True)

    def _inverse(self, value: Tensor) -> Tensor:
        return self._sweep(value, is_noise=False)

    def _sweep(self, given: Tensor, is_noise: bool) -> Tensor:
        log_weights, means, results = self.log_weights, self.loc, []
        for axis, column in enumerate(given.double().unsqueeze(-2).unbind(-1)):
            loc, scale = means[..., axis], self.factors[:, axis, axis]
            value = _quantile(column, log_weights, loc, scale) if is_noise else column
            own = (value - loc) / scale
            results.append(value if is_noise else _normal_score(own, log_weights))
            log_weights = (log_weights - own**2 / 2 - scale.log()).log_softmax(-1)
            means = means + self.factors[:, :, axis] * own.unsqueeze(-1)
        return torch.cat(results, -1).to(given)

    def log_abs_det_jacobian(self, noise: Tensor, value: Tensor) -> Tensor:
        scores = self.parts.log_prob(value.double().unsqueeze(-2)) + self.log_weights
        base = (-0.5 * noise.double() ** 2 - LOG_SQRT_2PI).sum(-1)
        return (base - scores.logsumexp(-1)).to(noise)


def _normal_score(own: Tensor, log_weights: Tensor) -> Tensor:
    """`Φ⁻¹(Σ wₙ Φ(ownₙ))`, from the nearer tail."""
    lower, upper = (
        (log_weights.exp() * torch.special.ndtr(sign * own)).sum(-1, keepdim=True)
        for sign in (1, -1)
    )
    return torch.where(lower < upper, 1, -1) * torch.special.ndtri(
        lower.minimum(upper).clamp(min=1e-300)
    )


def _quantile(noise: Tensor, log_weights: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
    """Bisection on the logarithm of the nearer tail; a last Newton step carries the gradient."""
    sign = torch.where(noise < 0, 1, -1)
    goal = torch.special.log_ndtr(sign * noise)

    def log_tail(value: Tensor) -> Tensor:
        tails = torch.special.log_ndtr(sign * (value - loc) / scale)
        return (log_weights + tails).logsumexp(-1, keepdim=True)

    with torch.no_grad():
        low, high = (loc + scale * noise).aminmax(dim=-1, keepdim=True)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            is_below = sign * (log_tail(middle) - goal) < 0
            low, high = middle.where(is_below, low), high.where(is_below, middle)
        kernel = -(((low - loc) / scale) ** 2) / 2 - scale.log() - LOG_SQRT_2PI
        slope = sign * ((log_weights + kernel).logsumexp(-1, keepdim=True) - goal).exp()
    gap = goal - log_tail(low)
    return low + (gap - gap.detach()) / slope.where(slope != 0, 1)
