"""Training an `Emulator` on runs, of which each member leaves out its own fold."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from ...data.scaling import median_and_spread
from ...nn import MovingGaussians
from ...nn.network import ResidualNetwork
from ...training.loop import Schedule, train
from .columns import Columns
from .emulator import Emulator

MAX_CORRELATED = 12  # columns, up to which correlations move with the inputs
_MAX_WHITENED = 256  # columns, up to which the regression has correlations
_MAX_VALIDATION = 2000  # rows for each member


class Recipe(NamedTuple):
    """One way to learn a likelihood.

    Attributes:
        steps: Zero leaves the linear regression as it is.
        scope: A run at this distance from the region of interest has half the weight.
        diagonal: Whether each component keeps the regression's correlations.
    """

    components: int
    steps: int
    scope: float
    decay: float = 0.1
    diagonal: bool = False
    width: int = 32
    batch_size: int = 128


class Rows(NamedTuple):
    """Rows of simulated data, each with its run's inputs, fold and distance.

    The distance is from the region of interest, in nats of the density that describes that region.
    """

    inputs: Tensor
    values: Tensor
    folds: Tensor
    distances: Tensor

    @property
    def is_near(self) -> Tensor:
        return self.distances <= self.distances.sort().values[:150][-1].clamp(min=2)

    def columns(self, observed: Tensor | None = None) -> Columns:
        inputs = self.inputs[self.is_near]
        centre, spread = median_and_spread(inputs)
        standard = (inputs - centre) / torch.where(spread > 0, spread, 1)
        known = self.values if observed is None else torch.cat([observed, self.values])
        return Columns.choose(known, standard, self.values[self.is_near])


def fit_emulator(
    rows: Rows, columns: Columns, recipe: Recipe, members: int, max_time: float | None = None
) -> tuple[Emulator, float]:
    """The emulator, and its loss on the rows near the region that each member left out."""
    num_inputs, size, device = rows.inputs.shape[1], rows.values.shape[1], rows.inputs.device
    diagonal = recipe.diagonal or size > MAX_CORRELATED
    components = MovingGaussians(recipe.components, (size,), diagonal=diagonal)
    width = recipe.width if recipe.steps else 1
    network = ResidualNetwork(
        num_inputs, components.num_outputs, width=width, members=members, gain=0.7
    )
    emulator, cells = Emulator(columns, components, network).to(device), columns.encode(rows.values)
    is_seen, near = rows.folds != torch.arange(members, device=device).unsqueeze(1), rows.is_near
    # A regression's misfit looks like correlation, which a diagonal network could not undo.
    correlates = (recipe.diagonal or not diagonal or not recipe.steps) and size <= _MAX_WHITENED
    emulator.calibrate(rows.inputs[near], cells.take(near), is_seen[:, near], correlates)
    features = emulator.features(rows.inputs)
    held = min(int((~is_seen & near).sum(1).min()), _MAX_VALIDATION)
    validation = torch.stack([_some(own & near, max(held, 1)) for own in ~is_seen])

    def loss(index: Tensor) -> Tensor:
        losses = -emulator.log_prob(emulator(features[index]), cells.take(index))
        limit = losses.detach().nanmedian() + 10 + 2 * size
        excess = 5 * ((losses - limit).clamp(min=0) / 5).log1p()
        return (losses.minimum(limit) + excess).nan_to_num(0, 0).mean()

    if not recipe.steps:
        return emulator, float(loss(validation).detach())
    weights = is_seen / (1 + rows.distances / recipe.scope).nan_to_num(1e9, 1e9)
    draws = (torch.multinomial(weights, 50 * recipe.batch_size, True) for _ in itertools.count())
    batches = (batch for own in draws for batch in own.split(recipe.batch_size, 1))
    every = max(recipe.steps // 40, 10)
    schedule = Schedule(recipe.steps, 1e-2, recipe.decay, max_time, every, patience=8)
    history = train(emulator, batches, loss, lambda: loss(validation), schedule, False)
    if history.stopped == "interrupted":
        raise KeyboardInterrupt
    return emulator, min(history.validation)


def _some(is_wanted: Tensor, count: int) -> Tensor:
    return (is_wanted + torch.rand_like(is_wanted, dtype=torch.float32) / 2).topk(count).indices
