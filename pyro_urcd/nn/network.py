"""The default network: residual MLPs that run side by side as one batched network."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, silu

_EMBEDDING_SIZE = 16
_FIRST_GAIN = 0.3  # the network starts smooth, and learns detail only where the data ask for it


class Linear(nn.Module):
    """One affine map for each member: `(M, B, in)` to `(M, B, out)`."""

    def __init__(
        self, members: int, in_features: int, out_features: int, gain: float = 1.0
    ) -> None:
        super().__init__()
        weight = torch.randn(members, in_features, out_features)
        self.weight = nn.Parameter(weight * gain / max(in_features, 1) ** 0.5)
        self.bias = nn.Parameter(torch.zeros(members, 1, out_features))

    def forward(self, x: Tensor) -> Tensor:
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


class ResidualNetwork(nn.Module):
    """Maps `(members, B, in_features + len(num_levels))` to `(members, B, out_features)`.

    The last `len(num_levels)` columns are category codes. The output starts at zero.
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
    ) -> None:
        super().__init__()
        self.in_features, self.members = in_features, members
        self.embeddings = nn.ModuleList(Embedding(members, count) for count in num_levels)
        size = in_features + sum(min(count, _EMBEDDING_SIZE) for count in num_levels)
        self.first = Linear(members, size, width, gain=_FIRST_GAIN)
        nn.init.normal_(self.first.bias, std=0.5)
        self.hidden = nn.ModuleList(Linear(members, width, width) for _ in range(depth - 1))
        self.last = Linear(members, width, out_features, gain=0.0)

    def forward(self, x: Tensor) -> Tensor:
        if self.embeddings:
            codes = x[..., self.in_features :].unbind(-1)
            vectors = [embed(column) for embed, column in zip(self.embeddings, codes, strict=True)]
            x = torch.cat([x[..., : self.in_features], *vectors], -1)
        hidden = silu(self.first(x))
        for layer in self.hidden:
            hidden = hidden + silu(layer(hidden))
        return self.last(hidden)
