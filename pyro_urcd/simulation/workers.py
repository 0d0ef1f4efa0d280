"""Chunks that run one draw at a time: here, or on joblib's workers."""

import io
import random
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from pyro.infer.autoguide import AutoGuide
from torch import Tensor, nn
from torch.distributions import Distribution

from ..seeding import reseed, seeded
from .call import Call
from .sites import isolated
from .vectorize import own_generators

Values = dict[str, Tensor]
Run = Callable[[Values], Values]

_MAX_DEATHS = 3  # in a row, with no chunk finished in between
_PYRO = threading.Lock()  # its handlers and the generators are shared by the threads of a worker


class Chunk(NamedTuple):
    """`size` runs at one call, seeded by `key`, each on one row of `inputs`."""

    run: Run
    call: Call
    key: tuple[int, ...]
    size: int
    inputs: Values


def run_each(run: Run, inputs: Values, size: int) -> Values:
    """Stack `size` separate runs. An output that some lack, or shape otherwise, is left out."""
    runs = []
    for index in range(size):
        result = run({name: value[index] for name, value in inputs.items()})
        runs.append({name: value.clone() for name, value in result.items()})  # it may be reused
    return {
        name: torch.stack([result[name] for result in runs])
        for name, first in runs[0].items()
        if all(name in result and result[name].shape == first.shape for result in runs)
    }


@contextmanager
def keyed(key: Sequence[int], generators: Sequence[Any]) -> Iterator[None]:
    """Seed the global generators and, for now, the model's own, whose copies would all agree."""
    reseed(*key)
    states: list[Any] = []
    for generator in generators:
        seed = random.getrandbits(32)
        if isinstance(generator, np.random.Generator):
            states.append(generator.bit_generator.state)
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator, torch.Generator):
            states.append(generator.get_state())
            generator.manual_seed(seed)
        else:
            states.append(
                generator.getstate()
                if isinstance(generator, random.Random)
                else generator.get_state()
            )
            generator.seed(seed)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                (
                    generator.setstate
                    if isinstance(generator, random.Random)
                    else generator.set_state
                )(state)


def _packed(chunk: Chunk, code: Sequence[Any]) -> bytes:
    """A chunk, with the global state that a model's run depends on."""
    import cloudpickle

    guides = [
        m for c in code if isinstance(c, nn.Module) for m in c.modules() if isinstance(m, AutoGuide)
    ]
    links = [(guide._model, guide.master) for guide in guides]
    settings = (
        torch.get_default_dtype(),
        Distribution._validate_args,
        pyro.get_param_store().get_state(),
    )
    try:
        file = io.BytesIO()
        # Pyro links a parameter's value to its storage by a weak reference, which it renews.
        table = {**cloudpickle.Pickler.dispatch_table, weakref.ref: lambda _: (type(None), ())}
        type("Pickler", (cloudpickle.Pickler,), {"dispatch_table": table})(file).dump(
            (chunk, code, settings)
        )
        return file.getvalue()
    except Exception as error:
        raise TypeError(
            f"n_jobs needs a model and arguments that can be pickled: {error}"
        ) from error
    finally:  # pickling an autoguide makes it forget its model
        for guide, link in zip(guides, links, strict=True):
            guide._model, guide.master = link


def _work(index: int, packed: bytes) -> tuple[int, bytes]:
    import cloudpickle

    with _PYRO:
        chunk, code, (dtype, validate, parameters) = cloudpickle.loads(packed)
        before = torch.get_default_dtype(), Distribution._validate_args
        torch.set_default_dtype(dtype)
        Distribution.set_default_validate_args(validate)
        try:
            with (
                seeded(0),
                pyro.get_param_store().scope(parameters),
                isolated(chunk.call),
                keyed(chunk.key, own_generators(*code)),
            ):
                return index, cloudpickle.dumps(run_each(chunk.run, chunk.inputs, chunk.size))
        finally:
            torch.set_default_dtype(before[0])
            Distribution.set_default_validate_args(before[1])


def spread(
    chunks: dict[int, Chunk], code: Sequence[Any], n_jobs: int
) -> Iterator[tuple[int, Values]]:
    """Each chunk's index and draws, as they finish. A worker that dies is replaced."""
    import cloudpickle
    import joblib

    pending, deaths = dict(chunks), 0
    while pending:
        # Packed here, because joblib would do it in a thread while this one runs the model.
        tasks = [
            joblib.delayed(_work)(index, _packed(chunk, code))
            for index, chunk in list(pending.items())[:1000]
        ]
        try:
            for index, draws in joblib.Parallel(
                n_jobs, return_as="generator_unordered", batch_size=1
            )(tasks):
                del pending[index]
                deaths = 0
                yield index, cloudpickle.loads(draws)
        except BrokenExecutor:
            if (deaths := deaths + 1) == _MAX_DEATHS:
                raise
