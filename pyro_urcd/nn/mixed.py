"""Families for outcomes that are not all of one kind: with point masses, or with labels."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from ..data.arrays import narrow, require
from ..distributions import EmpiricalMixture, InflatedMixture, SoftmaxMixture
from ..distributions.product import Product
from .families import Family, log_frequencies
from .moving import MovingGaussians


class Inflated(Family):
    """Scalar Gaussians, each of which gives a share of its weight to some point masses.

    Args:
        atoms: The points, increasing.
        limits: Whether nothing lies below the first, and whether nothing lies above the last.
    """

    def __init__(self, gaussians: MovingGaussians, atoms: Tensor, limits: Sequence[bool]) -> None:
        super().__init__()
        self.gaussians, self.limits, self.support = gaussians, tuple(limits), gaussians.support
        self.atoms: Tensor = nn.Buffer(narrow(atoms, 0))  # a rounded atom would miss its outcomes
        self.prior: Tensor = nn.Buffer(torch.zeros(1 + len(atoms)))
        self.event_shape, self.num_shifts = gaussians.event_shape, 1
        self.num_components = gaussians.num_components
        self.num_outputs = gaussians.num_outputs + self.num_components * len(atoms)

    def _is_smooth(self, draws: Tensor) -> Tensor:
        """Which outcomes calibrate the Gaussians: those off the atoms, if there are enough."""
        is_off = ~torch.isin(draws, self.atoms.to(draws.dtype))
        return is_off if is_off.sum() > 1 else torch.ones_like(is_off)

    def _inside(self, draws: Tensor) -> Tensor:
        return self.gaussians.prepare(draws[self._is_smooth(draws)].unsqueeze(1))

    def prepare(self, draws: Tensor) -> Tensor:
        for is_limit, atom, side in zip(self.limits, self.atoms[[0, -1]], (-1, 1), strict=True):
            if is_limit:
                problem = f"lies beyond the point mass at {atom:g}, where the law ends,"
                require(side * (draws - atom) <= 0, "the outcome", problem)
        is_atom = torch.isin(draws, self.atoms.to(draws.dtype))
        return torch.where(is_atom, draws, self.gaussians.prepare(draws))

    def locations(self, draws: Tensor) -> Tensor | None:
        smooth = self.gaussians.locations(self._inside(draws))
        if smooth is None:
            return None
        values = torch.full_like(draws, torch.nan).masked_scatter(self._is_smooth(draws), smooth)
        return values.unsqueeze(-1)

    def calibrate(self, draws: Tensor, shift: Tensor) -> None:
        rows = self._is_smooth(draws).nonzero()[:, 0]
        self.gaussians.calibrate(self._inside(draws), shift[rows])
        counts = torch.stack([(draws == atom).sum() for atom in self.atoms])
        counts = torch.cat([draws.numel() - counts.sum(0, keepdim=True), counts])
        self.prior = (counts + 1e-3).log().log_softmax(0).to(self.prior)

    def forward(self, outputs: Tensor, shift: Tensor) -> tuple[Tensor, ...]:
        own, odds = outputs.tensor_split([self.gaussians.num_outputs], -1)
        odds = nn.functional.pad(odds.unflatten(-1, (self.num_components, -1)), (1, 0))
        return *self.gaussians(own, shift), (odds + self.prior).log_softmax(-1)

    def mixture(self, logits: Tensor, *parameters: Tensor) -> Distribution:
        *own, shares = parameters
        joint = logits.log_softmax(-1).unsqueeze(-1) + shares
        base: Any = self.gaussians.mixture(joint[..., 0], *own)
        return InflatedMixture(base, self.atoms, joint.logsumexp(-2), self.limits)


class Choices(Family):
    """Categorical components over the same values, `(K,)` or `(K, D)`."""

    def __init__(self, num_components: int, values: Tensor) -> None:
        super().__init__()
        self.values: Tensor = nn.Buffer(narrow(values, 0))
        self.prior: Tensor = nn.Buffer(torch.zeros(num_components, len(values)))
        self.num_components, self.event_shape = num_components, values.shape[1:]
        self.num_outputs = self.prior.numel()

    def calibrate(self, draws: Tensor, shift: Tensor) -> None:
        # Each component starts with a favourite value, so that they do not all learn the same.
        shares = log_frequencies(draws, self.values).to(self.prior)
        favourites = shares.argsort(descending=True)[
            torch.arange(self.num_components) % len(shares)
        ]
        self.prior = shares + 2 * nn.functional.one_hot(favourites, len(shares))

    def forward(self, outputs: Tensor, shift: Tensor) -> tuple[Tensor, ...]:
        shares = (outputs.unflatten(-1, self.prior.shape) + self.prior).log_softmax(-1)
        return torch.zeros_like(shares[..., 0]), shares

    def mixture(self, logits: Tensor, *parameters: Tensor) -> Distribution:
        pooled = (logits.log_softmax(-1).unsqueeze(-1) + parameters[0]).logsumexp(-2)
        atoms, event_dim = self.values.unsqueeze(1), len(self.event_shape)
        return EmpiricalMixture(pooled, atoms, event_dim, discrete=True, validate_args=False)


class Joint(Family):
    """Components that are products of other families' components: a latent class model.

    Args:
        parts: Families with the same number of components.
        coordinates: The coordinates of the outcome that each part is for.
    """

    def __init__(self, parts: Sequence[Family], coordinates: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.parts: Any = nn.ModuleList(parts)
        self.coordinates = [list(own) for own in coordinates]
        self.event_shape = torch.Size([sum(map(len, coordinates))])
        self._outputs = [part.num_outputs for part in parts]
        self._shifts = [part.num_shifts for part in parts]
        self.num_outputs, self.num_shifts = sum(self._outputs), sum(self._shifts)

    def _split(self, draws: Tensor) -> list[tuple[Family, Tensor]]:
        pairs = zip(self.parts, self.coordinates, strict=True)
        return [(part, draws[..., own if part.event_shape else own[0]]) for part, own in pairs]

    def prepare(self, draws: Tensor) -> Tensor:
        prepared = draws.clone()
        for (part, own), coordinates in zip(self._split(draws), self.coordinates, strict=True):
            prepared[..., coordinates] = part.prepare(own).reshape(*own.shape[:2], -1)
        return prepared

    def locations(self, draws: Tensor) -> Tensor | None:
        found = []
        for part, own in self._split(draws):
            none = draws.new_full((*draws.shape[:2], part.num_shifts), torch.nan)
            found.append(none if (values := part.locations(own)) is None else values)
        return torch.cat(found, -1)

    def calibrate(self, draws: Tensor, shift: Tensor) -> None:
        for (part, own), trend in zip(
            self._split(draws), shift.split(self._shifts, -1), strict=True
        ):
            part.calibrate(own, trend)

    def forward(self, outputs: Tensor, shift: Tensor) -> tuple[Tensor, ...]:
        inputs = zip(outputs.split(self._outputs, -1), shift.split(self._shifts, -1), strict=True)
        results = [part(*own) for part, own in zip(self.parts, inputs, strict=True)]
        logits = torch.stack([result[0] for result in results]).sum(0)
        return logits, *(tensor for result in results for tensor in result[1:])

    def mixture(self, logits: Tensor, *parameters: Tensor) -> Distribution:
        # Each component of a part is a mixture of one, with the components in its batch shape.
        singles = (tensor.unsqueeze(logits.dim()) for tensor in parameters)
        alone, laws = torch.zeros_like(logits).unsqueeze(-1), []
        for part in self.parts:
            laws.append(part.mixture(alone, *itertools.islice(singles, _NUM_TENSORS[type(part)])))
        components = Product(list(zip(laws, self.coordinates, strict=True)))
        return SoftmaxMixture(logits, components, validate_args=False)


_NUM_TENSORS = {Choices: 1, MovingGaussians: 2, Inflated: 3}  # that each gives after its logits
