"""Running steps side by side.

On a GPU a loop holds the thread that launches it, and so does reading a result. So overlap cannot
rest on JAX's asynchronous dispatch. Instead each device, and each direction of each link, has a
*lane* that does one step at a time on a worker thread. The calling thread goes through the plan in
order and hands over each slow step, whose slots then hold a `Pending` value. A step starts when
the steps that it waits for have ended. Those are always earlier ones, so nothing can deadlock.

    link:  upload 1 | upload 2  | upload 3
    gpu:            | segment 1 | segment 2 | segment 3

A lane waits for a launch to end only when another step needs that. So the call returns once its
last steps are launched, as a `jax.jit` does.
"""

import contextlib
import dataclasses
import functools
import heapq
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from devplace._compat import arrays
from devplace._compat.types import HostArray
from devplace._run import workers

Env = list[Any]
"""What each slot of a plan holds at the moment."""
Action = Callable[[Env], None]

_MOST_UNFINISHED = 64
"""How many steps the calling thread may be ahead, so that a long loop is not queued whole."""


@dataclasses.dataclass(frozen=True)
class Job:
    """A step, and what the lanes need to know of it."""

    action: Action
    reads: Sequence[int]
    outputs: Sequence[int]
    lane: Hashable
    is_slow: bool
    overwrites: Sequence[int] = ()
    has_effects: bool = False
    needs_caller: bool = False
    """Whether it calls the user's Python, which expects to be on the user's thread."""
    wait_for: Callable[[list[Any]], object] = jax.block_until_ready
    """Waits for its outputs, and raises the error that they carry, if any."""

    # The rest says how it takes part in the rules of `_split/cut/pacing.py`.
    fills: Sequence[Hashable] = ()
    """The sites at which its arrays arrive."""
    marks: Sequence[Hashable] = ()
    """The sites at which it is a mark. A whole loop counts as two, so that none runs beside it."""
    holds: Sequence[Hashable] = ()
    """The sites at which it keeps much memory in use. A whole loop counts twice here too."""
    writes_much: bool = False
    is_awaited: bool = False
    """Whether it must have ended, not only begun, before its readers start, though it is quick."""


class _Task:
    """One run of a job."""

    def __init__(self, lanes: "Lanes", job: Job, inputs: list["Pending"]) -> None:
        self.job, self.inputs = job, inputs
        self.outputs = [Pending(lanes, self) for _ in job.outputs]
        self.waits_for, self.followers = 0, list[_Task]()
        self.is_needed = self.is_launched = self.is_done = False


class Pending:
    """What a slot holds while lanes are running: a value, or the task that will give it."""

    def __init__(self, lanes: "Lanes", maker: _Task | None, value: object = None) -> None:
        self._lanes, self.maker, self.value = lanes, maker, value
        self.readers: list[_Task] = []

    def __array__(self, dtype: None = None, copy: None = None) -> HostArray:
        """This is how a loop reads its condition."""
        self._lanes.wait([self.maker])
        return np.asarray(self.value)


