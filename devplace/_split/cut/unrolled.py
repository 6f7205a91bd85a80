"""A call followed without arrays, for whoever must know what it will hold or how long it will take.

It goes through the steps as the calling thread does, and gives them to the same `Order`:

    for i in range(48): upload(i); launch(i)    ->    upload 0; upload 1; launch 0; upload 2; ...
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from devplace._split.cut.order import Order, Traits, Turn, Version
from devplace._split.cut.steps import Body, Call, Free, Repeat, Step, Switch

_DEEPEST = 3
"""A loop inside so many others is followed for one trip only."""

Arms = Callable[[Switch], Sequence[Body]]
"""Chooses the arms of a branch that are followed, one after another."""


def all_arms(switch: Switch) -> Sequence[Body]:
    return switch.bodies


class Trips(NamedTuple):
    """One run of a loop."""

    followed: list[list[Turn]]
    """The turns of each of its first trips."""
    others: int
    """How many more it has, as far as that is known."""


class Unrolled:
    """`opens` says which loops and branches go to the lanes step by step, if there are lanes."""

    def __init__(
        self,
        main: Body,
        traits: Callable[[Step], Traits],
        opens: Callable[[Step], bool] | None,
        trips: Callable[[Repeat], int],
        arms: Arms = all_arms,
    ) -> None:
        self._traits, self._opens, self._trips, self._arms = traits, opens, trips, arms
        self._order, self._env = Order[Turn](), defaultdict[int, Version](Version)
        self._written: list[Turn] = []
        self._awaited: list[Turn] = []  # What the thread last had to wait for before it went on.
        self.turns: list[Turn] = []
        """In the order of issue. Each is a segment, a move, a `nojit` call or the end of a loop."""
        self.loops: dict[Turn, Trips] = {}
        """By the turn that ends each, which frees what the loop has read."""
        self.given = {slot: self._env[slot] for slot in (*main.params, *main.free)}
        self._follow(main, opens is not None, 0)
        self.turns += self._order.flush()
        self.results = [self._env[slot] for slot in main.results]

    def _follow(self, body: Body, on_lanes: bool, depth: int) -> None:
        env = self._env
        for step in body.steps:
            is_open = bool(step.bodies and on_lanes and self._opens and self._opens(step))
            if isinstance(step, Repeat):
                self._repeat(step, is_open, depth)
            elif isinstance(step, Switch):
                self._wait_for(env[step.inputs[0]].maker if is_open else None)
                for arm in self._arms(step):
                    self._follow(arm, is_open, depth + 1)
                env.update(zip(step.outputs, [env[slot] for slot in arm.results], strict=True))
            elif not isinstance(step, Free):
                turn = self._add(self._traits(step), on_lanes)
                self._wait_for(turn if isinstance(step, Call) else None)

    def _repeat(self, loop: Repeat, on_lanes: bool, depth: int) -> None:
        env, body, followed = self._env, loop.body, []
        values = [env[slot] for slot in loop.inputs]
        most = self._trips(loop) if depth < _DEEPEST else 1
        for _ in range(min(loop.length or most, most)):
            env.update(zip(body.params, [*values, Version()], strict=False))
            self._wait_for(values[0].maker if on_lanes and loop.length is None else None)
            first = len(self._written)
            self._follow(body, on_lanes, depth + 1)
            followed.append(self._written[first:])
            values = [env[slot] for slot in body.results]
        reads = tuple(loop.reads)
        ending = self._add(Traits(Free(inputs=reads, slots=reads)), on_lanes, self._order.held)
        self.loops[ending] = Trips(followed, (loop.length or 1) - len(followed))
        env.update(zip(loop.outputs, values, strict=True))

    def _add(self, traits: Traits, on_lanes: bool, after: Sequence[Turn] = ()) -> Turn:
        turn = Turn(traits, {slot: self._env[slot] for slot in traits.step.reads})
        turn.after, turn.in_series = [*self._awaited, *after], not on_lanes
        turn.outputs = [Version(turn) for _ in traits.step.outputs]
        self._env.update(zip(traits.step.outputs, turn.outputs, strict=True))
        self._written.append(turn)
        self.turns += self._order.add(turn)
        if turn.in_series:
            self.turns += self._order.flush()
        return turn

    def _wait_for(self, turn: Turn | None) -> None:
        if turn:
            self._awaited = [turn]
            self.turns += self._order.flush()
