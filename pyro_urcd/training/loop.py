"""The one training loop. It knows batches and a loss, and nothing of where they come from."""

import math
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .. import internals
from .optimizer import Soap

Batch = TypeVar("Batch")

_GATE_DECAY = 1.0  # a wave fades unless the gradient keeps asking for it
# These have many rows, of which few matter. Rotating them is slow, and would mix in the rest.
_TABLES = "embedding.weight", "gaps.weight", "detail.weight"


@dataclass(frozen=True)
class Schedule:
    """The learning rate falls to zero over `steps`, or over `max_time` seconds if sooner.

    Training stops early once the validation loss has not fallen by `tolerance` in `patience`
    checks, nor in the last third of the steps.
    Weight matrices decay by `weight_decay`, and those that read the inputs by `input_decay` too.
    """

    steps: int
    learning_rate: float = 3e-3
    weight_decay: float = 0.0
    max_time: float | None = None
    check_every: int = 50
    patience: float = math.inf
    input_decay: float = 0.0
    tolerance: float = 0.0

    def __post_init__(self) -> None:
        for name in ("steps", "learning_rate", "max_time"):
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise ValueError(f"{name} must be positive, got {value}")


@dataclass
class History:
    """The mean training loss and the validation loss at each check.

    Attributes:
        best_step: The step whose weights were kept.
        stopped: Why training ended: "finished", "no improvement" or "interrupted".
    """

    steps: list[int] = field(default_factory=list)
    train: list[float] = field(default_factory=list)
    validation: list[float] = field(default_factory=list)
    best_step: int = 0
    stopped: str = "finished"


class _Milestone(NamedTuple):
    """The last real fall in the validation loss, and how many checks had been made by then."""

    step: int
    checks: int
    loss: float


def train(
    module: nn.Module,
    batches: Iterable[Batch],
    loss: Callable[[Batch], Tensor],
    validate: Callable[[], Tensor],
    schedule: Schedule,
    progress: bool | None = None,
) -> History:
    """Minimise `loss`, and leave in `module` the averaged weights that validated best.

    Ctrl-C ends training early with the same guarantee. `progress=None` shows a bar on
    terminals and in notebooks only.
    """
    named = {name: p for name, p in module.named_parameters() if p.requires_grad}
    parameters: list[Tensor] = list(named.values())
    if not parameters:
        raise ValueError("there is nothing to train: no parameter requires a gradient")
    decays = [
        schedule.weight_decay * name.endswith("weight") * (p.dim() > 1)
        + schedule.input_decay * name.endswith("first.weight")
        + _GATE_DECAY * name.endswith("waves.gate")
        for name, p in named.items()
    ]
    optimizer = Soap(parameters, decays, [name.endswith(_TABLES) for name in named])
    history = History()
    average = [p.detach().clone() for p in parameters]
    state = [
        *parameters,
        *(b for m in module.modules() if _keeps_statistics(m) for b in m.buffers(False)),
    ]
    best, best_loss = _copies(state), math.inf
    milestone = _Milestone(0, 0, math.inf)
    recent: list[Tensor] = []
    start = time.monotonic()
    bar = tqdm(total=100, disable=None if progress is None else not progress, leave=False, unit="%")

    def check(step: int) -> None:
        nonlocal best, best_loss, milestone
        current = _copies(parameters)
        _assign(parameters, average)
        with torch.no_grad():
            module.eval()
            score = float(validate())
            module.train()
        if score < best_loss:
            best, best_loss, history.best_step = _copies(state), score, step
        if score < milestone.loss - schedule.tolerance:
            milestone = _Milestone(step, len(history.steps) + 1, score)
        _assign(parameters, current)
        history.steps.append(step)
        history.train.append(float(torch.stack(recent).mean()) if recent else math.nan)
        history.validation.append(score)
        recent.clear()
        bar.set_postfix(validation=f"{score:.4g}", refresh=False)

    try:
        check(0)
        for step, batch in enumerate(batches, 1):
            done = (step - 1) / schedule.steps
            if schedule.max_time is not None:
                done = max(done, (time.monotonic() - start) / schedule.max_time)
            with torch.enable_grad():
                value = loss(batch)
                gradients = torch.autograd.grad(value, parameters, materialize_grads=True)
            optimizer.step(gradients, schedule.learning_rate * min(step / 20, 1) * max(1 - done, 0))
            with torch.no_grad():
                internals.foreach_lerp_(average, parameters, max(8 / (step + 7), 0.005))
            recent.append(value.detach())
            last = step >= schedule.steps or done >= 1
            if last or step % schedule.check_every == 0:
                check(step)
                bar.update(int(100 * min(done, 1)) - bar.n)
            if last:
                break
            stale = len(history.steps) - milestone.checks
            if stale >= schedule.patience and step > 1.5 * milestone.step:
                history.stopped = "no improvement"
                break
        if recent:
            check(step)
    except KeyboardInterrupt:
        history.stopped = "interrupted"
    finally:
        _assign(state, best)
        module.eval()
        bar.close()
    if history.stopped == "interrupted":
        warnings.warn(
            f"training was interrupted; kept the weights of step {history.best_step}", stacklevel=2
        )
    elif not math.isfinite(best_loss):
        raise ValueError("the loss was never finite: the components cannot produce some outcome")
    return history


def _keeps_statistics(module: nn.Module) -> bool:
    return getattr(module, "track_running_stats", False)


def _copies(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor.detach().clone() for tensor in tensors]


@torch.no_grad()
def _assign(targets: Iterable[Tensor], sources: Iterable[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
