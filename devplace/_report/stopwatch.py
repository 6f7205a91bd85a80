"""Timing that waits for results, leaves warm-up out, and gives rivals the same conditions."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax

from devplace._format.words import short_time as short_time

K = TypeVar("K", bound=Hashable)

FEWEST_TO_COMPARE = 6
"""The range of fewer samples than this holds their true median less than 95% of the time."""

_SHORTEST_SAMPLE = 1e-3
_BUSY_SPREAD = 0.25


@dataclasses.dataclass(frozen=True)
class Timing:
    """Seconds for one call."""

    first: float
    samples: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a fraction of the median."""
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return (high - low) / 2 / self.median

    @property
    def interval(self) -> tuple[float, float]:
        """Bounds on the true median, whatever the shape of the noise.

        Each sample is as likely to be above that median as below it, so the bounds are the samples
        at the ranks where a fair coin's count ends: at 99% confidence, or 95% for a few samples.
        """
        ordered, count = sorted(self.samples), len(self.samples)
        if count < FEWEST_TO_COMPARE:
            return 0.0, math.inf
        rank = max(0, math.floor((count - 2.576 * math.sqrt(count) - 1) / 2))
        # On a busy machine most samples may be delayed, but none is ever too fast.
        return ordered[0 if self.spread > _BUSY_SPREAD else rank], ordered[-1 - rank]


class Ratio(NamedTuple):
    """How many times as long one call takes as another, with bounds."""

    low: float
    median: float
    high: float

    @property
    def is_slower(self) -> bool:
        return self.low > 1 and self.median > 1.05

    @property
    def is_faster(self) -> bool:
        return self.high < 1 and self.median < 1 / 1.05

    @property
    def is_settled(self) -> bool:
        """Whether one call is the faster beyond doubt, or the two are surely within 15%."""
        return self.is_slower or self.is_faster or (self.low > 1 / 1.15 and self.high < 1.15)


def ratio(one: Timing, other: Timing) -> Ratio:
    (low, high), (other_low, other_high) = one.interval, other.interval
    most = high / other_low if other_low else math.inf
    return Ratio(low / other_high, one.median / other.median, most)


def seconds(fun: Callable[[], object], calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        for leaf in jax.tree_util.tree_leaves(fun()):
            if hasattr(leaf, "block_until_ready"):
                leaf.block_until_ready()
    return (time.perf_counter() - start) / calls


def least(call: Callable[..., object], operands: Callable[[], Sequence[object]]) -> float:
    """The quickest of a few calls, each with operands that were made beforehand."""
    return min(
        seconds(functools.partial(call, *jax.block_until_ready(operands()))) for _ in range(3)
    )


def interleaved(
    funs: Mapping[K, Callable[[], object]],
    budget: float = 0.3,
    fewest: int = 3,
    is_settled: Callable[[dict[K, Timing]], bool] = lambda _: False,
    rest: float = 0.0,
) -> dict[K, Timing]:
    """Time functions in turns, for at least `fewest` rounds.

    This goes on for about `budget` seconds in all, or until the timings so far are settled.
    A `rest` before each turn lets BLAS's threads, which spin after their work, go to sleep.
    """
    first = {name: seconds(fun) for name, fun in funs.items()}
    # A call is timed in batches if it is too short for the clock and the caches.
    calls = {
        name: 1 if first[name] > 10 else max(1, int(_SHORTEST_SAMPLE / seconds(fun)))
        for name, fun in funs.items()
    }
    samples: dict[K, list[float]] = {name: [] for name in funs}

    def timings() -> dict[K, Timing]:
        return {name: Timing(first[name], tuple(samples[name])) for name in funs}

    names, rounds, deadline = list(funs), 0, time.perf_counter() + budget
    # Each look at the samples is a chance to be fooled, so they come ever further apart.
    next_look = 2 * FEWEST_TO_COMPARE
    while names and (rounds < max(fewest, 2) or time.perf_counter() < deadline):
        turn = rounds % len(names)
        for name in names[turn:] + names[:turn]:
            if rest:
                time.sleep(rest)
            samples[name].append(seconds(funs[name], calls[name]))
        rounds += 1
        if rounds >= max(next_look, fewest):
            if is_settled(timings()):
                break
            next_look = 2 * rounds
    return timings()
