"""Drawing from a mixture in a guide so that the weights of far-apart modes can be learned.

A pathwise gradient moves weight by carrying draws from one mode to another, which draws almost
never do between far modes. These estimators compare the components directly.
"""

from collections.abc import Callable, Sequence
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions.score_parts import ScoreParts
from torch import Tensor

from ...distributions import SoftmaxMixture
from ...distributions.components import draw_chosen
from ...distributions.tensors import broadcast_shapes, pick


class _Choice(dist.Categorical):
    """The choice of a component. The mixture's own density already counts its probability."""

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "_Choice":
        return _Choice(logits=self.logits.expand(*batch_shape, -1), validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        return torch.zeros_like(super().log_prob(value))

    def score_parts(self, value: Tensor) -> ScoreParts:
        return ScoreParts(self.log_prob(value), super().log_prob(value), 0)


def sample_by_component(
    name: str, mixture: SoftmaxMixture, enumerate: str | None = "parallel"
) -> Tensor:
    """`pyro.sample` for a hand-written guide whose modes are far apart.

    Under `TraceEnum_ELBO` the loss is summed over the components, so the weights' gradient has
    little noise at any distance.

    Args:
        name: The model's site.
        mixture: A mixture whose components have `rsample`.
        enumerate: "parallel", or "sequential" for a model that cannot broadcast. None gives the
            noisier score-function estimate, for `Trace_ELBO` and `TraceGraph_ELBO`.
    """
    infer = {"is_auxiliary": True, **({"enumerate": enumerate} if enumerate else {})}
    choice = _Choice(logits=mixture.logits.expand(*mixture.batch_shape, -1), validate_args=False)
    index = pyro.sample(f"{name}_component", choice, infer=infer)
    return pyro.sample(
        name, _Chosen(mixture, index, broadcast_shapes(index.shape, mixture.batch_shape))
    )


class _Chosen(dist.TorchDistribution):
    """Draws from the components at `index`, scored by the whole mixture."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    has_rsample, support = True, property(lambda self: self.mixture.support)

    def __init__(self, mixture: SoftmaxMixture, index: Tensor, batch_shape: Sequence[int]) -> None:
        self.mixture, self.index = mixture, index
        super().__init__(torch.Size(batch_shape), mixture.event_shape, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "_Chosen":
        return _Chosen(self.mixture, self.index, batch_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return draw_chosen(
            self.mixture.components, self.index.expand((*sample_shape, *self.batch_shape))
        )

    def log_prob(self, value: Tensor) -> Tensor:
        return self.mixture.log_prob(value)


class Scored(dist.TorchDistribution):
    """A mixture as a guide's site, whose weights get their gradient from elsewhere.

    Draws carry the gradient to their component. The density is `frozen`'s, a copy without
    gradients: "sticking the landing" (Roeder et al., 2017). It also adds the gradient of `gain`,
    but not its value, to the ELBO.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    has_rsample, support = True, dist.constraints.real_vector

    def __init__(
        self,
        mixture: SoftmaxMixture,
        frozen: SoftmaxMixture,
        gain: Tensor,
        batch_shape: Sequence[int] | None = None,
    ) -> None:
        self.mixture, self.frozen, self.gain = mixture, frozen, gain
        batch = mixture.batch_shape if batch_shape is None else torch.Size(batch_shape)
        super().__init__(batch, mixture.event_shape, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "Scored":
        return Scored(self.mixture, self.frozen, self.gain, batch_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape = torch.Size(sample_shape) + self.batch_shape
        return draw_chosen(self.mixture.components, pick(self.frozen.logits.softmax(-1), shape))

    def log_prob(self, value: Tensor) -> Tensor:
        if not value.requires_grad:  # a loss that detaches the draws, as wake-sleep does
            return self.mixture.log_prob(value)
        return self.frozen.log_prob(value) - (self.gain - self.gain.detach())


def score_components(
    mixture: SoftmaxMixture,
    frozen: SoftmaxMixture,
    log_density: Callable[[Tensor], Tensor],
    train_light: bool,
) -> tuple[Tensor, Any]:
    """Each component's ELBO plus its log-weight `(..., N)`, from one draw of each.

    With `train_light`, also a term whose gradient trains the components that are seldom drawn.
    """
    log_weights = frozen.logits.log_softmax(-1)
    draws = (mixture if train_light else frozen).components.rsample().movedim(-2, 0)
    points = draws.detach().requires_grad_(train_light)
    with torch.set_grad_enabled(train_light):
        elbos = log_density(points).reshape(points.shape[:-1]) - frozen.log_prob(points)
    surrogate: Any = 0.0
    if train_light:
        slopes = torch.autograd.grad(elbos.sum(), points)[0].nan_to_num(0, 0, 0)
        shortfall = (0.5 / mixture.num_components - log_weights.exp()).clamp(min=0)
        surrogate = (shortfall * (slopes * draws).sum(-1).movedim(0, -1)).sum(-1)
    return elbos.detach().movedim(0, -1) + log_weights, surrogate


def weight_gain(mixture: SoftmaxMixture, elbos: Tensor, max_gap: float) -> Tensor:
    """A term with the weights' gradient. No ELBO counts as over `max_gap` below the best."""
    gaps = (elbos - elbos.amax(-1, keepdim=True)).nan_to_num(0).clamp(min=-max_gap)
    log_weights = mixture.logits.log_softmax(-1)
    return (log_weights.exp() * (gaps - log_weights.detach())).sum(-1)
