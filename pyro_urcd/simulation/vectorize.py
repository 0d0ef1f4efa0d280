"""Runs unbatched stochastic code under `torch.vmap`, and tells when that would be wrong."""

import gc
import random
import sys
import types
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, dirichlet
from torch.overrides import TorchFunctionMode

_EMPTY = {torch.empty, torch.empty_like, Tensor.new_empty}
_FILLED = {
    getattr(owner, form.format(name))
    for name in ("zeros", "ones", "full")
    for owner, form in ((torch, "{}"), (torch, "{}_like"), (Tensor, "new_{}"))
} | {Tensor.clone}
_STRICT = {torch.poisson: 1e18, torch.bernoulli: 1.0}
_WITHOUT_RULE = {torch._standard_gamma, torch._sample_dirichlet}
# These modules branch on whether parameters are valid, which must hold for every draw.
_VALIDATORS = {"torch.distributions.constraints", "torch.distributions.geometric"}


class _WholeBatch(torch.autograd.Function):
    """Calls a sampler once for all draws, where vmap would call it for each."""

    @staticmethod
    def forward(sampler: Callable[[Tensor], Tensor], parameter: Tensor, marker: Tensor) -> Tensor:
        return sampler(parameter)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(
        info: Any, in_dims: Any, sampler: Any, parameter: Tensor, marker: Tensor
    ) -> tuple[Tensor, int]:
        if in_dims[1] is None:
            return sampler(parameter.expand(info.batch_size, *parameter.shape)), 0
        return sampler(parameter.movedim(in_dims[1], 0)), 0


class _PerDraw(TorchFunctionMode):
    """Gives each draw its own copy of new tensors, so that samplers can fill them in place."""

    def __init__(self, marker: Tensor, writable: bool) -> None:
        super().__init__()
        self.marker, self.writable = marker, writable
        self.error: Exception | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            if func in _WITHOUT_RULE and not kwargs:
                return _WholeBatch.apply(func, args[0], self.marker)
            if func is Tensor.clamp_ and len(args) == 1 and list(kwargs or ()) == ["min"]:
                return args[0].clamp_min_(kwargs["min"])  # as in Gamma; vmap loops over clamp_
            if func is Tensor.__bool__ and sys._getframe(1).f_globals["__name__"] in _VALIDATORS:
                return bool(torch._is_all_true(args[0]))
            if func in _STRICT and not kwargs and not Distribution._validate_args:
                # One overflowed draw would otherwise stop them all.
                valid = (args[0] >= 0) & (args[0] <= _STRICT[func])
                return func(torch.where(valid, args[0], 0), *args[1:]).masked_fill(
                    ~valid, torch.nan
                )
            result = func(*args, **kwargs or {})
            if func in _EMPTY or (
                func is Tensor.new and args[1:] and isinstance(args[1], int | torch.Size)
            ):
                return self._own(result)
            if self.writable and func in _FILLED:
                return self._own(result).copy_(result)
            return result
        except Exception as error:
            self.error = error  # the model might catch it, and go on differently
            raise

    def _own(self, like: Tensor) -> Tensor:
        return self.marker.new_empty(like.shape, dtype=like.dtype, device=like.device)


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Swap an attribute while a model runs. Pyro's handlers are process-wide in the same way."""
    original = vars(owner)[name]
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def run_batched(
    run: Callable[[dict[str, Tensor]], dict[str, Tensor]],
    inputs: dict[str, Tensor],
    size: int,
    writable: bool,
) -> dict[str, Tensor]:
    """`size` independent calls of `run`, each on one row of `inputs`.

    `writable` also lets the code assign into zeros, ones and clones, at some cost in memory.
    """

    def one(marker: Tensor, row: dict[str, Tensor]) -> dict[str, Tensor]:
        with _PerDraw(marker, writable) as mode:
            result = run(row)
        if mode.error is not None:
            raise mode.error
        return result

    # Dirichlet, Beta and LKJ draw through an autograd function that vmap refuses.
    plain_dirichlet = types.SimpleNamespace(apply=torch._sample_dirichlet)
    with replaced(dirichlet, "_Dirichlet", plain_dirichlet), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop|An output with one or more")
        return torch.vmap(one, randomness="different")(torch.empty(size), inputs)


def outside_state() -> tuple[Any, ...]:
    """Changes whenever NumPy's or Python's global generator is used."""
    state: Any = np.random.get_state(legacy=False)
    return (
        repr(state["has_gauss"]),
        state["state"]["key"].tobytes(),
        state["state"]["pos"],
        random.getstate(),
    )


def own_generators(*roots: Any) -> list[Any]:
    """The random generators that code can reach, other than the global ones."""
    generators, found = (
        (np.random.Generator, np.random.RandomState, random.Random, torch.Generator),
        [],
    )
    seen: set[int] = set()
    frontier = list(roots)
    while frontier and len(seen) < 100_000:
        item = frontier.pop()
        if id(item) in seen or isinstance(item, Tensor | types.ModuleType | str | int | float):
            continue
        seen.add(id(item))
        if isinstance(item, generators):
            shared = np.random.mtrand._rand, random.random.__self__, torch.default_generator  # type: ignore[attr-defined]
            found += [item] * (item not in shared and not isinstance(item, random.SystemRandom))
        elif isinstance(item, type | types.FunctionType) and _is_library(item):
            frontier += getattr(item, "__closure__", None) or ()
        elif isinstance(item, types.FunctionType):
            names = sorted(_global_names(item.__code__))
            frontier += [item.__globals__[name] for name in names if name in item.__globals__]
            frontier += [item.__closure__, item.__defaults__, item.__kwdefaults__]
        else:
            frontier += gc.get_referents(item)
    return found


def _is_library(item: Any) -> bool:
    package = str(item.__module__).partition(".")[0]
    return package in sys.stdlib_module_names or package in (
        "torch",
        "pyro",
        "pyro_urcd",
        "numpy",
        "scipy",
        "sklearn",
        "pandas",
    )


def _global_names(code: types.CodeType) -> set[str]:
    inner = (_global_names(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return set(code.co_names).union(*inner)
