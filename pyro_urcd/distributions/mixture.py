"""The softmax-weighted mixture, over any component distribution."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Distribution, constraints

from . import components as ops
from .quantiles import bisect
from .tensors import PIECE, as_floats, broadcast_shapes, pick, safe_logsumexp, weighted_sum


class _Logits(constraints.Constraint):
    """Vectors with no NaN or +inf, and at least one finite entry."""

    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        return value.amax(-1).isfinite()


class ReadsValues:
    """Lets a fitted law's distributions take outcomes as that law was given them."""

    reader: Callable[[Any, Any], Any] | None = None

    def _read(self, value: Any) -> Any:
        return value if self.reader is None else self.reader(self, value)


class SoftmaxMixture(ReadsValues, TorchDistribution):
    """The mixture `Σₙ softmax(logits)ₙ · componentsₙ`.

    Batch shapes broadcast, so one set of components can serve a whole batch of weights.

    Args:
        logits: Unnormalised log-weights, `(..., N)`. A logit of -inf removes its component.
        components: Any distribution with batch shape `(..., N)`.
    """

    _validate_args: bool
    arg_constraints: dict[str, Any] = {"logits": _Logits()}  # noqa: RUF012

    def __init__(
        self, logits: Tensor, components: Distribution, validate_args: bool | None = None
    ) -> None:
        if not isinstance(components, Distribution):
            raise TypeError(f"components must be a distribution, got {type(components).__name__}")
        (self.logits,) = as_floats(logits)
        self._components = components
        batch_shape = ops.mixture_batch_shape(self.logits, components.batch_shape, "components")
        self._set_shapes(batch_shape, components.event_shape, validate_args)

    def _set_shapes(self, batch: torch.Size, event: torch.Size, validate: bool | None) -> None:
        """Finish construction. Torch's slower validation runs only to word an error."""
        validate = self._validate_args if validate is None else validate
        super().__init__(batch, event, validate_args=validate and not self._plainly_valid())
        self._validate_args = validate

    def _plainly_valid(self) -> bool:
        return False

    @staticmethod
    def infer_shapes(**shapes: Any) -> tuple[torch.Size, torch.Size]:
        raise NotImplementedError("the shapes of a SoftmaxMixture depend on its components")

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> Self:
        """The same mixture with a larger batch shape. No parameter is copied."""
        batch_shape = torch.Size(batch_shape)
        if broadcast_shapes(self.batch_shape, batch_shape) != batch_shape:
            raise ValueError(f"cannot expand batch shape {self.batch_shape} to {batch_shape}")
        new = copy.copy(self)
        new._batch_shape = batch_shape
        return new

    @property
    def components(self) -> Distribution:
        """The components, as one distribution with batch shape `(..., N)`."""
        return self._components

    @property
    def num_components(self) -> int:
        return self.logits.shape[-1]

    @property
    def probs(self) -> Tensor:
        """The components' weights, `(*batch_shape, N)`."""
        return self._weights.expand(*self.batch_shape, -1)

    @property
    def _weights(self) -> Tensor:
        return self.logits.softmax(-1)

    @constraints.dependent_property
    def support(self) -> Any:
        return ops.joint_support(self.components)

    @property
    def has_enumerate_support(self) -> bool:
        return self.components.has_enumerate_support

    def enumerate_support(self, expand: bool = True) -> Tensor:
        values = self.components.enumerate_support(expand=False)
        return self._lay_out(values.reshape(-1, *self.event_shape), expand)

    def _lay_out(self, values: Tensor, expand: bool) -> Tensor:
        values = values.reshape(-1, *(1 for _ in self.batch_shape), *self.event_shape)
        return values.expand(-1, *self.shape()) if expand else values

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        with torch.no_grad():
            return self._draw(pick(self._weights, torch.Size(sample_shape) + self.batch_shape))

    def _draw(self, index: Tensor) -> Tensor:
        return ops.draw(self.components, index)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._as_value(self._read(value))
        if not value.numel():  # torch's constraints cannot check empty vectors
            return self._over_batch(
                self.logits.new_empty(value.shape[: value.dim() - self.event_dim])
            )
        if self._validate_args:
            self._validate_sample(value)
        return self._over_batch(self._log_prob(value))

    def _log_prob(self, value: Tensor) -> Tensor:
        scores = ops.log_prob(self.components, value.unsqueeze(-1 - self.event_dim))
        return safe_logsumexp(scores + self.logits.log_softmax(-1))

    def _as_value(self, value: Any) -> Tensor:
        return value if isinstance(value, Tensor) else as_floats(self.logits, value)[1]

    def _over_batch(self, result: Tensor, event_dim: int = 0) -> Tensor:
        """Broadcast a result, computed from unexpanded parameters, to the batch shape."""
        cut = result.dim() - event_dim
        if result.shape[:cut] == self.batch_shape:
            return result
        return result.expand(
            broadcast_shapes(result.shape[:cut], self.batch_shape) + result.shape[cut:]
        )

    def _average(self, values: Tensor, event_dim: int) -> Tensor:
        return self._over_batch(weighted_sum(self._weights, values, event_dim), event_dim)

    @property
    def mean(self) -> Tensor:
        return self._average(self.components.mean, self.event_dim)

    def _offsets(self) -> Tensor:
        """Each component's mean less the mixture's."""
        means = self.components.mean
        centre = weighted_sum(self._weights, means, self.event_dim)
        return means - centre.unsqueeze(-1 - self.event_dim)

    @property
    def variance(self) -> Tensor:
        return self._average(self.components.variance + self._offsets() ** 2, self.event_dim)

    @property
    def covariance_matrix(self) -> Tensor:
        """The covariance of a vector event, `(*batch_shape, D, D)`."""
        self._require_vector("covariance_matrix")
        offsets = self._offsets()
        between = (offsets * self._weights.unsqueeze(-1)).mT @ offsets
        return self._average(ops.covariance(self.components), 2) + between

    def marginal(self, index: int | Sequence[int]) -> "SoftmaxMixture":
        """The law of one coordinate (a scalar event) or of several (a vector event)."""
        return self._marginal(self._coordinates(index)).expand(self.batch_shape)

    def _marginal(self, index: int | list[int]) -> "SoftmaxMixture":
        return SoftmaxMixture(
            self.logits, ops.marginal(self.components, index), self._validate_args
        )

    def _require_vector(self, what: str) -> None:
        if self.event_dim != 1:
            raise ValueError(f"{what} needs a vector event, not shape {tuple(self.event_shape)}")

    def _coordinates(self, index: Any) -> int | list[int]:
        self._require_vector("choosing coordinates")
        if any(isinstance(own, str) for own in (index if isinstance(index, list) else [index])):
            raise TypeError(f"index must hold the positions of coordinates, not names: {index!r}")
        size, given = self.event_shape[0], torch.as_tensor(index)
        if (
            given.dim() > 1
            or given.dtype not in (torch.int32, torch.int64)
            or not ((-size <= given) & (given < size)).all()
            or len((given % size).unique()) != given.numel()
        ):
            raise ValueError(f"index must hold distinct coordinates below {size}, got {index}")
        return (given % size).tolist()

    def cdf(self, value: Tensor) -> Tensor:
        """`P(Y ≤ value)`, for events of one number."""
        value = self._as_value(self._read(value))
        if self.event_shape:
            return self._as_scalar("cdf").cdf(value.squeeze(-1))
        return self._over_batch(self._cdf(value))

    def _cdf(self, value: Tensor) -> Tensor:
        below = ops.cdf(self.components, value.unsqueeze(-1))
        return (self._weights * below).sum(-1).clamp(max=1)

    def icdf(self, value: Tensor) -> Tensor:
        """The smallest outcome whose cdf reaches `value`, for events of one number."""
        q = self._as_value(value).to(self.logits.device)
        if self.event_shape:
            return self._as_scalar("icdf").icdf(q).unsqueeze(-1)
        if not ((q >= 0) & (q <= 1)).all():
            raise ValueError("icdf needs probabilities between 0 and 1")
        return self._over_batch(self._icdf(q))

    def _as_scalar(self, what: str) -> "SoftmaxMixture":
        if self.event_shape != (1,):
            raise ValueError(f"{what} needs a scalar event; take marginal(i) of a vector first")
        return self.marginal(0)

    def _icdf(self, q: Tensor) -> Tensor:
        q = self._over_batch(q.to(self.logits.dtype))
        if own := getattr(self.components, "mixture_quantile", None):
            return own(self.logits, q).detach()
        support, limits = self.support, torch.finfo(q.dtype)
        with torch.no_grad():
            # A discrete cdf that equals q up to rounding has reached it.
            level = q * (1 - 4 * limits.eps) if support.is_discrete else q
            root = bisect(self._cdf, level.clamp(min=limits.tiny).contiguous())
            low, high = (0, 1) if support is constraints.boolean else (-math.inf, math.inf)
            root = torch.where(q == 0, getattr(support, "lower_bound", low), root)
            root = torch.where(q == 1, getattr(support, "upper_bound", high), root)
        return root if support.is_discrete else self._with_quantile_gradient(root, q)

    def _with_quantile_gradient(self, root: Tensor, q: Tensor) -> Tensor:
        """Give the solution of `cdf(root) = q` its implicit gradient."""
        if not torch.is_grad_enabled():
            return root
        inner = (q > 0) & (q < 1)
        point = torch.where(inner, root, root.new_zeros(()))
        gap = q - self._cdf(point)
        if not gap.requires_grad:
            return root
        with torch.no_grad():
            inner = inner & self.support.check(point)
            point = torch.where(
                inner, point, torch.distributions.biject_to(self.support)(0 * point)
            )
            density = self._log_prob(point).exp().clamp(min=torch.finfo(root.dtype).tiny)
        return root + (gap - gap.detach()) * (inner / density)

    def expectation(self, fn: Callable[[Tensor], Tensor], num_points: int = 1024) -> Tensor:
        """`E[fn(Y)]` for each member of the batch.

        Exact for atoms and other enumerable components. Gaussian components use a fixed
        quadrature rule, and all others Monte Carlo, with `num_points` points a component.

        Args:
            fn: Maps outcomes `(K, *batch, *event)` to `(K, *batch, *result)`. A batch
                dimension has size 1 where components are shared; `fn` may broadcast it.
            num_points: Points a component where the answer is not exact.
        """
        if num_points < 2:
            raise ValueError(f"num_points must be at least 2, got {num_points}")
        rank, total = len(self.batch_shape), torch.zeros(())
        for points, weights in self._quadrature(num_points):
            missing = rank + 2 + self.event_dim - points.dim()
            points = points.unflatten(0, (-1, *(1,) * missing)).movedim(rank + 1, 1)
            values = torch.as_tensor(fn(points.flatten(0, 1)))
            if values.dim() <= rank or len(values) != points.shape[:2].numel():
                raise ValueError("fn must keep the leading and batch dimensions of its argument")
            values, result_dim = values.unflatten(0, points.shape[:2]), values.dim() - rank - 1
            values = values.movedim((1, 0), (rank, rank + 1))
            total = total + weighted_sum(weights.movedim(0, -1), values, result_dim)
        return self._average(total, result_dim)

    def _quadrature(self, num_points: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Pieces of each component's points `(K, ..., N, *event)` and weights `(K, ...)`."""
        components = self.components
        if components.has_enumerate_support:
            points = components.enumerate_support(expand=False)
            yield (
                points.expand(
                    -1,
                    *points.shape[1 : -1 - self.event_dim],
                    self.num_components,
                    *self.event_shape,
                ),
                components.log_prob(points).exp(),
            )
            return
        draw = components.rsample if components.has_rsample else components.sample
        weights = self.logits.new_full((num_points,), 1 / num_points)
        for part in weights.split(self._points_per_piece(components)):
            yield draw(part.shape), part

    @staticmethod
    def _points_per_piece(components: Distribution) -> int:
        return max(PIECE // max((components.batch_shape + components.event_shape).numel(), 1), 1)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}(num_components={self.num_components}, "
            f"batch_shape={tuple(self.batch_shape)}, event_shape={tuple(self.event_shape)})"
        )
