"""The network behind an amortized guide: from data sets to laws of the latent vector."""

from collections.abc import Sequence
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from ...data.inputs import Argument, Signature
from ...data.scaling import Standardize
from ...distributions.tensors import broadcast_shapes
from ...nn import ConditionalMixture, Family, MovingGaussians
from ...nn.network import ResidualNetwork
from .encoders import Data, Encoder
from .groups import Groups


def _calibrate(law: ConditionalMixture, features: Tensor, outcomes: Tensor) -> None:
    draws = outcomes.unsqueeze(1).double()
    law.components.locations(draws)
    law.components.calibrate(draws, law.trend.calibrate(features, draws[:, 0]))


class Estimator(nn.Module):
    """An encoder and a conditional law; with groups, a second law for each group's latents.

    Args:
        example: Data sets of the right shape.
    """

    def __init__(
        self,
        encoder: Encoder,
        family: Family,
        groups: Groups | None,
        example: Data,
        width: int,
        members: int,
    ) -> None:
        super().__init__()
        self.sizes = width, members
        self.encoder, self.local = encoder, None if groups is None else _LocalLaw(groups)
        size = self.to(example.rows.device)._statistics(example.take(slice(2))).shape[1]
        network = ResidualNetwork(
            size + encoder.num_learned,
            family.num_outputs,
            width=width,
            depth=4,
            members=members,
            gain=1.0,
            gaps=encoder.has_gaps,
        )
        self.law = ConditionalMixture(size, family, network=network).to(example.rows.device)
        self.law.members = members

    @property
    def groups(self) -> Groups | None:
        local = self.local
        return None if local is None else Groups(local.shared, local.local, local.members)

    @torch.no_grad()
    def calibrate(self, data: Data, vectors: Tensor) -> "Estimator":
        """Take all scales and trends from simulated data sets and their latents."""
        self.encoder.calibrate(data)
        if self.local is not None:
            self.local.calibrate(data, vectors)
            vectors = vectors[:, self.local.shared]
        self.law.standardize.calibrate(self._statistics(data))
        _calibrate(self.law, self.statistics(data), vectors)
        return self

    def _statistics(self, data: Data) -> Tensor:
        statistics = self.encoder.statistics(data)
        if self.local is None or self.local.is_one_each:
            return statistics
        summary = self.local.summaries(data)
        spreads = [summary[..., 0].std(1).clamp(min=1e-20).log(), *summary.mean(1).T[:2]]
        return torch.cat([torch.stack(spreads, 1), statistics], 1)

    def statistics(self, data: Data) -> Tensor:
        """The fixed features, standardised."""
        return (
            self.law.standardize(self._statistics(data))
            .clamp(-30, 30)
            .to(self.law.trend.weight.dtype)
        )

    def has_moved(self, data: Data) -> Tensor:
        """Which data sets differ in a statistic that the network ignores, as it never varied."""
        return self.law.standardize.has_moved(self._statistics(data)).any(1)

    def forward(self, data: Data, pooled: bool = True) -> Any:
        """The law of the latent vector; unless `pooled`, each member's, with a leading axis."""
        statistics = self.statistics(data)
        features = torch.cat([statistics, self.encoder.learned(data, statistics.dtype)], 1)
        if pooled or self.law.members == 1:
            shared = self.law.law_at(features)
        else:
            features = features.expand(self.law.members, -1, -1)
            shared = self.law.member_laws(features, self.law.trend(features))
        if self.local is None:
            return shared
        return _Factored(shared, self.local, self.local.features(data))


class _LocalLaw(nn.Module):
    """One law for all groups, given the shared latents, the group's data and its embedding."""

    def __init__(self, groups: Groups) -> None:
        super().__init__()
        self.shared, self.local, self.members = (nn.Buffer(part) for part in groups)
        (count, size), numbers = groups.local.shape, len(groups.shared) + 3
        self.is_one_each = bool(groups.members.bincount(minlength=count)[:count].max() <= 1)
        self.standardize = Standardize(3)
        signature = Signature([Argument("x", (numbers + 1,), levels={numbers: list(range(count))})])
        self.law = ConditionalMixture(signature, MovingGaussians(3, (size,)))

    def calibrate(self, data: Data, vectors: Tensor) -> None:
        some = slice(200_000 // len(self.local))
        data, vectors = data.take(some), vectors[some]
        self.standardize.calibrate(self.summaries(data).flatten(0, 1))
        inputs = self.inputs(vectors[:, self.shared], self.features(data))
        _calibrate(self.law, inputs.flatten(0, 1), vectors[:, self.local].flatten(0, 1))

    def summaries(self, data: Data) -> Tensor:
        """The mean, log-deviation and log-count of each group's observations, `(B, G, 3)`."""
        values, size = data.rows.flatten(1), len(self.local)
        counts = self.members.bincount(minlength=size + 1).clamp(min=1)

        def average(values: Tensor) -> Tensor:
            return (
                values.new_zeros(len(values), size + 1).index_add_(1, self.members, values) / counts
            )

        mean = average(values)
        variance = average((values - mean[:, self.members]).square())
        variance = torch.where(
            variance > 0, variance, variance.mean(1, keepdim=True).clamp(min=1e-20)
        )
        return torch.stack([mean, variance.log() / 2, counts.log().expand_as(mean)], -1)[:, :size]

    def features(self, data: Data) -> Tensor:
        numbers = (
            self.standardize(self.summaries(data)).clamp(-30, 30).to(self.law.trend.weight.dtype)
        )
        codes = torch.arange(1, len(self.local) + 1).to(numbers).expand(len(numbers), -1)
        return torch.cat([numbers, codes.unsqueeze(-1)], -1)

    def inputs(self, shared: Tensor, features: Tensor) -> Tensor:
        batch = broadcast_shapes(shared.shape[:-1], features.shape[:-2])
        shared = shared.clamp(-30, 30).unsqueeze(-2).expand(*batch, len(self.local), -1)
        return torch.cat([shared, features.expand(*batch, -1, -1)], -1)


class _Factored(TorchDistribution):
    """The shared latents, then each group's given those."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    has_rsample, support = True, dist.constraints.real_vector

    def __init__(self, shared: TorchDistribution, local: _LocalLaw, features: Tensor) -> None:
        self.shared, self.local, self.features = shared, local, features
        self.order = torch.cat([local.shared, local.local.flatten()]).argsort()
        super().__init__(shared.batch_shape, self.order.shape, validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "_Factored":
        return _Factored(self.shared.expand(batch_shape), self.local, self.features)

    def _given(self, shared: Tensor) -> Any:
        return self.local.law.law_at(self.local.inputs(shared, self.features))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shared = self.shared.rsample(sample_shape)
        return torch.cat([shared, self._given(shared).rsample().flatten(-2)], -1)[..., self.order]

    def log_prob(self, value: Tensor) -> Tensor:
        shared = value[..., self.local.shared]
        return self.shared.log_prob(shared) + self._given(shared).log_prob(
            value[..., self.local.local]
        ).sum(-1)
