"""Timing on a machine whose speed drifts."""

import time
from statistics import median

import torch


def measure_seconds(action):
    start = time.perf_counter()
    action()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def measure_median_seconds(action, time_limit):
    """Return the median duration of the runs that start within `time_limit` seconds."""
    durations = [measure_seconds(action)]
    while sum(durations) < time_limit:
        durations.append(measure_seconds(action))
    return median(durations)


def measure_alternately(*timers):
    """Return each timer's median over three rounds, or those that start within 20 seconds.

    Alternating makes a drift in the machine's speed affect all timers equally.
    """
    rounds, start = [], time.perf_counter()
    while len(rounds) < 3 and time.perf_counter() - start < 20:
        rounds.append([timer() for timer in timers])
    return map(median, zip(*rounds, strict=True))


def print_table(rows):
    """Print a header and rows as Markdown, each as soon as it is measured."""
    for index, row in enumerate(rows):
        print(
            f"| {' | '.join(row)} |" + ("" if index else "\n" + "|---" * len(row) + "|"), flush=True
        )
    print()
