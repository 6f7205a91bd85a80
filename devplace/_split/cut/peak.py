"""The most memory that a call holds on each device, found by following a plan without arrays.

    layer 1 arrives; segment 1; layer 2 arrives; segment 2

Here the peak is two layers and a segment's own arrays, since layer 2 may arrive while segment 1
runs. Each buffer counts from the earliest moment that the edges of `order` allow until the latest.
"""

import bisect
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from devplace._compat.types import Device
from devplace._core import avals, liveness, sites
from devplace._core.errors import Source
from devplace._core.liveness import Use
from devplace._core.sites import Site
from devplace._format import words
from devplace._split.cut import allocator
from devplace._split.cut.order import Turn
from devplace._split.cut.pacing import Pacing, source
from devplace._split.cut.steps import Body, Call, Move, Run, Slot, Step
from devplace._split.graph import Copy, Put
from devplace._split.walks import makers_of

_MOST_LISTED = 8


@dataclasses.dataclass(eq=False)
class Buffer:
    slot: Slot
    origin: str | tuple[Step, int]
    """Such as "an argument", or the step that made it, with its position among the outputs."""

    def bytes_on(self, device: Device) -> int:
        site = self.slot.site
        held_by = sites.beside_host() if site.memory else site
        return self.slot.nbytes if device in held_by.devices else 0

    def __str__(self) -> str:
        origin = self.origin if isinstance(self.origin, str) else _origin(*self.origin)
        return f"{avals.describe(self.slot.aval)}, {origin}"


class Moment(NamedTuple):
    """What one device holds during one step."""

    nbytes: int
    step: Step | None
    alive: list[Buffer]
    scratch: int
    slack: int = 0
    """What the allocator may lose to gaps between the buffers."""

    def __str__(self) -> str:
        rows = [(b.slot.nbytes, str(b)) for b in self.alive[:_MOST_LISTED]]
        rest = self.alive[_MOST_LISTED:]
        rows += [(sum(b.slot.nbytes for b in rest), f"{len(rest):,} more")] * bool(rest)
        rows += [(self.scratch, "XLA's temporaries")] * bool(self.scratch)
        rows += [(self.slack, "gaps that the allocator may leave")] * bool(self.slack)
        return "\n".join(f"{words.short_bytes(size):>10}  {what}" for size, what in rows)


