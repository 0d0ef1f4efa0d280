"""The default network: residual MLPs that run side by side as one batched network."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag, silu

from ..internals import under_transform

_SIZE_PER_COLUMN = 16
GATE_SPEED, SCALE_SPEED = 2, 3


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
    """The sum of a vector for each column's category, over the root of the number of columns.

    Code 0 is a column's unknown category.
    """

    def __init__(self, members: int, num_levels: Sequence[int], size: int) -> None:
        super().__init__()
        rows = torch.tensor([0, *num_levels]).add(1).cumsum(0) - 1
        self.starts: Tensor = nn.Buffer(rows[:-1], persistent=False)
        weight = 0.3 * torch.randn(members, int(rows[-1]), size)
        self.weight = nn.Parameter(weight.index_fill(1, self.starts, 0))

    def forward(self, codes: Tensor) -> Tensor:
        members, rows, _ = self.weight.shape
        tables = torch.arange(members, device=codes.device)[:, None, None] * rows
        index, table = codes.long() + self.starts + tables, self.weight.flatten(0, 1)
        if under_transform():  # vmap has no rule for the function that needs less memory
            total = embedding(index, table).sum(-2)
        else:
            total = embedding_bag(index.flatten(0, 1), table, mode="sum")
        return total.reshape(*index.shape[:2], table.shape[1]) / len(self.starts) ** 0.5


class Waves(nn.Module):
    """Cosines of each feature, with learned frequencies from slow to fast, phases and amplitudes.

    The amplitudes start near zero, so that only the waves which the data ask for are used. The
    inputs get learned scales too. Both are stored divided by a number, which speeds them up.
    """

    def __init__(self, members: int, in_features: int, count: int, num_inputs: int) -> None:
        super().__init__()
        shape = (members, 1, count, in_features)
        ladder = (torch.arange(count).unsqueeze(1) + torch.rand(shape)) / count
        self.frequency = nn.Parameter(80**ladder)
        self.phase = nn.Parameter(2 * torch.pi * torch.rand(shape))
        self.gate = nn.Parameter(torch.full(shape, 0.01 / GATE_SPEED))
        self.scale = nn.Parameter(torch.full((members, 1, num_inputs), 1 / SCALE_SPEED))

    def forward(self, x: Tensor) -> Tensor:
        waves = torch.addcmul(self.phase, self.frequency, x.unsqueeze(-2)).cos()
        return (waves * (GATE_SPEED * self.gate)).flatten(-2)


class ResidualNetwork(nn.Module):
    """Maps `(members, B, in_features + len(num_levels))` to `(members, B, out_features)`.

    The last `len(num_levels)` columns are category codes. The output starts at zero. A small
    `gain` in the first layer makes it start smooth, and learn detail only where the data ask.
    With `gaps`, a feature may be NaN, which the network sees as zero and a flag.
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
        embedding_size: int | None = None,
        gaps: bool = False,
    ) -> None:
        super().__init__()
        if embedding_size is None:
            wanted = sum(min(max(count, 1), _SIZE_PER_COLUMN) for count in num_levels)
            embedding_size = min(wanted, width)
        self.in_features, self.out_features, self.num_levels = in_features, out_features, num_levels
        self.sizes: dict[str, Any] = {
            "width": width,
            "depth": depth,
            "members": members,
            "frequencies": frequencies,
            "embedding_size": embedding_size,
            "gaps": gaps,
        }
        self.embedding = Embedding(members, num_levels, embedding_size) if num_levels else None
        self.first = Linear(members, in_features + embedding_size, width, gain=gain)
        self.gaps = Linear(members, in_features, width, gain=gain) if gaps and in_features else None
        self.waves = None
        if frequencies:
            self.waves = Waves(members, in_features, frequencies, in_features + embedding_size)
            self.detail = Linear(members, in_features * frequencies, width, gain=gain)
        nn.init.normal_(self.first.bias, std=0.5)
        self.hidden = nn.ModuleList(Linear(members, width, width) for _ in range(depth - 1))
        self.last = Linear(members, width, out_features, gain=0.0)

    def expect_gaps(self) -> None:
        """Let a network that has only seen complete rows learn from others."""
        if self.gaps is None:
            members, _, width = self.first.weight.shape
            self.gaps = Linear(members, self.in_features, width, gain=0.0).to(self.first.weight)
            self.sizes["gaps"] = True

    def forward(self, x: Tensor, member: int | None = None) -> Tensor:
        numbers = x[..., : self.in_features] if self.embedding else x
        flags = None
        if self.gaps is not None:
            numbers, flags = numbers.nan_to_num(0), numbers.isnan().to(x.dtype)
        inputs = numbers
        if self.embedding is not None:
            inputs = torch.cat([numbers, self.embedding(x[..., self.in_features :])], -1)
        if self.waves is not None:
            inputs = inputs * (SCALE_SPEED * self.waves.scale)
        hidden = self.first(inputs, member)
        if self.gaps is not None:
            hidden = hidden + self.gaps(flags)
        if self.waves is not None:
            hidden = hidden + self.detail(self.waves(numbers))
        hidden = silu(hidden)
        for layer in self.hidden:
            hidden = hidden + silu(layer(hidden, member))
        return self.last(hidden, member)


class Fallback(nn.Module):
    """A second network, for rows with a gap in one of the `columns` that seldom had any.

    Args:
        sizes: Its keywords for `ResidualNetwork`.
        main: The network whose inputs and outputs it shares.
    """

    def __init__(self, sizes: dict[str, Any], main: Any, columns: Tensor) -> None:
        super().__init__()
        shapes = main.in_features, main.out_features
        self.network = ResidualNetwork(*shapes, num_levels=main.num_levels, **sizes)
        self.columns: Tensor = nn.Buffer(columns)
        self.is_learning = False  # while it is, it answers for every row

    @classmethod
    def starting_from(cls, main: Any, columns: Tensor, step: int) -> "Fallback":
        """A copy of every `step`-th member of the main network."""
        sizes = main.sizes | {"members": main.sizes["members"] // step, "gaps": True}
        self = cls(sizes, main, columns).to(main.first.weight)
        state = {name: tensor[::step] for name, tensor in main.state_dict().items()}
        self.network.load_state_dict(state, strict=False)
        return self

    def forward(self, x: Tensor) -> Tensor:
        """Each of its members answers for an equal share of those along the first axis."""
        share = len(x) // self.network.sizes["members"]
        outputs = self.network(x[::share])
        return outputs if share == 1 else outputs.repeat_interleave(share, 0)
