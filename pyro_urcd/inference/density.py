"""A model's joint density at many values of its latents at once."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.infer import config_enumerate
from pyro.infer.mcmc.util import TraceEinsumEvaluator
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import prune_subsample_sites, site_is_subsample
from torch import Tensor
from torch.distributions import Distribution, constraints

from ..simulation.call import Call
from ..simulation.runner import Runner, Values
from ..simulation.sites import blocked

# Gives a latent site its value from the stored one, with the log-Jacobian of that map.
Decoder = Callable[[Any, Tensor], tuple[Tensor, Tensor | float]]
_SCORE = "log density"


@contextmanager
def unvalidated() -> Iterator[None]:
    """Invalid parameters give NaN instead of an error, so that one bad value spoils no others."""
    before = Distribution._validate_args
    try:
        with pyro.validation_enabled(False):
            yield
    finally:
        Distribution.set_default_validate_args(before)


def _has_moving_support(fn: Any) -> bool:
    """Torch scores values outside a support wrongly, which matters where latents set it."""
    support = fn.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return any(
        isinstance(getattr(support, end, None), Tensor) for end in ("lower_bound", "upper_bound")
    )


class Scoring(Messenger):
    """Sets sites to given values, and collects each site's log-density.

    Args:
        encoded: The stored values that go through `decode`; by default all.

    Attributes:
        values: The values that were set, after decoding, and those of deterministic sites.
        terms: Each site's message and its scaled and masked log-density.
    """

    def __init__(
        self,
        stored: Mapping[str, Tensor],
        decode: Decoder | None = None,
        score: bool = True,
        encoded: Collection[str] = (),
    ) -> None:
        super().__init__()
        self.stored, self.decode, self.score, self.encoded = stored, decode, score, encoded
        self.values: Values = {}
        self.terms: list[tuple[Any, Tensor]] = []
        self.log_jacobian: Tensor | float = 0.0

    def _pyro_sample(self, msg: Any) -> None:
        name = msg["name"]
        if name not in self.stored:
            return
        value = self.stored[name]
        if self.decode is not None and name in (self.encoded or self.stored):
            value, log_jacobian = self.decode(msg, value)
            self.log_jacobian = self.log_jacobian + log_jacobian
        msg["value"] = self.values[name] = value

    def _pyro_post_sample(self, msg: Any) -> None:
        fn, value = msg["fn"], msg["value"]
        if msg["infer"].get("_deterministic"):
            self.values[msg["name"]] = value
        if msg["infer"].get("_deterministic") or site_is_subsample(msg) or not self.score:
            return
        score = fn.log_prob(value)
        if getattr(fn, "_mask", None) is None and _has_moving_support(fn):
            score = score.masked_fill(~fn.support.check(value), -torch.inf)
        self.terms.append((msg, scale_and_mask(score, msg["scale"], msg["mask"])))

    def total(self) -> Tensor:
        return sum((term.sum() for _, term in self.terms), torch.zeros(())) + self.log_jacobian

    def by_row(self, plate: str) -> Tensor:
        """For each row of a plate, the terms within it, without the plate's scaling."""
        total = torch.zeros(())
        for msg, term in self.terms:
            for frame in (f for f in msg["cond_indep_stack"] if f.name == plate):
                rows = term.movedim(frame.dim, 0).reshape(frame.size, -1).sum(1)
                total = total + rows * frame.size / (frame.full_size or frame.size)
        return total


class Density:
    """Evaluates `log p(latents, data)` in bulk, by the runner that `simulate` uses.

    Args:
        example: One value of the latents that will vary.
        fixed: Values of other latents, and the indices of subsampled plates.
        plate: Gives the density of each row of this plate, instead of the total.
        plate_nesting: If given, discrete latents without a value are summed out.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        call: Call,
        example: Values,
        fixed: Values | None = None,
        *,
        decode: Decoder | None = None,
        plate: str | None = None,
        plate_nesting: int | None = None,
    ) -> None:
        self.model, self.decode, self.plate, self.plate_nesting = (
            model,
            decode,
            plate,
            plate_nesting,
        )
        self.names = list(example)
        with blocked(), unvalidated(), torch.no_grad():
            self.runner = Runner(
                lambda values: self._run(call, values | (fixed or {})), example, [model]
            )

    def _run(self, call: Call, stored: Values) -> Values:
        scoring = Scoring(stored, self.decode, self.plate_nesting is None, self.names)
        if self.plate_nesting is None:
            with scoring:
                call(self.model)
            score = scoring.total() if self.plate is None else scoring.by_row(self.plate)
        else:
            model = poutine.enum(config_enumerate(scoring(self.model)), -1 - self.plate_nesting)
            trace = prune_subsample_sites(call(poutine.trace(model).get_trace))
            evaluator = TraceEinsumEvaluator(trace, True, self.plate_nesting)
            score = evaluator.log_prob(trace) + scoring.log_jacobian
        return {_SCORE: score}

    def evaluate(self, call: Call, latents: Values, fixed: Values | None = None) -> Tensor:
        """The log-density of each of the stacked `latents`.

        Where the model fails or gives NaN, the density is zero.
        """
        with blocked(), unvalidated():
            result = self.runner.apply(
                lambda values: self._run(call, values | (fixed or {})), latents
            )
        return result[_SCORE].nan_to_num(-torch.inf, -torch.inf, -torch.inf)
