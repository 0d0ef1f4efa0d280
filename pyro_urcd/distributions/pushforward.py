"""The law of a generator's output."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn
from torch.distributions import constraints

from .tensors import broadcast_shapes


class Pushforward(TorchDistribution):
    """The law of `generator(Z)` for a standard normal Z. It can be drawn from, but has no density.

    Args:
        generator: A module from `(n, latent_dim)` to `(n, *event_shape)`; or a list of N of
            them, which gives batch shape `(N,)` and so serves as a mixture's components.
        latent_dim: The length of Z.
        event_shape: `()` or `(D,)`.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    has_rsample = True

    def __init__(self, generator: Any, latent_dim: int, event_shape: Sequence[int] = ()) -> None:
        several = isinstance(generator, Sequence | nn.ModuleList)
        self.generators, self.latent_dim = list(generator) if several else [generator], latent_dim
        super().__init__(
            torch.Size([len(self.generators)] * several),
            torch.Size(event_shape),
            validate_args=False,
        )

    @classmethod
    def stack(cls, laws: Sequence["Pushforward"]) -> "Pushforward":
        """Single generators as one batch of components."""
        if len({(law.latent_dim, law.event_shape) for law in laws}) != 1 or any(
            law.batch_shape for law in laws
        ):
            raise ValueError("laws must be single generators with the same latent and event shapes")
        return cls([law.generators[0] for law in laws], laws[0].latent_dim, laws[0].event_shape)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> Any:
        return constraints.real_vector if self.event_shape else constraints.real

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "Pushforward":
        if broadcast_shapes(self.batch_shape, batch_shape) != tuple(batch_shape):
            raise ValueError(f"cannot expand batch shape {self.batch_shape} to {batch_shape}")
        new = copy.copy(self)
        new._batch_shape = torch.Size(batch_shape)
        return new

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        shape, draws = self.shape(torch.Size(sample_shape)), []
        count = shape.numel() // self.event_shape.numel() // len(self.generators)
        for generator in self.generators:
            like = next(iter(generator.state_dict().values()), torch.zeros(()))
            noise = torch.randn(count, self.latent_dim, dtype=like.dtype, device=like.device)
            draws.append(torch.cat([generator(part) for part in noise.split(4096)]))
        return torch.stack(draws, 1).reshape(shape)

    def log_prob(self, value: Tensor) -> NoReturn:
        raise NotImplementedError(
            "a generator has no density; use sample or expectation, and train it with "
            "objectives.energy"
        )

    def expectation(self, fn: Callable[[Tensor], Tensor], num_points: int = 10_000) -> Tensor:
        """`E[fn(Y)]` by Monte Carlo; `fn` keeps the leading dimension of the draws."""
        if num_points < 1:
            raise ValueError(f"num_points must be positive, got {num_points}")
        return fn(self.rsample((num_points,))).double().mean(0).to(self.sample((0,)).dtype)
