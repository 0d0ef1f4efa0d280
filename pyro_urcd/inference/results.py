"""The posterior of one data set."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..execution.vmap import Values
from ..model import BoundModel, ModelStructure
from .auto_mixture import AutoMixture
from .densities import FittedMixture, read_values
from .guide_checks import GuideError, verdict

_LEARNED = {"network": "the network's", "likelihood": "a learned likelihood's"}


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """Draws from the posterior of one data set, and how far they can be trusted.

    A figure that does not apply to the `method` is None.

    Attributes:
        samples: Draws of each latent, and of deterministic sites, `(num_samples, *site shape)`.
        method: "weights" for importance resampling, "chains" for Markov chains, "network" for a
            network's own draws, and "likelihood" for those under a learned likelihood.
        problems: The checks that failed; each was also raised as a warning.
        ess: The effective size of the weights, or the chains' smallest in bulk and tails.
        pareto_k: The tail shape of the weights, which are trustworthy up to 0.7.
        r_hat: The chains' largest nested R-hat, which should be at most 1.01.
        divergences: How many of the chains' trajectories diverged.
        log_evidence: The estimate of `log p(data)`. None with a flat prior, or if it is unsure.
        guide_errors: For each site of a guide that was passed in, how far it is from the draws.
        num_chains: The draws are this many runs of equal length, end to end.
        data: The observed sites' values.
        structure: What `describe` says of the model; for `amortize`, at the training arguments.
    """

    samples: Values
    data: Values
    structure: ModelStructure
    model: BoundModel | None
    method: str = "network"
    problems: tuple[str, ...] = ()
    ess: float | None = None
    pareto_k: float | None = None
    r_hat: float | None = None
    divergences: int | None = None
    log_evidence: float | None = None
    guide_errors: Mapping[str, GuideError] = field(default_factory=dict)
    num_chains: int = 1
    diverged: Tensor | None = None  # for each draw
    modes: Tensor | None = None  # the mode of each draw, if there are several
    network: Callable[[Values], Tensor] | None = None  # the log-density of uncorrected draws

    def __getstate__(self) -> dict[str, Any]:
        """A model may not be picklable, so it stays behind with all that holds it."""
        state = {name: vars(self)[name] for name in self.__dataclass_fields__}
        return state | {"model": None, "network": None}

    @property
    def corrected(self) -> bool:
        """Whether the model's own density shaped the draws."""
        return self.method not in _LEARNED

    @property
    def reliable(self) -> bool | None:
        """True if the model's density vouches for the draws, False if a check failed, else None."""
        return False if self.problems else self.corrected or None

    @cached_property
    def _fitted(self) -> FittedMixture:
        if self.model is None:
            raise ValueError("the result lost its model when it was pickled; save post.guide")
        return FittedMixture(self.model, self.samples, self.modes)

    @cached_property
    def guide(self) -> AutoMixture:
        """A Gaussian mixture fitted to the continuous latents' draws, as an ordinary guide."""
        return self._fitted.as_guide()

    def log_prob(self, values: Mapping[str, Any]) -> Tensor:
        """The log-density of that mixture, or the network's own if the draws are uncorrected.

        Args:
            values: Each continuous latent, `(*batch, *site shape)`. Other sites are ignored.
        """
        fitted = self._fitted
        latents, batch = read_values(fitted.joint.space, values)
        log_density = (self.network or fitted.log_prob)(latents)
        return (
            log_density.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
            .reshape(batch)
            .to(torch.get_default_dtype())
        )

    def __repr__(self) -> str:
        shapes = [f"{name!r}: {tuple(value.shape)}" for name, value in self.samples.items()]
        shown = ", ".join(shapes if len(shapes) <= 12 else [*shapes[:10], "…"])
        source = (
            f"by {self.method}" if self.corrected else f"uncorrected: {_LEARNED[self.method]} word"
        )
        figures = {
            "effective size {:.0f}": self.ess,
            "Pareto k {:.2f}": self.pareto_k,
            "R-hat {:.3f}": self.r_hat,
            "{} divergences": self.divergences,
            "log evidence {:.3f}": self.log_evidence,
        }
        lines = [
            f"Posterior({{{shown}}}), {'reliable, ' * bool(self.reliable)}{source}",
            ", ".join(text.format(own) for text, own in figures.items() if own is not None),
            *(f"Unreliable: {problem}" for problem in self.problems),
            verdict(self.guide_errors) if self.guide_errors else "",
        ]
        return "\n".join(filter(None, lines))
