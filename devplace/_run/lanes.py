"""Running steps side by side.

On a GPU a loop holds the thread that launches it, and so does reading a result. So overlap cannot
rest on JAX's asynchronous dispatch. Instead each device, and each direction of each link, has a
*lane* that does one step at a time on a worker thread. The calling thread goes through the plan in
order and hands over each slow step, whose slots then hold a `Pending` value. A step starts when
the steps that it waits for have ended. Those are always earlier ones, so nothing can deadlock.
"""

import contextlib
import dataclasses
import functools
import heapq
import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Sequence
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
    is_large: bool
    """Whether its outputs take enough memory that its lane must not run far ahead."""
    joins: bool
    """Whether those outputs belong to the same set of buffers as its lane's last large ones."""
    overwrites: Sequence[int]
    has_effects: bool
    needs_caller: bool
    """Whether it calls the user's Python, which expects to be on the user's thread."""


class _Task:
    """One run of a job."""

    def __init__(self, lanes: "Lanes", job: Job, inputs: list["Pending"]) -> None:
        self.job, self.inputs = job, inputs
        self.outputs = [Pending(lanes, self) for _ in job.outputs]
        self.waits_for, self.followers = 0, list[_Task]()
        self.is_done = False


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
    """The lanes of one call. As a context, it ends when they have, or stops them on an error."""

    def __init__(self, slots: int) -> None:
        self._slots, self._numbers = slots, itertools.count()
        self._lock, self._team = threading.Lock(), workers.Team()
        self._ready: dict[Hashable, list[tuple[int, _Task]]] = {}  # For each lane that is busy.
        self._order: dict[_Task, int] = {}  # The unfinished tasks.
        self._large: dict[Hashable, deque[list[list[_Task]]]] = defaultdict(
            lambda: deque([[], [], []], 3)
        )
        self._last_effect: _Task | None = None

    def __enter__(self) -> "Lanes":
        return self

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        self._team.__exit__(kind, failure, traceback)

    def submit(self, job: Job, env: Env) -> None:
        for slot in job.reads:
            if type(env[slot]) is not Pending:
                env[slot] = Pending(self, None, env[slot])
        task = _Task(self, job, [env[slot] for slot in job.reads])
        first = self._prerequisites(task, env)
        for slot, output in zip(job.outputs, task.outputs, strict=True):
            env[slot] = output
        if job.needs_caller or not (job.is_slow or any(not t.is_done for t in first)):
            self.wait(first)
            self._run(task)
            task.is_done = True
            return
        self._team.wait_until(lambda: len(self._order) < _MOST_UNFINISHED)
        with self._lock:
            self._order[task] = next(self._numbers)
            for earlier in (t for t in first if not t.is_done):
                earlier.followers.append(task)
                task.waits_for += 1
            ready = [] if task.waits_for else [task]
        self._queue(ready)

    def _prerequisites(self, task: _Task, env: Env) -> set[_Task]:
        job = task.job
        first = {x.maker for x in task.inputs}
        first.update(reader for slot in job.overwrites for reader in env[slot].readers)
        for x in task.inputs:
            x.readers[:] = [*(reader for reader in x.readers if not reader.is_done), task]
        if job.is_large:
            # Two sets of buffers for each lane: one is filled while the other is being read.
            sets = self._large[job.lane]
            if not job.joins:
                sets.append([])
            sets[-1] += [[task], *(y.readers for y in task.outputs)]
            # A step that also reads the set in between, as one that sends a carry off with the
            # next results does, is waited for when that set's turn comes.
            first.update(set().union(*sets[0]).difference(*sets[1]))
        if job.has_effects:
            first.add(self._last_effect)
            self._last_effect = task
        return {earlier for earlier in first if earlier and earlier is not task}

    def wait(self, tasks: Iterable[_Task | None]) -> None:
        self._team.wait_until(lambda: all(task is None or task.is_done for task in tasks))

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
                self._run(task)
                self._finish(task)

    def _next(self, lane: Hashable) -> _Task | None:
        with self._lock:
            if self._ready[lane] and not self._team.is_stopped:
                return heapq.heappop(self._ready[lane])[1]
            del self._ready[lane]
            return None

    def _finish(self, task: _Task) -> None:
        with self._lock:
            task.is_done = True
            del self._order[task]
            for follower in task.followers:
                follower.waits_for -= 1
            ready = [follower for follower in task.followers if not follower.waits_for]
            task.followers.clear()
        self._queue(ready)
        self._team.wake()

    def _run(self, task: _Task) -> None:
        job, env = task.job, list[object]([None] * self._slots)
        for slot, x in zip(job.reads, task.inputs, strict=True):
            env[slot] = x.value
        # JAX orders effects within a thread only, so each task waits for its own.
        with arrays.separate_effects() if job.has_effects else contextlib.nullcontext():
            job.action(env)
        for slot, y in zip(job.outputs, task.outputs, strict=True):
            y.value = env[slot]
            if job.is_slow and isinstance(y.value, jax.Array):
                y.value.block_until_ready()
        task.inputs, task.outputs = [], []


def value_of(x: object) -> Any:
    """What a slot held, once its lanes have ended."""
    return x.value if type(x) is Pending else x
