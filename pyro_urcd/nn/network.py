"""The default network: residual MLPs that run side by side as one batched network."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, silu

_EMBEDDING_SIZE = 16


class Linear(nn.Module):
    """One affine map for each member: `(M, B, in)` to `(M, B, out)`."""

    def __init__(
        self, members: int, in_features: int, out_features: int, gain: float = 1.0
    ) -> None:
        super().__init__()
        weight = torch.randn(members, in_features, out_features)
        self.weight = nn.Parameter(weight * gain / max(in_features, 1) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(members, 1, out_features))

    def forward(self, x: Tensor, member: int | None = None) -> Tensor:
        """With `member`, x is `(1, B, in)` and only that member runs."""
        if member is not None:
            return torch.addmm(self.bias[member], x[0], self.weight[member]).unsqueeze(0)
        if len(x) == 1:
            return torch.addmm(
                self.bias.squeeze(0), x.squeeze(0), self.weight.squeeze(0)
            ).unsqueeze(0)
        return torch.baddbmm(self.bias, x, self.weight)


class Embedding(nn.Module):
    """Vectors for the categories of one column. Code 0, an unseen category, gets their mean."""

    def __init__(self, members: int, num_levels: int) -> None:
        super().__init__()
        self.size = min(num_levels, _EMBEDDING_SIZE)
        self.weight = nn.Parameter(0.3 * torch.randn(members, num_levels, self.size))

    def forward(self, codes: Tensor) -> Tensor:
        table = torch.cat([self.weight.mean(1, keepdim=True), self.weight], 1)
        starts = torch.arange(len(table), device=codes.device).unsqueeze(1) * table.shape[1]
        return embedding(codes.long() + starts, table.flatten(0, 1))


class Waves(nn.Module):
    """Cosines of each feature, with learned frequencies from slow to fast and learned phases."""

    def __init__(self, members: int, in_features: int, count: int) -> None:
        super().__init__()
        shape = (members, 1, count, in_features)
        ladder = (torch.arange(count).unsqueeze(1) + torch.rand(shape)) / count
        self.frequency = nn.Parameter(80**ladder)
        self.phase = nn.Parameter(2 * torch.pi * torch.rand(shape))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.phase, self.frequency, x.unsqueeze(-2)).cos().flatten(-2) * 0.3


class ResidualNetwork(nn.Module):
    """Maps `(members, B, in_features + len(num_levels))` to `(members, B, out_features)`.

    The last `len(num_levels)` columns are category codes. The output starts at zero. A small
    `gain` in the first layer makes it start smooth, and learn detail only where the data ask.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        width: int = 64,
        depth: int = 3,
        members: int = 1,
        num_levels: Sequence[int] = (),
        gain: float = 0.3,
        frequencies: int = 0,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.sizes = {
            "width": width,
            "depth": depth,
            "members": members,
            "frequencies": frequencies,
        }
        self.embeddings = nn.ModuleList(Embedding(members, count) for count in num_levels)
        size = in_features + sum(min(count, _EMBEDDING_SIZE) for count in num_levels)
        self.first = Linear(members, size, width, gain=gain)
        self.waves = Waves(members, in_features, frequencies) if frequencies else None
        if frequencies:
            self.detail = Linear(members, in_features * frequencies, width, gain=gain)
        nn.init.normal_(self.first.bias, std=0.5)
        self.hidden = nn.ModuleList(Linear(members, width, width) for _ in range(depth - 1))
        self.last = Linear(members, width, out_features, gain=0.0)

    def forward(self, x: Tensor, member: int | None = None) -> Tensor:
        if self.embeddings:
            codes = x[..., self.in_features :].unbind(-1)
            vectors = [embed(column) for embed, column in zip(self.embeddings, codes, strict=True)]
            x = torch.cat([x[..., : self.in_features], *vectors], -1)
        hidden = self.first(x, member)
        if self.waves is not None:
            hidden = hidden + self.detail(self.waves(x[..., : self.in_features]))
        hidden = silu(hidden)
        for layer in self.hidden:
            hidden = hidden + silu(layer(hidden, member))
        return self.last(hidden, member)
