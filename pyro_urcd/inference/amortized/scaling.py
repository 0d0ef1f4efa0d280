"""The scale on which a network learns the latent vector."""

import torch
from torch import Tensor, nn

from ...data.scaling import median_and_spread


class LatentScaling(nn.Module):
    """`z = (x − median) / spread`, and `asinh(z)` for coordinates with heavy tails.

    Unlike `Standardize`, it is a bijection, with a Jacobian.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.centre: Tensor = nn.Buffer(torch.zeros(size))
        self.scale: Tensor = nn.Buffer(torch.ones(size))
        self.is_heavy: Tensor = nn.Buffer(torch.zeros(size, dtype=torch.bool))

    def calibrate(self, free: Tensor) -> None:
        centre, spread = median_and_spread(free)
        self.centre, self.scale = centre.to(free), torch.where(spread > 0, spread, 1).to(free)
        self.is_heavy = ((free - self.centre).abs() > 10 * self.scale).float().mean(0) > 1e-3

    def forward(self, free: Tensor) -> Tensor:
        return self.standardized(free).to(torch.get_default_dtype())

    def standardized(self, free: Tensor) -> Tensor:
        """The scaled vectors, in the precision that they come in."""
        z = (free - self.centre) / self.scale
        return torch.where(self.is_heavy, z.asinh(), z)

    def inverse(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The unscaled vectors `(..., D)`, and the log-Jacobian `(...)`."""
        log_jacobian = self.scale.log().sum().expand(vectors.shape[:-1])
        if self.is_heavy.any():
            heavy = torch.where(self.is_heavy, vectors, 0).clamp(-40, 40)
            vectors = torch.where(self.is_heavy, heavy.sinh(), vectors)
            log_jacobian = log_jacobian + heavy.cosh().log().sum(-1)
        return self.centre + self.scale * vectors, log_jacobian
