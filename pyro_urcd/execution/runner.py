"""The one bulk runner: many calls of a function, in chunks, by the fastest path that is right."""

import functools
import os
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import pyro
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..internals import view_base
from ..seeding import draw_seed, seeded
from .batching import REHEARSAL, BatchFailed
from .folder import Folder
from .isolation import is_numerical
from .reachable import digest, fingerprints, own_generators
from .vmap import Run, Values, run_batched
from .workers import Chunk, Failure, have_own_processes, keyed, run_each, spread, state_of

_CHUNK_ELEMENTS = 2**21  # in a vectorised chunk's largest tensor
_SEQUENTIAL_CHUNK = 16
_PIECE = 512
_MAX_TRIES = 10
Result = TypeVar("Result")


class Job(NamedTuple):
    """`size` calls of `run`.

    Attributes:
        inputs: Gives the stacked inputs of a range of calls.
        key: Chunk k is seeded by `(*key, k)`. Without a key, the caller's generators go on.
        arguments: The model's arguments, by which a folder knows the job.
    """

    run: Run
    size: int
    inputs: Callable[[slice], Values] = lambda _: {}
    key: tuple[int, ...] = ()
    arguments: object = None


class Resources(NamedTuple):
    """How many joblib workers share the one-at-a-time path, and where chunks are kept."""

    n_jobs: int = 1
    folder: Folder | None = None


def resources_for(
    n_jobs: int, path: str | os.PathLike[str] | None, seed: int | None
) -> tuple[Resources, int]:
    """The resources, and the seed: the one given, that of a run to resume, or a new one."""
    if not isinstance(n_jobs, int) or n_jobs == 0:
        raise ValueError(f"n_jobs must be a positive integer, or -1 for all cores, got {n_jobs!r}")
    folder = None if path is None else Folder(path)
    if seed is None:
        seed = folder.manifest["seed"] if folder and folder.manifest else draw_seed()
    return Resources(n_jobs, folder), seed


def first_success(attempt: Callable[[], Result]) -> Result:
    """A model may fail numerically on part of its prior, so one needed run gets several tries."""
    for _ in range(_MAX_TRIES - 1):
        try:
            return attempt()
        except Exception as error:
            if not is_numerical(error):
                raise
    return attempt()


class _Sizes(TorchFunctionMode):
    """Finds the size of the largest tensor that a run allocates, and the length of every axis."""

    def __init__(self) -> None:
        super().__init__()
        self.largest = 1
        self.lengths: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and not (args and result is args[0]):
            self.lengths.update(result.shape)
            if view_base(result) is None:
                self.largest = max(self.largest, result.numel())
        return result


class _NotVectorizable(Exception):
    pass


