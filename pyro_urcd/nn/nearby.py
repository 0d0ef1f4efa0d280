"""Weights on the training outcomes, by the distance between learned embeddings (eq. 4)."""

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ..distributions import EmpiricalMixture
from ..distributions.kernels import LOG2_E
from ..distributions.tensors import PIECE
from .families import Family


class NearbyAtoms(Family):
    """The law `x ↦ Σₙ softmax(-‖f(x) - f(xₙ)‖)ₙ · δ(yₙ)` over the training rows `(xₙ, yₙ)`.

    `fit` learns the embedding f by the CRPS of each row's outcome, given the other rows. It is
    neighbourhood components analysis (Goldberger et al., 2004) with a proper score. The law keeps
    every training outcome and its embedding. Held-out rows set the kernel's sharpness, and the
    share of a second, broader kernel that keeps intervals wide enough.

    Args:
        num_atoms: How many equally weighted outcomes stand for each input's weights, picked by
            systematic resampling. A training set no larger than this keeps its exact weights.
        embedding_size: The length of f(x).

    Example:
        >>> x = torch.rand(200)
        >>> y = x + 0.1 * torch.randn(200)
        >>> law = urcd.fit(x, y, components=urcd.NearbyAtoms(), steps=20)
        >>> law([0.5]).num_components
        200
    """

    has_likelihood = can_pool = False

    def __init__(self, num_atoms: int = 512, embedding_size: int = 32) -> None:
        super().__init__()
        if min(num_atoms, embedding_size) < 1:
            raise ValueError("num_atoms and embedding_size must be positive")
        self.num_atoms, self.num_outputs = num_atoms, embedding_size
        self.outcomes: Tensor = nn.Buffer(torch.zeros(0))
        self.keys: Tensor = nn.Buffer(torch.zeros(0, embedding_size))
        self.weights: Tensor = nn.Buffer(torch.zeros(0))
        self.sharpness: Tensor = nn.Buffer(torch.ones(()))
        self.broad_share: Tensor = nn.Buffer(torch.zeros(()))

    @property
    def event_shape(self) -> torch.Size:  # type: ignore[override]
        return self.outcomes.shape[1:]

    @property
    def dtype(self) -> torch.dtype:
        return torch.float64  # outcomes become atoms, so none may be rounded

    def forward(self, outputs: Tensor, shift: Tensor) -> tuple[Tensor, ...]:
        if not len(self.keys):
            raise ValueError("NearbyAtoms has no outcomes yet; pass it to fit")
        queries, batch = outputs.flatten(0, -2), outputs.shape[:-1]
        if len(self.keys) <= self.num_atoms:
            return (self._masses(queries.to(self.keys)).log().to(outputs).unflatten(0, batch),)
        picks = self.outcomes.new_empty(len(queries), self.num_atoms, *self.event_shape)
        step = max(PIECE // 8 // len(self.keys), 16)
        for start in range(0, len(queries), step):
            part = slice(start, start + step)
            picks[part] = self.outcomes[self._resample(queries[part].detach().to(self.keys))]
        return outputs.new_zeros(()).expand(*batch, self.num_atoms), picks.unflatten(0, batch)

    def _masses(self, queries: Tensor) -> Tensor:
        gaps = distances(queries, self.keys)
        exponents = (gaps.amin(1, keepdim=True) - gaps).mul_(self.sharpness * LOG2_E / 3)
        root = exponents.clamp_(min=-30).exp2()
        broad, sharp = root * self.weights, root.pow(3) * self.weights
        broad = broad * (self.broad_share / broad.sum(1, keepdim=True))
        return broad.addcmul_(sharp, (1 - self.broad_share) / sharp.sum(1, keepdim=True))

    def _resample(self, queries: Tensor) -> Tensor:
        """Scalar outcomes are kept sorted, so these are the ranks of evenly spaced quantiles."""
        cumulative = self._masses(queries).cumsum_(1)
        levels = (torch.arange(self.num_atoms).to(cumulative) + 0.5) / self.num_atoms
        return torch.searchsorted(cumulative, levels * cumulative[:, -1:])

    def mixture(self, logits: Tensor, *parameters: Tensor) -> Distribution:
        atoms, event_dim = parameters[0] if parameters else self.outcomes, len(self.event_shape)
        return EmpiricalMixture(
            logits, atoms.unsqueeze(-1 - event_dim), event_dim, validate_args=False
        )


def distances(queries: Tensor, keys: Tensor) -> Tensor:
    """Euclidean distances `(B, N)`, rounded off near zero, where they would have no gradient."""
    squares = torch.addmm(keys.square().sum(1), queries, keys.T, alpha=-2)
    return squares.add_(queries.square().sum(1, keepdim=True)).clamp_(min=1e-3).sqrt_()
