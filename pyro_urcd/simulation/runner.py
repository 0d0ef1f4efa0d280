"""Runs a stochastic function many times, in seeded chunks, by the fastest path that is right."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..seeding import reseed, seeded
from .vectorize import holds_generator, outside_state, run_batched

Values = dict[str, Tensor]
Run = Callable[[Values], Values]

_CHUNK_ELEMENTS = 2**21  # in a vectorised chunk's largest tensor
_SEQUENTIAL_CHUNK = 32
_NUMERICAL_ERRORS = (ArithmeticError, ValueError, RuntimeError)


class _Largest(TorchFunctionMode):
    """Finds the size of the largest tensor that a run allocates."""

    size = 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and result._base is None and not (args and result is args[0]):
            self.size = max(self.size, result.numel())
        return result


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
        self.vectorized, self.reason = False, "vectorize=False was passed"
        self._writable, self.chunk_size = False, _SEQUENTIAL_CHUNK
        if vectorize:
            with seeded(0):
                self.reason = (
                    self._obstacle(run, example, code) or "the model runs under torch.vmap"
                )

    def _obstacle(self, run: Run, example: Values, code: Sequence[Any]) -> str | None:
        before, torch_state = outside_state(), torch.get_rng_state()
        with _Largest() as largest:
            first = self._first = run(example)
        if holds_generator(*code):
            return (
                "the model holds a NumPy or Python generator, which vmap would share across draws"
            )
        pair = {name: value.expand(2, *value.shape) for name, value in example.items()}
        failure = None
        for self._writable in (False, True):
            try:
                run_batched(run, pair, 2, self._writable)
            except Exception as error:
                failure = f"the model cannot run under torch.vmap: {_first_line(error)}"
            else:
                failure = None
                break
        if outside_state() != before:
            return (
                "the model uses NumPy's or Python's randomness, which vmap would share across draws"
            )
        if failure:
            return failure
        reseed(0)
        torch.set_rng_state(torch_state)
        if not _same(first, run(example)):
            return "one seed gave two results, so the model has state or randomness outside torch"
        outputs = sum(value.numel() for value in first.values())
        self.vectorized = True
        self.chunk_size = max(_CHUNK_ELEMENTS // max(largest.size, outputs // 4), 1)
        return None

    def map(
        self,
        run: Run,
        size: int,
        seed: Sequence[int],
        inputs: Callable[[slice], Values] = lambda _: {},
    ) -> Values:
        """Stack `size` runs; `inputs` gives a range of them their inputs.

        Chunk k is seeded by `(*seed, k)`, so call this within `seeded`. An output that some
        runs lack, or give in another shape, is left out.
        """
        result: Values = {}
        for index, start in enumerate(range(0, size, self.chunk_size)):
            part = slice(start, min(start + self.chunk_size, size))
            reseed(*seed, index)
            chunk = self._chunk(run, inputs(part), part.stop - start)
            if chunk is None:
                # Redrawing only this chunk would favour the draws that vmap can run.
                return self.map(run, size, seed, inputs)
            if part.stop - start == size:
                return {name: value.contiguous() for name, value in chunk.items()}
            if not start:
                result = {name: v.new_empty(size, *v.shape[1:]) for name, v in chunk.items()}
            for name, whole in list(result.items()):
                if name not in chunk or chunk[name].shape[1:] != whole.shape[1:]:
                    del result[name]
                    continue
                result[name] = whole.to(torch.promote_types(whole.dtype, chunk[name].dtype))
                result[name][part] = chunk[name]
        return result

    def apply(self, run: Run, inputs: Values, size: int | None = None) -> Values:
        """Stack a run on each row of `inputs`, with gradients. A run that fails gives NaN."""
        size = len(next(iter(inputs.values()))) if size is None else size
        parts = []
        for start in range(0, size, self.chunk_size):
            rows = {name: value[start : start + self.chunk_size] for name, value in inputs.items()}
            parts.append(self._forgiving(run, rows, min(self.chunk_size, size - start)))
        return (
            parts[0] if len(parts) == 1 else {n: torch.cat([p[n] for p in parts]) for n in parts[0]}
        )

    def _forgiving(self, run: Run, inputs: Values, size: int) -> Values:
        if self.vectorized:
            with contextlib.suppress(*_NUMERICAL_ERRORS):
                return run_batched(run, inputs, size, self._writable)

        def attempt(row: Values) -> Values:
            try:
                return run(row)
            except _NUMERICAL_ERRORS:
                return {
                    n: torch.full_like(v, torch.nan if v.is_floating_point() else 0)
                    for n, v in self._first.items()
                }

        return run_each(attempt, inputs, size)

    def _chunk(self, run: Run, inputs: Values, size: int) -> Values | None:
        if not self.vectorized:
            return run_each(run, inputs, size)
        # Torch's float32 samplers give an invalid value about once in ten million draws.
        for _ in range(2 if size >= 10_000 else 1):
            try:
                return run_batched(run, inputs, size, self._writable)
            except Exception as error:
                reason = f"some draws failed under torch.vmap: {_first_line(error)}"
        self.vectorized, self.reason, self.chunk_size = False, reason, _SEQUENTIAL_CHUNK
        return None


def run_each(run: Run, inputs: Values, size: int) -> Values:
    """Stack `size` separate runs."""
    runs = []
    for index in range(size):
        result = run({name: value[index] for name, value in inputs.items()})
        runs.append({name: value.clone() for name, value in result.items()})  # it may be reused
    return {
        name: torch.stack([result[name] for result in runs])
        for name, first in runs[0].items()
        if all(name in result and result[name].shape == first.shape for result in runs)
    }


def _same(first: Values, second: Values) -> bool:
    return first.keys() == second.keys() and all(
        a.shape == second[name].shape
        and (torch.equal(a, second[name]) or bool(((a == second[name]) | (a != a)).all()))
        for name, a in first.items()
    )


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].split(". ")[0].removeprefix("vmap: ")[:200]
