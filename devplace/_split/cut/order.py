"""The order in which steps are issued, and the edges between them. Runners and the peak read both.

A *turn* is one run of a step. It comes `after` the turns that must have ended before it starts:

- those that make its inputs, those that read what it overwrites, and the last one with effects;
- for an upload, all marks on its device but the last `PREFETCH`, so that uploads do not pile up;
- for a segment that writes much, all that held its device's memory before the last such segment.
  So one layer's results can leave while the next layer runs, but those of two cannot pile up.
  Segments that feed each other, with nothing leaving in between, count as one layer.

On a GPU that is not enough for overlap, since XLA holds a copy until all the work queued before it
has run. So a launch there is held back, and whatever does not need it goes first. The launch then
comes `behind` those copies: they must have been issued, though they need not have ended.

    written:  upload 1; launch 1; download 1; upload 2; launch 2; download 2; upload 3; launch 3
    issued:   upload 1; upload 2; launch 1; download 1; upload 3; launch 2; download 2; launch 3

Every edge leads to a turn that is issued earlier, so following them cannot deadlock.
"""

import dataclasses
import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, MutableSequence, Sequence
from typing import Any, Generic, TypeVar

from devplace._core.sites import Site
from devplace._split.cut.steps import Run, Step

PREFETCH = 1
"""How many layers may arrive on a device beyond the one that it is reading."""

_MOST_HELD = 64
"""How many turns may be held back, in the hope that a copy will come to overlap with them."""


@dataclasses.dataclass(frozen=True)
class Traits:
    """What its edges depend on in a step. A loop that runs whole has those of all its steps."""

    step: Step
    overwrites: Sequence[int] = ()
    has_effects: bool = False
    fills: Sequence[Site] = ()
    """The sites at which its arrays arrive."""
    marks: Sequence[Site] = ()
    """The sites at which it is a mark, the last segment to read something that has arrived."""
    holds: Sequence[Site] = ()
    """The sites at which it keeps much memory in use."""
    writes_much: bool = False
    works: Sequence[Site] = ()
    """The sites at which it computes for long."""
    launches: Sequence[Site] = ()
    """The GPUs on which it queues work."""
    copies: Sequence[Site] = ()
    """The GPUs to or from which it copies."""


class Version:
    """One array that a slot holds. A loop gives the slots of its body new ones in each trip."""

    def __init__(self, maker: "Turn | None" = None) -> None:
        self.maker = maker
        self.readers: list[Turn] = []


class Turn:
    """One run of a step."""

    number = -1
    """Its place in the order of issue, once it has one."""
    has_ended = False
    """A runner sets this, so that a long loop's old turns can be forgotten."""
    in_series = False
    """Whether one thread issues it as written, with no lanes, so that nothing slow overlaps it."""

    def __init__(self, traits: Traits, inputs: dict[int, Any]) -> None:
        self.traits, self.step = traits, traits.step
        self.inputs = inputs
        """The `Version` in each slot that it reads."""
        self.outputs: list[Any] = []
        self.after: list[Any] = []
        """The turns that must have ended before it starts."""
        self.behind: list[Any] = []
        """The copies that must have been issued before it starts."""
        self.awaits: dict[Site, int] = {}
        """For each site, the number of the last long computation there that it depends on."""


T = TypeVar("T", bound=Turn)


class Order(Generic[T]):
    """Takes turns as the plan writes them, and gives them back as they should be issued."""

    def __init__(self) -> None:
        # Only recent turns are remembered. Those wait for the older ones, so no edge is lost.
        self._marks: dict[Site, deque[Turn]] = defaultdict(lambda: deque(maxlen=2 * PREFETCH + 1))
        self._holders: dict[Site, deque[deque[Turn]]] = defaultdict(lambda: deque([deque()], 3))
        self._chains: dict[Site, Turn] = {}  # The end of each latest layer, if nothing has left.
        self._last_effect: list[Turn] = []
        self._copies: dict[Site, deque[Turn]] = defaultdict(deque)
        self._numbers = itertools.count()
        self.held: list[T] = []

    def add(self, turn: T) -> list[T]:
        """Give a turn its edges. The turns that are returned can now be issued, in that order."""
        edges = dict.fromkeys([*turn.after, *self._edges(turn)])
        turn.after = [t for t in edges if t and t is not turn]
        if not self._must_wait(turn):
            return [self._issued(turn)]
        self.held.append(turn)
        issued = []
        while len(self.held) > _MOST_HELD or any(map(self._is_far_ahead, turn.traits.marks)):
            issued += self._release()
        return issued

    def flush(self) -> list[T]:
        """All that is held back, for when the next step depends on a result, or there is none."""
        issued = []
        while self.held:
            issued += self._release()
        return issued

    def _edges(self, turn: Turn) -> Iterable[Turn | None]:
        traits = turn.traits
        makers = [x.maker for x in turn.inputs.values()]
        edges = makers + [
            reader for slot in traits.overwrites for reader in turn.inputs[slot].readers
        ]
        for x in turn.inputs.values():
            _remember(x.readers, turn)
        for site in (*traits.fills, *traits.marks):
            edges += [*self._marks[site]][:-PREFETCH]
        for site in traits.marks:
            # A whole loop counts as so many that no upload runs beside it.
            self._marks[site] += [turn] * (1 + PREFETCH * bool(turn.step.bodies))
        for site in [*traits.holds] * (2 if turn.step.bodies else 1):
            groups, is_run = self._holders[site], isinstance(turn.step, Run)
            goes_on = is_run and site in self._chains and self._chains[site] in makers
            if traits.writes_much and not goes_on:
                edges += [holder for group in [*groups][:-1] for holder in group]
                groups.append(deque())
            _remember(groups[-1], turn)
            self._chains.pop(site, None)
            if goes_on or (is_run and traits.writes_much):
                self._chains[site] = turn
        if traits.has_effects:
            edges, self._last_effect = [*edges, *self._last_effect], [turn]
        return edges

    def _must_wait(self, turn: Turn) -> bool:
        return bool(turn.traits.launches) or any(t.number < 0 for t in turn.after)

    def _is_far_ahead(self, site: Site) -> bool:
        """Whether no later upload to a site could go before the first mark that is held there."""
        return sum(site in turn.traits.marks for turn in self.held) > PREFETCH

    def _release(self) -> list[T]:
        """The first launch that is held, and all that then need wait no longer."""
        (first, *rest), self.held = self.held, []
        issued = [self._issued(first)]
        for turn in rest:
            self.held.append(turn) if self._must_wait(turn) else issued.append(self._issued(turn))
        return issued

    def _issued(self, turn: T) -> T:
        traits, awaits = turn.traits, turn.awaits
        turn.number = next(self._numbers)
        for earlier in turn.after:
            for site, number in earlier.awaits.items():
                if number > awaits.get(site, -1):
                    awaits[site] = number
        for site in traits.launches:
            turn.behind += [c for c in self._copies.pop(site, ()) if _is_prompt(c, turn, site)]
        for site in traits.copies:
            _remember(self._copies[site], turn)
        awaits.update(dict.fromkeys(traits.works, turn.number))
        return turn


def _is_prompt(copy: Turn, launch: Turn, gpu: Site) -> bool:
    """Whether a copy needs no work elsewhere that would keep a launch, and its GPU, waiting."""
    return all(site == gpu or n <= launch.awaits.get(site, -1) for site, n in copy.awaits.items())


def _remember(turns: MutableSequence[Turn], turn: Turn) -> None:
    while turns and turns[0].has_ended:
        del turns[0]
    turns.append(turn)
