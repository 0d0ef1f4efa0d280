"""Runs unbatched stochastic code under `torch.vmap`."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import internals
from ..distributions.tensors import safe_log

Values = dict[Any, Tensor]
Run = Callable[[Values], Values]

_EMPTY = {torch.empty, torch.empty_like, Tensor.new_empty}
_FILLED = {
    getattr(owner, form.format(name))
    for name in ("zeros", "ones", "full")
    for owner, form in ((torch, "{}"), (torch, "{}_like"), (Tensor, "new_{}"))
} | {Tensor.clone}
_STRICT = {torch.poisson: 1e18, torch.bernoulli: 1.0}
_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_REWRITTEN = {_DATA, Tensor.clamp_, Tensor.__setitem__, Tensor.__bool__, *_STRICT}
_REWRITTEN |= internals.SAMPLERS_WITHOUT_VMAP_RULE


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
            if func in _REWRITTEN:
                return self._rewritten(func, args, kwargs or {})
            result = func(*args, **kwargs or {})
            is_sized = func is Tensor.new and args[1:] and isinstance(args[1], int | torch.Size)
            if func in _EMPTY or is_sized:
                return self._own(result)
            if self.writable and func in _FILLED:
                return self._own(result).copy_(result)
            return result
        except Exception as error:
            self.error = error  # the model might catch it, and go on differently
            raise

    def _rewritten(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The same operation, in a form that vmap can batch."""
        first = args[0] if args else None
        if func == _DATA:
            return args[0].detach()
        if func in internals.SAMPLERS_WITHOUT_VMAP_RULE and not kwargs:
            return _WholeBatch.apply(func, first, self.marker)
        if func is Tensor.clamp_ and len(args) == 1 and list(kwargs) == ["min"]:
            return args[0].clamp_min_(kwargs["min"])  # as in Gamma; vmap loops over clamp_
        if func is Tensor.__setitem__ and _fills_mask(*args):
            tensor, mask, value = args
            tensor.masked_fill_(mask[(..., *[None] * (tensor.dim() - mask.dim()))], value)
            return None
        if func is Tensor.__bool__ and (rule := _branch_rule()):
            holds = args[0].bool()
            return bool(internals.all_true(holds) if rule == "all" else ~internals.all_true(~holds))
        if func in _STRICT and not kwargs and not internals.is_validating():
            # One overflowed draw would otherwise stop them all.
            valid = (args[0] >= 0) & (args[0] <= _STRICT[func])
            return func(torch.where(valid, args[0], 0), *args[1:]).masked_fill(~valid, torch.nan)
        return func(*args, **kwargs)

    def _own(self, like: Tensor) -> Tensor:
        return self.marker.new_empty(like.shape, dtype=like.dtype, device=like.device)


def _fills_mask(tensor: Tensor, index: Any, value: object) -> bool:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
    return is_mask and index.shape == tensor.shape[: index.dim()] and isinstance(value, int | float)


def _branch_rule() -> str | None:
    """How the code that asked for a truth value may branch for a whole batch, if it may."""
    frame = sys._getframe(3)
    place = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}"
    rules = internals.BATCH_BRANCHES.items()
    return next((rule for prefix, rule in rules if place.startswith(prefix)), None)


def run_batched(run: Run, inputs: Values, size: int, writable: bool) -> Values:
    """`size` independent calls of `run`, each on one row of `inputs`.

    `writable` also lets the code assign into zeros, ones and clones, at some cost in memory.
    """

    def one(marker: Tensor, row: Values) -> Values:
        with _PerDraw(marker, writable) as mode:
            result = run(row)
        if mode.error is not None:
            raise mode.error
        return result

    with internals.plain_functions(safe_log), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop|An output with one or more")
        return torch.vmap(one, randomness="different")(torch.empty(size), inputs)
