"""A vector whose parts are independent, and may be of different kinds."""

from collections.abc import Sequence
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints

from .tensors import as_floats, broadcast_shapes

Part = tuple[Any, list[int]]  # a distribution, and the coordinates that it is the law of


def _share(value: Tensor, law: Any, coordinates: list[int]) -> Tensor:
    return value[..., coordinates if law.event_shape else coordinates[0]]


class _Supports(constraints.Constraint):
    """Vectors whose parts each lie in their own law's support."""

    event_dim = 1

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.is_discrete = all(law.support.is_discrete for law, _ in parts)

    def check(self, value: Tensor) -> Tensor:
        checks = [law.support.check(_share(value, law, own)) for law, own in self.parts]
        return torch.stack(torch.broadcast_tensors(*checks)).all(0)

    def __repr__(self) -> str:
        return ", ".join(f"{law.support} at {own}" for law, own in self.parts)


class Product(TorchDistribution):
    """The product measure of scalar or vector laws. A mixture of these makes the parts depend."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        positions = [index for _, coordinates in parts for index in coordinates]
        self._order = sorted(range(len(positions)), key=positions.__getitem__)
        batch_shape = broadcast_shapes(*(law.batch_shape for law, _ in parts))
        super().__init__(batch_shape, torch.Size([len(positions)]), validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "Product":
        return Product([(law.expand(batch_shape), own) for law, own in self.parts])

    @constraints.dependent_property
    def support(self) -> Any:
        return _Supports(self.parts)

    def _join(self, values: Sequence[Tensor]) -> Tensor:
        vectors = [
            value if law.event_shape else value.unsqueeze(-1)
            for value, (law, _) in zip(as_floats(*values), self.parts, strict=True)
        ]
        return torch.cat(vectors, -1)[..., self._order]

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._join([law.sample(sample_shape) for law, _ in self.parts])

    def log_prob(self, value: Tensor) -> Tensor:
        if value.shape[-1:] != self.event_shape:
            raise ValueError(
                f"value has {value.shape[-1]} coordinates, but events have {self.event_shape[0]}"
            )
        first, *others = (law.log_prob(_share(value, law, own)) for law, own in self.parts)
        return sum(others, first)

    @property
    def mean(self) -> Tensor:
        return self._join([law.mean for law, _ in self.parts])

    @property
    def variance(self) -> Tensor:
        return self._join([law.variance for law, _ in self.parts])

    @property
    def covariance_matrix(self) -> Tensor:
        matrix = self.variance.diag_embed()
        for law, own in self.parts:
            if law.event_shape:
                index = torch.tensor(own, device=matrix.device)
                matrix[..., index.unsqueeze(1), index] = law.covariance_matrix.to(matrix.dtype)
        return matrix

    def marginal(self, index: int | list[int]) -> Any:
        """The law of one coordinate, or of a list of them."""
        if isinstance(index, int):
            law, own = next(part for part in self.parts if index in part[1])
            return law.marginal(own.index(index)) if law.event_shape else law
        parts = []
        for law, own in self.parts:
            if kept := [coordinate for coordinate in own if coordinate in index]:
                part = law if kept == own else law.marginal([own.index(c) for c in kept])
                parts.append((part, [index.index(coordinate) for coordinate in kept]))
        return Product(parts)
