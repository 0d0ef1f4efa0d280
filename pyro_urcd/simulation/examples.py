"""Training examples for a distilled law: inputs, and the model's draws at them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..nn.arrays import require_finite
from .blocks import OUTCOME, Blocks
from .call import Call
from .runner import Values
from .simulating import NO_RANDOMNESS
from .task import Task
from .variation import vary

_DRAWS_PER_INPUT = 16  # many inputs with few draws each teach more than the reverse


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


def _examples(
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


def training_examples(blocks: Blocks, source: InputSource, budget: int) -> tuple[Values, Values]:
    num_draws = _DRAWS_PER_INPUT
    if blocks.task.given:  # every draw of the given sites is a new input
        num_draws = max(budget // blocks.size // (500 if source.tables else 1), 1)
    num_rows = max(budget // num_draws, 1)
    if blocks.task.hidden and source.function is None:
        # A repeated row would be in both the training and the validation set, and be memorised.
        num_rows = min(num_rows, len(source.pool))
        num_draws = num_draws if blocks.task.given else min(budget // num_rows, 1000)
    try:
        values, draws = _examples(blocks, source.draw(num_rows), num_rows, num_draws)
    except Exception:
        if source.function is not None or not source.tables:
            raise
        source.varied = False  # the model may hold only for rows like the given ones
        values, draws = _examples(blocks, source.draw(num_rows), num_rows, num_draws)
    require_randomness(blocks.task, draws[OUTCOME])
    return values, draws


def require_randomness(task: Task, outcomes: Tensor) -> None:
    if not task.given and (outcomes == outcomes[:, :1]).all():
        raise ValueError(f"{task.program.targets} {NO_RANDOMNESS}")


def reference(blocks: Blocks, inputs: Values, num_draws: int) -> tuple[Values, Tensor]:
    """Held-out arguments of the law, and fresh draws at each."""
    task, program = blocks.task, blocks.program
    wanted = program.targets + task.given
    num_rows = len(next(iter(inputs.values()))) if inputs else 16
    if not task.given:
        return inputs, blocks.draw(inputs, num_rows, num_draws)[OUTCOME]
    # Hold one run's given sites, and whatever they were computed from, while the rest varies.
    upstream = program.inspector.ancestry(
        frozenset().union(
            *(
                program.sites[n].reads
                for n in task.given
                if program.sites[n].kind == "deterministic"
            )
        )
    )
    held = {*task.given, *(source.site for source in upstream if source.site)}
    parts: list[Values] = []
    for start in range(0, min(num_rows, 16 * blocks.size), blocks.size if inputs else 1):
        rows = {name: value[start : start + blocks.size] for name, value in inputs.items()}
        stored = program.posterior.schedule(1, program.replayed)(slice(0, 1))
        first = program.draw({n: v[0] for n, v in stored.items()}, blocks.call(rows)).values

        def conditional(call: Call, stored: Values, first: Values = first) -> Values:
            values = program.draw(stored, call, {name: first[name] for name in held}).values
            return {name: values[name] for name in wanted}

        draws = blocks.draw(
            rows, min(blocks.size, num_rows - start) if inputs else 1, num_draws, conditional
        )
        parts.append(
            {**rows, **{name: draws[name][:, 0] for name in task.given}, OUTCOME: draws[OUTCOME]}
        )
    joined = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    return joined, joined.pop(OUTCOME)