class Runner:
    """Chooses between `torch.vmap` and one call at a time, for functions like `run`.

    Args:
        run: Maps named input tensors to named output tensors.
        example: Inputs on which it succeeds, at least with some seed.
        code: The user's objects behind `run`, which are searched for random generators.
        failures: What a numerical error does: "raise", or give "nan" for that call's outputs.
            Any other error is a bug, and is always raised.
        vectorize: False forces one call at a time.

    Attributes:
        obstacle: Why vmap is not used, or None.
        is_batched: Whether a `batched` simulator is among what runs.
        chunk_size: How many calls go together.
        sizes: The lengths of all axes of the tensors in a run.
    """

    def __init__(
        self,
        run: Run,
        example: Values,
        code: Sequence[object],
        failures: Literal["raise", "nan"],
        vectorize: bool = True,
    ) -> None:
        self.code, self.failures = code, failures
        self.generators = own_generators(*code)
        self._trial = functools.partial(first_success, functools.partial(run, example))
        self._writable = False
        self.obstacle: str | None = "vectorize=False was passed"
        with seeded(0), keyed([0], self.generators), REHEARSAL.running():
            before = _outside_state(self.generators)
            with _Sizes() as sizes:
                self._first = self._trial()
            self.is_batched = REHEARSAL.size is not None
            if _outside_state(self.generators) != before:
                self.obstacle = "it has NumPy's, Python's or its own randomness"
            elif vectorize:
                self.obstacle = self._try_vmap(run, example)
        self.sizes = sizes.lengths
        outputs = sum(value.numel() for value in self._first.values())
        fitting = max(_CHUNK_ELEMENTS // max(sizes.largest, outputs // 4), 1)
        fitting = min(fitting, REHEARSAL.size or fitting)
        self.chunk_size = fitting if self.vectorized else _SEQUENTIAL_CHUNK

    @property
    def vectorized(self) -> bool:
        return self.obstacle is None

    @property
    def is_cheap(self) -> bool:
        """Whether runs are all vectorised torch code, so that there is no need to count them."""
        return self.vectorized and not self.is_batched

    def _try_vmap(self, run: Run, example: Values) -> str | None:
        pair = {name: value.expand(2, *value.shape).clone() for name, value in example.items()}
        for self._writable in (False, True):
            try:
                first_success(lambda: run_batched(run, pair, 2, self._writable))
                break
            except Exception as error:
                if self._writable:
                    return f"it cannot run under torch.vmap: {_first_line(error)}"
        if not self._repeats():
            return "one seed gave two results, so it has state or randomness outside torch"
        return None

    def _repeats(self) -> bool:
        with keyed([0], self.generators):
            again = self._trial()
        return again.keys() == self._first.keys() and all(
            _equal(value, self._first[name]) for name, value in again.items()
        )

    def claim(self, folder: Folder | None, arguments: object, **facts: str | int) -> None:
        """Tie a folder to this run, which these facts and the model's arguments describe.

        A model is known by a seeded trial, and by all that it reads. What that trial changes,
        such as a counter or a cache, is state and no constant.
        """
        if folder is None:
            return
        before = fingerprints(*self.code)
        with seeded(0), pyro.poutine.trace(param_only=True) as tracer, REHEARSAL.running():
            trial = self._first if self._repeats() else None
        after = fingerprints(*self.code)
        changed = tuple(f"{path}." for path in before if before[path] != after.get(path))
        constants = {p: own for p, own in before.items() if not f"{p}.".startswith(changed)}
        constants |= {name: digest(site["value"]) for name, site in tracer.trace.nodes.items()}
        facts["set of arguments"] = digest(arguments)
        facts["model"] = digest(trial, self.chunk_size)
        folder.claim(facts, constants)

    def __call__(self, run: Run, inputs: Values, size: int | None = None) -> Values:
        """Stack a call on each row of `inputs`, or `size` calls, with gradients."""
        size = len(next(iter(inputs.values()))) if size is None else size
        job = Job(run, size, lambda part: {name: value[part] for name, value in inputs.items()})
        return self.map([job])[0]

    def map(self, jobs: Sequence[Job], resources: Resources = Resources()) -> list[Values]:
        """Each job's stacked calls. An output that some lack, or shape otherwise, is dropped."""
        spans = [
            (number, slice(start, min(start + self.chunk_size, job.size)))
            for number, job in enumerate(jobs)
            for start in range(0, job.size, self.chunk_size)
        ]
        results: list[Values | None] = [None] * len(jobs)
        try:
            # With keys, the caller's generators end alike wherever the chunks ran.
            with seeded(0 if jobs[0].key else None):
                for index, draws in self._finished([(jobs[n], p) for n, p in spans], resources):
                    number, part = spans[index]
                    results[number] = _insert(results[number], draws, part, jobs[number].size)
        except _NotVectorizable as error:
            if resources.folder is not None:
                raise ValueError(f"{error}; pass vectorize=False and an empty folder") from None
            # Redrawing only that chunk would favour the draws that vmap can run.
            self.obstacle, self.chunk_size = str(error), _SEQUENTIAL_CHUNK
            return self.map(jobs, resources)
        return [result or {} for result in results]

    def _finished(
        self, spans: Sequence[tuple[Job, slice]], resources: Resources
    ) -> Iterator[tuple[int, Values]]:
        """Every chunk's draws: from the folder, from here, or from the workers."""
        n_jobs, folder = resources
        is_local = self.is_cheap or not have_own_processes(n_jobs)
        device = next((value.device for value in self._first.values()), torch.device("cpu"))
        waiting: dict[int, Chunk] = {}
        begun: dict[int, tuple[Chunk, Values]] = {}

        def completed(index: int, draws: Values) -> tuple[int, Values]:
            chunk, kept = begun.pop(index)
            draws = {n: torch.cat([kept[n], draws[n]]) for n in kept} if kept else draws
            if folder:
                folder.write(chunk, spans[index][0].arguments, draws)
            return index, draws

        for index, (job, part) in enumerate(spans):
            key = (*job.key, part.start // self.chunk_size) if job.key else ()
            chunk = Chunk(job.run, key, part.stop - part.start, job.inputs(part))
            count, kept = folder.read(chunk, job.arguments, device) if folder else (0, {})
            if count >= chunk.size:
                yield index, {name: value[: chunk.size] for name, value in kept.items()}
                continue
            begun[index] = chunk, kept
            if count:  # a smaller run ended within this chunk
                chunk = chunk._replace(key=(*key, count), size=chunk.size - count)
            if is_local:
                yield completed(index, self._run(chunk))
            elif self.vectorized:
                together = functools.partial(run_batched, writable=self._writable)
                waiting[index] = chunk._replace(stack=together)
            else:
                waiting[index] = chunk._replace(run=self._with_policy(job.run))
        for index, draws in spread(waiting, self.code, n_jobs) if waiting else ():
            yield completed(index, draws)

    def _run(self, chunk: Chunk) -> Values:
        if chunk.key:
            with keyed(chunk.key, self.generators):
                return self._run(chunk._replace(key=()))
        # Torch's float32 samplers give an invalid value about once in ten million draws.
        tries = 2 if chunk.size >= 10_000 and self.failures == "raise" else 1
        for left in reversed(range(tries if self.vectorized else 0)):
            try:
                return run_batched(chunk.run, chunk.inputs, chunk.size, self._writable)
            except BatchFailed:
                raise
            except Exception as error:
                if not left and (self.failures == "raise" or not is_numerical(error)):
                    reason = f"some draws failed under torch.vmap: {_first_line(error)}"
                    raise _NotVectorizable(reason) from error
        if self.vectorized and chunk.size > _PIECE:  # a rare failure slows down only its own piece
            whole = None
            for start in range(0, chunk.size, _PIECE):
                part = slice(start, min(start + _PIECE, chunk.size))
                inputs = {name: value[part] for name, value in chunk.inputs.items()}
                draws = self._run(chunk._replace(size=part.stop - start, inputs=inputs))
                whole = _insert(whole, draws, part, chunk.size)
            return whole or {}
        return run_each(self._with_policy(chunk.run), chunk.inputs, chunk.size)

    def _with_policy(self, run: Run) -> Run:
        return run if self.failures == "raise" else functools.partial(_or_nan, run, self._first)


def _or_nan(run: Run, like: Values, inputs: Values) -> Values:
    try:
        return run(inputs)
    except Exception as error:
        if not is_numerical(error):
            raise
    return Failure(like)


def _outside_state(generators: Sequence[Any]) -> tuple[object, ...]:
    """Changes whenever one of these generators is used, or NumPy's or Python's global one."""
    state: Any = np.random.get_state(legacy=False)
    twister, own = state["state"], digest([state_of(generator) for generator in generators])
    return state["has_gauss"], twister["key"].tobytes(), twister["pos"], random.getstate(), own


def _insert(whole: Values | None, draws: Values, part: slice, size: int) -> Values:
    """Copy a chunk into its job's result, which is allocated once."""
    if whole is None:
        if part.stop - part.start == size:
            return {name: value.contiguous() for name, value in draws.items()}
        whole = {name: value.new_empty(size, *value.shape[1:]) for name, value in draws.items()}
    result = {}
    for name, value in whole.items():
        if name in draws and draws[name].shape[1:] == value.shape[1:]:
            result[name] = value.to(torch.promote_types(value.dtype, draws[name].dtype))
            result[name][part] = draws[name]
    return result


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and (torch.equal(a, b) or bool(((a == b) | (a != a)).all()))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].split(". ")[0].removeprefix("vmap: ")[:200]
