"""`batched`: a NumPy simulator that takes many draws at once, inside a model of one draw."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.arrays import require_count
from ..internals import under_transform
from ..seeding import seeded
from .reachable import own_generators
from .workers import keyed


class BatchFailed(ValueError):
    """Running its draws again one by one would spend them twice, so this ends the job."""


class Rehearsal(threading.local):
    """While a runner tries a model, each batched call is made once and then replayed.

    That spares the simulator, and shows whether the rest of the model can be vectorised.
    """

    outputs: dict[object, Any] | None = None
    size: int | None = None  # the smallest batch size that a simulator asked for

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.outputs, self.size = {}, None
        try:
            yield
        finally:
            self.outputs = None


REHEARSAL = Rehearsal()


def batched(simulator: Callable[..., Any], size: int = 1000) -> Callable[..., Any]:
    """Let a model of one draw call a NumPy simulator that takes a whole batch.

    The result is called with tensors of one draw, and returns tensors of one draw. Positional
    arguments reach the simulator as arrays with a leading batch axis, and keywords without one.

    Args:
        simulator: Returns an array with that leading axis, or a tuple of them. A run that fails
            should give NaN.
        size: The most draws in a batch. Workers share whole batches.

    Example:
        >>> noisy = urcd.batched(lambda theta: np.random.normal(theta, 0.1))
        >>> def model():
        ...     pyro.deterministic("x", noisy(pyro.sample("theta", dist.Normal(0.0, 1.0))))
        >>> urcd.simulate(model, num_samples=500).vectorized
        True
    """
    if not callable(simulator):
        raise TypeError(f"simulator must be callable, got {type(simulator).__name__}")
    return _Batched(simulator, require_count("size", size))


class _Batched:
    def __init__(self, simulator: Callable[..., Any], size: int) -> None:
        self.simulator, self.size = simulator, size

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = [torch.as_tensor(value).detach() for value in args]
        if REHEARSAL.outputs is None:
            return self._one_draw(tensors, kwargs)
        REHEARSAL.size = min(self.size, REHEARSAL.size or self.size)
        settings = {name: getattr(value, "shape", value) for name, value in kwargs.items()}
        key = id(self), repr(settings), *(value.shape for value in tensors)
        if key not in REHEARSAL.outputs:
            with seeded(0):
                REHEARSAL.outputs[key] = self._one_draw(tensors, kwargs)
        outputs = REHEARSAL.outputs[key]
        return outputs.clone() if isinstance(outputs, Tensor) else tuple(map(Tensor.clone, outputs))

    def _one_draw(self, tensors: list[Tensor], kwargs: dict[str, Any]) -> Any:
        seed, run = torch.randint(2**62, ()), functools.partial(self._run, kwargs)
        if under_transform():
            return _WholeBatch.apply(run, seed, *tensors)
        return _WholeBatch.forward(run, seed, *tensors)

    def _run(self, kwargs: dict[str, Any], seeds: Tensor, *tensors: Tensor) -> Any:
        """The simulator's own generators are seeded from torch's, and then put back."""
        arrays = [value.cpu().numpy().copy() for value in tensors]
        kwargs = {n: v.cpu().numpy() if isinstance(v, Tensor) else v for n, v in kwargs.items()}
        with seeded(0), keyed([int(seeds[0])], own_generators(self.simulator, kwargs)):
            try:
                result = self.simulator(*arrays, **kwargs)
            except Exception as error:
                if len(seeds) == 1:
                    raise
                raise BatchFailed(
                    f"the batched simulator raised {type(error).__name__} for {len(seeds)} draws; "
                    "let it return missing values for the runs that fail"
                ) from error
        parts = [np.array(own) for own in (result if isinstance(result, tuple) else [result])]
        if wrong := [part.shape for part in parts if part.shape[:1] != seeds.shape]:
            raise ValueError(
                f"the batched simulator got {len(seeds)} draws, but returned shape {wrong[0]}; its "
                "first axis must count the draws"
            )
        device = tensors[0].device if tensors else None
        outputs = tuple(torch.as_tensor(part, device=device) for part in parts)
        return outputs if isinstance(result, tuple) else outputs[0]


class _WholeBatch(torch.autograd.Function):
    """The seed differs for each draw, so vmap always asks for the rule below."""

    @staticmethod
    def forward(run: Callable[..., Any], *tensors: Tensor) -> Any:
        outputs = run(*(value.unsqueeze(0) for value in tensors))
        return outputs[0] if isinstance(outputs, Tensor) else tuple(own[0] for own in outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, run: Callable[..., Any], *tensors: Tensor) -> tuple[Any, int]:
        stacked = [
            value.expand(info.batch_size, *value.shape) if dim is None else value.movedim(dim, 0)
            for value, dim in zip(tensors, in_dims[1:], strict=True)
        ]
        return run(*stacked), 0
