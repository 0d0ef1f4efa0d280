"""Runs a stochastic function many times, in seeded chunks, by the fastest path that is right."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..seeding import draw_seed, seeded
from .call import Call
from .folder import Folder
from .vectorize import outside_state, own_generators, run_batched
from .workers import Chunk, Run, Values, keyed, run_each, spread

_CHUNK_ELEMENTS = 2**21  # in a vectorised chunk's largest tensor
_SEQUENTIAL_CHUNK = 16
_NUMERICAL_ERRORS = (ArithmeticError, ValueError, RuntimeError)


class Job(NamedTuple):
    """`size` runs at one call. Chunk k is seeded by `(*key, k)`; `inputs` feeds a range of runs."""

    run: Run
    call: Call
    key: tuple[int, ...]
    size: int
    inputs: Callable[[slice], Values] = lambda _: {}


class Resources(NamedTuple):
    """How many joblib workers share the one-at-a-time path, and where chunks are kept."""

    n_jobs: int = 1
    folder: Folder | None = None


class _Largest(TorchFunctionMode):
    """Finds the size of the largest tensor that a run allocates."""

    size = 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result._base is None and not (args and result is args[0]):
            self.size = max(self.size, result.numel())
        return result


class _NotVectorizable(Exception):
    pass


class Runner:
    """Chooses between `torch.vmap` and one run at a time for functions like `run`.

    Args:
        run: Maps named input tensors to named output tensors.
        example: Inputs for one run.
        code: The user's objects behind `run`, which are searched for random generators.
        vectorize: False forces one run at a time.

    Attributes:
        vectorized: Whether draws run under vmap.
        reason: Why, or why not.
        chunk_size: How many runs go together.
    """

    def __init__(
        self, run: Run, example: Values, code: Sequence[Any], vectorize: bool = True
    ) -> None:
        self.code, self.generators, self._trial = (
            code,
            own_generators(*code),
            functools.partial(run, example),
        )
        self._writable, self.chunk_size = False, _SEQUENTIAL_CHUNK
        with seeded(0):
            with keyed([0], self.generators), _Largest() as largest:
                before = outside_state()
                self._first = self._trial()
                uses_outside = outside_state() != before
            obstacle = (
                self._obstacle(run, example, uses_outside)
                if vectorize
                else "vectorize=False was passed"
            )
        self.vectorized, self.reason = (
            obstacle is None,
            obstacle or "the model runs under torch.vmap",
        )
        if self.vectorized:
            outputs = sum(value.numel() for value in self._first.values())
            self.chunk_size = max(_CHUNK_ELEMENTS // max(largest.size, outputs // 4), 1)

    def _obstacle(self, run: Run, example: Values, uses_outside: bool) -> str | None:
        if uses_outside or self.generators:
            return "the model has NumPy's, Python's or its own randomness, which vmap would share"
        pair = {name: value.expand(2, *value.shape) for name, value in example.items()}
        for self._writable in (False, True):
            try:
                run_batched(run, pair, 2, self._writable)
                break
            except Exception as error:
                if self._writable:
                    return f"the model cannot run under torch.vmap: {_first_line(error)}"
        if self.repeatable_trial() is None:
            return "one seed gave two results, so the model has state or randomness outside torch"
        return None

    def repeatable_trial(self) -> Values | None:
        """The outputs of one seeded run, if another gives the same."""
        with seeded(0), keyed([0], self.generators):
            again = self._trial()
        is_same = again.keys() == self._first.keys() and all(
            _equal(v, self._first[n]) for n, v in again.items()
        )
        return again if is_same else None

    def map(self, jobs: Sequence[Job], resources: Resources = Resources()) -> list[Values]:
        """The stacked runs of each job.

        An output that some runs lack, or give in another shape, is left out.
        """
        spans = [
            (number, start)
            for number, job in enumerate(jobs)
            for start in range(0, job.size, self.chunk_size)
        ]

        def chunk(index: int) -> Chunk:
            job, start = jobs[spans[index][0]], spans[index][1]
            part = slice(start, min(start + self.chunk_size, job.size))
            return Chunk(
                job.run,
                job.call,
                (*job.key, start // self.chunk_size),
                part.stop - start,
                job.inputs(part),
            )

        results: list[Values | None] = [None] * len(jobs)
        try:
            with seeded(0):  # the caller's generators end alike, wherever the chunks ran
                for index, draws in self._finished(len(spans), chunk, resources):
                    number, start = spans[index]
                    results[number] = _insert(results[number], draws, start, jobs[number].size)
        except _NotVectorizable as error:
            if resources.folder is not None:
                raise ValueError(f"{error}; pass vectorize=False and an empty folder") from None
            # Redrawing only that chunk would favour the draws that vmap can run.
            self.vectorized, self.reason, self.chunk_size = False, str(error), _SEQUENTIAL_CHUNK
            return self.map(jobs, resources)
        return [result or {} for result in results]

    def _finished(
        self, count: int, chunk: Callable[[int], Chunk], resources: Resources
    ) -> Iterator[tuple[int, Values]]:
        """Every chunk's draws: from the folder, from here, or from the workers."""
        (n_jobs, folder), waiting = resources, {}
        for index in range(count):
            own = chunk(index)
            if folder and (draws := folder.read(own)) is not None:
                yield index, draws
            elif self.vectorized or n_jobs == 1:
                with keyed(own.key, self.generators):
                    draws = (
                        self._vectorized(own)
                        if self.vectorized
                        else run_each(own.run, own.inputs, own.size)
                    )
                if folder:
                    folder.write(own, draws)
                yield index, draws
            else:
                waiting[index] = own
        for index, draws in spread(waiting, self.code, n_jobs) if waiting else ():
            if folder:
                folder.write(waiting[index], draws)
            yield index, draws

    def _vectorized(self, chunk: Chunk) -> Values:
        # Torch's float32 samplers give an invalid value about once in ten million draws.
        for _ in range(2 if chunk.size >= 10_000 else 1):
            try:
                return run_batched(chunk.run, chunk.inputs, chunk.size, self._writable)
            except Exception as error:
                reason = f"some draws failed under torch.vmap: {_first_line(error)}"
        raise _NotVectorizable(reason)

    def forgiving(self, run: Run) -> Run:
        """`run`, giving NaN where it would raise a numerical error."""
        return functools.partial(_attempt, run, self._first)

    def apply(self, run: Run, inputs: Values, size: int | None = None) -> Values:
        """Stack a run on each row of `inputs`, with gradients. A run that fails gives NaN."""
        size, parts = len(next(iter(inputs.values()))) if size is None else size, []
        for start in range(0, size, self.chunk_size):
            rows = {name: value[start : start + self.chunk_size] for name, value in inputs.items()}
            count, part = min(self.chunk_size, size - start), None
            if self.vectorized:
                with contextlib.suppress(*_NUMERICAL_ERRORS):
                    part = run_batched(run, rows, count, self._writable)
            parts.append(run_each(self.forgiving(run), rows, count) if part is None else part)
        return (
            parts[0] if len(parts) == 1 else {n: torch.cat([p[n] for p in parts]) for n in parts[0]}
        )


