"""Draws at many inputs, from runs of the model on small blocks of rows.

Draws that all rows share also share their Monte Carlo error. So each block has draws of its own.
"""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ... import internals
from ...execution.runner import Job, Resources
from ...execution.vmap import Values
from ...model.call import Call
from ...model.structure import select_rows
from ...model.tracing import Tracer
from .task import Task

# One run: from a call and stored latents to what is wanted. A key is a site's name, or the pair
# of a quantity's name and the site that it is laid out like.
Reader = Callable[[Call, Values], Values]
OUTCOME = "outcome", None


class Blocks:
    """Runs a task's model at given inputs.

    Attributes:
        size: The rows of a block whose draws are kept.
        padding: Rows that are appended to each block, for a model that counts its groups or rows.
    """

    def __init__(
        self, task: Task, read: Reader, size: int, seed: int, vectorize: bool, resources: Resources
    ) -> None:
        self.task, self.read, self.resources = task, read, resources
        self.seed, self.num_jobs = seed, 0
        self.size, self.padding = size, torch.empty(0, dtype=torch.long)
        sites = task.structure.sites
        if task.rows:
            self._choose_padding()
        else:
            plated = [sites[n].shape[task.axes[n]] for n in task.targets if n in task.axes]
            self.size = min([size, *plated]) if plated else 1
        self.runner = task.predictor.runner(functools.partial(read, self.call({})), vectorize)
        if not self.runner.vectorized and task.rows and task.structure.resizable and not task.given:
            self.size *= 8  # fewer, larger runs

    def _choose_padding(self) -> None:
        task, everyone = self.task, torch.arange(self.task.num_rows)
        if not task.structure.resizable:
            self.size = min(max(self.size, task.num_rows // 8), task.num_rows)
            self.padding = everyone[self.size :]
            return
        anchors = [everyone[:0]]  # one row of each group
        for name, categories in task.categories.items():
            for column in task.call.values[name].reshape(task.num_rows, -1).T[list(categories)]:
                levels, codes = column.unique(return_inverse=True)
                anchors.append(everyone.new_zeros(len(levels)).scatter(0, codes.cpu(), everyone))
        tables = {name: task.call.values[name] for name in task.inputs}
        lowest = {n: t.amin(0).expand(self.size, *t.shape[1:]) for n, t in tables.items()}
        model, known = task.predictor.model, task.predictor.source.example
        shared = {name: site.shape for name, site in task.structure.sites.items() if not site.rows}
        for self.padding in (everyone[:0], torch.cat(anchors).unique()):
            try:
                tracer = Tracer(known, task.structure.minibatches)
                values = tracer.run(model.function, self.call(lowest)).values
            except Exception:
                continue
            if all(
                name in values and values[name].shape == shape for name, shape in shared.items()
            ):
                return
        self.padding = everyone

    def call(self, inputs: Mapping[str, Tensor]) -> Call:
        """The model's arguments for one block. Row-aligned ones that are not inputs are filler."""
        task = self.task
        if not task.rows:
            return task.call
        filler = torch.cat([torch.arange(self.size) % task.num_rows, self.padding])
        full = select_rows(task.call, task.rows, filler)
        return full.with_values(
            {name: torch.cat([v, full.values[name][len(v) :]]) for name, v in inputs.items()}
        )

    def accepts(self, inputs: Mapping[str, Tensor]) -> bool:
        """Whether one validated run at a few rows gives finite outcomes."""
        predictor = self.task.predictor
        stored = {n: predictor.source.example[n] for n in predictor.stored_names}
        try:
            with internals.validation(True):
                values = predictor.draw(stored, self.call(inputs)).values
        except Exception:
            return False
        return all(values[name].isfinite().all() for name in self.task.targets)

    def _job(self, read: Reader, call: Call, num_draws: int) -> Job:
        self.num_jobs += 1
        predictor = self.task.predictor
        stored = predictor.source.schedule(num_draws, predictor.stored_names)
        key = self.seed, self.num_jobs
        return Job(functools.partial(read, call), num_draws, stored, key, call.values)

    def draw(
        self,
        inputs: Mapping[str, Tensor],
        num_rows: int,
        num_draws: int,
        read: Reader | None = None,
        size: int | None = None,
    ) -> Values:
        """`(num_rows, num_draws, *)` draws of all that is read, from `size` rows of each block."""
        task, size = self.task, min(size or self.size, self.size)
        parts: list[Values] = []
        everyone, step = range(0, num_rows, size), 16 if self.runner.vectorized else 256
        for first in range(0, len(everyone), step):
            starts = everyone[first : first + step]
            blocks = [{n: v[start : start + size] for n, v in inputs.items()} for start in starts]
            jobs = [self._job(read or self.read, self.call(block), num_draws) for block in blocks]
            for start, draws in zip(starts, self.runner.map(jobs, self.resources), strict=True):
                if missing := [name for name in task.targets + task.given if name not in draws]:
                    raise ValueError(
                        f"the sites {missing} are missing from some runs, or change their shape"
                    )
                kept = min(size, num_rows - start)
                sites = {key: key if isinstance(key, str) else key[1] for key in draws}
                parts.append({k: task.by_row(sites[k], v, kept).clone() for k, v in draws.items()})
        whole = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
        return {OUTCOME: task.join([whole.pop(name) for name in task.targets]), **whole}

    def _at_given_rows(self, count: int, num_draws: int) -> tuple[Tensor, Tensor]:
        """Draws for the first rows: in a block, and among all the rows."""
        task = self.task

        def read(call: Call, stored: Values) -> Values:
            values = self.read(call, stored)
            return {n: task.by_row(n, values[n][None], count)[:, 0] for n in task.targets}

        job = self._job(read, task.call, num_draws)
        (draws,) = task.predictor.runner(job.run, vectorize=True).map([job])
        whole = task.join([draws[name].movedim(0, 1) for name in task.targets])
        own = {name: task.call.values[name][:count] for name in task.inputs + task.hidden}
        return self.draw(own, count, num_draws)[OUTCOME], whole

    def require_separate_rows(self, inputs: Mapping[str, Tensor], num_draws: int) -> None:
        """Refuse a model in which a row's law depends on the other rows, or on its position."""
        if self.size < 2 or not inputs:
            return
        count, table = min(self.size // 2, 8), next(iter(inputs.values()))
        key = table.reshape(len(table), -1)[:, 0].double().cpu()
        own = torch.arange(count) % len(key)
        low, high = (end.expand(self.size - count) for end in (key.argmin(), key.argmax()))
        first, second = (
            self.draw({name: value[rows] for name, value in inputs.items()}, self.size, num_draws)
            for rows in (torch.cat([own, low]), torch.cat([high, own]))
        )
        pairs = [(first[OUTCOME][:count], second[OUTCOME][-count:])]
        if self.task.num_rows <= 10_000 and self.runner.vectorized:  # else it would be costly
            pairs.append(self._at_given_rows(min(count, self.task.num_rows), num_draws))
        if any(_differ(a.double(), b.double()) for a, b in pairs):
            raise ValueError(
                f"the law of {self.task.targets} in one row depends on the other rows, so it "
                "is no function of that row's inputs. Does the model standardise its inputs, use "
                "batch statistics or sum along the rows?"
            )


def _differ(first: Tensor, second: Tensor) -> bool:
    """Whether any row's two samples are further apart in W1 than chance allows."""
    both = torch.cat([first, second], 1)
    noise = 8 * both.std(1) / first.shape[1] ** 0.5 + 1e-4 * both.abs().mean(1)
    return bool(((first.sort(1).values - second.sort(1).values).abs().mean(1) > noise).any())
