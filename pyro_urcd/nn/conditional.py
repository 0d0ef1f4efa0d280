"""The conditional law: a feature map, a network and a family of components."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from pyro.distributions import ConditionalDistribution
from torch import Tensor, nn

from ..data.arrays import as_numbers, narrow_columns, require_finite
from ..data.inputs import UNSEEN, Argument, Signature
from ..data.scaling import Standardize, Trend
from ..internals import under_transform, validated_as_usual
from . import regions
from .families import Family, Labels, label_codes
from .localization import MAX_ROWS, Localization, TrainingInputs
from .moving import MovingGaussians
from .network import ResidualNetwork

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
        self.standardize, self.training_inputs = Standardize(size), TrainingInputs()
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
            )
        )
        self.history: Any = None
        self.outcome_columns: list[str] | None = None
        # Parameters that `fit` froze when it finished, and trains again if it is called again.
        self._resting: list[str] = []

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The distribution of the outcome at each input, in the outcome's own units."""
        values = self.signature.bind(args, kwargs)
        return validated_as_usual(self.law_at(self.featurize(values), values))

    def law_at(self, features: Tensor, values: Sequence[Any] = ()) -> Any:
        """The distribution at standardised features `(*batch, k)`, read from these arguments."""
        rows = features.reshape(-1, features.shape[-1])
        outputs = [
            self._outputs(part.expand(self.members, -1, -1)) for part in rows.split(_ROWS_AT_ONCE)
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
        if any(isinstance(name, str) for name in getattr(self.components, "names", None) or ()):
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
        varies = self.standardize.factor > 0
        moved = ~varies & ~torch.isclose(numbers.double(), self.standardize.centre.double())
        several = codes.new_tensor(self.signature.num_levels) > 1
        is_new = moved.any(-1) | ((codes == UNSEEN) & several).any(-1)
        return self.training_inputs(self.scaled(numbers, codes[..., :0]), is_new, radius)

    @torch.no_grad()
    def remember(self, values: Sequence[Any], used: Tensor | None = None) -> None:
        """Keep the training inputs, or those that were `used`, for `localize`."""
        rows = torch.randperm(len(values[0]))
        rows = (rows if used is None else rows[used.cpu()[rows]])[:MAX_ROWS]
        if self.feature_map is None:
            numbers = self.raw_features(values)[0][rows]
        else:
            numbers = torch.cat(
                [
                    self.raw_features([part])[0]
                    for part in self.read_rows(values[0])[rows].split(1024)
                ]
            )
        self.training_inputs.remember(self.scaled(numbers, numbers[:, :0]))

    def read_outcomes(self, y: Any) -> Tensor:
        """Outcomes as the law's distributions take them: labels as codes, columns in order."""
        y = Argument("y", (), self.outcome_columns).ordered(y) if hasattr(y, "columns") else y
        names = getattr(self.components, "names", None)
        return label_codes("y", y, names) if names else as_numbers("y", y)

    @property
    def classes(self) -> list[Any]:
        """The labels of a classifier, in the order of `law(x).probs`."""
        if not isinstance(self.components, Labels):
            raise AttributeError("only a law over labels has classes")
        return list(self.components.names or self.components.atoms[:, 0].tolist())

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
        return read_rows(self.signature.arguments[0].ordered(x), self.feature_map).to(
            self.trend.weight.device
        )

    def featurize(self, values: Sequence[Any]) -> Tensor:
        """What the network receives: standardised numbers, then category codes."""
        return self.scaled(*self.raw_features(values))

    def scaled(self, numbers: Tensor, codes: Tensor) -> Tensor:
        numbers = self.standardize(numbers).to(self.trend.weight.dtype)
        return torch.cat([numbers, codes.to(numbers.dtype)], -1) if codes.shape[-1] else numbers

    def _outputs(self, features: Tensor) -> Tensor:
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
            *pool_members(self.components(self._outputs(features), shift), pool)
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
