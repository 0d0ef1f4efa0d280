"""A function of many points and its gradient, by the fastest way that gives the right values."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .algebra import simplified
from .replay import Replay
from .tape import record

Function = Callable[[Tensor], Tensor]  # (K, D) to (K,)
Evaluation = Callable[[Tensor], Sequence[Tensor]]


def by_autograd(function: Function, points: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        points = points.detach().requires_grad_()
        value = function(points)
        (gradient,) = torch.autograd.grad(value.sum(), points)
    return value.detach(), gradient


def by_differences(function: Function, points: Tensor) -> tuple[Tensor, Tensor]:
    """Central differences, with a step that is long enough for values that came through float32."""
    steps = 1e-4 * points.abs().clamp(min=1)
    slopes = []
    for axis in torch.eye(points.shape[1]).to(points):
        above, below = function(torch.cat([points + steps * axis, points - steps * axis])).chunk(2)
        slopes.append(above - below)
    return function(points), torch.stack(slopes, 1) / (2 * steps)


def is_differentiable(function: Function, evaluate: Evaluation, points: Tensor) -> bool:
    """Whether the slopes are the true ones. `item()` and NumPy hide a part from autograd."""
    try:
        gradient = evaluate(points)[1]
    except RuntimeError:
        return False
    # Each coordinate moves so far that its part of the slope is as large as the others'.
    reach = 1e-4 * points.abs().clamp(min=1)
    step = torch.randn_like(points).sign() * reach.minimum(1e-2 / gradient.abs())
    above, below = function(torch.cat([points + step, points - step])).chunk(2)
    error = (above - below - 2 * (gradient * step).sum(1)).abs()
    allowed = 2e-2 * (gradient * step).norm(dim=1) + 1e-12 * above.abs()
    return bool((error <= allowed).sum() * 2 >= len(points))


def compiled(function: Function, example: Tensor, probes: Tensor) -> tuple[Replay, Replay] | None:
    """Replays of the function alone and with its gradient, if they are right at the probes.

    The probes must differ from the example in number and values. See `Replay` for its size.
    """
    try:
        tape = record(lambda points: [function(points)], example)
        expected = by_autograd(function, probes)
    except Exception:  # whatever is wrong with the function itself shows when it runs plainly
        return None
    for version in (lambda points: simplified(tape, points)[0], function):
        with contextlib.suppress(Exception):
            both = record(functools.partial(by_autograd, version), example)
            with_gradient = Replay(both)
            if all(map(_agree, with_gradient(probes), expected)):
                return Replay(both.pruned(both.results[:1])), with_gradient
    return None


def _agree(found: Tensor, expected: Tensor) -> bool:
    size = expected.reshape(len(expected), -1).abs().amax(1, keepdim=True)
    error = (found - expected).reshape(len(expected), -1).abs()
    usable = size.isfinite()[:, 0]
    is_close = (error <= 1e-7 * (1 + size))[usable].all()
    return found.shape == expected.shape and bool(usable.any() and is_close)
