"""The most memory that a call holds on each device, found by following a plan without arrays.

    layer 1 arrives; segment 1; layer 2 arrives; segment 2

Here the peak is two layers and a segment's own arrays, since layer 2 may arrive while segment 1
runs. Each buffer counts from the earliest moment that `pacing` allows until the latest.
"""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from devplace._compat.types import Device
from devplace._core import avals, liveness, sites
from devplace._core.errors import Source
from devplace._core.liveness import Use
from devplace._core.sites import Site
from devplace._format import words
from devplace._split.cut import pacing
from devplace._split.cut.steps import Body, Call, Free, Move, Repeat, Run, Slot, Step, Switch
from devplace._split.graph import Copy
from devplace._split.rows import is_put
from devplace._split.tune import overlap
from devplace._split.walks import makers_of

_DEEPEST_REPLAY = 3
_MOST_LISTED = 8


@dataclasses.dataclass(eq=False)
class Buffer:
    slot: Slot
    origin: str
    """Such as "an argument", or the line that made it."""
    after: dict[Site, int] = dataclasses.field(default_factory=dict)
    """For each site, the moment of the last segment there that it is computed from."""

    def bytes_on(self, device: Device) -> int:
        site = self.slot.site
        held_by = sites.beside_host() if site.memory else site
        return self.slot.nbytes if device in held_by.devices else 0

    def __str__(self) -> str:
        return f"{avals.describe(self.slot.aval)}, {self.origin}"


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

    def __init__(self, main: Body, slots: Sequence[Slot]) -> None:
        self._slots = slots
        self._env = {slot: Buffer(slots[slot], "an argument") for slot in main.params}
        self._env |= {slot: Buffer(slots[slot], "a constant") for slot in main.free}
        self._given = [*self._env.values()]
        self._marks = pacing.marks(main, slots)
        # For each site, the moments of its marks and of the segments that write much.
        self._marked: dict[Site, list[int]] = defaultdict(lambda: [0, 0])
        self._writers: dict[Site, list[int]] = defaultdict(lambda: [0])
        self._leaving: dict[Site, list[tuple[int, Buffer]]] = defaultdict(list)
        self._sent, self._received = set[Buffer](), set[Buffer]()
        self._steps: list[Step | None] = [None]
        self._uses = [Use[Buffer]([], self._given)]
        self._follow(main, overlap.overlaps(main), 0)
        for site in self._leaving:
            self._release(site, before=len(self._uses))
        self._kept = [*self._given, *(self._env[slot] for slot in main.results)]

    def _follow(self, body: Body, on_lanes: bool, depth: int) -> None:
        env = self._env
        for step in body.steps:
            if isinstance(step, Repeat):
                values = [env[slot] for slot in step.inputs]
                self._add(step, values, [])
                index = [Buffer(self._slots[slot], "an index") for slot in step.body.params[-1:]]
                trips = 3 if depth < _DEEPEST_REPLAY else 1
                for _ in range(min(step.length or trips, trips)):
                    env.update(zip(step.body.params, [*values, *index], strict=False))
                    self._follow(step.body, overlap.overlaps_inside(step), depth + 1)
                    values = [env[slot] for slot in step.body.results]
                self._add(step, [env[slot] for slot in step.reads], [])
                env.update(zip(step.outputs, values, strict=True))
            elif isinstance(step, Switch):
                for arm in step.bodies:
                    self._follow(arm, overlap.overlaps_inside(step), depth + 1)
                env.update(
                    zip(step.outputs, [env[s] for s in step.bodies[-1].results], strict=True)
                )
            elif not isinstance(step, Free):
                self._leaf(step, on_lanes)

    def _leaf(self, step: Step, on_lanes: bool) -> None:
        env, made, now = self._env, list[Buffer](), len(self._uses)
        reads = [env[slot] for slot in step.inputs]
        after: dict[Site, int] = {}
        for site, moment in (pair for buffer in reads for pair in buffer.after.items()):
            after[site] = max(moment, after.get(site, 0))
        start = self._earliest(step, after, on_lanes)
        spare = []
        if isinstance(step, Run):
            after[step.site], spare = now, [reads[i] for i in _overwritten(step)]
        for slot, origin in zip(step.outputs, _origins(step), strict=True):
            size = self._slots[slot].nbytes
            reused = next((b for b in spare if b.slot.nbytes == size), None)
            env[slot] = reused or Buffer(_held_at(step, self._slots[slot]), origin)
            env[slot].after = after
            spare.remove(reused) if reused else made.append(env[slot])

        if isinstance(step, Run) and step in self._marks:
            self._marked[step.site].append(now)
        if isinstance(step, Run) and pacing.writes_much(step, self._slots):
            self._release(step.site, before=self._writers[step.site][-1])
            self._writers[step.site].append(now)
        if isinstance(step, Move) and on_lanes and pacing.source(step):
            self._leaving[step.start] += [(now, buffer) for buffer in reads]
        if isinstance(step, Move):
            self._sent.update(reads)
            self._received.update(made)
        self._add(step, reads, [])
        self._uses[start].writes.extend(made)

    def _earliest(self, step: Step, after: dict[Site, int], on_lanes: bool) -> int:
        """The first moment at which a step's outputs may exist beside its device's other work."""
        now = len(self._uses)
        if site := pacing.destination(step):
            second_last, last = self._marked[site][-2:]
            # With lanes it starts as soon as it may. Without, it is only the last mark that may
            # not have ended yet.
            allowed = second_last + 1 if on_lanes else last or now
        elif isinstance(step, Run) and on_lanes and pacing.writes_much(step, self._slots):
            site, allowed = step.site, max(self._writers[step.site][-1], 1)
        else:
            return now
        if after.get(site, 0) < allowed:
            return allowed
        # It follows a segment there by way of its inputs. It can only overlap with later ones.
        later = (i for i in range(after[site] + 1, now) if _runs_at(self._steps[i], site))
        return next(later, now)

    def _release(self, site: Site, before: int) -> None:
        """End the moves out of a site that began before a moment. They lasted until its last
        segment, which may have run beside them.
        """
        waiting = self._leaving[site]
        if waiting and waiting[0][0] < before:
            moments = reversed(range(len(self._steps)))
            last = next((i for i in moments if _runs_at(self._steps[i], site)), 0)
            self._uses[last].reads.extend(buffer for i, buffer in waiting if i < min(before, last))
            waiting[:] = [(i, buffer) for i, buffer in waiting if i >= before]

    def _add(self, step: Step, reads: list[Buffer], writes: list[Buffer]) -> None:
        self._steps.append(step)
        self._uses.append(Use(reads, writes))

    def devices(self) -> list[Device]:
        held = (sites.beside_host() if slot.site.memory else slot.site for slot in self._slots)
        return list(dict.fromkeys(d for site in dict.fromkeys(held) for d in site.devices))

    def peak(self, device: Device, scratch: Callable[[Run], int], at: Step | None = None) -> Moment:
        """The moment at which a device holds the most, of all or of those of one step."""
        uses = [
            Use(
                *use[:2],
                scratch(step) if isinstance(step, Run) and device in step.site.devices else 0,
            )
            for step, use in zip(self._steps, self._uses, strict=True)
        ]
        held = liveness.held(uses, lambda buffer: buffer.bytes_on(device), self._kept)
        moments = [i for i, step in enumerate(self._steps) if step is at] if at else []
        i = max(moments or range(len(held)), key=held.__getitem__)
        later = {*self._kept, *uses[i].writes}.union(*(use.reads for use in uses[i:]))
        made = (buffer for use in uses[: i + 1] for buffer in use.writes)
        alive = [buffer for buffer in made if buffer in later and buffer.bytes_on(device)]
        alive.sort(key=lambda buffer: -buffer.bytes_on(device))
        slack = self._slack(device)
        return Moment(held[i] + slack, self._steps[i], alive, uses[i].scratch, slack)

    def _slack(self, device: Device) -> int:
        """Room for one more of the largest arrays that keep coming and going.

        XLA's allocator for GPUs gives a buffer a whole gap unless that is twice its size. As layers
        pass through, small arrays settle between them and leave such gaps.
        """
        if device.device_kind == "cpu":
            return 0
        sizes = Counter(buffer.bytes_on(device) for buffer in self._sent)
        sizes |= Counter(buffer.bytes_on(device) for buffer in self._received)
        return max((n for n, times in sizes.items() if times > 2), default=0)


