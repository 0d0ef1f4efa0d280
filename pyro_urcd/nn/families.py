"""The interface of a component family, and the families that stay fixed (eq. 4)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ..data.arrays import as_numbers
from ..distributions import EmpiricalMixture, Pushforward, SoftmaxMixture
from ..distributions.empirical import pad_samples


class Family(nn.Module):
    """Turns a network's outputs into a mixture.

    Attributes:
        num_outputs: How many numbers the network must give for each input.
        event_shape: The shape of one outcome.
        num_shifts: How many coordinates move with the law's linear trend.
        has_likelihood: Whether `log_prob` is finite on outcomes that were not seen.
        can_pool: Whether several members' mixtures can be joined into one.
    """

    num_outputs: int
    event_shape: torch.Size
    num_shifts = 0
    has_likelihood = True
    can_pool = True

    def forward(self, outputs: Tensor, shift: Tensor) -> tuple[Tensor, ...]:
        """The logits `(..., N)`, then any parameters `(..., N, *)` that move with the input."""
        return (outputs,)

    def mixture(self, logits: Tensor, *parameters: Tensor) -> Distribution:
        """The distribution with those parameters, which are valid by construction."""
        raise NotImplementedError

    @property
    def dtype(self) -> torch.dtype:
        """The precision that outcomes need."""
        kinds = {buffer.dtype for buffer in self.buffers()}
        return torch.float64 if torch.float64 in kinds else torch.get_default_dtype()

    def prepare(self, draws: Tensor) -> Tensor:
        """Outcomes `(n, S, *event)` as they are trained on."""
        return draws

    def locations(self, draws: Tensor) -> Tensor | None:
        """The outcomes `(n, S, num_shifts)` on the scale of the trend, or None for no trend."""
        return None

    def calibrate(self, draws: Tensor, shift: Tensor) -> None:
        """Take the scale and the starting point from outcomes and their trend."""


class FixedComponents(Family):
    """Weights over given components.

    Args:
        components: Any distribution with batch shape `(N,)`, on the device of the data.
    """

    def __init__(self, components: Distribution) -> None:
        super().__init__()
        if len(components.batch_shape) != 1:
            raise ValueError(
                f"components must have batch shape (N,), got {tuple(components.batch_shape)}"
            )
        self.components, self.has_likelihood = components, not isinstance(components, Pushforward)
        self.num_outputs, self.event_shape = components.batch_shape[0], components.event_shape

    def mixture(self, logits: Tensor, *parameters: Tensor) -> Distribution:
        return SoftmaxMixture(logits, self.components, validate_args=False)


class FixedAtoms(Family):
    """Weights over given empirical measures: the paper's model.

    Args:
        atoms: `(N, Q)`, `(N, Q, D)`, or a list of N samples of different lengths.
        weights: Weights of the atoms, as in `EmpiricalMixture`.
        bandwidth: Smooths the atoms, so that the law has a density.
    """

    atoms: Tensor
    weights: Tensor | None

    def __init__(self, atoms: Any, *, weights: Any = None, bandwidth: float | None = None) -> None:
        super().__init__()
        atoms, weights = pad_samples(atoms, weights)
        if atoms.dim() not in (2, 3):
            raise ValueError(f"atoms must have shape (N, Q) or (N, Q, D), got {tuple(atoms.shape)}")
        self.register_buffer("atoms", atoms.detach().clone())
        self.register_buffer("weights", weights)
        self.bandwidth, self.has_likelihood = bandwidth, bandwidth is not None
        self.num_outputs, self.event_shape = len(atoms), atoms.shape[2:]
        self.mixture(atoms.new_zeros(len(atoms), dtype=torch.float32), validate=True)

    def mixture(self, logits: Tensor, *parameters: Tensor, validate: bool = False) -> Distribution:
        return EmpiricalMixture(
            logits,
            self.atoms,
            len(self.event_shape),
            weights=self.weights,
            bandwidth=self.bandwidth,
            discrete=self.has_likelihood,
            validate_args=validate,
        )


class Labels(FixedAtoms):
    """Probabilities of a finite set of outcomes, each a component of one atom.

    Args:
        values: The outcomes, `(K,)` or `(K, D)`.
    """

    def __init__(self, values: Any) -> None:
        super().__init__(as_numbers("values", values).unsqueeze(1))
        self.has_likelihood = True
        self.prior: Tensor = nn.Buffer(torch.zeros(self.num_outputs))

    def forward(self, outputs: Tensor, shift: Tensor) -> tuple[Tensor, ...]:
        return (outputs + self.prior,)

    def calibrate(self, draws: Tensor, shift: Tensor) -> None:
        self.prior = log_frequencies(draws, self.atoms[:, 0]).to(self.prior)


def log_frequencies(draws: Tensor, values: Tensor) -> Tensor:
    """The smoothed share of outcomes `(n, S, *event)` that equal each of `values`."""
    flat = draws.flatten(0, 1)
    some = flat[:: len(flat) * len(values) // 10**7 + 1].unsqueeze(1)
    counts = (some == values).reshape(len(some), len(values), -1).all(-1).sum(0)
    return (counts + 0.5).log().log_softmax(0)
