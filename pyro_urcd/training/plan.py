"""The sizes and the schedule that suit an amount of data."""

from typing import NamedTuple

from .loop import Schedule

FOLDS = 3  # members form this many teams, each with validation rows of its own


class Plan(NamedTuple):
    """The law's sizes; the rows and the draws of each in a batch; and the schedule."""

    num_components: int
    members: int
    width: int
    batch_size: int
    schedule: Schedule
    frequencies: int = 0
    depth: int = 3
    fallback: bool = True
    num_draws: int = 32


def plan_for(num_rows: int, num_draws: int, num_features: int, event_size: int) -> Plan:
    """Few rows get several members, which between them learn from every row and err less."""
    if num_draws > 1:
        members, width, batch_size, steps = (
            (3, 64, 128, 1500) if num_rows <= 20_000 else (1, 64, 512, 4000)
        )
    elif num_rows <= 3000:
        members, width, batch_size, steps = 12, 64, 64, 750
    elif num_rows <= 50_000:
        members, width, batch_size, steps = 6, 64, 256, max(800, num_rows // 20)
    else:
        members, width, batch_size, steps = 1, 128, 1024, min(num_rows // 60 + 3000, 12_000)
    if num_features > 200 or event_size > 8:
        members = min(members, FOLDS)
    schedule = Schedule(
        steps=steps,
        learning_rate=0.01 if width == 64 else 0.005,
        weight_decay=0.1 if members > 1 else 0.03,
        input_decay=min(num_features / 150, 1 if members > 1 else 3),
        check_every=min(max(num_rows // 15, 5), 50) if steps < 5000 else 200,
        patience=20 if num_draws > 1 else 10,
    )
    num_components = 4 if num_draws == 1 and members > 1 else 8
    return Plan(num_components, members, width, batch_size // (1 + event_size // 32), schedule)


def variants(plan: Plan, num_numbers: int) -> list[dict[str, int]]:
    """Changes to a plan that a short trial may find better: sharper features, more components."""
    frequencies = min(12, 256 // max(num_numbers, 1))
    sharper = [{"frequencies": frequencies}] if num_numbers and frequencies >= 4 else []
    return [*sharper, {"num_components": 3 * plan.num_components}]


def plan_for_neighbours(num_rows: int, num_numbers: int) -> Plan:
    schedule = Schedule(2500, 0.01, 0.03, check_every=100, patience=5)
    return Plan(1, 1, 128, 512, schedule, frequencies=0)
