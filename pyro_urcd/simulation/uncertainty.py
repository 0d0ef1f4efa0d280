"""Splitting a predictive law's uncertainty into what more data would remove, and the rest."""

from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ..nn import Family
from .blocks import OF
from .call import Call
from .drawing import Drawing
from .program import Program
from .runner import Values
from .sites import Site

MEAN, NOISE, INNER = f"mean{OF}", f"noise{OF}", f"inner variance{OF}"
_REPEATS = 16


class Uncertainty(NamedTuple):
    """`total = aleatoric + epistemic`: variances, or for labels entropies in nats.

    For labels, the epistemic part is the mutual information of the label and the parameters.
    """

    total: Tensor
    aleatoric: Tensor
    epistemic: Tensor


def _entropy(probs: Tensor) -> Tensor:
    return -torch.xlogy(probs, probs).sum(-1)


def _unwrapped(law: Any) -> Any:
    while isinstance(law, torch.distributions.Independent | dist.MaskedDistribution):
        law = law.base_dist
    return law


def _has_moments(site: Site) -> bool:
    try:
        return site.fn is None or (site.fn.mean is not None and site.fn.variance is not None)
    except NotImplementedError:
        return False


class Moments:
    """Reads the target's mean and noise given the parameters: the latents that rows share.

    Attributes:
        is_classifier: Whether the mean is a vector of class probabilities.
    """

    def __init__(self, program: Program, is_simplex: bool) -> None:
        self.program, self.sites = program, [program.sites[name] for name in program.targets]
        labels = (
            torch.distributions.Bernoulli,
            torch.distributions.Categorical,
            torch.distributions.OneHotCategorical,
        )
        law = _unwrapped(getattr(self.sites[0].fn, "laws", [self.sites[0].fn])[0])
        self.is_binary = isinstance(law, labels[0])
        self.has_labels = len(self.sites) == 1 and isinstance(law, labels)
        self.is_classifier = self.has_labels or (
            is_simplex and self.sites[0].kind == "deterministic"
        )
        assert program.rows is not None
        latents = {
            n for n, s in program.sites.items() if s.kind == "latent" and n not in program.targets
        }
        self.parameters = {name for name in latents if not program.rows.owns(name)}
        upstream = program.inspector.ancestry(
            frozenset().union(*(site.reads for site in self.sites))
        )
        # Latents of single rows and earlier outcomes are noise too, and must be averaged out.
        noisy = {s.site for s in upstream} - {None} - self.parameters - program.held
        self.drawn = {name for name in program.targets if not _has_moments(program.sites[name])}
        # So is bare randomness beside parameters; without them, as in dropout, it is all there is.
        bare = self.parameters and not self._repeats_exactly()
        self.repeats = _REPEATS if noisy or bare or (self.drawn and not self.has_labels) else 1

    def _repeats_exactly(self) -> bool:
        fixed = {name: self.program.sites[name].value for name in self.parameters}
        first, second = (self.program.run(fixed) for _ in range(2))
        return all(
            torch.equal(self._of(first, n)[0], self._of(second, n)[0]) for n in self.program.targets
        )

    def _of(self, drawing: Drawing, name: str) -> tuple[Tensor, Tensor]:
        law, value = drawing.laws.get(name), drawing.values[name]
        if self.has_labels:
            probs = _unwrapped(law).probs
            return (
                torch.stack([1 - probs, probs], -1) if self.is_binary else probs
            ), value.new_zeros(())
        if law is None or (self.program.sites[name].kind == "deterministic" and name != "_RETURN"):
            return value, torch.zeros_like(value)
        if name in self.drawn:
            return value, torch.zeros_like(value)
        return law.mean.expand(value.shape), law.variance.expand(value.shape)

    def read(self, drawing: Drawing, call: Call) -> Values:
        """For each target: its mean, its noise, and the variance of that estimate of the mean."""
        fixed = {name: drawing.values[name] for name in self.parameters if name in drawing.values}
        drawings = [drawing, *(self.program.run(fixed, call) for _ in range(self.repeats - 1))]
        result = {}
        for name in self.program.targets:
            means, variances = map(
                torch.stack, zip(*(self._of(d, name) for d in drawings), strict=True)
            )
            mean = means.float().mean(0) if not means.is_floating_point() else means.mean(0)
            scatter = (means - mean).square().sum(0) / max(self.repeats - 1, 1)
            result[f"{MEAN}{name}"], result[f"{INNER}{name}"] = mean, scatter / self.repeats
            result[f"{NOISE}{name}"] = (
                scatter if self.is_classifier else variances.mean(0) + scatter
            )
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

    def deviance(self, law: Any, draws: Tensor) -> Tensor:
        """A loss that is least at the mean, and weighs small values more than a square does."""
        unit = self.unit.clamp(min=1e-30)
        root = (law.mean / unit + 1e-3).sqrt()
        return ((draws / unit + 1e-3) / root + root).mean(0).sum(-1)
