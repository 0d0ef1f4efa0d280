"""Training examples for a distilled law: inputs, and the model's draws at them."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...data.arrays import require_finite
from ...execution.vmap import Values
from ...model.call import Call
from ..simulating import NO_RANDOMNESS
from .augmentation import Augmenter
from .blocks import OUTCOME, Blocks
from .task import Task

_DRAWS_PER_INPUT = 16  # many inputs with few draws each teach more than the reverse
_REPORT_INPUTS, _REPORT_BLOCK = 64, 16  # the rows of a block share their Monte Carlo error


class InputSource:
    """Draws a task's inputs: from the user's function, or around the given rows.

    Args:
        function: Gives n rows of the model's first argument, or a tuple of its first few.

    Attributes:
        pool: The rows that training starts from. Those held out for the report are not among them.
    """

    def __init__(self, blocks: Blocks, function: Callable[[int], Any] | None) -> None:
        task = self.task = blocks.task
        self.function = function
        self.tables = {name: task.call.values[name] for name in task.inputs + task.hidden}
        for name, table in self.tables.items():
            require_finite(table, name)
        self.pool, self._held = torch.randperm(task.num_rows), torch.arange(0)
        self.augmenters = {}
        if function is None and not task.hidden:  # moving the inputs would cut their tie to those
            for name, table in self.tables.items():
                accepts = functools.partial(lambda n, rows: blocks.accepts({n: rows}), name)
                is_compared = task.structure.arguments[name].is_compared
                self.augmenters[name] = Augmenter(table, task.levels(name), is_compared, accepts)
        if function is None and self.tables and task.num_rows >= 20:
            # Rows at a column's extremes stay, since nothing else could teach the law about them.
            flat = torch.cat(
                [t.reshape(len(t), -1).double().cpu() for t in self.tables.values()], 1
            )
            is_extreme = torch.isin(self.pool, torch.cat([flat.argmin(0), flat.argmax(0)]))
            order = self.pool[is_extreme.long().argsort(stable=True)]
            self._held, self.pool = order.tensor_split([min(_REPORT_INPUTS, task.num_rows // 10)])

    def draw(self, size: int, with_margin: bool = False, moved: bool = True) -> Values:
        if not self.tables:
            return {}
        if self.function is not None:
            drawn = self.task.predictor.model.bind(draw_inputs(self.function, size), None).values
            if missing := [name for name in self.tables if name not in drawn]:
                raise ValueError(f"x(n) must also draw the row-aligned arguments {missing}")
            return {name: drawn[name].to(table.dtype) for name, table in self.tables.items()}
        rounds = -(-size // len(self.pool))
        rows = self.pool[torch.randperm(rounds * len(self.pool))[:size] % len(self.pool)]
        if not moved or not self.augmenters:
            return {name: table[rows] for name, table in self.tables.items()}
        return {name: own(self.pool, rows, with_margin) for name, own in self.augmenters.items()}

    def held_out(self, moved: bool) -> Values:
        """Inputs for the report: rows that training never sees, and further draws if too few."""
        more = self.draw(_REPORT_INPUTS, moved=moved)
        return {
            n: torch.cat([t[self._held], more[n]])[:_REPORT_INPUTS] for n, t in self.tables.items()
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
    task, draws = blocks.task, blocks.draw(inputs, num_rows, num_draws)
    if failed := int((~draws[OUTCOME].isfinite()).sum()):
        raise ValueError(f"the model gave {failed} values of {task.targets} that are NaN or inf")
    if not task.given:
        return {name: inputs[name] for name in task.inputs}, draws
    values = {name: inputs[name].repeat_interleave(num_draws, 0) for name in task.inputs}
    values |= {name: draws[name].flatten(0, 1) for name in task.given}
    return values, {OUTCOME: draws[OUTCOME].flatten(0, 1).unsqueeze(1)}


def training_examples(blocks: Blocks, source: InputSource, budget: int) -> tuple[Values, Values]:
    """Examples from as wide a region as the model runs in, down to the given rows alone."""
    task, num_draws = blocks.task, _DRAWS_PER_INPUT
    if task.given:  # every draw of the given sites is a new input
        num_draws = max(budget // blocks.size // (500 if source.tables else 1), 1)
    num_rows = max(budget // num_draws, 1)
    if task.hidden and source.function is None:
        # A repeated row would be in both the training and the validation set, and be memorised.
        num_rows = min(num_rows, len(source.pool))
        num_draws = num_draws if task.given else min(budget // num_rows, 1000)
    for with_margin in (True, False) if source.augmenters else ():
        with contextlib.suppress(Exception):  # the last attempt shows what is the model's own fault
            return _examples(blocks, source.draw(num_rows, with_margin), num_rows, num_draws)
    source.augmenters = {}
    return _examples(blocks, source.draw(num_rows), num_rows, num_draws)


def require_randomness(task: Task, outcomes: Tensor) -> None:
    if not task.given and (outcomes == outcomes[:, :1]).all():
        raise ValueError(f"{task.targets} {NO_RANDOMNESS}")


def reference(blocks: Blocks, inputs: Values, num_draws: int) -> tuple[Values, Tensor]:
    """Held-out arguments of the law, and fresh draws at each."""
    task, predictor = blocks.task, blocks.task.predictor
    if not task.given:
        size = _REPORT_BLOCK if blocks.runner.vectorized else None
        return inputs, blocks.draw(inputs, _REPORT_INPUTS, num_draws, size=size)[OUTCOME]
    # Hold one run's given sites, and whatever they were computed from, while the rest varies.
    computed = [name for name in task.given if task.structure.sites[name].role == "deterministic"]
    held, wanted = {*task.given, *task.structure.ancestors(computed)}, task.targets + task.given
    step = blocks.size if inputs else 1
    parts: list[Values] = []
    for start in range(0, min(_REPORT_INPUTS, 16 * step), step):
        rows = {name: value[start : start + step] for name, value in inputs.items()}
        stored = predictor.source.schedule(1, predictor.stored_names)(slice(0, 1))
        first = predictor.draw({n: v[0] for n, v in stored.items()}, blocks.call(rows)).values

        def conditional(call: Call, stored: Values, first: Values = first) -> Values:
            values = predictor.draw(
                stored, call, {name: first[name] for name in held}, wanted
            ).values
            return {name: values[name] for name in wanted}

        draws = blocks.draw(rows, min(step, _REPORT_INPUTS - start), num_draws, conditional)
        parts.append({**rows, **{n: draws[n][:, 0] for n in task.given}, OUTCOME: draws[OUTCOME]})
    joined = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    return joined, joined.pop(OUTCOME)
