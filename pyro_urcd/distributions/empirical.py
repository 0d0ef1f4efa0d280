"""Mixtures of empirical measures, bare or smoothed."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import pyro.distributions as dist
import torch
from pyro.distributions.score_parts import ScoreParts
from torch import Tensor
from torch.distributions import biject_to, constraints, transform_to
from torch.nn.utils.rnn import pad_sequence

from ..internals import all_true
from . import atoms as exact
from .components import mixture_batch_shape
from .gaussian import GaussianMixture, normal_rule
from .mixture import SoftmaxMixture
from .tensors import (
    as_floats,
    broadcast_shapes,
    compact,
    needs_gradient,
    row_numbers,
    safe_log,
    safe_logsumexp,
    take,
)


class _OnAtoms(constraints.Constraint):
    """The finite set of a mixture's atoms."""

    is_discrete = True

    def __init__(self, atoms: Tensor, weights: Tensor, event_dim: int) -> None:
        self.atoms, self.weights, self.event_dim = atoms, weights, event_dim

    def check(self, value: Tensor) -> Tensor:
        return exact.mass_by_component(self.atoms, self.weights, value, self.event_dim).sum(-1) > 0

    def __repr__(self) -> str:
        return "OnAtoms(no density; give EmpiricalMixture a bandwidth to smooth it)"


@biject_to.register(_OnAtoms)
@transform_to.register(_OnAtoms)
def _no_bijection(constraint: _OnAtoms) -> NoReturn:
    raise ValueError(
        "bare atoms have no density for continuous inference. Smooth them with bandwidth=, "
        "or enumerate the site"
    )


