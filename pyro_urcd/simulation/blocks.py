"""Draws at many inputs, from runs of the model on small blocks of rows.

Draws that all rows share also share their Monte Carlo error. So each block has draws of its own.
"""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from .call import Call
from .program import Program
from .runner import Job, Resources, Values
from .sites import Inspector
from .task import Task

Reader = Callable[[Call, Values], Values]
OF = " of site "  # joins a quantity to the site that it is laid out like
OUTCOME = f"outcome{OF}"


class Blocks:
    """Runs a task's model at given inputs.

    Args:
        read: One run: from a call and stored latents to the sites that are wanted.

    Attributes:
        size: The rows of a block whose draws are kept.
    """

    def __init__(
        self, task: Task, read: Reader, size: int, seed: int, vectorize: bool, resources: Resources
    ) -> None:
        self.task, self.read, self.seed, self.count = task, read, seed, 0
        program = self.program = task.program
        self.resources = resources
        self.size, self.padding = size, torch.empty(0, dtype=torch.long)
        call = program.call
        if program.rows is None:
            plated = [
                program.sites[n].value.shape[task.axes[n]]
                for n in program.targets
                if n in task.axes
            ]
            self.size = min([size, *plated]) if plated else 1
        else:
            self._choose_padding(program, program.rows.layout.size)
            call = self.call({})
        self.runner = program.runner(functools.partial(read, call), vectorize)
        if (
            not self.runner.vectorized
            and program.rows
            and program.rows.resizable
            and not task.given
        ):
            self.size *= 8  # fewer, larger runs

    def _choose_padding(self, program: Program, num_rows: int) -> None:
        """Find rows to append to each block, for a model that counts its groups or its rows."""
        assert program.rows is not None
        columns = [
            program.call.values[n].reshape(num_rows, -1)[:, c]
            for n, group in self.task.groups.items()
            for c in group
        ]
        everyone = torch.arange(num_rows)
        anchors = [
            everyone.new_zeros(len(c.unique())).scatter(
                0, c.unique(return_inverse=True)[1].cpu(), everyone
            )
            for c in columns
        ]
        lowest = {
            name: program.call.values[name]
            .amin(0, keepdim=True)
            .expand(self.size, *program.call.values[name].shape[1:])
            for name in self.task.inputs
        }
        for self.padding in (everyone[:0], torch.cat([everyone[:0], *anchors]).unique()):
            try:
                sites = (
                    Inspector(program.posterior.example)
                    .run(program.model, self.call(lowest), False)
                    .sites
                )
            except Exception:
                continue
            shared = [name for name in program.sites if not program.rows.owns(name)]
            if program.rows.resizable and all(
                n in sites and sites[n].value.shape == program.sites[n].value.shape for n in shared
            ):
                return
        if program.rows.resizable:
            self.padding = everyone
        else:
            self.size = min(max(self.size, num_rows // 8), num_rows)
            self.padding = everyone[self.size :]

    def call(self, inputs: Mapping[str, Tensor]) -> Call:
        """The model's arguments for one block. Row-aligned ones that are not inputs are filler."""
        call, rows = self.program.call, self.program.rows
        if rows is None:
            return call
        filler = torch.cat([torch.arange(self.size) % rows.layout.size, self.padding])
        full = rows.layout.select(call, filler)
        return full.with_values(
            {name: torch.cat([v, full.values[name][len(v) :]]) for name, v in inputs.items()}
        )

    def _job(self, read: Reader, inputs: Mapping[str, Tensor], num_draws: int) -> Job:
        self.count += 1
        call, stored = (
            self.call(inputs),
            self.program.posterior.schedule(num_draws, self.program.replayed),
        )
        return Job(functools.partial(read, call), call, (self.seed, self.count), num_draws, stored)

    def draw(
        self,
        inputs: Mapping[str, Tensor],
        num_rows: int,
        num_draws: int,
        read: Reader | None = None,
    ) -> Values:
        """`(num_rows, num_draws, *)` draws of the outcome, and of all else that is read."""
        parts: list[Values] = []
        everyone, step = range(0, num_rows, self.size), 16 if self.runner.vectorized else 256
        for first in range(0, len(everyone), step):
            starts = everyone[first : first + step]
            blocks = [
                {name: value[start : start + self.size] for name, value in inputs.items()}
                for start in starts
            ]
            jobs = [self._job(read or self.read, block, num_draws) for block in blocks]
            for start, draws in zip(starts, self.runner.map(jobs, self.resources), strict=True):
                if missing := [n for n in self.program.targets + self.task.given if n not in draws]:
                    raise ValueError(
                        f"the sites {missing} are missing from some runs, or change their shape"
                    )
                kept = min(self.size, num_rows - start)
                parts.append(
                    {
                        n: self.task.by_row(n.rpartition(OF)[2], v, kept).clone()
                        for n, v in draws.items()
                    }
                )
        whole = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
        return {
            OUTCOME: self.task.join([whole.pop(name) for name in self.program.targets]),
            **whole,
        }

    def _at_given_rows(self, probes: int, num_draws: int) -> tuple[Tensor, Tensor] | None:
        """Draws for the first rows: in a block, and among all the rows unless that is costly."""
        program, task = self.program, self.task
        assert program.rows is not None
        probes = min(probes, program.rows.layout.size)
        if program.rows.layout.size > 10_000 or not self.runner.vectorized:
            return None
        own = {name: program.call.values[name][:probes] for name in task.inputs + task.hidden}

        def run(stored: Values) -> Values:
            values = self.read(program.call, stored)
            return {n: task.by_row(n, values[n][None], probes)[:, 0] for n in program.targets}

        stored = program.posterior.schedule(num_draws, program.replayed)
        (draws,) = program.runner(run).map(
            [Job(run, program.call, (self.seed, 0), num_draws, stored)]
        )
        whole = task.join([draws[name].movedim(0, 1) for name in program.targets])
        return self.draw(own, probes, num_draws)[OUTCOME].double(), whole.double()

    def require_separate_rows(self, inputs: Mapping[str, Tensor], num_draws: int) -> None:
        """Refuse a model in which a row's law depends on the other rows, or on its position."""
        if self.size < 2 or not inputs:
            return
        probes = min(self.size // 2, 8)
        key = (
            next(iter(inputs.values())).reshape(len(next(iter(inputs.values()))), -1)[:, 0].double()
        )
        own = torch.arange(probes) % len(key)
        low, high = (end.cpu().expand(self.size - probes) for end in (key.argmin(), key.argmax()))
        first, second = (
            self.draw({name: value[rows] for name, value in inputs.items()}, self.size, num_draws)[
                OUTCOME
            ].double()
            for rows in (torch.cat([own, low]), torch.cat([high, own]))
        )
        whole = self._at_given_rows(probes, num_draws)
        if _differ(first[:probes], second[-probes:]) or (whole is not None and _differ(*whole)):
            raise ValueError(
                f"the law of {self.program.targets} in one row depends on the other rows, so it "
                "is no function of that row's inputs. Does the model standardise its inputs, use "
                "batch statistics or sum along the rows?"
            )


def _differ(first: Tensor, second: Tensor) -> bool:
    """Whether any row's two samples are further apart in W1 than chance allows."""
    both = torch.cat([first, second], 1)
    noise = 8 * both.std(1) / first.shape[1] ** 0.5 + 1e-4 * both.abs().mean(1)
    return bool(((first.sort(1).values - second.sort(1).values).abs().mean(1) > noise).any())
