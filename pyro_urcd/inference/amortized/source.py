"""Where an amortized guide's simulations come from: the model's prior, at drawn arguments."""

from collections.abc import Callable, Sequence

import torch

from ...execution.runner import Resources
from ...model import BoundModel
from ...model.call import Call
from ...model.structure import select_rows
from ...sampling.target import Budget
from ...seeding import seeded
from ..simulators.running import Batch, Simulator
from .datasets import DataLayout

FIRST_BLOCK = 256  # runs, on which the layout is settled before more are spent
_DRAWS_PER_CALL = 32  # simulations that share one draw of the arguments


class Source:
    """Runs the model. With one seed, a larger budget begins with the runs of a smaller one.

    Args:
        draw_call: Draws the arguments, if they vary.

    Attributes:
        batches: The runs that are kept.
    """

    def __init__(
        self,
        simulator: Simulator,
        draw_call: Callable[[], Call] | None,
        resources: Resources,
        seed: int,
        batches: Sequence[Batch] = (),
    ) -> None:
        self.simulator, self.draw_call, self.resources = simulator, draw_call, resources
        self.seed, self.batches = seed, list(batches)
        self.num_runs = sum(batch.size for batch in batches)

    def simulate(self, size: int) -> list[Batch]:
        calls = [(self.simulator.model.call, size)]
        if self.draw_call is not None:
            step = self._draws_per_call(size)
            with seeded(self.seed + self.num_runs):
                calls = [(self.draw_call(), min(step, size - at)) for at in range(0, size, step)]
        batches = self.simulator(calls, (self.seed, self.num_runs), self.resources)
        self.num_runs += size
        return batches

    def _draws_per_call(self, size: int) -> int:
        is_vectorized = self.simulator.runner.vectorized
        if self.resources.folder:  # it must not depend on the budget, which may be raised
            return 16 if is_vectorized else 1
        if isinstance(self.draw_call, ShorterSeries):
            return max(size // 100, 16 if is_vectorized else 1)
        return min(_DRAWS_PER_CALL, max(size // 1000, 1))

    def extend_to(self, total: int, budget: Budget | None = None) -> None:
        """Keep this many runs; or fewer, once 40% of the `budget` is spent."""
        while (size := total - self.num_runs) > 0:
            if budget is not None and budget.seconds_left() is not None:
                if budget.is_spent(0.4):
                    return
                size = min(size, max(self.num_runs // 4, FIRST_BLOCK))
            self.batches += self.simulate(size)


def without_padding(batches: Sequence[Batch], layout: DataLayout) -> tuple[list[Batch], DataLayout]:
    """In a table of series, NaN at the end fills up the shorter ones."""
    if layout.kind != "series" or layout.missing is not None:
        return list(batches), layout
    trimmed, names, shortest = [], list(layout.shapes), layout.max_rows
    for call, values in batches:
        is_known = layout.data(call, values).known[..., : layout.num_observed].any(2)
        lengths = (is_known * torch.arange(1, layout.max_rows + 1).to(is_known.device)).amax(1)
        lengths = lengths.where(lengths > 0, layout.max_rows)  # a run that failed stays so
        found, counts = lengths.unique_consecutive(return_counts=True)
        for length, runs in zip(
            found.tolist(), torch.arange(len(lengths)).split(counts.tolist()), strict=True
        ):
            dropped = names[length:] if layout.in_steps else []
            cut = layout.covariates + names * (not layout.in_steps)
            own = {
                n: v[runs, :length] if n in cut else v[runs]
                for n, v in values.items()
                if n not in dropped
            }
            inputs = {name: call.values[name][:length] for name in layout.covariates}
            trimmed.append(Batch(call.with_values(inputs) if inputs else call, own))
            shortest = min(shortest, length)
    if shortest == layout.max_rows:
        return list(batches), layout
    return trimmed, layout._replace(min_rows=shortest, sizes_vary=True)


class ShorterSeries:
    """The model's call; or, one time in four, that for the beginning of its series."""

    def __init__(self, model: BoundModel, layout: DataLayout) -> None:
        arguments = model.structure.arguments
        self.call, self.lengths = model.call, (layout.min_rows, layout.max_rows)
        self.names = [name for name, argument in arguments.items() if argument.has_rows]

    def __call__(self) -> Call:
        if torch.rand(()) < 0.75:
            return self.call
        return select_rows(
            self.call, self.names, torch.arange(int(torch.randint(*self.lengths, ())))
        )