class Lanes:
    """The lanes of one call. As a context, it ends when all is launched, or stops on an error."""

    def __init__(self, slots: int) -> None:
        self._slots, self._numbers = slots, itertools.count()
        self._lock, self._team = threading.Lock(), workers.Team()
        self._ready: dict[Hashable, list[tuple[int, _Task]]] = {}  # For each lane that is busy.
        self._order: dict[_Task, int] = {}  # The unfinished tasks.
        self._unwatched: set[_Task] = set()  # Those that are launched, and that no lane waits for.
        self._marks: dict[Hashable, list[_Task]] = defaultdict(list)
        # For each site, the tasks before the last that writes much there, and those from it on.
        self._holders: dict[Hashable, tuple[list[_Task], list[_Task]]] = {}
        self._last_effect: _Task | None = None

    def __enter__(self) -> "Lanes":
        return self

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        try:
            self._team.__exit__(kind, failure, traceback)
        finally:
            for task in self._order.copy():  # Their cycles would keep arrays until a collection.
                task.inputs, task.outputs = [], []

    def submit(self, job: Job, env: Env) -> None:
        for slot in job.reads:
            if type(env[slot]) is not Pending:
                env[slot] = Pending(self, None, env[slot])
        task = _Task(self, job, [env[slot] for slot in job.reads])
        first = self._prerequisites(task, env)
        for slot, output in zip(job.outputs, task.outputs, strict=True):
            env[slot] = output
        is_here = job.needs_caller or not (job.is_slow or any(not t.is_done for t in first))
        if is_here:
            self.wait(first)
        if len(self._order) >= _MOST_UNFINISHED:
            self._watch([*self._order.copy()])
            self._team.wait_until(lambda: len(self._order) < _MOST_UNFINISHED)
        with self._lock:
            self._order[task] = next(self._numbers)
            for earlier in (t for t in first if not t.is_done):
                earlier.followers.append(task)
                task.waits_for += 1
            ready = [] if task.waits_for else [task]
        if is_here:
            return self._advance(task, may_wait=False)
        self._watch(first)
        self._queue(ready)

    def _prerequisites(self, task: _Task, env: Env) -> set[_Task]:
        job = task.job
        first = {x.maker for x in task.inputs}
        first.update(reader for slot in job.overwrites for reader in env[slot].readers)
        for x in task.inputs:
            x.readers[:] = [*_unfinished(x.readers), task]
        for site in job.marks:
            self._marks[site] = [*_unfinished(self._marks[site]), task]
        for site in job.fills:
            first.update(self._marks[site][:-1])
        for site in job.holds:
            older, newer = self._holders.setdefault(site, ([], []))
            if job.writes_much:
                first.update(older)
                self._holders[site] = _unfinished([*older, *newer]), [task]
            else:
                newer[:] = [*_unfinished(newer), task]
        if job.has_effects:
            first.add(self._last_effect)
            self._last_effect = task
        return {earlier for earlier in first if earlier and earlier is not task}

    def wait(self, tasks: Iterable[_Task | None]) -> None:
        unfinished = _unfinished(task for task in tasks if task)
        if unfinished:
            self._watch(unfinished)
            self._team.wait_until(lambda: all(task.is_done for task in unfinished))

    def _watch(self, tasks: Collection[_Task]) -> None:
        """Have the lanes of these tasks wait for them to end, since something now depends on it."""
        with self._lock:
            for task in tasks:
                task.is_needed = True
            launched = self._unwatched.intersection(tasks)
            self._unwatched -= launched
        self._queue(launched)

    def _queue(self, tasks: Iterable[_Task]) -> None:
        """Give tasks that wait for nothing to their lanes."""
        for task in tasks:
            lane = task.job.lane
            with self._lock:
                is_idle = lane not in self._ready
                heapq.heappush(self._ready.setdefault(lane, []), (self._order[task], task))
            if is_idle:
                self._team.start(functools.partial(self._work, lane))

    def _work(self, lane: Hashable) -> None:
        with arrays.explicit_transfers():
            while task := self._next(lane):
                self._advance(task, may_wait=True)

    def _advance(self, task: _Task, may_wait: bool) -> None:
        """Launch a task if it has not been, and finish it unless that means a needless wait."""
        job = task.job
        if not task.is_launched:
            self._launch(task)
        if job.is_slow or job.is_awaited or job.marks or job.holds:
            outputs = [y.value for y in task.outputs if isinstance(y.value, jax.Array)]
            is_ready = all(map(arrays.is_ready, outputs))
            with self._lock:
                if not (is_ready or (may_wait and task.is_needed)):
                    self._unwatched.add(task)
                    return
            job.wait_for(outputs)
        self._finish(task)

    def _next(self, lane: Hashable) -> _Task | None:
        with self._lock:
            if self._ready[lane] and not self._team.is_stopped:
                return heapq.heappop(self._ready[lane])[1]
            del self._ready[lane]
            return None

    def _finish(self, task: _Task) -> None:
        with self._lock:
            task.is_done, task.outputs = True, []
            del self._order[task]
            for follower in task.followers:
                follower.waits_for -= 1
            ready = [follower for follower in task.followers if not follower.waits_for]
            task.followers.clear()
        self._queue(ready)
        self._team.wake()

    def _launch(self, task: _Task) -> None:
        job, env = task.job, list[object]([None] * self._slots)
        for slot, x in zip(job.reads, task.inputs, strict=True):
            env[slot] = x.value
        # JAX orders effects within a thread only, so each task waits for its own.
        with arrays.separate_effects() if job.has_effects else contextlib.nullcontext():
            job.action(env)
        for slot, y in zip(job.outputs, task.outputs, strict=True):
            y.value = env[slot]
        task.inputs, task.is_launched = [], True


def _unfinished(tasks: Iterable[_Task]) -> list[_Task]:
    return [task for task in tasks if not task.is_done]


def value_of(x: object) -> Any:
    """What a slot held, once its lanes have ended."""
    return x.value if type(x) is Pending else x
