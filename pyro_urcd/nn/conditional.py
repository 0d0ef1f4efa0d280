"""The conditional law: a feature map, a network and a family of components."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pyro.distributions import ConditionalDistribution
from torch import Tensor, nn

from .. import frames
from ..data.arrays import as_numbers, narrow_columns, require_finite
from ..data.categories import UNKNOWN
from ..data.inputs import Argument, Signature
from ..data.outcomes import Outcomes
from ..data.scaling import Standardize, Trend
from ..internals import all_true, under_transform, validated_as_usual
from . import regions
from .families import Family, Labels
from .localization import MAX_ROWS, InputSummary, Localization
from .moving import MovingGaussians
from .network import Fallback, ResidualNetwork

_ROWS_AT_ONCE = 4096  # keeps a large batch's activations in the cache


class ConditionalMixture(ConditionalDistribution, nn.Module):
    """The law `x ↦ Σₙ softmax(f(φ(x)))ₙ · μₙ(x)`. Calling it gives a Pyro distribution.

    `fit` builds one by itself, or trains the one that you pass as `law=`.

    Args:
        in_features: The number of features: of x, or of `feature_map(x)` if there is one.
        components: The family μ. By default, eight scalar `MovingGaussians`.
        feature_map: φ, any module from raw rows `(n, ...)` to features `(n, in_features)`.
        network: f, any module from `(n, in_features)` to `(n, components.num_outputs)`.
        width: The width of the default network, a residual MLP.
        depth: Its number of hidden layers.
        members: How many default networks are trained side by side, and then pooled.
        frequencies: How many learned waves of each feature the default network also sees. They
            help where the outcome changes sharply with a feature.
        embedding_size: The length of the vector that stands for a row's categories.
        gaps: Whether the default network is told which features are missing.

    Attributes:
        history: The losses of the last `fit`, or None.
    """

    def __init__(
        self,
        in_features: int | Signature,
        components: Family | None = None,
        *,
        feature_map: nn.Module | None = None,
        network: nn.Module | None = None,
        width: int = 64,
        depth: int = 3,
        members: int = 1,
        frequencies: int = 0,
        embedding_size: int | None = None,
        gaps: bool = False,
    ) -> None:
        nn.Module.__init__(self)
        if min(width, depth, members) < 1:
            raise ValueError("width, depth and members must be positive")
        if members > 1 and network is not None:
            raise ValueError("members applies to the default network, but network was given")
        if not isinstance(components, Family | None):
            raise TypeError(
                "components must be a family such as MovingGaussians, got "
                f"{type(components).__name__}"
            )
        if members > 1 and components is not None and not components.can_pool:
            raise ValueError(f"members must be 1 for {type(components).__name__}")
        if not isinstance(in_features, Signature):
            in_features = Signature([Argument("x", (in_features,))])
        self.signature, size = in_features, in_features.num_numbers
        self.components = MovingGaussians() if components is None else components
        self.feature_map, self.members = feature_map, members
        self.standardize = Standardize(size)
        self.input_summary = InputSummary()
        self.trend = Trend(size, self.components.num_shifts)
        self.network = (
            network
            if network is not None
            else ResidualNetwork(
                size,
                self.components.num_outputs,
                width=width,
                depth=depth,
                members=members,
                frequencies=frequencies,
                num_levels=self.signature.num_levels,
                embedding_size=embedding_size,
                gaps=gaps,
            )
        )
        self.fallback: Fallback | None = None
        self.history: Any = None
        self.outcomes = Outcomes()
        # Parameters that `fit` froze when it finished, and trains again if it is called again.
        self._resting: list[str] = []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The distribution of the outcome at each input, in the outcome's own units."""
        values = self.signature.bind(args, kwargs)
        return self._for_users(self.law_at(self.featurize(values), values))

    def _for_users(self, law: Any) -> Any:
        law.reader = self.outcomes
        return validated_as_usual(law)

    def law_at(self, features: Tensor, values: Sequence[Any] = ()) -> Any:
        """The distribution at standardised features `(*batch, k)`, read from these arguments."""
        rows = features.reshape(-1, features.shape[-1])
        outputs = [
            self.outputs(part.expand(self.members, -1, -1)) for part in rows.split(_ROWS_AT_ONCE)
        ]
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
        if any(isinstance(value, Tensor) and value.dtype == torch.float64 for value in values):
            joined = joined.double()
        parts = self.components(joined, self.trend(rows).to(joined.dtype))
        pooled = [part[0] for part in pool_members(parts, self.members)]
        batch, bounds = features.shape[:-1], {}
        if self.signature.ceiling is not None:
            argument = self.signature.arguments[self.signature.ceiling]
            ceiling = argument.read(values[self.signature.ceiling])[0].squeeze(-1)
            bounds["ceiling"] = ceiling.to(features.device).expand(batch)
        return self.components.mixture(*(p.reshape(batch + p.shape[1:]) for p in pooled), **bounds)

    def condition(self, context: Any) -> Any:
        """Pyro's name for calling the law. A tuple holds several arguments."""
        return self(context)

    @torch.no_grad()
    def interval(
        self,
        *args: Any,
        coverage: float = 0.9,
        calibration: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        """The ends of equal-tailed prediction intervals; for vectors, of each coordinate's.

        Args:
            coverage: The probability that an interval holds the outcome.
            calibration: `(*inputs, y)` for rows that training did not see. The intervals are then
                split-conformal: on exchangeable rows they cover at least this often on average,
                however wrong the law is.
        """
        regions.check_coverage(coverage)
        if any(isinstance(name, str) for names in self.outcomes.labels.values() for name in names):
            raise ValueError("text labels have no order, and so no intervals; use region")
        law = self(*args, **kwargs)
        if calibration is None:
            return regions.central_interval(law, coverage)
        return regions.conformal_interval(
            law, self(*calibration[:-1]), self.read_outcomes(calibration[-1]), coverage
        )

    @torch.no_grad()
    def region(
        self,
        *args: Any,
        coverage: float = 0.9,
        calibration: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> regions.Region:
        """The smallest sets with this coverage, which skip the gaps between modes.

        The arguments are those of `interval`.
        """
        regions.check_coverage(coverage)
        law = self(*args, **kwargs)
        if calibration is None:
            return regions.Region(law, regions.density_level(law, coverage), self.read_outcomes)
        held_out = self(*calibration[:-1])
        return regions.Region(
            law,
            regions.conformal_level(law, held_out, self.read_outcomes(calibration[-1]), coverage),
            self.read_outcomes,
        )

    @torch.no_grad()
    def localize(self, *args: Any, radius: float | None = None, **kwargs: Any) -> Localization:
        """How far inputs lie from the training set, and which are where the law was validated."""
        numbers, codes = self.raw_features(self.signature.bind(args, kwargs))
        moved = self.standardize.has_moved(numbers)
        features, size = self.scaled(numbers, codes), numbers.shape[-1]
        return self.input_summary(features[..., :size], self.gaps(features), moved.any(-1), radius)

    @torch.no_grad()
    def remember(self, values: Sequence[Any], rows: Tensor | None = None) -> None:
        """Summarise the training inputs, or these distinct `rows` of them, for `localize`."""
        rows = torch.arange(len(values[0])) if rows is None else rows.cpu()
        rows = rows[torch.randperm(len(rows))[:MAX_ROWS]]
        if self.feature_map is None:
            numbers, codes = (part[rows] for part in self.raw_features(values))
        else:
            parts = [self.raw_features([x]) for x in self.read_rows(values[0])[rows].split(1024)]
            numbers, codes = map(torch.cat, zip(*parts, strict=True))
        features = self.scaled(numbers, codes)
        self.input_summary.remember(features[:, : numbers.shape[1]], self.gaps(features))

    def read_outcomes(self, y: Any) -> Tensor:
        """Outcomes as the law's distributions take them: labels as codes, columns in order."""
        return self.outcomes.read("y", y, np.ndim(y) - 1 if self.components.event_shape else None)

    @property
    def classes(self) -> Any:
        """A classifier's labels, in the order of `law(x).probs`.

        For a joint outcome, a dict of the labels in each column that has them.
        """
        columns, labels = self.outcomes.columns, self.outcomes.labels
        if isinstance(self.components, Labels):
            return list(labels.get(0) or self.components.atoms[:, 0].tolist())
        if not labels:
            raise AttributeError("only a law over labels has classes")
        return {columns[index] if columns else index: list(own) for index, own in labels.items()}

    def raw_features(self, values: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """Numbers before standardisation, and category codes."""
        if self.feature_map is None:
            numbers, codes = self.signature.read(values)
        else:
            rows = self.read_rows(values[0])
            numbers = self.feature_map(rows)
            if numbers.shape[-1] != len(self.trend.weight):
                raise ValueError(
                    f"feature_map gave shape {tuple(numbers.shape)}, but in_features is "
                    f"{len(self.trend.weight)}"
                )
            codes = numbers.new_zeros(*numbers.shape[:-1], 0)
        return numbers.to(self.trend.weight.device), codes.to(self.trend.weight.device)

    def read_rows(self, x: Any) -> Tensor:
        """x as the feature map receives it."""
        x = frames.select("x", x, self.signature.arguments[0].columns)
        return read_rows(x, self.feature_map).to(self.trend.weight.device)

    def featurize(self, values: Sequence[Any]) -> Tensor:
        """What the network receives: standardised numbers, then category codes."""
        return self.scaled(*self.raw_features(values))

    def scaled(self, numbers: Tensor, codes: Tensor) -> Tensor:
        numbers = self.standardize(numbers).to(self.trend.weight.dtype)
        return torch.cat([numbers, codes.to(numbers.dtype)], -1) if codes.shape[-1] else numbers

    def gaps(self, features: Tensor) -> Tensor:
        """Which features are missing numbers or unknown categories."""
        numbers, codes = features.tensor_split([self.signature.num_numbers], -1)
        return torch.cat([numbers.isnan(), codes == UNKNOWN], -1)

    def outputs(self, features: Tensor) -> Tensor:
        """The outputs for features `(members, B, d)`; the fallback's where a gap is unusual."""
        if self.fallback is None:
            return self.main_outputs(features)
        if self.fallback.is_learning:
            return self.fallback(features)
        is_unusual = (self.gaps(features) & self.fallback.columns).any(-1, keepdim=True)
        if all_true(~is_unusual):
            return self.main_outputs(features)
        usual = self.main_outputs(features.masked_fill(is_unusual, 0))
        return torch.where(is_unusual, self.fallback(features), usual)

    def main_outputs(self, features: Tensor) -> Tensor:
        if isinstance(self.network, ResidualNetwork):
            return self.network(features)
        outputs = self.network(features[0])
        if outputs.shape != (features.shape[1], self.components.num_outputs):
            raise ValueError(
                f"network gave shape {tuple(outputs.shape)}, but the components need (n, "
                f"{self.components.num_outputs})"
            )
        return outputs.unsqueeze(0)

    def member_laws(self, features: Tensor, shift: Tensor, pool: int = 1) -> Any:
        """The laws of teams of `pool` members, for features `(members, B, d)` and their trend."""
        return self.components.mixture(
            *pool_members(self.components(self.outputs(features), shift), pool)
        )


def pool_members(parts: Sequence[Tensor], size: int) -> Sequence[Tensor]:
    """Join the mixtures `(members, B, N, *)` of each `size` members in a row, in equal shares."""
    if size == 1:
        return parts
    logits, *moving = (part.unflatten(0, (-1, size)) for part in parts)
    if not moving:  # the members weight the same components
        return [logits.log_softmax(-1).logsumexp(1) - math.log(size)]
    return [part.movedim(1, 2).flatten(2, 3) for part in (logits.log_softmax(-1), *moving)]


def read_rows(x: Any, module: nn.Module | None) -> Tensor:
    """Rows for a user's module: integers if it embeds them, otherwise its own float dtype."""
    rows = as_numbers("x", x)
    if not rows.requires_grad and not under_transform():
        require_finite(rows, "x")
    layers = [] if module is None else list(module.modules())
    if not rows.is_floating_point() and any(
        isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in layers
    ):
        return rows
    tensors = [] if module is None else [*module.parameters(), *module.buffers()]
    own = next((t.dtype for t in tensors if t.is_floating_point()), None)
    if own is not None:
        return rows.to(own)
    if isinstance(x, Tensor) and rows.is_floating_point():
        return rows
    return narrow_columns(rows)
