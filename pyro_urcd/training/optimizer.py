"""SOAP: Adam in the eigenbasis of each weight matrix's gradient covariances.

See Vyas et al., "SOAP: Improving and Stabilizing Shampoo using Adam" (2024). On small networks
it reaches a given loss in far fewer steps than Adam, and torch does not ship it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import internals

_MOMENTUM, _MEMORY = 0.9, 0.99
_MAX_SIDE = 600  # a longer side of a matrix is left in its own basis


class _Rotation:
    """The eigenbases of one batch of matrices, on the left and on the right."""

    def __init__(self, weight: Tensor, keeps_rows: bool) -> None:
        is_matrix = weight.dim() in (2, 3) and min(weight.shape[-2:]) > 1
        sides = (-1,) if keeps_rows else (-2, -1)
        self.sides = [side for side in sides if is_matrix and weight.shape[side] <= _MAX_SIDE]
        self.covariance = {
            s: weight.new_zeros(*weight.shape[:-2], weight.shape[s], weight.shape[s])
            for s in self.sides
        }
        self.basis = {
            s: torch.eye(weight.shape[s]).to(weight).expand_as(self.covariance[s])
            for s in self.sides
        }

    def into(self, matrix: Tensor) -> Tensor:
        for side, basis in self.basis.items():
            matrix = basis.mT @ matrix if side == -2 else matrix @ basis
        return matrix

    def back(self, matrix: Tensor) -> Tensor:
        for side, basis in self.basis.items():
            matrix = basis @ matrix if side == -2 else matrix @ basis.mT
        return matrix

    def observe(self, gradient: Tensor) -> None:
        for side, covariance in self.covariance.items():
            covariance.lerp_(gradient @ gradient.mT if side == -2 else gradient.mT @ gradient, 0.03)

    def refresh(self, mean: Tensor, square: Tensor) -> None:
        """Take one step of orthogonal iteration, and carry Adam's moments to the new bases."""
        for side, old in self.basis.items():
            covariance = self.covariance[side]
            size = covariance.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None] + 1e-30
            image = (covariance / size) @ old + 1e-6 * old
            order = (old * image).sum(-2, keepdim=True).argsort(descending=True)
            new = torch.linalg.qr(image.gather(-1, order.expand_as(image))).Q
            turn = old.mT @ new
            mean.copy_(turn.mT @ mean if side == -2 else mean @ turn)
            square.copy_(turn.square().mT @ square if side == -2 else square @ turn.square())
            self.basis[side] = new


class Soap:
    """Updates `parameters` in place. Gradient spikes are clipped, and non-finite ones dropped.

    Args:
        keep_rows: For each parameter, whether its rows stay in their own basis.
    """

    def __init__(
        self, parameters: Sequence[Tensor], decays: Sequence[float], keep_rows: Sequence[bool]
    ) -> None:
        self.parameters, self.decays, self.steps = list(parameters), decays, 0
        self.rotations = [_Rotation(*pair) for pair in zip(parameters, keep_rows, strict=True)]
        self.means = [torch.zeros_like(p) for p in self.parameters]
        self.squares = [torch.zeros_like(p) for p in self.parameters]
        self.usual_norm = self.parameters[0].new_zeros(())

    def _clip(self, gradients: list[Tensor]) -> list[Tensor]:
        """Scale so that the usual norm is one, whatever the loss's units, and none exceeds 3."""
        norm = torch.stack(internals.foreach_norm(gradients)).norm().nan_to_num(0, 0)
        self.usual_norm = torch.where(self.usual_norm > 0, self.usual_norm, norm)
        clipped = norm.minimum(3 * self.usual_norm)
        self.usual_norm = self.usual_norm.lerp(clipped, 0.05)
        factor = (clipped / norm / self.usual_norm).nan_to_num(0, 0)
        return [g.nan_to_num_(0, 0, 0) for g in internals.foreach_mul(gradients, factor)]

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], learning_rate: float) -> None:
        self.steps += 1
        gradients = self._clip(list(gradients))
        refresh = (
            self.steps in (1, 2, 4, 8, 16) or self.steps % (20 if self.steps < 200 else 40) == 0
        )
        for rotation, gradient, mean, square in zip(
            self.rotations, gradients, self.means, self.squares, strict=True
        ):
            if self.steps < 20 or self.steps % 2 == 0:
                rotation.observe(gradient)
            if refresh:
                rotation.refresh(mean, square)
        rotated = [r.into(g) for r, g in zip(self.rotations, gradients, strict=True)]
        internals.foreach_lerp_(self.means, rotated, 1 - _MOMENTUM)
        internals.foreach_lerp_(self.squares, internals.foreach_mul(rotated, rotated), 1 - _MEMORY)
        updates = [
            rotation.back((square + 1e-16).rsqrt_().mul_(mean))
            for rotation, mean, square in zip(self.rotations, self.means, self.squares, strict=True)
        ]
        unbias = (1 - _MEMORY**self.steps) ** 0.5 / (1 - _MOMENTUM**self.steps)
        internals.foreach_mul_(self.parameters, [1 - learning_rate * d for d in self.decays])
        internals.foreach_add_(self.parameters, updates, alpha=-learning_rate * unbias)
