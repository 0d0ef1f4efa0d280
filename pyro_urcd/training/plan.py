"""The sizes and the schedule that suit an amount of data."""

import math
from typing import NamedTuple

from .loop import Schedule

_MAX_FOLDS = 3
_VALIDATION_ROWS = 2000  # enough to rank checkpoints, and to set widths within about 2%
_EPOCHS = 25


class Plan(NamedTuple):
    """A law's sizes, and how to train it.

    Attributes:
        folds: How many sets of rows are held out, each by an equal share of the members.
        held_out: The rows in each, if that is under a tenth of all.
        num_draws: How many of an input's draws are in a batch.
        is_trial: Whether only the validation loss is wanted, and not a finished law.
    """

    num_components: int
    members: int
    width: int
    batch_size: int
    schedule: Schedule
    folds: int = 1
    held_out: int = 10_000
    depth: int = 3
    frequencies: int = 0
    num_draws: int = 32
    is_trial: bool = False


def _between(low: float, value: float, high: float) -> int:
    return round(min(max(value, low), high))


def plan_for(num_rows: int, num_draws: int, num_features: int, event_size: int) -> Plan:
    if num_draws > 1:
        return _for_draws(num_rows, num_features, event_size)
    # More rows support a larger network, and leave less variance for pooling to remove.
    width = 16 * _between(4, 4 * (num_rows / 3000) ** 0.25, 8)
    wanted = min(12 * (1500 / num_rows) ** (1 / 3), _affordable(num_features, event_size))
    # Folds are added until their tenths of the rows are enough to validate on.
    folds = min(math.ceil(10 * _VALIDATION_ROWS / num_rows), _MAX_FOLDS)
    members = folds * _between(1, wanted / folds, 4)
    # Batches grow as the root of the rows, so that steps do too.
    batch_size = _between(64, 1.3 * num_rows**0.5, 1024)
    steps = _between(750, _EPOCHS * num_rows / batch_size, 12_000)
    # Larger batches bear a higher rate; wider networks and longer runs need a lower one.
    rate = 0.01 * min(batch_size / 64, 1.5) * (64 / width * min(1, 4000 / steps)) ** 0.5
    schedule = Schedule(
        steps=steps,
        learning_rate=rate,
        weight_decay=0.1 if members > 1 else 0.03,
        input_decay=min(num_features / 150, 1 if members > 1 else 3),
        check_every=_between(5, num_rows / 15, steps / 30),
        patience=_between(5, 10_000 / num_rows, 10),
    )
    return Plan(
        num_components=_between(4, 32 / members, 8),
        members=members,
        width=width,
        batch_size=batch_size // (1 + event_size // 32),
        schedule=schedule,
        folds=folds,
        held_out=_between(_VALIDATION_ROWS, num_rows / 50, 10_000),
        depth=_between(3, math.log10(num_rows) - 0.5, 4),
    )


def _affordable(num_features: int, event_size: int) -> float:
    """The most members, given that each costs more with many inputs or outputs."""
    return max(min(600 / max(num_features, 1), 36 / event_size), _MAX_FOLDS)


def _for_draws(num_rows: int, num_features: int, event_size: int) -> Plan:
    """Each input's draws pin its law down, so pooling gains little, and only with few inputs."""
    has_few = num_rows <= 10 * _VALIDATION_ROWS
    members, batch_size, steps = (_MAX_FOLDS, 128, 1500) if has_few else (1, 512, 4000)
    schedule = Schedule(
        steps=steps,
        learning_rate=0.01,
        weight_decay=0.1 if has_few else 0.03,
        input_decay=min(num_features / 150, 1 if has_few else 3),
        check_every=_between(5, num_rows // 15, 50),
        patience=20,
    )
    return Plan(8, members, 64, batch_size // (1 + event_size // 32), schedule, folds=members)


def plan_for_neighbours(num_rows: int) -> Plan:
    """The plan for `NearbyAtoms`, each of whose steps compares a batch with many other rows."""
    batch_size = _between(64, 2.6 * num_rows**0.5, 512)
    # With only the embedding to learn, it overfits later than a network that gives the law.
    steps = _between(300, 1.4 * _EPOCHS * num_rows / batch_size, 6000)
    schedule = Schedule(steps, 0.01, 0.03, check_every=max(steps // 20, 25), patience=6)
    return Plan(1, 1, 128, batch_size, schedule, held_out=_VALIDATION_ROWS)


def variants(plan: Plan, num_numbers: int) -> list[dict[str, int]]:
    """Changes to a plan that a short trial may find better: sharper features, more components."""
    frequencies = min(12, 256 // max(num_numbers, 1))
    sharper = [{"frequencies": frequencies}] if num_numbers and frequencies >= 4 else []
    return [*sharper, {"num_components": 3 * plan.num_components}]