class Replay:
    """A plan's steps as they would run, with three trips of each loop and all arms of a branch."""

    def __init__(self, main: Body, slots: Sequence[Slot], pacing: Pacing) -> None:
        self._slots = slots
        self.call = call = pacing.unrolled()
        kinds = dict.fromkeys(main.free, "a constant") | dict.fromkeys(main.params, "an argument")
        self._buffers = {x: Buffer(slots[slot], kinds[slot]) for slot, x in call.given.items()}
        given = [*self._buffers.values()]
        # A turn's moment is its number plus one, since the call begins with what it is given.
        self._steps: list[Step | None] = [None, *(turn.step for turn in call.turns)]
        self._uses = [Use[Buffer]([], given)]
        self._follows: list[dict[Site, int]] = []
        """For each turn, the moment of the last segment at each site that it comes after."""
        self._launches: dict[Site, list[int]] = defaultdict(list)
        self._last_mark: dict[Site, int] = {}
        self._leaving: dict[Site, list[tuple[Turn, Buffer]]] = defaultdict(list)
        self._sent, self._received = set[Buffer](), set[Buffer]()
        self._held: dict[Device, tuple[allocator.Allocator, list[int]]] = {}
        for turn in call.turns:
            self._add(turn)
        for site, moves in self._leaving.items():
            last = max(self._launches[site], default=0)
            self._uses[last].reads.extend(b for move, b in moves if move.number < last)
        self._kept = [*given, *(self._buffers[x] for x in call.results if x in self._buffers)]

    def _add(self, turn: Turn) -> None:
        step, now, buffers = turn.step, len(self._uses), self._buffers
        reads = {slot: buffers[x] for slot, x in turn.inputs.items() if x in buffers}
        follows: dict[Site, int] = {}
        for earlier in turn.after:
            for site, moment in self._follows[earlier.number].items():
                if moment > follows.get(site, 0):
                    follows[site] = moment
        start = self._earliest(turn, follows)
        made: list[Buffer] = []
        spare: list[Buffer] = []
        if isinstance(step, Run):
            spare = [reads[step.inputs[i]] for i in _overwritten(step) if step.inputs[i] in reads]
            follows[step.site] = now
            self._launches[step.site].append(now)
            self._last_mark.update(dict.fromkeys(turn.traits.marks, now))
            if turn.traits.writes_much:
                self._end_moves(turn, step.site)
        for at, (slot, x) in enumerate(zip(step.outputs, turn.outputs, strict=True)):
            size = self._slots[slot].nbytes
            reused = next((b for b in spare if b.slot.nbytes == size), None)
            buffers[x] = reused or Buffer(_held_at(step, self._slots[slot]), (step, at))
            spare.remove(reused) if reused else made.append(buffers[x])
        if isinstance(step, Move):
            self._sent.update(reads.values())
            self._received.update(made)
            if source(step) and not turn.in_series:
                self._leaving[step.start] += [(turn, buffer) for buffer in reads.values()]
        self._follows.append(follows)
        self._uses.append(Use([*reads.values()], []))
        self._uses[start].writes.extend(made)

    def _earliest(self, turn: Turn, follows: dict[Site, int]) -> int:
        """The first moment at which a turn's outputs may exist beside its device's other work."""
        now, traits = len(self._uses), turn.traits
        runs_early = traits.writes_much and not turn.in_series
        site = next(iter(traits.holds if runs_early else traits.fills), None)
        if site is None:
            return now
        since = follows.get(site, 0)
        if turn.in_series:  # Then only the last mark may not have ended.
            since = max(since, self._last_mark.get(site, now) - 1)
        launches = self._launches[site]
        beside = bisect.bisect_right(launches, since)
        return launches[beside] if beside < len(launches) else now

    def _end_moves(self, writer: Turn, site: Site) -> None:
        """The moves out of a site that a segment comes after may have lasted until it starts."""
        last = max((t.number for t in writer.after if _leaves(t, site)), default=-1)
        moves = self._leaving[site]
        self._uses[-1].reads.extend(buffer for move, buffer in moves if move.number <= last)
        moves[:] = [(move, buffer) for move, buffer in moves if move.number > last]

    def devices(self) -> list[Device]:
        held = (sites.beside_host() if slot.site.memory else slot.site for slot in self._slots)
        return list(dict.fromkeys(d for site in dict.fromkeys(held) for d in site.devices))

    def peak(self, device: Device, scratch: Callable[[Run], int], at: Step | None = None) -> Moment:
        """The moment at which a device holds the most, of all or of those of one step."""
        if device not in self._held:
            self._held[device] = self._as_allocated(device)
        pool, without_scratch = self._held[device]
        runs = {s for s in self._steps if isinstance(s, Run) and device in s.site.devices}
        needs = Counter[Step | None]({run: pool.scratch(run.segment, scratch(run)) for run in runs})
        uses = self._uses
        held = [n + needs[step] for n, step in zip(without_scratch, self._steps, strict=True)]
        moments = [i for i, step in enumerate(self._steps) if step is at] if at else []
        i = max(moments or range(len(held)), key=held.__getitem__)
        later = {*self._kept, *uses[i].writes}.union(*(use.reads for use in uses[i:]))
        made = (buffer for use in uses[: i + 1] for buffer in use.writes)
        alive = [buffer for buffer in made if buffer in later and buffer.bytes_on(device)]
        alive.sort(key=lambda buffer: -buffer.bytes_on(device))
        slack = without_scratch[i] - sum(buffer.bytes_on(device) for buffer in alive)
        return Moment(held[i], self._steps[i], alive, needs[self._steps[i]], slack)

    def _as_allocated(self, device: Device) -> tuple[allocator.Allocator, list[int]]:
        """A device's allocator, and what it may hold for arrays at each moment."""
        asked = {b: b.bytes_on(device) for use in self._uses for b in use.writes}
        sent, received = (Counter(asked[b] for b in way) for way in (self._sent, self._received))
        given, moved = {*self._uses[0].writes}, self._sent | self._received
        passing, staying = moved - given, asked.keys() - moved - given
        pool = allocator.of(device, (sent | received).elements(), (asked[b] for b in staying))
        sizes = {b: pool.held(n, stays=b in staying) for b, n in asked.items()}
        risks = {buffer: pool.at_risk(asked[buffer] * (buffer in passing)) for buffer in asked}
        held, at_risk = (
            liveness.held(self._uses, f.__getitem__, self._kept) for f in (sizes, risks)
        )
        return pool, [n + pool.gaps(risk) for n, risk in zip(held, at_risk, strict=True)]


def _overwritten(step: Run) -> Sequence[int]:
    """The inputs, by position, whose memory goes on as an output's: donated ones and row lists."""
    if not step.site.makes_views:
        return step.donated
    updated = {n.stack for n in step.segment.nodes if isinstance(n, Put)}
    return [i for i, value in enumerate(step.segment.inputs) if value in updated]


def _held_at(step: Step, slot: Slot) -> Slot:
    """What the host makes is a view, and takes no memory, unless it is a row list."""
    nodes = step.segment.nodes if isinstance(step, Run) and slot.site.makes_views else ()
    if any(isinstance(node, Copy) and slot.value in node.outputs for node in nodes):
        return Slot(slot.value, sites.at(slot.site.handle))
    return slot


def _leaves(turn: Turn, site: Site) -> bool:
    return isinstance(turn.step, Move) and turn.step.start == site


def _line(source: Source) -> str:
    return words.short_lines([str(source)])


def _origin(step: Step, at: int) -> str:
    if isinstance(step, Move):
        transfer = step.transfers[at]
        return f"moved from {transfer.start.name} for {_line(transfer.needed_at)}"
    if isinstance(step, Run):
        return f"made at {_line(makers_of(step.segment.nodes)[step.segment.outputs[at]].source)}"
    return f"made at {_line(step.node.source)}" if isinstance(step, Call) else "made earlier"
