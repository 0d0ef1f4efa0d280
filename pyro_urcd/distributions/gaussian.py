"""Mixtures of Gaussians."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from ..internals import under_transform
from . import kernels
from .components import mixture_batch_shape
from .implicit import reparameterize
from .kernels import invert_lower
from .mixture import SoftmaxMixture
from .quantiles import gaussian_quantile
from .tensors import PIECE, as_floats, broadcast_shapes, compact, needs_gradient, take


class GaussianMixture(SoftmaxMixture):
    """The mixture `Σₙ softmax(logits)ₙ · Normal(locₙ, Σₙ)`.

    Give exactly one of `scale`, `scale_tril` and `whitening`. Batch shapes broadcast.

    Args:
        logits: Unnormalised log-weights, `(..., N)`.
        loc: Means: `(..., N)` for scalar events, `(..., N, D)` for vectors.
        scale: Standard deviations, broadcast against `loc`.
        event_dim: With `scale`, 0 for scalar events (the default) and 1 for vectors.
        scale_tril: Lower Cholesky factors of the covariances, `(..., N, D, D)`.
        whitening: The inverses of those factors, with which `log_prob` needs no solve.
    """

    def __init__(
        self,
        logits: Tensor,
        loc: Tensor,
        scale: Tensor | float | None = None,
        event_dim: int | None = None,
        *,
        scale_tril: Tensor | None = None,
        whitening: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        spreads = {"scale": scale, "scale_tril": scale_tril, "whitening": whitening}
        given = [name for name, value in spreads.items() if value is not None]
        if len(given) != 1:
            raise ValueError("give exactly one of scale, scale_tril and whitening")
        self._form, full = given[0], scale is None
        event_dim = int(full) if event_dim is None else event_dim
        if event_dim not in ((1,) if full else (0, 1)):
            raise ValueError(f"event_dim cannot be {event_dim} with {self._form}")
        self.logits, loc, spread = as_floats(logits, loc, spreads[self._form])
        if loc.dim() < event_dim or (full and spread.shape[-2:] != loc.shape[-1:] * 2):
            raise ValueError(
                f"loc {tuple(loc.shape)} and {self._form} {tuple(spread.shape)} do not describe "
                "vectors of one length"
            )
        shape = loc.shape
        if spread.shape != shape:
            try:
                shape = broadcast_shapes(shape, spread.shape[:-1] if full else spread.shape)
            except ValueError:
                raise ValueError(
                    f"loc {tuple(loc.shape)} and {self._form} {tuple(spread.shape)} do not "
                    "broadcast"
                ) from None
        cut = len(shape) - event_dim
        batch_shape = mixture_batch_shape(self.logits, shape[:cut], "loc")
        tail = tuple(shape)[cut - 1 :]
        self.loc = _with_tail(loc, tail)
        self._spread = _with_tail(spread, tail + tail[-1:] if full else tail)
        self._set_shapes(batch_shape, shape[cut:], validate_args)

    @property
    def arg_constraints(self) -> dict[str, Any]:  # type: ignore[override]
        spread = constraints.positive if self._form == "scale" else constraints.lower_cholesky
        return {**SoftmaxMixture.arg_constraints, "loc": constraints.real, self._form: spread}

    def _plainly_valid(self) -> bool:
        if self._form != "scale" or under_transform() or not self._spread.numel():
            return False
        total = self.logits.detach().sum().item() + self.loc.detach().sum().item()
        return math.isfinite(total) and self._spread.detach().min().item() > 0

    @staticmethod
    def infer_shapes(**shapes: Any) -> tuple[torch.Size, torch.Size]:
        matrix = shapes.get("scale_tril", shapes.get("whitening"))
        shape = broadcast_shapes(shapes["loc"], shapes["scale"] if matrix is None else matrix[:-1])
        cut = len(shape) - (matrix is not None or shapes.get("event_dim") == 1)
        return broadcast_shapes(shapes["logits"], shape[:cut])[:-1], shape[cut:]

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> Any:
        return constraints.real_vector if self.event_shape else constraints.real

    has_enumerate_support, has_rsample = False, True

    @property
    def scale(self) -> Tensor:
        """Each component's standard deviation in each coordinate."""
        return self._spread if self._form == "scale" else self.scale_tril.norm(dim=-1)

    @property
    def scale_tril(self) -> Tensor:
        """The lower Cholesky factor of each component's covariance."""
        self._require_vector("scale_tril")
        if self._form == "scale":
            return self._spread.diag_embed()
        return self._spread if self._form == "scale_tril" else invert_lower(self._spread)

    @property
    def whitening(self) -> Tensor:
        """The inverse of `scale_tril`."""
        return self._spread if self._form == "whitening" else invert_lower(self.scale_tril)

    @property
    def components(self) -> Distribution:
        if self._form == "scale":
            return dist.Normal(self.loc, self._spread, validate_args=False).to_event(self.event_dim)
        return dist.MultivariateNormal(self.loc, scale_tril=self.scale_tril, validate_args=False)

    def _draw(self, index: Tensor) -> Tensor:
        loc = take(self.loc, index, self.event_dim)
        noise = torch.randn_like(loc)
        if self._form == "scale":
            return torch.addcmul(loc, take(self._spread, index, self.event_dim), noise)
        if loc.numel() * loc.shape[-1] <= 2**17:
            return loc + (take(self.scale_tril, index, 2) * noise.unsqueeze(-2)).sum(-1)
        # Column by column, so that no matrix is copied for each draw.
        for column, factor in zip(self.scale_tril.unbind(-1), noise.unbind(-1), strict=True):
            loc = torch.addcmul(loc, take(column, index, 1), factor.unsqueeze(-1))
        return loc

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws with unbiased first derivatives to the weights, means and covariances."""
        return self.reparameterize(self.sample(sample_shape))

    def reparameterize(self, draws: Tensor) -> Tensor:
        """Attach the gradient of `rsample` to draws from this mixture."""
        if not needs_gradient(self.logits, self.loc, self._spread):
            return draws
        if self._form != "scale":
            return reparameterize(draws, self.logits, self.loc, self.whitening, True)
        if self.event_shape:
            return reparameterize(draws, self.logits, self.loc, self._spread, False)
        loc, scale = self.loc.unsqueeze(-1), self._spread.unsqueeze(-1)
        return reparameterize(draws.unsqueeze(-1), self.logits, loc, scale, False).squeeze(-1)

    def condition(self, index: int | Sequence[int], value: Tensor) -> "GaussianMixture":
        """The exact law of the other coordinates, in order, given that `Y[index] = value`.

        `value` is `(...)` for one index and `(..., len(index))` for several; its batch shape
        broadcasts with the mixture's. The result has a vector event, even of length one.
        """
        chosen, value = self._coordinates(index), self._as_value(value).to(self.loc)
        known, value = (
            ([chosen], value.unsqueeze(-1)) if isinstance(chosen, int) else (chosen, value)
        )
        rest, size = [i for i in range(self.event_shape[0]) if i not in known], len(known)
        if not rest:
            raise ValueError("index must leave at least one coordinate free")
        if value.shape[-1:] != (size,) or not value.isfinite().all():
            raise ValueError(
                f"value must hold {size} finite coordinates, got shape {tuple(value.shape)}"
            )
        offsets, loc = value.unsqueeze(-2) - self.loc[..., known], self.loc[..., rest]
        spread: dict[str, Any]
        if self._form == "scale":
            scales, spread = self._spread[..., known], {"scale": self._spread[..., rest]}
            z = offsets / scales
        else:
            factor = triangular_factor(self.scale_tril[..., known + rest, :])
            scales, spread = (
                factor.diagonal(dim1=-2, dim2=-1)[..., :size],
                {"scale_tril": factor[..., size:, size:]},
            )
            z = kernels.whiten(offsets, invert_lower(factor[..., :size, :size]))
            loc = loc + torch.einsum("...ij,...j->...i", factor[..., size:, :size], z)
        logits = self.logits - (0.5 * z * z + scales.log()).sum(-1)
        law = GaussianMixture(logits, loc, event_dim=1, validate_args=self._validate_args, **spread)
        return law.expand(broadcast_shapes(law.batch_shape, self.batch_shape))

    def _validate_sample(self, value: Tensor) -> None:
        if value.shape != self.shape() or under_transform() or math.isnan(value.detach().sum()):
            super()._validate_sample(value)

    def _log_prob(self, value: Tensor) -> Tensor:
        if value.shape[value.dim() - self.event_dim :] != self.event_shape:
            raise ValueError(
                f"value has shape {tuple(value.shape)}, but events have shape "
                f"{tuple(self.event_shape)}"
            )
        diagonal = self._form == "scale"
        value, logits, loc, spread = as_floats(value, self.logits, self.loc, self._spread)

        def score(part: Tensor) -> Tensor:
            if diagonal:
                return kernels.diagonal_log_prob(part, logits, loc, spread, self.event_dim)
            return kernels.full_log_prob(part, logits, loc, spread, self._form == "whitening")

        if value.dim() <= len(self.batch_shape) + self.event_dim:
            return score(value)
        # Many draws are scored in pieces, to bound the temporaries.
        each = broadcast_shapes(value.shape[1:], self.shape()).numel() * self.num_components
        step = max(PIECE // max(each, 1), 1)
        return (
            score(value) if len(value) <= step else torch.cat(list(map(score, value.split(step))))
        )

    def _cdf(self, value: Tensor) -> Tensor:
        z = (self.loc - value.unsqueeze(-1)) / (self._spread * math.sqrt(2))
        return (0.5 * (self._weights * z.erfc()).sum(-1)).clamp(max=1)

    def _icdf(self, q: Tensor) -> Tensor:
        q = q.to(self.loc.dtype)
        with torch.no_grad():
            root = gaussian_quantile(self._weights, self.loc, self._spread, q)
        if needs_gradient(q, self.logits, self.loc, self._spread):
            return self._with_quantile_gradient(root, q)
        return root

    def _marginal(self, index: int | list[int]) -> "GaussianMixture":
        loc, validate = self.loc[..., index], self._validate_args
        if isinstance(index, int) or self._form == "scale":
            event_dim = int(isinstance(index, list))
            return GaussianMixture(
                self.logits, loc, self.scale[..., index], event_dim, validate_args=validate
            )
        factor = triangular_factor(self.scale_tril[..., index, :])
        return GaussianMixture(self.logits, loc, scale_tril=factor, validate_args=validate)

    def _quadrature(self, num_points: int) -> Iterator[tuple[Tensor, Tensor]]:
        nodes, weights = (t.to(self.loc) for t in normal_rule(num_points, self.event_shape.numel()))
        components, full = self.components, self._form != "scale"
        nodes = nodes.reshape(-1, *(1 for _ in components.batch_shape), *self.event_shape)
        step, spread = self._points_per_piece(components), self.scale_tril if full else self.scale
        for z, part in zip(nodes.split(step), weights.split(step), strict=True):
            yield self.loc + (kernels.whiten(z, spread) if full else z * spread), part


def _with_tail(parameter: Tensor, tail: Sequence[int]) -> Tensor:
    """Give a parameter its full component and event shape, and its smallest batch shape."""
    if parameter.shape[-len(tail) :] != tail:
        parameter = parameter.expand(*parameter.shape[: -len(tail)], *tail)
    return compact(parameter, len(tail))


def triangular_factor(matrix: Tensor) -> Tensor:
    """The Cholesky factor of `matrix @ matrix.mT`, found without squaring its condition."""
    upper = torch.linalg.qr(matrix.mT).R
    return upper.mT * upper.diagonal(dim1=-2, dim2=-1).sign().unsqueeze(-2)


def normal_rule(num_points: int, size: int) -> tuple[Tensor, Tensor]:
    """Nodes `(K, size)` and weights `(K,)` that integrate against a standard normal."""
    if size == 1:
        # An even grid is as exact as Gauss-Hermite on smooth functions, and far better on steps.
        reach = min(8.0, math.sqrt(num_points))
        nodes = torch.linspace(-reach, reach, num_points, dtype=torch.float64)
        return nodes.unsqueeze(1), (-0.5 * nodes**2).softmax(0)
    half = max(num_points // 2, 2 * size)
    uniform = torch.quasirandom.SobolEngine(size, scramble=True, seed=0).draw(
        half, dtype=torch.float64
    )
    nodes = torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9))
    # Mirrored and whitened, so that polynomials up to degree three are exact.
    nodes = nodes @ invert_lower(torch.linalg.cholesky(nodes.T @ nodes / half)).T
    return torch.cat([nodes, -nodes]), nodes.new_full((2 * half,), 0.5 / half)