def _attempt(run: Run, like: Values, inputs: Values) -> Values:
    try:
        return run(inputs)
    except _NUMERICAL_ERRORS:
        return {
            n: torch.full_like(v, torch.nan if v.is_floating_point() else 0)
            for n, v in like.items()
        }


def _insert(whole: Values | None, draws: Values, start: int, size: int) -> Values:
    """Copy a chunk into its job's result, which is allocated once."""
    if whole is None:
        if all(len(value) == size for value in draws.values()):
            return {name: value.contiguous() for name, value in draws.items()}
        whole = {name: value.new_empty(size, *value.shape[1:]) for name, value in draws.items()}
    result = {}
    for name, value in whole.items():
        if name in draws and draws[name].shape[1:] == value.shape[1:]:
            result[name] = value.to(torch.promote_types(value.dtype, draws[name].dtype))
            result[name][start : start + len(draws[name])] = draws[name]
    return result


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and (torch.equal(a, b) or bool(((a == b) | (a != a)).all()))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].split(". ")[0].removeprefix("vmap: ")[:200]


def resources_for(n_jobs: int, path: Any, seed: int | None) -> tuple[Resources, int]:
    """The resources, and the seed: the one given, that of a run to resume, or a new one."""
    if not isinstance(n_jobs, int) or n_jobs == 0:
        raise ValueError(f"n_jobs must be a positive integer, or -1 for all cores, got {n_jobs!r}")
    folder = None if path is None else Folder(path)
    if seed is None:
        seed = folder.manifest["seed"] if folder and folder.manifest else draw_seed()
    return Resources(n_jobs, folder), seed


def claim(
    resources: Resources, runner: Runner, function: str, call: Call, seed: int, size: int
) -> None:
    """Tie a folder to this run. A model is known by its code and by one seeded trial."""
    if resources.folder is not None:
        code = [getattr(getattr(item, "forward", item), "__code__", None) for item in runner.code]
        model = [code, runner.repeatable_trial(), runner.chunk_size]
        resources.folder.claim(
            {
                "function": function,
                "set of arguments": call.values,
                "model": model,
                "seed": int(seed),
                "size": size,
            }
        )
