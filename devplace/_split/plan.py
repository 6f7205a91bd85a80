"""The splitter's result.

plan = devplace.jit(f).plan(x)
plan.segments, plan.transfers, plan.peak_bytes    # What users ask of it.
plan.setup, plan.main, plan.slots                 # What the runners carry out.
"""

import copy
import functools
import math
from collections.abc import Callable, Mapping
from typing import Protocol

import jax

from devplace._compat import standin
from devplace._compat.types import Device
from devplace._core import sites, tables, targets
from devplace._core.errors import PlacementError
from devplace._core.prices import DESKTOP, Speeds
from devplace._core.sites import HOME, HOST, Location, Site
from devplace._format import outlines, plans, words
from devplace._split import describe
from devplace._split.cut.pacing import Pacing
from devplace._split.cut.peak import Moment, Replay
from devplace._split.cut.steps import Body, Move, Run, Segment, Slot, Step, Transfer, walk
from devplace._split.cut.timing import Timing
from devplace._split.graph import Record
from devplace._split.place.assign import Destination
from devplace._split.tile.loops import Tiling


class Measured(Protocol):
    def scratch_bytes(self) -> int: ...


class _Peaks(dict[Device, int]):
    """Bytes by device. Any target can be looked up, and a mesh gives its fullest device."""

    def __init__(self, peaks: Mapping[Device, int], home: Site) -> None:
        super().__init__(peaks)
        self._home = home

    def __missing__(self, target: targets.Target) -> int:
        site = targets.resolve(target)
        devices = (self._home if site is HOME else site).devices
        return max(dict.get(self, device, 0) for device in devices)