def _overwritten(step: Run) -> Sequence[int]:
    """The positions of the inputs whose memory goes on as an output's: donated ones and shelves."""
    if not step.site.makes_views:
        return step.donated
    updated = {n.inputs[0] for n in step.segment.nodes if is_put(n) and len(n.inputs) > 1}
    return [i for i, value in enumerate(step.segment.inputs) if value in updated]


def _held_at(step: Step, slot: Slot) -> Slot:
    """What the host makes is a view, and takes no memory, unless it is a shelf."""
    nodes = step.segment.nodes if isinstance(step, Run) and slot.site.makes_views else ()
    if any(isinstance(node, Copy) and slot.value in node.outputs for node in nodes):
        return Slot(slot.value, sites.at(slot.site.handle))
    return slot


def _runs_at(step: Step | None, site: Site) -> bool:
    return isinstance(step, Run) and step.site == site


def _line(source: Source) -> str:
    return words.short_lines([str(source)])


def _origins(step: Step) -> Iterator[str]:
    if isinstance(step, Run):
        makers = makers_of(step.segment.nodes)
        yield from (f"made at {_line(makers[v].source)}" for v in step.segment.outputs)
    elif isinstance(step, Move):
        yield from (f"moved from {t.start.name} for {_line(t.needed_at)}" for t in step.transfers)
    elif isinstance(step, Call):
        yield from [f"made at {_line(step.node.source)}"] * len(step.outputs)
