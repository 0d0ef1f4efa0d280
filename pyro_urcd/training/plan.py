"""The sizes and the schedule that suit an amount of data."""

from typing import NamedTuple

from .loop import Schedule


class Plan(NamedTuple):
    """The law's sizes; the rows and the draws of each in a batch; and the schedule."""

    num_components: int
    members: int
    width: int
    depth: int
    batch_size: int
    num_draws: int
    schedule: Schedule


def plan_for(num_rows: int, num_draws: int, num_features: int, event_size: int) -> Plan:
    """Few rows get several members, which between them learn from every row and err less."""
    few = num_rows <= 20_000
    batch_size = 128 if few else 512
    schedule = Schedule(
        steps=1500 if few else 4000,
        learning_rate=0.01,
        weight_decay=0.1 if few else 0.03,
        input_decay=min(num_features / 150, 1 if few else 3),
        check_every=min(max(num_rows // 40, 5), 50),
        patience=20,
    )
    return Plan(8, 4 if few else 1, 64, 3, batch_size // (1 + event_size // 32), 32, schedule)
