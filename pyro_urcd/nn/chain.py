"""A joint law as a chain of one-dimensional mixtures, each given the earlier coordinates."""

from collections.abc import Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints

from ..data.supports import Support
from ..distributions.intervals import interior
from ..distributions.kernels import invert_lower
from ..distributions.tensors import broadcast_shapes
from .moving import Moving, MovingGaussians, correlation_factor
from .network import ResidualNetwork

_CONTEXT, _WIDTH = 32, 64
_MAX_LINKS = 64  # each coordinate has a network of its own


class Chain(Moving):
    """The disintegration `p(y | x) = Π_d p(y_d | x, y_<d)`, with a Gaussian mixture in each link.

    It follows curved and multimodal laws better than one joint mixture. It has exact densities
    and draws, but no moments, marginals or quantiles.

    Args:
        num_components: The number of Gaussians in each link.
        event_shape: `(D,)`.
        support: A continuous constraint onto which the law is carried.
    """

    can_pool = False

    def __init__(
        self,
        num_components: int,
        event_shape: Sequence[int],
        *,
        support: constraints.Constraint | Support | None = None,
    ) -> None:
        super().__init__(num_components, event_shape, support)
        size, self.num_outputs = self.num_shifts, _CONTEXT
        if not self.event_shape or size > _MAX_LINKS or self.support.discrete:
            raise ValueError(
                f"a Chain needs continuous vectors of at most {_MAX_LINKS} coordinates"
            )
        self.link = MovingGaussians(num_components)
        self.links = ResidualNetwork(
            _CONTEXT + size, self.link.num_outputs, width=_WIDTH, members=size, gain=1.0
        )
        self.mixing: Tensor = nn.Buffer(torch.eye(size))
        # Scaled, so that the earlier coordinates weigh as much at the start as the whole context.
        earlier = torch.ones(size, size).tril(-1)
        earlier = earlier * (_CONTEXT / earlier.sum(1, keepdim=True).clamp(min=1)).sqrt()
        self.earlier: Tensor = nn.Buffer(earlier.unsqueeze(1))

    def calibrate(self, draws: Tensor, shift: Tensor) -> None:
        self.mixing = correlation_factor(self._standardize(draws, shift)[1], 1e-3).to(self.mixing)

    def forward(self, outputs: Tensor, shift: Tensor) -> tuple[Tensor, ...]:
        origin = (self.centre + shift).expand(*outputs.shape[:-1], -1)
        return 0 * outputs[..., :1], outputs.unsqueeze(-2), origin.unsqueeze(-2)

    def mixture(self, logits: Tensor, *parameters: Tensor) -> Distribution:
        base = _Links(self, *(part.squeeze(-2) for part in parameters))
        return (
            base
            if self.transform is None
            else _Carried(base, [self.transform], validate_args=False)
        )

    def conditionals(self, context: Tensor, residuals: Tensor, link: int | None = None) -> Any:
        """The law of every whitened coordinate `(D, R)`, or of one, given rows `(R, D)`."""
        masks = self.earlier if link is None else self.earlier[link : link + 1]
        rows = torch.cat([context.expand(len(masks), -1, -1), residuals.clamp(-30, 30) * masks], -1)
        outputs = self.links(rows.to(self.earlier.dtype), link).to(residuals.dtype)
        return self.link.mixture(*self.link(outputs, outputs.new_zeros(1)))


class _Links(dist.TorchDistribution):
    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    has_rsample, support = True, constraints.real_vector

    def __init__(self, chain: Chain, context: Tensor, origin: Tensor) -> None:
        self.chain, self.context, self.origin = chain, context, origin
        self.factor = (chain.unit.unsqueeze(1) * chain.mixing).to(origin.dtype)
        super().__init__(context.shape[:-1], origin.shape[-1:], validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "_Links":
        return _Links(self.chain, self.context.expand(*batch_shape, -1), self.origin)

    def _rows(self, batch: Sequence[int]) -> Tensor:
        return self.context.expand(*batch, -1).reshape(-1, _CONTEXT)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        batch, size, parts = (*sample_shape, *self.batch_shape), self.event_shape[0], []
        for context in self._rows(batch).split(4096):
            residuals = self.origin.new_zeros(len(context), size)
            for link, unit in enumerate(torch.eye(size).to(residuals)):
                residuals = (
                    residuals + self.chain.conditionals(context, residuals, link).rsample().T * unit
                )
            parts.append(residuals)
        return self.origin + (torch.cat(parts) @ self.factor.T).reshape(*batch, size)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with torch.no_grad():
            return self.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        batch = broadcast_shapes(value.shape[:-1], self.batch_shape)
        residuals = (value - self.origin).to(self.factor) @ invert_lower(self.factor).T
        rows = residuals.expand(*batch, -1).reshape(-1, self.event_shape[0])
        scores = [
            self.chain.conditionals(context, part).log_prob(part.T).sum(0)
            for context, part in zip(self._rows(batch).split(1024), rows.split(1024), strict=True)
        ]
        return torch.cat(scores).reshape(batch) - self.factor.diag().log().sum()


class _Carried(dist.TransformedDistribution):
    """Keeps draws that rounding puts on the support's boundary from scoring NaN."""

    def log_prob(self, value: Tensor) -> Tensor:
        scores = super().log_prob(interior(value, self.transforms[0]))
        return scores.masked_fill(~self.support.check(value), -torch.inf)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "_Carried":
        return _Carried(self.base_dist.expand(batch_shape), self.transforms, validate_args=False)
