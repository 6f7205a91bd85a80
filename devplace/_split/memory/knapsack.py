"""Which buffers stay at home: those that save the most time for the room that they take.

Each buffer makes an *offer*: the seconds that a call saves if it lives at home, and the bytes that
home then holds besides, at each moment. The offers are taken in the order of seconds for each byte
and moment, each if there is room for it:

    an activation that is read again soon    saves two crossings, and is gone at once
    a cache that is read and written         saves two crossings in each call
    a layer's weights                        save one, or with their optimizer's state three

Matrices that cross equally often stay in the order in which they are read. So whole layers stay,
and if the others run beside their weights, a token need not cross at each of them.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from devplace._core.prices import Speeds
from devplace._split.graph import Value

_MATRIX_BYTES = 2**17


@dataclasses.dataclass(eq=False)
class Interval:
    """Some bytes' time at home. A moment is one node of the program."""

    nbytes: int
    first: int
    end: int


class Ledger:
    """What one layout holds at home and how long it takes, for each buffer."""

    def __init__(self) -> None:
        self.now = 0
        self.intervals: dict[Value, list[Interval]] = defaultdict(list)
        self.seconds: dict[Value, float] = defaultdict(float)
        """For crossings, and for the light work that goes with the buffer."""
        self.work = 0.0
        """The seconds of all other work."""

    def hold(self, buffer: Value, nbytes: int, moments: int = 0) -> Interval:
        self.intervals[buffer].append(interval := Interval(nbytes, self.now, self.now + moments))
        return interval


class _Offer(NamedTuple):
    """What changes if some buffers live at home."""

    buffers: list[Value]
    saved: float
    start: int
    more: np.ndarray
    """The bytes that home then holds besides, at each moment from `start` on."""

    @property
    def worth(self) -> float:
        return self.saved / max(float(self.more.clip(0).sum()), 1)


class Selection(NamedTuple):
    staying: frozenset[Value]
    held: int
    """About the most that home then holds."""
    seconds: float
    """About the time of a call, in which most of the shorter of work and crossings is hidden."""


def _held(intervals: Sequence[Interval], start: int, end: int) -> np.ndarray:
    changes = np.zeros(end - start + 1, np.int64)
    for interval in intervals:
        changes[interval.first - start] += interval.nbytes
        changes[interval.end - start] -= interval.nbytes
    return changes[:-1].cumsum()


class Knapsack:
    """Made from two trials: one with every buffer on the CPU, and one with every buffer at home.

    The buffers in `together` stay or leave as one. Up to `allowance` bytes of small buffers other
    than `stored` ones stay in any case, since sending them to and fro frees next to nothing.
    """

    def __init__(
        self,
        away: Ledger,
        at_home: Ledger,
        together: Collection[Value],
        stored: Collection[Value],
        allowance: int,
        speeds: Speeds,
    ) -> None:
        everything = [interval for found in away.intervals.values() for interval in found]
        self._least, self._offers = _held(everything, 0, away.now + 1), list[_Offer]()
        self._work, self._seconds = away.work, sum(away.seconds.values())
        known = dict.fromkeys(
            [*at_home.intervals, *at_home.seconds, *away.intervals, *away.seconds]
        )
        alone = [[buffer] for buffer in known if buffer not in together]
        for buffers in filter(None, [*alone, list(together)]):
            before, after = ([i for b in buffers for i in x.intervals[b]] for x in (away, at_home))
            start = min((interval.first for interval in before + after), default=0)
            end = max([start, *(interval.end for interval in before + after)])
            saved = sum(away.seconds[b] - at_home.seconds[b] for b in buffers)
            more = _held(after, start, end) - _held(before, start, end)
            if saved > 0 or (saved == 0 and more.max(initial=0) <= 0):
                self._offers.append(_Offer(buffers, saved, start, more))

        def rank(offer: _Offer) -> tuple[float, int]:
            buffer, nbytes = offer.buffers[0], int(offer.more.max(initial=0))
            if buffer not in stored or nbytes < _MATRIX_BYTES:
                return -offer.worth, 0
            # Their latency would put the small ones of all layers first, but they share a stage's.
            worth = offer.saved / speeds.crossing(nbytes) / speeds.link / len(offer.more)
            return -float(f"{worth:.6g}"), min((i.first for i in away.intervals[buffer]), default=0)

        self._offers.sort(key=rank)
        small = (o for o in self._offers if 4 * o.more.max(initial=0) <= allowance)
        activations = [o for o in small if not any(buffer in stored for buffer in o.buffers)]
        self._favoured = _admitted(activations, np.zeros_like(self._least), allowance)

    def withdraw(self, buffers: Collection[Value]) -> None:
        """Take back the offers of some buffers."""
        self._offers, self._favoured = (
            [offer for offer in offers if not any(b in buffers for b in offer.buffers)]
            for offers in (self._offers, self._favoured)
        )

    def nbytes_of_others(self, buffers: Collection[Value]) -> int:
        """What all other buffers would add to the most that home holds, if they stayed there."""
        others = (o for o in self._offers if not any(b in buffers for b in o.buffers))
        return sum(int(offer.more.max(initial=0)) for offer in others)

    def best(self, room: float) -> Selection:
        """The buffers that stay within some room. It may be too little even for the others."""
        return self._select(self._favoured, room)

    def leanest(self) -> Selection:
        return self._select([], 0)

    def _select(self, favoured: Sequence[_Offer], room: float) -> Selection:
        held, taken = self._least.copy(), set(map(id, favoured))
        chosen = _admitted(favoured, held, math.inf)
        chosen += _admitted([o for o in self._offers if id(o) not in taken], held, room)
        shorter, longer = sorted([self._work, self._seconds - sum(o.saved for o in chosen)])
        staying = frozenset(buffer for offer in chosen for buffer in offer.buffers)
        return Selection(staying, int(held.max(initial=0)), longer + shorter / 4)


def _admitted(offers: Sequence[_Offer], held: np.ndarray, room: float) -> list[_Offer]:
    """The offers that fit, or that do not raise the peak, in turn. They are added to `held`."""
    admitted = []
    for offer in offers:
        during = held[offer.start : offer.start + len(offer.more)]
        if (during + offer.more).max(initial=0) <= max(room, during.max(initial=0)):
            during += offer.more
            admitted.append(offer)
    return admitted