class Plan(Record):
    """What a call does: the segments that it runs, and the arrays that it moves between them.

    Print it for an overview. `explain()` says why each operation is where it is, and `to_dict()`
    gives the same as plain data.
    """

    name: str
    home: Location
    setup: Body
    """The steps that run once: placing tables, and what depends on them alone."""
    main: Body
    slots: tuple[Slot, ...]
    destinations: tuple[Destination, ...]
    written_refs: tuple[int, ...]
    """The arguments that are `Ref`s and take the last results as their new values."""
    tilings: tuple[Tiling, ...] = ()
    """What a budget computes a tile at a time."""
    compiler: Callable[["Plan"], Mapping[Run, Measured]] | None = None
    """Compiles the segments, which only the layer above the splitter can do."""
    pricing: Callable[..., Speeds] | None = None
    """Gives the speeds of a home, measuring within some `room`. That too is for the layer above."""
    max_bytes: int | None = None
    """The budget that the plan was made for, if any. Its peak at home is within that."""
    names: tuple[str, ...] = ()
    """The place of each array among the function's arguments, such as `params['encoder']`."""
    pageable: frozenset[int] = frozenset()
    """The positions of the arguments that are on a CPU device, but not in pinned memory."""

    @property
    def steps(self) -> list[Step]:
        """All of them, at any depth, with the setup's first."""
        return [*walk([*self.setup.steps, *self.main.steps])]

    @property
    def starts(self) -> list[Site]:
        """Where it takes its arguments."""
        return [self.slots[slot].site for slot in self.main.params]

    @property
    def segments(self) -> tuple[Segment, ...]:
        """The segments of a call in launch order; those in loops and branches count once."""
        return tuple(step.segment for step in walk(self.main.steps) if isinstance(step, Run))

    @property
    def setup_segments(self) -> tuple[Segment, ...]:
        """The segments that depend on tables alone, and so run only once."""
        return tuple(step.segment for step in self.setup.steps if isinstance(step, Run))

    @property
    def transfers(self) -> tuple[Transfer, ...]:
        """One for each array that a call moves from a device to another."""
        moves = (step for step in walk(self.main.steps) if isinstance(step, Move))
        hops = (t for move in moves for t in move.transfers if t.crosses)
        return tuple(t.replace(aval=a, parts=()) for t in hops for a in t.parts or [t.aval])

    @functools.cached_property
    def peak_bytes(self) -> Mapping[Device, int]:
        """For each device, the most that a call holds there at once.

        That counts arguments, constants, values between segments, and XLA's temporaries. To learn
        the last, the segments are compiled. Nothing is run. A device that is not used gives 0.
        A target such as `"gpu"` can be looked up in place of a device.
        """
        peaks = {device: self.peak_on(device).nbytes for device in self.replay.devices()}
        return _Peaks(peaks, self.home.site)

    @functools.cached_property
    def speeds(self) -> Speeds:
        """The figures that price it: those set by `devplace.speeds`, and else this machine's."""
        if self.pricing is None:
            return DESKTOP
        held = sum(
            self.slots[i].nbytes for i in self.main.params if self.slots[i].site == self.home.site
        )
        return self.pricing(self.home.site, room=(self.max_bytes or math.inf) - held)

    @property
    def seconds(self) -> float:
        """The time of a call by `speeds`, with work and transfers overlapping where they can.

        A `while` loop counts for one trip, and a branch for its slowest arm.
        """
        return self._timing.seconds

    @property
    def bound(self) -> str:
        """What is busy for the longest in a call: "the link", or the name of a device."""
        busiest = max(self._timing.busy.items(), key=lambda item: item[1], default=(None, 0))[0]
        if isinstance(busiest, tuple):
            return "the link"
        return (busiest if isinstance(busiest, Site) else self.home.site).name

    @functools.cached_property
    def _timing(self) -> Timing:
        given = enumerate(self.main.params)
        slots = {slot for i, slot in given if i in self.pageable or self.slots[slot].site == HOST}
        # A constant is pinned only if it must be copied anyway.
        slots.update(s for s in self.main.free if not tables.can_change(self.slots[s].value.table))
        return Timing(self.pacing.unrolled, self.speeds, slots)

    @functools.cached_property
    def pacing(self) -> Pacing:
        return Pacing(self.main, self.slots)

    @functools.cached_property
    def replay(self) -> Replay:
        return Replay(self.main, self.slots, self.pacing)

    @functools.cached_property
    def _compiled(self) -> Mapping[Run, Measured]:
        return self.compiler(self) if self.compiler else {}

    def with_budget(self, max_bytes: int | None) -> "Plan":
        """The same plan, with all that it has compiled, marked as made for a budget."""
        marked = copy.copy(self)
        vars(marked)["max_bytes"] = max_bytes
        return marked

    def with_pageable(self, positions: frozenset[int]) -> "Plan":
        """The same plan, priced for arguments that are in other memory than it assumed."""
        marked = copy.copy(self)
        vars(marked)["pageable"] = positions
        vars(marked).pop("_timing", None)
        return marked

    def peak_on(self, device: Device) -> Moment:
        ready = self._compiled
        return self.replay.peak(device, lambda step: ready[step].scratch_bytes() if ready else 0)

    def _peak_line(self) -> str:
        try:
            peaks = self.peak_bytes.items()
        except (PlacementError, jax.errors.JaxRuntimeError):
            return "peak memory: unknown, since a segment cannot be compiled"
        sizes = ", ".join(f"{sites.at(d).name} {words.short_bytes(size)}" for d, size in peaks)
        return f"peak memory: {sizes or 'none'}"

    def _measurements(self, data: plans.Data) -> list[str]:
        """The first lines of a printed plan, for which something is compiled or timed."""
        if not self.max_bytes:
            return [self._peak_line()]
        time = f"time: about {words.short_time(self.seconds)}, bound by {self.bound}"
        if any(row.get("trips", 0) is None for row in outlines.each_row(data["steps"])):
            time += ", with one trip of each while loop"
        if standin.owns(self.home.site.devices[0]):
            time += " (priced, not measured on a GPU)"
        return [time, self._peak_line()]

    def to_dict(self) -> plans.Data:
        """The plan as data that `json.dumps` takes."""
        home, main = self.home.site, self.main
        return describe.as_data(self.name, home, self.setup, main, self.names) | {
            "max_bytes": self.max_bytes,
            "tiles": [tiling.as_data() for tiling in self.tilings],
            "arguments": describe.whereabouts([self.slots[i] for i in main.params], home),
            "constants": describe.whereabouts([self.slots[i] for i in main.free], home),
            "modules": describe.by_module(main, self.slots, self.names, home),
        }

    def explain(self) -> str:
        """The plan with every operation, its line, and the reason for its device."""
        return plans.as_text(self.to_dict(), reasons=True)

    def __repr__(self) -> str:
        data = self.to_dict()
        return plans.as_text(data, notes=self._measurements(data))

    def _repr_html_(self) -> str:
        data = self.to_dict()
        return plans.as_html(data, notes=self._measurements(data))
