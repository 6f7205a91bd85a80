"""Which families stay at home: those that save the most traffic for the room that they take.

The budget acts as a price on each byte that is held for each moment. As that price falls, the
families come home one after another, and each is let in if there is room for it:

    an activation that is read again soon    saves two crossings, and is gone at once
    a cache that is read and written         saves two crossings in each call
    a layer's weights                        save one, or with their optimizer's state three in four
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from devplace._split.budget.visits import Stay, Visits
from devplace._split.graph import Value


class _Offer(NamedTuple):
    """What changes if some families live at home."""

    families: list[Value]
    saved: float
    start: int
    more: np.ndarray
    """The bytes that home then holds besides, at each moment from `start` on."""

    @property
    def worth(self) -> float:
        return self.saved / max(float(self.more.clip(0).sum()), 1)


def _held(stays: Sequence[Stay], start: int, end: int) -> np.ndarray:
    changes = np.zeros(end - start + 1, np.int64)
    for stay in stays:
        changes[stay.first - start] += stay.value.nbytes
        changes[stay.end - start] -= stay.value.nbytes
    return changes[:-1].cumsum()


class Market:
    """Made from two trials: one with every family on the CPU, and one with every family at home.

    The families in `together` stay or leave as one. Up to `allowance` bytes of small activations
    stay unless there is no room at all, since sending them to and fro frees next to nothing.
    """

    def __init__(
        self, away: Visits, at_home: Visits, together: Collection[Value], allowance: int
    ) -> None:
        everything = [stay for stays in away.stays.values() for stay in stays]
        self._least, self._offers = _held(everything, 0, away.now + 1), list[_Offer]()
        known = dict.fromkeys([*at_home.stays, *at_home.traffic, *away.stays, *away.traffic])
        alone = [[family] for family in known if family not in together]
        for families in filter(None, [*alone, list(together)]):
            before, after = ([s for f in families for s in v.stays[f]] for v in (away, at_home))
            start = min((stay.first for stay in before + after), default=0)
            end = max([start, *(stay.end for stay in before + after)])
            saved = sum(away.traffic[f] - at_home.traffic[f] for f in families)
            more = _held(after, start, end) - _held(before, start, end)
            if saved > 0 or (saved == 0 and more.max(initial=0) <= 0):
                self._offers.append(_Offer(families, saved, start, more))
        self._offers.sort(key=lambda offer: -offer.worth)
        given = {away.families.of(value) for value in away.layout.starts}
        small = (o for o in self._offers if 4 * o.more.max(initial=0) <= allowance)
        activations = [offer for offer in small if given.isdisjoint(offer.families)]
        self._favoured = _admitted(activations, np.zeros_like(self._least), allowance)

    def choose(self, room: float) -> tuple[frozenset[Value], int]:
        """The families that stay at home, and about the most that it then holds."""
        held = self._least.copy()
        chosen = _admitted(self._favoured if room > 0 else [], held, math.inf)
        taken = set(map(id, chosen))
        chosen += _admitted([o for o in self._offers if id(o) not in taken], held, room)
        return frozenset(f for offer in chosen for f in offer.families), int(held.max(initial=0))


def _admitted(offers: Sequence[_Offer], held: np.ndarray, room: float) -> list[_Offer]:
    """The offers that fit, or that do not raise the peak, in turn. They are added to `held`."""
    admitted = []
    for offer in offers:
        during = held[offer.start : offer.start + len(offer.more)]
        if (during + offer.more).max(initial=0) <= max(room, during.max(initial=0)):
            during += offer.more
            admitted.append(offer)
    return admitted
