"""A continuous law with point masses."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from .gaussian import GaussianMixture
from .mixture import ReadsValues
from .tensors import as_floats, broadcast_shapes, pick, safe_log
from .transformed import TransformedMixture


class InflatedMixture(ReadsValues, TorchDistribution):
    """The scalar law `w₀ · law(clamp(Z, low, high)) + Σₖ wₖ · δ(atomsₖ)`, with Z from `base`.

    It is a hurdle model (Cragg, 1971). `log_prob` is the log-mass at an atom, and the log-density
    elsewhere: the density with respect to Lebesgue measure plus a unit mass on each atom.

    Args:
        base: The law of Z.
        atoms: Increasing values, `(K,)`.
        logits: Unnormalised log-weights `(..., 1 + K)`: that of the base, then the atoms'.
        limits: Whether the first atom is `low`, and whether the last is `high`.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(
        self,
        base: GaussianMixture | TransformedMixture,
        atoms: Tensor,
        logits: Tensor,
        limits: Sequence[bool] = (False, False),
    ) -> None:
        self.base, self.atoms, self.limits = base, atoms, limits
        self.log_weights = logits.log_softmax(-1)
        self.dtype = torch.promote_types(atoms.dtype, logits.dtype)
        self.low = atoms[0] if limits[0] else atoms.new_tensor(-math.inf)
        self.high = atoms[-1] if limits[1] else atoms.new_tensor(math.inf)
        batch_shape = broadcast_shapes(base.batch_shape, logits.shape[:-1])
        super().__init__(batch_shape, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "InflatedMixture":
        new = copy.copy(self)
        new.base, new._batch_shape = self.base.expand(batch_shape), torch.Size(batch_shape)
        return new

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Any:
        return self.base.support

    @property
    def _share(self) -> Tensor:
        return self.log_weights[..., 0].exp()

    @property
    def probs(self) -> Tensor:
        """The weights of the base's components, then those of the atoms."""
        weights = self.log_weights.exp().expand(*self.batch_shape, -1)
        return torch.cat([weights[..., :1] * self.base.probs, weights[..., 1:]], -1)

    @property
    def masses(self) -> Tensor:
        """The probability of each atom, `(*batch_shape, K)`."""
        masses = list(self.log_weights[..., 1:].exp().expand(*self.batch_shape, -1).unbind(-1))
        if self.limits[0]:
            masses[0] = masses[0] + self._share * self.base.cdf(self.low)
        if self.limits[1]:
            masses[-1] = masses[-1] + self._share * (1 - self.base.cdf(self.high))
        return torch.stack(masses, -1)

    def _as_value(self, value: Any) -> Tensor:
        value = self._read(value)
        is_float = "float" in str(getattr(value, "dtype", ""))  # and then it keeps its precision
        like = self.atoms.to(self.dtype)
        return as_floats(value)[0].to(like.device) if is_float else as_floats(like, value)[1]

    def _rounded(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """A value `(..., 1)` and the atoms in the lower of their precisions, to be compared."""
        dtype = min(value.dtype, self.atoms.dtype, key=lambda own: own.itemsize)
        return value.to(dtype).unsqueeze(-1), self.atoms.to(dtype)

    def is_atom(self, value: Tensor) -> Tensor:
        """Whether each value is one of the atoms."""
        return torch.eq(*self._rounded(self._as_value(value))).any(-1)

    def _clamp(self, value: Tensor) -> Tensor:
        return value.to(self.dtype).clamp(self.low.to(self.dtype), self.high.to(self.dtype))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with torch.no_grad():
            draws = self._clamp(self.base.expand(self.batch_shape).sample(sample_shape))
            index = pick(self.log_weights.exp(), draws.shape)
            return torch.where(index == 0, draws, self.atoms.to(self.dtype)[index - 1])

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._as_value(value)
        hits = torch.eq(*self._rounded(value))
        is_atom = hits.any(-1)
        if self._validate_args and value.numel():
            self._validate_sample(value)
        density = self.log_weights[..., 0] + self.base.log_prob(value)
        density = density.masked_fill((value < self.low) | (value > self.high), -math.inf)
        mass = safe_log((self.masses * hits).sum(-1))
        floor = (self.log_weights[..., 1:] * hits).sum(-1)  # finite where a mass underflows
        return torch.where(is_atom, torch.maximum(mass, floor), density)

    def _unclamped_cdf(self, value: Tensor) -> Tensor:
        reached = torch.ge(*self._rounded(value))
        steps = (self.log_weights[..., 1:].exp() * reached).sum(-1)
        return (self._share * self.base.cdf(value) + steps).clamp(max=1)

    def cdf(self, value: Tensor) -> Tensor:
        """`P(Y ≤ value)`."""
        value = self._as_value(value)
        reached = torch.ge(*self._rounded(value))
        below = self._unclamped_cdf(value).masked_fill(~reached[..., 0] & self.limits[0], 0)
        return below.masked_fill(reached[..., -1] & self.limits[1], 1)

    def icdf(self, value: Tensor) -> Tensor:
        """The smallest outcome whose cdf reaches `value`."""
        q = as_floats(self.log_weights, value)[1].to(self.log_weights)
        if not ((q >= 0) & (q <= 1)).all():
            raise ValueError("icdf needs probabilities between 0 and 1")
        atoms = self.atoms.reshape(-1, *(1 for _ in self.batch_shape))
        weights, level = self.log_weights[..., 1:].exp(), q.unsqueeze(-1)
        tops = self._unclamped_cdf(atoms).movedim(0, -1)
        is_past = level > tops
        rest = (q - (weights * is_past).sum(-1)) / self._share.clamp(min=1e-30)
        eps = torch.finfo(q.dtype).eps
        rest = torch.where((q == 0) | (q == 1), q, rest.clamp(eps**2, 1 - eps))
        result = self._clamp(self.base.icdf(rest))
        is_within = ~is_past & (level > tops - weights) & (level < 1)
        atom = self.atoms.to(self.dtype)[is_within.long().argmax(-1)]
        return torch.where(is_within.any(-1), atom, result)

    def expectation(self, fn: Callable[[Tensor], Tensor], num_points: int = 1024) -> Tensor:
        """`E[fn(Y)]`, as in `SoftmaxMixture.expectation`."""
        smooth = self.base.expectation(lambda z: fn(self._clamp(z)), num_points)
        atoms = self.atoms.to(self.dtype).reshape(-1, *(1 for _ in self.batch_shape))
        values = torch.as_tensor(fn(atoms))
        weights = self.log_weights.exp().expand(*self.batch_shape, -1).movedim(-1, 0)
        weights = weights.reshape(weights.shape + (1,) * (values.dim() - weights.dim()))
        return weights[0] * smooth + (weights[1:] * values).sum(0)

    @property
    def mean(self) -> Tensor:
        return self.expectation(lambda y: y, 96)

    @property
    def variance(self) -> Tensor:
        mean = self.mean
        return self.expectation(lambda y: (y - mean) ** 2, 96)

    def as_gaussians(self) -> GaussianMixture:
        """The law before clamping, with atoms as very narrow Gaussians. The base must be one."""
        base, batch = self.base, self.batch_shape
        logits = base.logits.log_softmax(-1) + self.log_weights[..., :1]
        narrow = 1e-6 * base.scale.detach().amin(-1, keepdim=True).expand(*batch, len(self.atoms))
        pairs = (logits, self.log_weights[..., 1:]), (base.loc, self.atoms), (base.scale, narrow)
        joined = (torch.cat([t.expand(*batch, -1) for t in pair], -1) for pair in pairs)
        return GaussianMixture(*joined, validate_args=False)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        return f"InflatedMixture({self.base}, atoms={self.atoms.tolist()})"
