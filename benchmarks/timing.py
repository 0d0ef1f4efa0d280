"""Timing and reporting shared by the benchmarks."""

import statistics
import time


def seconds(call):
    """Run once; return the result and the time it took."""
    start = time.perf_counter()
    result = call()
    return result, time.perf_counter() - start


def race(*calls, budget=2.0):
    """Median seconds of each call. They take turns, so that noise falls on all alike."""
    times = [[] for _ in calls]
    repeats = [max(1, int(0.05 / min(seconds(call)[1] for _ in range(2)))) for call in calls]
    deadline = time.perf_counter() + budget
    while time.perf_counter() < deadline or len(times[0]) < 3:
        for call, count, record in zip(calls, repeats, times, strict=True):
            record.extend(seconds(call)[1] for _ in range(count))
    return [statistics.median(record) for record in times]


def table(*columns):
    """Print the head of a Markdown table."""
    print()
    row(*columns)
    row(*("---" for _ in columns))


def row(*cells):
    text = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("| " + " | ".join(text) + " |", flush=True)
