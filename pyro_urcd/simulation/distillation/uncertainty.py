"""Splitting a predictive law's uncertainty into what more data would remove, and the rest."""

from typing import NamedTuple

import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn
from torch.distributions import Distribution

from ...execution.vmap import Values
from ...model.call import Call
from ...model.handler import Handler, base_of
from ...nn import Family
from ..predictor import Predictor

MEAN, NOISE, INNER = "mean", "noise", "inner variance"
_REPEATS = 16
_LABELS = torch.distributions.Categorical, torch.distributions.OneHotCategorical


class Uncertainty(NamedTuple):
    """`total = aleatoric + epistemic`: variances, or for labels entropies in nats.

    For labels, the epistemic part is the mutual information of the label and the parameters.
    """

    total: Tensor
    aleatoric: Tensor
    epistemic: Tensor


def _entropy(probs: Tensor) -> Tensor:
    return -torch.xlogy(probs, probs).sum(-1)


def _has_moments(law: TorchDistribution) -> bool:
    try:
        return law is None or (law.mean is not None and law.variance is not None)
    except NotImplementedError:
        return False


class Moments:
    """Reads the target's mean and noise given the parameters: the latents that rows share.

    Attributes:
        is_classifier: Whether the mean is a vector of class probabilities.
    """

    def __init__(self, predictor: Predictor, is_simplex: bool) -> None:
        self.predictor, targets = predictor, predictor.targets
        structure, laws = predictor.structure, predictor.model.laws
        first = laws.get(targets[0])
        law = base_of(getattr(first, "laws", [first])[0])  # an ensemble has one for each member
        self.is_binary = isinstance(law, torch.distributions.Bernoulli)
        self.has_labels = len(targets) == 1 and (self.is_binary or isinstance(law, _LABELS))
        is_computed = not structure.sites[targets[0]].support
        self.is_classifier = self.has_labels or (is_simplex and is_computed)
        latents = {*structure.names("latent"), *predictor.replayed} - set(targets)
        self.parameters = {name for name in latents if not structure.sites[name].has_rows}
        # Latents of single rows and earlier outcomes are noise too, and must be averaged out.
        is_noisy = bool(structure.ancestors(targets) - self.parameters - predictor.fixed)
        lacking = {name for name in targets if not _has_moments(laws.get(name))}
        self.drawn = lacking | {name for name in targets if not structure.sites[name].support}
        is_noisy |= bool(lacking) and not self.has_labels
        # So is bare randomness beside parameters; without them, as in dropout, it is all there is.
        is_noisy |= bool(self.parameters) and not self._repeats_exactly()
        self.repeats = _REPEATS if is_noisy else 1

    def _repeats_exactly(self) -> bool:
        held = {name: self.predictor.model.example[name] for name in self.parameters}
        first, second = (self.predictor.run(held) for _ in range(2))
        targets = self.predictor.targets
        return all(torch.equal(self._of(first, n)[0], self._of(second, n)[0]) for n in targets)

    def _of(self, run: Handler, name: str) -> tuple[Tensor, Tensor]:
        """A target's mean and variance in one run; or its value, where those are unknown."""
        law, value = run.laws.get(name), run.values[name]
        if self.has_labels:
            probs = base_of(law).probs
            return torch.stack(
                [1 - probs, probs], -1
            ) if self.is_binary else probs, value.new_zeros(())
        if law is None or name in self.drawn:
            return value, torch.zeros_like(value)
        return law.mean.expand(value.shape), law.variance.expand(value.shape)

    def read(self, run: Handler, call: Call) -> Values:
        """For each target: its mean, its noise, and the variance of that estimate of the mean."""
        held = {name: run.values[name] for name in self.parameters if name in run.values}
        targets = self.predictor.targets
        runs = [run, *(self.predictor.run(held, call, targets) for _ in range(self.repeats - 1))]
        result: Values = {}
        for name in targets:
            means, variances = map(
                torch.stack, zip(*(self._of(r, name) for r in runs), strict=True)
            )
            mean = means.mean(0) if means.is_floating_point() else means.float().mean(0)
            scatter = (means - mean).square().sum(0) / max(self.repeats - 1, 1)
            result[MEAN, name], result[INNER, name] = mean, scatter / self.repeats
            result[NOISE, name] = scatter if self.is_classifier else variances.mean(0) + scatter
        return result

    def split(self, mean: Tensor, noise: Tensor, inner: Tensor) -> Tensor:
        """Estimates `(rows, 2, *event)` of each row's aleatoric and epistemic parts."""
        mean, size = mean.double(), mean.shape[1]
        if not self.is_classifier:
            return torch.stack([noise.mean(1), mean.var(1) - inner.mean(1)], 1)
        # The entropy of an average of few draws is too low; the jackknife removes that bias.
        without = (mean.sum(1, keepdim=True) - mean).clamp(min=0) / (size - 1)
        total = size * _entropy(mean.mean(1)) - (size - 1) * _entropy(without).mean(1)
        aleatoric = (_entropy(mean) + (inner / mean.clamp(min=1e-12)).sum(-1) / 2).mean(1)
        return torch.stack([aleatoric, total - aleatoric], 1)


class PositiveMeans(Family):
    """Regresses non-negative quantities on the inputs. Only its mean is used."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.num_outputs, self.event_shape = size, torch.Size([size])
        self.unit: Tensor = nn.Buffer(torch.ones(size))

    def calibrate(self, draws: Tensor, shift: Tensor) -> None:
        self.unit = draws.flatten(0, 1).mean(0).clamp(min=0).to(self.unit)

    def forward(self, outputs: Tensor, shift: Tensor) -> tuple[Tensor, ...]:
        return outputs[..., :1] * 0, ((1 + outputs).square() * self.unit).unsqueeze(-2)

    def mixture(self, logits: Tensor, *parameters: Tensor) -> Distribution:
        return dist.Delta(parameters[0].mean(-2), event_dim=1, validate_args=False)

    def deviance(self, law: TorchDistribution, draws: Tensor) -> Tensor:
        """A loss that is least at the mean, and weighs small values more than a square does."""
        unit = self.unit.clamp(min=1e-30)
        root = (law.mean / unit + 1e-3).sqrt()
        return ((draws / unit + 1e-3) / root + root).mean(0).sum(-1)
