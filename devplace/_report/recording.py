"""Watching a call as it runs: when each step ran, and when its arrays came and went."""

import dataclasses
import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from devplace._compat.types import Array
from devplace._core import sites
from devplace._report.timeline import Memory
from devplace._run.compile.executables import Options
from devplace._run.execute.lanes import Action, Env
from devplace._run.execute.orchestrator import Loader
from devplace._split.cut.peak import Buffer
from devplace._split.cut.steps import Run, Step
from devplace._split.plan import Plan


class Lap(NamedTuple):
    """One run of a step."""

    step: Step
    start: float
    end: float


class _Change(NamedTuple):
    """An array of a slot's type is made, or with a `sign` of -1 is freed."""

    time: float
    slot: int
    sign: int


@dataclasses.dataclass
class Recording:
    """One call. Times are those of `time.perf_counter`."""

    start: float
    end: float = 0.0
    laps: list[Lap] = dataclasses.field(default_factory=list)
    changes: list[_Change] = dataclasses.field(default_factory=list)
    alive: dict[int, tuple[int, object]] = dataclasses.field(default_factory=dict)
    """By `id`, each array that a step has made: its slot, and a weak reference to it."""

    def made(self, x: object, slot: int, when: float) -> None:
        if isinstance(x, jax.Array | np.ndarray) and id(x) not in self.alive:
            self.changes.append(_Change(when, slot, 1))
            self.alive[id(x)] = slot, weakref.ref(x, functools.partial(self.freed, id(x)))

    def freed(self, key: int, _: object = None, when: float | None = None) -> None:
        if found := self.alive.pop(key, None):
            self.changes.append(_Change(when or time.perf_counter(), found[0], -1))


class Recorder(Loader):
    """Runs a plan on its usual lanes and threads, and can record a call.

    While it records, a step ends when its results are ready. That holds up its own lane only.
    """

    def __init__(
        self, plan: Plan, options: Options, specs: Mapping[int, jax.NamedSharding] | None = None
    ) -> None:
        super().__init__(plan, options, specs)
        self._recording: Recording | None = None
        self._visitor: Callable[[Run, Sequence[Array]], None] | None = None
        self._read_once.clear()  # So that an upload counts as a transfer, not as its segment.

    def record(self, call: Callable[[], object]) -> Recording:
        recording = self._recording = Recording(time.perf_counter())
        try:
            results = jax.block_until_ready(call())
        finally:
            self._recording = None
        recording.end = time.perf_counter()
        recording.alive.clear()  # The results are still held when the call ends.
        del results
        return recording

    def visit(
        self, call: Callable[[], object], visitor: Callable[[Run, Sequence[Array]], None]
    ) -> None:
        """Make a call, and show the visitor each segment with its operands before its first run."""
        seen, lock = set[Run](), threading.Lock()

        def once(step: Run, args: Sequence[Array]) -> None:
            with lock:
                if step not in seen:
                    seen.add(step)
                    visitor(step, jax.block_until_ready(args))

        self._visitor = once
        try:
            jax.block_until_ready(call())
        finally:
            self._visitor = None

    def observe(self, step: Step, action: Action) -> Action:
        donated = [step.inputs[i] for i in step.donated] if isinstance(step, Run) else []

        def observed(env: Env) -> None:
            recording = self._recording
            if self._visitor and isinstance(step, Run):
                self._visitor(step, [env[slot] for slot in step.inputs])
            if recording is None:
                return action(env)
            jax.block_until_ready([env[slot] for slot in step.inputs])
            given, spent = ([id(env[s]) for s in slots] for slots in (step.inputs, donated))
            start = time.perf_counter()
            action(env)
            jax.block_until_ready([env[slot] for slot in step.outputs])
            recording.laps.append(Lap(step, start, time.perf_counter()))
            for key, slot in zip(spent, donated, strict=True):
                recording.alive.setdefault(key, (slot, None))  # It may be an argument.
                recording.freed(key, when=start)
            for slot in step.outputs:
                if id(env[slot]) not in given:
                    recording.made(env[slot], slot, start)

        return observed

    def scratch(self, step: Run) -> int:
        return self.executable(step).scratch_bytes()

    def memory(self, recording: Recording) -> Memory:
        """The arrays as they came and went, with XLA's count of each segment's temporaries."""
        main, found = self.plan.main, {}
        runs = recording.laps
        # After the last step, results are only handed over as other objects.
        last = max((lap.end for lap in runs), default=recording.start)
        scratch = {s: self.scratch(s) for s in {lap.step for lap in runs} if isinstance(s, Run)}
        for device in self.plan.replay.devices():
            sizes = [Buffer(slot, "").bytes_on(device) for slot in self.plan.slots]
            changes = [(recording.start, sum(sizes[s] for s in {*main.params, *main.free}))]
            changes += [
                (c.time, c.sign * sizes[c.slot]) for c in recording.changes if c.time <= last
            ]
            for step, start, end in runs:
                if isinstance(step, Run) and device in step.site.devices:
                    changes += [(start, scratch[step]), (end, -scratch[step])]
            found[sites.at(device).name] = _totals(changes, recording.start)
        return found


def _totals(changes: Iterable[tuple[float, int]], origin: float) -> list[tuple[float, int]]:
    held, after = 0, {0.0: 0}
    for when, change in sorted(change for change in changes if change[1]):
        after[when - origin] = held = held + change
    return list(after.items())
