"""Runs code that was written for float32 in float64, without changing the default dtype."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, softplus
from torch.overrides import TorchFunctionMode

_FROM_NUMBERS = {torch.tensor, torch.as_tensor}


class DoublePrecision(TorchFunctionMode):
    """While active, every float32 tensor that enters or leaves an operation becomes float64.

    A Cholesky factor that does not exist is NaN, so that it spoils no others in its batch. A
    Bernoulli log-mass takes a short form that float64 can afford; vmap's own has a dozen steps.
    """

    def __init__(self) -> None:
        super().__init__()
        # One copy of each tensor takes all writes. The original is kept so that its id is too.
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = [self._wide(item) for item in args]
        kwargs = {name: self._wide(item) for name, item in kwargs.items()} if kwargs else {}
        if func is torch.linalg.cholesky:
            factor, failure = torch.linalg.cholesky_ex(*args, **kwargs)
            return factor.masked_fill(failure[..., None, None] > 0, torch.nan)
        if func is binary_cross_entropy_with_logits and _is_plain(kwargs):
            return softplus(args[0], threshold=40) - args[0] * args[1]
        result = (Tensor.double if func is Tensor.float else func)(*args, **kwargs)
        if not isinstance(result, Tensor) or result.dtype != torch.float32:
            return result
        if func in _FROM_NUMBERS:  # they have been rounded, so they are read again
            return func(*args, **kwargs | {"dtype": torch.float64})
        return result.double()

    def _wide(self, item: Any) -> Any:
        if isinstance(item, Tensor):
            if item.dtype != torch.float32:
                return item
            if id(item) not in self._copies:
                self._copies[id(item)] = item, item.double()
            return self._copies[id(item)][1]
        if type(item) in (list, tuple):
            return type(item)(map(self._wide, item))
        return torch.float64 if item is torch.float32 else item


def _is_plain(options: dict[str, Any]) -> bool:
    return {key: own for key, own in options.items() if own is not None} == {"reduction": "none"}
