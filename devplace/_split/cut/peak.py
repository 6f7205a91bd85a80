"""The most memory that a call holds on each device, found by following a plan without arrays."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from devplace._compat.types import Device
from devplace._core import avals, liveness, sites
from devplace._core.errors import Source
from devplace._core.liveness import Use
from devplace._format import words
from devplace._split.cut.steps import Body, Call, Free, Move, Repeat, Run, Slot, Step, Switch
from devplace._split.policy import LARGE_BYTES
from devplace._split.tune import overlap

_DEEPEST_REPLAY = 3
_MOST_LISTED = 8


@dataclasses.dataclass(eq=False)
class Buffer:
    slot: Slot
    origin: str
    """Such as "an argument", or the line that made it."""

    def bytes_on(self, device: Device) -> int:
        site = self.slot.site
        held_by = sites.beside_host() if site.memory else site
        return self.slot.value.nbytes if device in held_by.devices else 0

    def __str__(self) -> str:
        return f"{avals.describe(self.slot.value.aval)}, {self.origin}"


class Moment(NamedTuple):
    """What one device holds during one step."""

    nbytes: int
    step: Step | None
    alive: list[Buffer]
    scratch: int

    def __str__(self) -> str:
        rows = [(b.slot.value.nbytes, str(b)) for b in self.alive[:_MOST_LISTED]]
        rest = self.alive[_MOST_LISTED:]
        rows += [(sum(b.slot.value.nbytes for b in rest), f"{len(rest):,} more")] * bool(rest)
        rows += [(self.scratch, "XLA's temporaries")] * bool(self.scratch)
        return "\n".join(f"{words.short_bytes(size):>10}  {what}" for size, what in rows)


class Replay:
    """A plan's steps as they would run, with three trips of each loop and all arms of a branch."""

    def __init__(self, main: Body, slots: Sequence[Slot]) -> None:
        self._slots = slots
        self._env = {slot: Buffer(slots[slot], "an argument") for slot in main.params}
        self._env |= {slot: Buffer(slots[slot], "a constant") for slot in main.free}
        self._given = [*self._env.values()]
        self._sent: dict[int, list[Buffer]] = {}
        self._steps: list[Step | None] = [None]
        self._uses = [Use[Buffer]([], self._given)]
        self._follow(main, overlap.overlaps(main), 0)
        self._kept = [*self._given, *(self._env[slot] for slot in main.results)]

    def _follow(self, body: Body, runs_ahead: bool, depth: int) -> None:
        env = self._env
        for step in body.steps:
            if isinstance(step, Repeat):
                values = [env[slot] for slot in step.inputs]
                self._mark(step, values, [])
                index = [Buffer(self._slots[slot], "an index") for slot in step.body.params[-1:]]
                trips = 3 if depth < _DEEPEST_REPLAY else 1
                for _ in range(min(step.length or trips, trips)):
                    env.update(zip(step.body.params, [*values, *index], strict=False))
                    self._follow(step.body, overlap.overlaps_inside(step), depth + 1)
                    values = [env[slot] for slot in step.body.results]
                self._mark(step, [env[slot] for slot in step.reads], [])
                env.update(zip(step.outputs, values, strict=True))
            elif isinstance(step, Switch):
                for arm in step.arms:
                    self._follow(arm, overlap.overlaps(arm), depth + 1)
                env.update(zip(step.outputs, [env[s] for s in step.arms[-1].results], strict=True))
            elif not isinstance(step, Free):
                self._leaf(step, runs_ahead)

    def _leaf(self, step: Step, runs_ahead: bool) -> None:
        env, made = self._env, []
        reads = [env[slot] for slot in step.inputs]
        self._sent[len(self._uses)] = reads
        spare = [reads[i] for i in step.donated] if isinstance(step, Run) else []
        for slot, origin in zip(step.outputs, _origins(step), strict=True):
            aval = self._slots[slot].value.aval
            reused = next((b for b in spare if b.slot.value.nbytes == avals.nbytes(aval)), None)
            env[slot] = reused or Buffer(self._slots[slot], origin)
            spare.remove(reused) if reused else made.append(env[slot])
        if runs_ahead and isinstance(step, Move) and overlap.duration(step) >= LARGE_BYTES:
            # A lane starts a move while the last one's arrays are in use. So the new arrays exist
            # from that earlier move on, and what that move sends lives until this one.
            lane, earlier = overlap.lane_of(step), reversed(range(len(self._steps)))
            steps = itertools.dropwhile(
                lambda pair: not isinstance(pair[1], Run) or not overlap.is_slow(pair[1]),
                ((i, self._steps[i]) for i in earlier),
            )
            last = next((i for i, s in steps if s and overlap.lane_of(s) == lane), None)
            if last is not None:
                before = self._uses[last]
                self._uses[last] = before._replace(writes=[*before.writes, *made])
                reads, made = [*reads, *self._sent[last]], []
        self._mark(step, reads, made)

    def _mark(self, step: Step, reads: list[Buffer], writes: list[Buffer]) -> None:
        self._steps.append(step)
        self._uses.append(Use(reads, writes))

    def devices(self) -> list[Device]:
        held = (sites.beside_host() if slot.site.memory else slot.site for slot in self._slots)
        return list(dict.fromkeys(d for site in dict.fromkeys(held) for d in site.devices))

    def peak(self, device: Device, scratch: Callable[[Run], int], at: Step | None = None) -> Moment:
        """The moment at which a device holds the most, of all or of those of one step."""
        uses = [
            use._replace(scratch=scratch(step))
            if isinstance(step, Run) and device in step.site.devices
            else use
            for step, use in zip(self._steps, self._uses, strict=True)
        ]
        held = liveness.held(uses, lambda buffer: buffer.bytes_on(device), self._kept)
        moments = [i for i, step in enumerate(self._steps) if step is at] if at else []
        i = max(moments or range(len(held)), key=held.__getitem__)
        later = {
            *self._kept,
            *(buffer for use in uses[i:] for buffer in use.reads),
            *uses[i].writes,
        }
        alive = [
            b for use in uses[: i + 1] for b in use.writes if b in later and b.bytes_on(device)
        ]
        alive.sort(key=lambda buffer: -buffer.bytes_on(device))
        return Moment(held[i], self._steps[i], alive, uses[i].scratch)


def _line(source: Source) -> str:
    return words.short_lines([str(source)])


def _origins(step: Step) -> Iterator[str]:
    if isinstance(step, Run):
        makers = {v: node for node in step.segment.nodes for v in node.outputs}
        yield from (f"made at {_line(makers[v].source)}" for v in step.segment.outputs)
    elif isinstance(step, Move):
        yield from (f"moved from {t.start.name} for {_line(t.needed_at)}" for t in step.transfers)
    elif isinstance(step, Call):
        yield from [f"made at {_line(step.node.source)}"] * len(step.outputs)
