"""Choosing the family that suits some outcomes."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from ..data.arrays import require
from ..data.inputs import Signature
from ..data.outcomes import Outcomes, label_values
from ..data.supports import Support, are_alike, read_parts
from ..nn import Choices, Family, Inflated, Joint, Labels, MovingGaussians
from .examples import Examples
from .repeats import row_ids
from .screening import point_masses, staying_put

_MAX_LABELS = 1000  # a longer range of integers is treated as counts
_MAX_PARTS = 32  # each is scored by itself, so more would be slow


def default_family(
    examples: Examples, signature: Signature | None, layout: Outcomes, support: Any, count: int
) -> Family:
    """Labels for text, booleans and short ranges of integers; otherwise Gaussians.

    Point masses are added where outcomes pile up. Coordinates of different kinds are joined.
    `signature` reads the examples' inputs, unless those are raw rows for a feature map.
    """
    draws, event_shape = examples.outcomes, examples.outcomes.shape[2:]
    size = event_shape.numel()
    if support is None and draws.dtype == torch.bool:
        support = constraints.boolean
    supports = read_parts(support, size, layout.columns)
    vectors = draws.reshape(*draws.shape[:2], size)
    blocks = torch.arange(size).split([own.size for own in supports])
    parts = [
        _Part(own, block.tolist(), vectors[..., block], examples, layout)
        for own, block in zip(supports, blocks, strict=True)
    ]
    if signature is not None and any(len(part.atoms) for part in parts):
        numbers, codes = signature.read(examples.values)
        inputs = torch.from_numpy(row_ids([*numbers.unbind(-1), *codes.unbind(-1)]))
        for part in parts:
            part.atoms = staying_put(part.atoms, part.draws[..., 0], inputs)
    if len(parts) == 1 and (values := parts[0].labels()) is not None:
        is_float = draws.is_floating_point() or draws.dtype == torch.bool
        values = values.to(torch.get_default_dtype()) if is_float and not layout.labels else values
        return Labels(values.reshape(-1, *event_shape))
    if not event_shape:
        return parts[0].family(count)
    if sum(len(part.atoms) > 0 for part in parts) > _MAX_PARTS:
        for part in parts:
            part.atoms = part.atoms[:0]
    if not layout.labels and are_alike(supports) and not any(len(part.atoms) for part in parts):
        return MovingGaussians(count, event_shape, support=Support.join(supports))
    plain = [part for part in parts if part.is_plain]
    others = [part for part in parts if not part.is_plain or len(plain) == 1]
    families, coordinates = [p.family(count) for p in others], [p.coordinates for p in others]
    if len(plain) > 1:  # these keep their correlations
        joined = Support.join([part.support for part in plain])
        families.append(MovingGaussians(count, (len(plain),), support=joined))
        coordinates.append([part.coordinates[0] for part in plain])
    return Joint(families, coordinates)


class _Part:
    """One coordinate of the outcomes, or the several of a simplex."""

    def __init__(
        self,
        support: Support,
        coordinates: list[int],
        draws: Tensor,
        examples: Examples,
        layout: Outcomes,
    ) -> None:
        self.support, self.coordinates, self.draws = support, coordinates, draws
        self.names = layout.labels.get(coordinates[0])
        self.is_smooth = self.names is None and not support.discrete and not support.simplex
        self.used = draws[examples.distinct]
        self.atoms = point_masses(self.used) if self.is_smooth else draws.new_zeros(0)

    @property
    def is_plain(self) -> bool:
        return self.is_smooth and not len(self.atoms)

    def labels(self) -> Tensor | None:
        """All of its values, if they are few."""
        support = self.support
        if self.names is not None:
            return label_values(self.names)
        if not support.discrete or support.high[0] - support.low[0] >= _MAX_LABELS:
            return None
        inside = support.contains(self.draws.double())
        require(inside, "the outcome", f"is outside the support, {support},")
        if support.simplex:
            return torch.eye(support.size)
        return torch.arange(int(support.low[0]), int(support.high[0]) + 1)

    def family(self, count: int) -> Family:
        if (values := self.labels()) is not None:
            return Choices(count, values)
        shape = (self.support.size,) if self.support.simplex else ()
        gaussians = MovingGaussians(count, shape, support=self.support)
        if not len(self.atoms):
            return gaussians
        low, high = float(self.atoms[0]), float(self.atoms[-1])
        limits = (
            self.support.low[0] < low == float(self.used.min()),
            self.support.high[0] > high == float(self.used.max()),
        )
        return Inflated(gaussians, self.atoms, limits)
