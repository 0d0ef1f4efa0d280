"""The answer to one query of an amortized guide."""

from dataclasses import dataclass
from typing import Any

from ..execution.vmap import Values
from ..model import BoundModel, ModelStructure


@dataclass(frozen=True, eq=False, repr=False)
class Posterior:
    """Draws from the posterior of one data set, and how far they can be trusted.

    Attributes:
        samples: Draws of each latent, and of deterministic sites, `(num_samples, *site shape)`.
        corrected: Whether they were resampled by importance weights. If not, they follow the
            network, or the mixture that was adapted to the data.
        pareto_k: The tail shape of the weights, which are trustworthy up to 0.7.
        ess: Their effective sample size, before resampling.
        log_evidence: The estimate of `log p(data)`. These three are None without weights.
        problems: Why the result is not reliable; each was also raised as a warning.
        data: The observed sites' values.
        structure: What `describe` says of the model, at the arguments of training.
    """

    samples: Values
    data: Values
    structure: ModelStructure
    model: BoundModel | None
    problems: tuple[str, ...] = ()
    corrected: bool = False
    pareto_k: float | None = None
    ess: float | None = None
    log_evidence: float | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "model": None}  # a model may not be picklable

    @property
    def reliable(self) -> bool:
        """Whether no check failed. Without weights, the network's own error is unchecked."""
        return not self.problems

    def __repr__(self) -> str:
        shapes = {name: tuple(value.shape) for name, value in self.samples.items()}
        lines = [f"Posterior({shapes}), {'corrected' if self.corrected else 'uncorrected'}"]
        if self.ess is not None:
            lines.append(
                f"Pareto k {self.pareto_k:.2f}, effective size {self.ess:.0f}, log evidence "
                f"{self.log_evidence:.3f}"
            )
        return "\n".join([*lines, *(f"Unreliable: {problem}" for problem in self.problems)])
