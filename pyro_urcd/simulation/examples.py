"""Training examples for a distilled law: inputs, and the model's draws at them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..nn.arrays import require_finite
from .blocks import OUTCOME, Blocks
from .call import Call
from .runner import Values
from .task import Task
from .variation import vary


class InputSource:
    """Draws a task's inputs: from the user's function, or around the given rows.

    Args:
        function: Gives n rows of the model's first argument, or a tuple of its first few.

    Attributes:
        held_out: Inputs that `draw` never gives.
    """

    def __init__(
        self, task: Task, function: Callable[[int], Any] | None, num_held_out: int
    ) -> None:
        self.task, self.function = task, function
        # Moving the inputs would cut their tie to the hidden arguments.
        self.varied = not task.hidden
        self.tables = {name: task.program.call.values[name] for name in task.inputs + task.hidden}
        for name, table in self.tables.items():
            require_finite(table, name)
        size = len(next(iter(self.tables.values()), ()))
        self.pool = torch.randperm(size)
        if function is not None or size < 20:
            self.held_out = self.draw(num_held_out)
            return
        # Rows at a column's extremes stay, since nothing else could teach the law about them.
        extremes = torch.cat(
            [
                end(t.reshape(size, -1).double(), 0)
                for t in self.tables.values()
                for end in (torch.argmin, torch.argmax)
            ]
        )
        self.pool = self.pool[torch.isin(self.pool, extremes.cpu()).long().argsort(stable=True)]
        count = min(num_held_out, size // 10)
        self.held_out = {name: table[self.pool[:count]] for name, table in self.tables.items()}
        self.pool = self.pool[count:]

    def draw(self, size: int) -> Values:
        if not self.tables:
            return {}
        if self.function is not None:
            drawn = Call.bind(
                self.task.program.model, draw_inputs(self.function, size), None
            ).values
            if missing := [name for name in self.tables if name not in drawn]:
                raise ValueError(f"x(n) must also draw the row-aligned arguments {missing}")
            return {name: drawn[name].to(table.dtype) for name, table in self.tables.items()}
        rounds = -(-size // len(self.pool))
        rows = self.pool[torch.randperm(rounds * len(self.pool))[:size] % len(self.pool)]
        if not self.varied:
            return {name: table[rows] for name, table in self.tables.items()}
        levels = {n: {c: self.task.levels(n, c) for c in self.task.groups[n]} for n in self.tables}
        return {
            n: vary(t, self.pool.to(t.device), rows.to(t.device), levels[n])
            for n, t in self.tables.items()
        }


def draw_inputs(function: Callable[[int], Any], size: int) -> tuple[Any, ...]:
    """The model's leading arguments, from the user's function."""
    drawn = function(size)
    drawn = drawn if isinstance(drawn, tuple) else (drawn,)
    if not hasattr(drawn[0], "__len__") or len(drawn[0]) != size:
        raise ValueError(f"x(n) must return n rows, but x({size}) did not")
    return drawn


def examples(
    blocks: Blocks, inputs: Values, num_rows: int, num_draws: int
) -> tuple[Values, Values]:
    """The law's arguments and the draws at them. With given sites, each draw is a row."""
    draws = blocks.draw(inputs, num_rows, num_draws)
    failed = int((~draws[OUTCOME].isfinite()).sum())
    if failed:
        raise ValueError(
            f"the model gave {failed} values of {blocks.program.targets} that are NaN or inf"
        )
    inputs = {name: inputs[name] for name in blocks.task.inputs}
    if not blocks.task.given:
        return inputs, draws
    values: dict[str, Tensor] = {n: v.repeat_interleave(num_draws, 0) for n, v in inputs.items()}
    values |= {name: draws[name].flatten(0, 1) for name in blocks.task.given}
    return values, {OUTCOME: draws[OUTCOME].flatten(0, 1).unsqueeze(1)}
