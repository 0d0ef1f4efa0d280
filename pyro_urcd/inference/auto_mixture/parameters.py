"""The learnable mixtures behind `AutoMixture`."""

from collections.abc import Sequence
from typing import NamedTuple

import pyro.distributions as dist
import torch
from pyro.nn import PyroModule, PyroParam
from torch import Tensor, nn

from ...distributions import GaussianMixture, SoftmaxMixture
from ...nn import MovingGaussians
from ...transport.clusters import k_means
from .drift import UNKNOWN


class Start(NamedTuple):
    """Log-masses `(N,)`, means `(N, D)`, and Cholesky factors `(N, D, D)` or scales `(N, D)`.

    With scales go the low-rank factors `(N, D, rank)`, in their units.
    """

    log_mass: Tensor
    loc: Tensor
    frame: Tensor
    factor: Tensor


def _scale_by(frame: Tensor, vectors: Tensor) -> Tensor:
    return (frame @ vectors.unsqueeze(-1)).squeeze(-1) if frame.dim() == 3 else frame * vectors


class GlobalMixture(PyroModule):
    """A mixture measured from where it started, so that one learning rate suits any scale.

    Args:
        start: The first components.
        relative: Whether means, too, move in units of their first scale. That is too slow if the
            posterior itself moves, as it does with the model's parameters or with minibatches.
        tag: Ends the parameters' names, so that guides for other sites keep apart in the store.

    Attributes:
        state: `relative`, and a digest of the arguments that it holds for.
    """

    def __init__(self, start: Start, relative: bool, tag: str) -> None:
        super().__init__()
        count, self.size = start.loc.shape
        self.full, self.state = start.frame.dim() == 3, torch.tensor([float(relative), UNKNOWN])
        extra = torch.zeros_like(start.frame)
        if not self.full:  # a factor of zero has no gradient
            is_unset = (start.factor == 0).all(1, keepdim=True)
            noise = 0.1 * torch.randn_like(start.factor)
            extra = torch.where(is_unset, noise, start.factor * self.size**0.25)
        offsets = torch.cat([start.loc.new_zeros(count, 1 + 2 * self.size), extra.flatten(1)], 1)
        # The start is never trained. It is a parameter so that the parameter store saves it.
        first = torch.cat([start.log_mass[:, None], start.loc, start.frame.flatten(1)], 1)
        self.tag, self.names = tag, (f"start_{tag}", f"offsets_{tag}")
        for name, value in zip(self.names, (first, offsets), strict=True):
            setattr(self, name, PyroParam(value))

    @property
    def relative(self) -> bool:
        return bool(self.state[0])

    @torch.no_grad()
    def train_on(self, digest: int) -> None:
        """Note the arguments. After a change, the means move in plain units from where they are."""
        if self.state[1] not in (UNKNOWN, digest):
            start, offsets = (getattr(self, name).data for name in self.names)
            start[:, 1 : 1 + self.size] = self()[1].components.mean
            offsets[:, 1 : 1 + self.size] = 0
            self.state[0] = 0
        self.state[1] = digest

    def forward(self) -> tuple[SoftmaxMixture, SoftmaxMixture]:
        """The mixture, and a copy without gradients."""
        size = self.size
        start, offsets = getattr(self, self.names[0]).detach(), getattr(self, self.names[1])
        log_mass, loc, frame = start[:, 0], start[:, 1 : 1 + size], start[:, 1 + size :]
        logits, move, log_scale, extra = offsets.tensor_split([1, 1 + size, 1 + 2 * size], 1)
        frame = frame.unflatten(1, (size, size)) if self.full else frame
        extra = extra.unflatten(1, (size, extra.shape[1] // size))
        parts = [log_mass + logits[:, 0], loc + (_scale_by(frame, move) if self.relative else move)]
        if self.full:
            parts.append(frame @ (extra.tril(-1) / size**0.5 + log_scale.exp().diag_embed()))
        else:
            parts += [frame * log_scale.exp(), frame.unsqueeze(-1) * extra / size**0.25]
        return self._mixture(*parts), self._mixture(*(part.detach() for part in parts))

    def _mixture(
        self, logits: Tensor, loc: Tensor, spread: Tensor, factor: Tensor | None = None
    ) -> SoftmaxMixture:
        if factor is None:
            return GaussianMixture(logits, loc, scale_tril=spread, validate_args=False)
        if not factor.shape[-1]:
            return GaussianMixture(logits, loc, spread, 1, validate_args=False)
        components = dist.LowRankMultivariateNormal(loc, factor, spread**2, validate_args=False)
        return SoftmaxMixture(logits, components, validate_args=False)


class EncodedMixture(nn.Module):
    """A mixture for each row, from a linear head on the user's encoder.

    The components start spread over the unconstrained draws `prior`.
    """

    def __init__(
        self, encoder: nn.Module, rows: Sequence[Tensor], prior: Tensor, count: int, diagonal: bool
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.family = MovingGaussians(count, prior.shape[1:], diagonal=diagonal)
        self.family.calibrate(prior.unsqueeze(1), torch.zeros_like(prior))
        z = (prior - self.family.centre) / self.family.unit
        self.family.offsets = k_means(z.clamp(-5, 5), count, iterations=5)[0].to(
            self.family.offsets
        )
        self.family.log_widths -= 1  # narrow, so that each keeps to its part of the prior
        with torch.no_grad():
            features = encoder(*rows)
        if not isinstance(features, Tensor) or features.dim() != 2 or len(features) != len(rows[0]):
            raise ValueError(
                "an encoder must return one tensor of features, with shape (rows, features)"
            )
        self.head = nn.Linear(features.shape[1], self.family.num_outputs)
        self.head.weight.data *= 0.1
        nn.init.zeros_(self.head.bias)
        self.head.to(features)
        self.family.to(features)

    def forward(
        self, rows: Sequence[Tensor], batch_shape: Sequence[int]
    ) -> tuple[SoftmaxMixture, SoftmaxMixture]:
        """The mixtures, and a copy without gradients."""
        outputs = self.head(self.encoder(*rows) / self.head.in_features**0.5).reshape(
            *batch_shape, -1
        )
        parts = self.family(outputs, outputs.new_zeros(1))
        return self.family.mixture(*parts), self.family.mixture(*(part.detach() for part in parts))  # type: ignore[return-value]
