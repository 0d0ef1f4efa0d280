"""Chunks of a model that torch cannot speed up: here, or on joblib's workers."""

import contextlib
import io
import pickle
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from pyro.infer.autoguide import AutoGuide

from ..internals import keeping_models, replaced
from ..seeding import TURN, reseed, seeded
from .isolation import isolated
from .reachable import own_generators, reachable
from .vmap import Run, Values

_MAX_DEATHS = 3  # in a row, with no chunk finished in between
_CHUNKS_AT_ONCE = 1000
_WORKER_LOCK = threading.RLock()


class Failure(Values):
    """Outputs in the shape of another run's, for a run that failed: NaN, or zero for integers."""

    def __init__(self, like: Values) -> None:
        super().__init__(
            (name, torch.full_like(value, torch.nan if value.is_floating_point() else 0))
            for name, value in like.items()
        )


def run_each(run: Run, inputs: Values, size: int) -> Values:
    """Stack `size` separate runs. An output that some lack, or shape otherwise, is left out."""
    runs = [run({name: value[index] for name, value in inputs.items()}) for index in range(size)]
    like = next((result for result in runs if not isinstance(result, Failure)), runs[0])
    runs = [Failure(like) if isinstance(result, Failure) else result for result in runs]
    return {
        name: torch.stack([result[name] for result in runs])
        for name, first in like.items()
        if all(name in result and result[name].shape == first.shape for result in runs)
    }


class Chunk(NamedTuple):
    """`size` calls of `run`, seeded by `key`, each on one row of `inputs`.

    Attributes:
        stack: How a worker makes those calls.
    """

    run: Run
    key: tuple[int, ...]
    size: int
    inputs: Values
    stack: Callable[[Run, Values, int], Values] = run_each


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


@contextlib.contextmanager
def keyed(key: Sequence[int], generators: Sequence[Any]) -> Iterator[None]:
    """Seed the global generators and, for now, the model's own, whose copies would all agree."""
    reseed(*key)
    with contextlib.ExitStack() as stack:
        for generator in generators:
            seed = random.getrandbits(63)
            if isinstance(generator, np.random.Generator):
                bits = generator.bit_generator
                stack.callback(setattr, bits, "state", bits.state)
                bits.state = type(bits)(seed).state
            elif isinstance(generator, random.Random):
                stack.callback(generator.setstate, generator.getstate())
                generator.seed(seed)
            elif isinstance(generator, torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(seed)
            else:
                stack.callback(generator.set_state, generator.get_state())
                generator.seed(divmod(seed, 2**32))
        yield


def _pickled(value: object) -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        # Pyro links a parameter's value to its storage by a weak reference, which it renews.
        dispatch_table = cloudpickle.Pickler.dispatch_table | {weakref.ref: _as_none}

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def _as_none(_: object) -> tuple[type, tuple[()]]:
    return type(None), ()


def _module_data(code: Sequence[object]) -> dict[tuple[str, str], object]:
    """The globals that code reads in the user's modules, which a worker would import afresh."""
    found = {}
    for path, value, module in reachable(*code):
        if module is None or isinstance(value, types.ModuleType | types.FunctionType | type):
            continue
        with contextlib.suppress(Exception):  # the worker makes its own lock or connection
            _pickled(value)
            found[module, path.rpartition(".")[2]] = value
    return found


def _packed(chunks: dict[int, Chunk], code: Sequence[object]) -> dict[int, bytes]:
    """Each chunk, with the global state that a model's run depends on."""
    guides = [item.value for item in reachable(*code) if isinstance(item.value, AutoGuide)]
    with keeping_models(guides):
        settings = torch.get_default_dtype(), pyro.settings.get()
        state = code, settings, pyro.get_param_store().get_state(), _module_data(code)
        try:
            return {index: _pickled((chunk, *state)) for index, chunk in chunks.items()}
        except Exception as error:
            message = f"n_jobs needs a model and arguments that can be pickled: {error}"
            raise TypeError(message) from error


def _work(index: int, packed: bytes, path: list[str]) -> tuple[int, bytes]:
    TURN.lock = _WORKER_LOCK  # a worker may be a thread of the caller, who holds the usual one
    with seeded(0), contextlib.ExitStack() as stack:
        # A worker from an earlier call lacks the folders added to the path since.
        stack.enter_context(replaced(sys, "path", list(dict.fromkeys(sys.path + path))))
        chunk, code, (dtype, settings), parameters, data = pickle.loads(packed)
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(dtype)
        stack.enter_context(pyro.settings.context(**settings))
        stack.enter_context(pyro.get_param_store().scope(parameters))
        for (module, name), value in data.items():
            if hasattr(sys.modules.get(module), name):
                stack.enter_context(replaced(sys.modules[module], name, value))
        with isolated(), keyed(chunk.key, own_generators(*code)):
            return index, _pickled(chunk.stack(chunk.run, chunk.inputs, chunk.size))


def have_own_processes(n_jobs: int) -> bool:
    """Whether workers would help. Threads could only take turns."""
    if n_jobs == 1:
        return False
    from joblib import effective_n_jobs, parallel

    uses_threads = getattr(parallel.get_active_backend()[0], "uses_threads", False)
    return effective_n_jobs(n_jobs) > 1 and not uses_threads


def spread(
    chunks: dict[int, Chunk], code: Sequence[object], n_jobs: int
) -> Iterator[tuple[int, Values]]:
    """Each chunk's index and draws, as they finish. A worker that dies is replaced."""
    import joblib

    streams = joblib.parallel.get_active_backend()[0].supports_return_generator
    # Without a stream of results, small batches keep a killed run from losing much.
    count = _CHUNKS_AT_ONCE if streams else 8 * joblib.effective_n_jobs(n_jobs)
    return_as = "generator_unordered" if streams else "list"
    pending, deaths = dict(chunks), 0
    beginnings: dict[object, tuple[int, ...]] = {}
    while pending:
        # Packed here, because joblib would do it in a thread while this one runs the model.
        packed = _packed(dict(list(pending.items())[:count]), code)
        tasks = [joblib.delayed(_work)(*item, sys.path) for item in packed.items()]
        try:
            for index, result in joblib.Parallel(n_jobs, return_as=return_as, batch_size=1)(tasks):
                draws, deaths = pickle.loads(result), 0
                _refuse_repeats(pending.pop(index), draws, beginnings)
                yield index, draws
        except BrokenExecutor:
            if (deaths := deaths + 1) == _MAX_DEATHS:
                raise


def _refuse_repeats(chunk: Chunk, draws: Values, seen: dict[object, tuple[int, ...]]) -> None:
    """Two chunks that agree in a dozen distinct reals have copies of one hidden generator."""
    for name, value in draws.items():
        firsts = tuple(value.reshape(chunk.size, -1)[:, :1].flatten().tolist())
        is_random = not chunk.inputs and len({number for number in firsts if number % 1 > 0}) >= 12
        if is_random and seen.setdefault((name, firsts), chunk.key) != chunk.key:
            raise ValueError(
                f"workers repeated one another's draws of {name!r}, so the model has a generator "
                "that cannot be found and seeded. Seed it from np.random in each run, or pass "
                "n_jobs=1"
            )