class EmpiricalMixture(SoftmaxMixture):
    """The mixture `Σₙ softmax(logits)ₙ · Σ_q weightsₙq · δ(atomsₙq)`.

    Bare atoms are a discrete law, and `log_prob` is a log-mass. With a `bandwidth`, each atom
    becomes a Gaussian and the law has a density. Batch shapes broadcast.

    Args:
        logits: Unnormalised log-weights of the components, `(..., N)`.
        atoms: `(..., N, Q)`, or `(..., N, Q, D)` with `event_dim=1`; or a list of N
            samples of different lengths.
        event_dim: 0 for scalar events, 1 for vectors.
        weights: Non-negative weights of the atoms, `(..., N, Q)` or a list like `atoms`.
            They are normalised within each component. Equal by default.
        bandwidth: The standard deviation of each atom's Gaussian, broadcast against `atoms`.
        discrete: Declares that the latent which bare atoms are a guide for is itself
            discrete. For a continuous latent the ELBO would be no bound, so it is refused.
    """

    def __init__(
        self,
        logits: Tensor,
        atoms: Tensor | Sequence[Any],
        event_dim: int = 0,
        *,
        weights: Tensor | Sequence[Any] | None = None,
        bandwidth: Tensor | float | None = None,
        discrete: bool = False,
        validate_args: bool | None = None,
    ) -> None:
        if event_dim not in (0, 1):
            raise ValueError(f"event_dim must be 0 or 1, got {event_dim}")
        atoms, weights = pad_samples(atoms, weights)
        if atoms.dim() < 2 + event_dim or atoms.shape[-1 - event_dim] == 0:
            wanted = "(..., N, Q, D)" if event_dim else "(..., N, Q)"
            raise ValueError(f"atoms must have shape {wanted} with Q > 0, got {tuple(atoms.shape)}")
        self.logits, floats = as_floats(logits, atoms)
        # Bare integer atoms stay integers, so that their draws can index.
        bare_integers = bandwidth is None and not atoms.is_floating_point()
        self.atoms = compact(atoms.to(floats.device) if bare_integers else floats, 2 + event_dim)
        shape = atoms.shape[: atoms.dim() - event_dim]
        self._equal_weights = weights is None
        if weights is None:
            self.weights = self.logits.new_full((), 1 / shape[-1]).expand(shape[-2:])
        else:
            if weights.shape[-2:] != shape[-2:]:
                raise ValueError(f"weights has shape {tuple(weights.shape)}, atoms {tuple(shape)}")
            weights = weights.to(self.logits)
            self.weights = compact(weights / weights.abs().sum(-1, keepdim=True), 2)
            shape = broadcast_shapes(shape, weights.shape)
        self.bandwidth, self.discrete, self.has_rsample = None, discrete, bandwidth is not None
        if bandwidth is not None:
            self.bandwidth = as_floats(floats, bandwidth)[1].to(floats)
            if (
                broadcast_shapes(self.bandwidth.shape, atoms.shape)[-2 - event_dim :]
                != atoms.shape[-2 - event_dim :]
            ):
                raise ValueError(
                    f"bandwidth has shape {tuple(self.bandwidth.shape)}, atoms {tuple(atoms.shape)}"
                )
            shape = broadcast_shapes(
                shape, self.bandwidth.shape[: max(self.bandwidth.dim() - event_dim, 0)]
            )
        batch_shape = mixture_batch_shape(self.logits, shape[:-1], "atoms")
        self._set_shapes(batch_shape, atoms.shape[atoms.dim() - event_dim :], validate_args)

    @property
    def arg_constraints(self) -> dict[str, Any]:  # type: ignore[override]
        checks = {**SoftmaxMixture.arg_constraints, "atoms": constraints.real}
        if not self._equal_weights:
            checks["weights"] = constraints.nonnegative
        return checks if self.bandwidth is None else {**checks, "bandwidth": constraints.positive}

    @staticmethod
    def infer_shapes(**shapes: Any) -> tuple[torch.Size, torch.Size]:
        atoms = torch.Size(shapes["atoms"])
        cut = len(atoms) - (shapes.get("event_dim") == 1)
        components = broadcast_shapes(atoms[:cut], shapes.get("weights", ()))[:-1]
        return broadcast_shapes(shapes["logits"], components)[:-1], atoms[cut:]

    def smooth(self, bandwidth: Tensor | float) -> "EmpiricalMixture":
        """The same mixture with a Gaussian of standard deviation `bandwidth` on each atom."""
        return self._with(self.atoms, self.event_dim, bandwidth).expand(self.batch_shape)

    def _with(self, atoms: Tensor, event_dim: int, bandwidth: Any) -> "EmpiricalMixture":
        return EmpiricalMixture(
            self.logits,
            atoms,
            event_dim,
            weights=None if self._equal_weights else self.weights,
            bandwidth=bandwidth,
            discrete=self.discrete,
            validate_args=self._validate_args,
        )

    @property
    def components(self) -> SoftmaxMixture:
        logits, atoms = safe_log(self.weights), self.atoms.to(self.logits.dtype)
        if self.bandwidth is None:
            points = dist.Delta(atoms, event_dim=self.event_dim, validate_args=False)
            return SoftmaxMixture(logits, points, validate_args=False)
        return GaussianMixture(logits, atoms, self.bandwidth, self.event_dim, validate_args=False)

    @constraints.dependent_property
    def support(self) -> Any:
        if self.bandwidth is None:
            return _OnAtoms(self.atoms.detach(), self.weights.detach(), self.event_dim)
        return constraints.real_vector if self.event_shape else constraints.real

    @property
    def has_enumerate_support(self) -> bool:
        """Bare atoms can be enumerated when the whole batch shares them."""
        shared = self.atoms.shape[: -2 - self.event_dim].numel() == 1
        return self.bandwidth is None and shared and self.weights.shape[:-2].numel() == 1

    def enumerate_support(self, expand: bool = True) -> Tensor:
        if not self.has_enumerate_support:
            raise NotImplementedError("only bare atoms that the batch shares can be enumerated")
        points = self.atoms.detach().reshape(-1, *self.event_shape)[self.weights.flatten() > 0]
        return self._lay_out(points.unique(dim=0), expand)

    def _draw(self, index: Tensor) -> Tensor:
        size = self.weights.shape[-1]
        if self._equal_weights:
            atom = torch.randint(size, index.shape, device=index.device)
        else:
            # One search serves all components: row r of the cumulative weights spans (r, r + 1].
            cumulative = self.weights.double().cumsum(-1)
            rows = row_numbers(cumulative.shape[:-1], index.device)
            table = (cumulative / cumulative[..., -1:] + rows.unsqueeze(-1)).flatten()
            row = take(rows, index)
            uniform = torch.rand(index.shape, dtype=table.dtype, device=index.device)
            atom = (
                torch.searchsorted(table, row + uniform.clamp(max=1 - 1e-8), right=True)
                - row * size
            )

        def drawn(table: Tensor) -> Tensor:
            axis = -2 - self.event_dim
            table = table.expand(*table.shape[:axis], *self.atoms.shape[axis:])
            return take(table.flatten(axis, axis + 1), index * size + atom, self.event_dim)

        points = drawn(self.atoms)
        if self.bandwidth is None:
            return points
        return torch.addcmul(points, drawn(self.bandwidth), torch.randn_like(points))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws with unbiased first derivatives, for smoothed atoms."""
        if self.bandwidth is None:
            raise NotImplementedError("bare atoms have no rsample; smooth them with bandwidth=")
        draws = self.sample(sample_shape)
        if needs_gradient(self.logits, self.atoms, self.weights, self.bandwidth):
            return self.as_gaussians().reparameterize(draws)
        return draws

    def _validate_sample(self, value: Tensor) -> None:
        if (
            self.bandwidth is None
            and value.shape[value.dim() - self.event_dim :] == self.event_shape
        ):
            if not all_true(self.support.check(self._like_atoms(value))):
                raise ValueError(
                    "value is not one of the atoms, and bare atoms have no density. To score "
                    "continuous values, smooth them: pass bandwidth= or call .smooth(bandwidth)"
                )
        else:
            super()._validate_sample(value)

    def _like_atoms(self, value: Tensor) -> Tensor:
        """Round a value as the atoms were rounded, so that equal numbers compare equal."""
        return value.to(self.atoms.dtype) if self.atoms.is_floating_point() else value

    def _log_prob(self, value: Tensor) -> Tensor:
        if self.bandwidth is not None:
            return super()._log_prob(value)
        mass = exact.mass_by_component(
            self.atoms, self.weights, self._like_atoms(value), self.event_dim
        )
        return safe_logsumexp(self.logits.log_softmax(-1) + safe_log(mass))

    def score_parts(self, value: Tensor) -> ScoreParts:
        """Pyro calls this for the sites of a guide only."""
        if self.bandwidth is None and not self.discrete:
            raise ValueError(
                "bare atoms as the guide of a continuous latent give no valid ELBO. Smooth them "
                "with bandwidth=, or pass discrete=True if the model's site is discrete"
            )
        return super().score_parts(value)

    def to_event(self, reinterpreted_batch_ndims: int | None = None) -> Any:
        result = super().to_event(reinterpreted_batch_ndims)
        if result is self or self.bandwidth is not None or self.discrete:
            return result
        return _UndeclaredAtoms(self, result.reinterpreted_batch_ndims)

    def _cdf(self, value: Tensor) -> Tensor:
        if self.bandwidth is not None:
            return super()._cdf(value)
        return exact.cdf(self._weights, self.atoms, self.weights, self._like_atoms(value))

    def _icdf(self, q: Tensor) -> Tensor:
        if self.bandwidth is not None:
            return self.as_gaussians()._icdf(q)
        return exact.quantile(self._weights, self.atoms, self.weights, q)

    def as_gaussians(self) -> GaussianMixture:
        """The smoothed mixture with each of its N·Q atoms as a component."""
        if self.bandwidth is None:
            raise ValueError("bare atoms are not Gaussians; call .smooth(bandwidth) first")
        logits = self.logits.log_softmax(-1).unsqueeze(-1) + safe_log(self.weights)
        axis = -2 - self.event_dim
        loc, scale = (
            t.flatten(axis, axis + 1) for t in torch.broadcast_tensors(self.atoms, self.bandwidth)
        )
        flat = GaussianMixture(logits.flatten(-2), loc, scale, self.event_dim, validate_args=False)
        return flat.expand(self.batch_shape)

    def _marginal(self, index: int | list[int]) -> "EmpiricalMixture":
        bandwidth = self.bandwidth
        if bandwidth is not None:
            bandwidth = bandwidth.expand(*bandwidth.shape[:-1], *self.event_shape)[..., index]
        return self._with(self.atoms[..., index], int(isinstance(index, list)), bandwidth)

    def _quadrature(self, num_points: int) -> Iterator[tuple[Tensor, Tensor]]:
        axis, weights = -1 - self.event_dim, self.weights.movedim(-1, 0)
        if self.bandwidth is None:
            yield self.atoms.movedim(axis, 0), weights
            return
        rule = normal_rule(max(num_points // len(weights), 64), self.event_shape.numel())
        for node, share in zip(*(t.to(self.atoms) for t in rule), strict=True):
            yield (self.atoms + node * self.bandwidth).movedim(axis, 0), weights * share


class _UndeclaredAtoms(dist.Independent):
    """Keeps bare atoms out of guides after `to_event`, which would drop their refusal."""

    def score_parts(self, value: Tensor) -> ScoreParts:
        return self.base_dist.score_parts(value)


def pad_samples(atoms: Any, weights: Any) -> tuple[Tensor, Tensor | None]:
    """Stack samples of different lengths, padding each with weightless copies of an atom."""
    if not isinstance(atoms, list | tuple):
        return torch.as_tensor(atoms), None if weights is None else torch.as_tensor(weights)
    samples = [torch.as_tensor(sample) for sample in atoms]
    if not samples or any(sample.dim() == 0 or not len(sample) for sample in samples):
        raise ValueError("atoms must be a list of samples, each with at least one point")
    if len({sample.shape[1:] for sample in samples}) > 1:
        raise ValueError("atoms holds samples whose points differ in shape")
    lengths = [len(sample) for sample in samples]
    longest = max(lengths)
    padded = torch.stack(
        [torch.cat([s, s[:1].expand(longest - len(s), *s.shape[1:])]) for s in samples]
    )
    if weights is None and min(lengths) == longest:
        return padded, None
    if weights is None:
        weights = [torch.ones(length, device=padded.device) for length in lengths]
    if min(lengths) < longest and [len(part) for part in weights] != lengths:
        raise ValueError("weights must have one entry for each atom")
    return padded, pad_sequence(as_floats(*weights), batch_first=True)
