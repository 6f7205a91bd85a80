"""Running steps side by side.

On a GPU a loop holds the thread that launches it, and so does reading a result. So overlap cannot
rest on JAX's asynchronous dispatch. Instead each device, and each direction of each link, has a
*lane* that does one step at a time on a worker thread. The calling thread goes through the plan in
order and hands over each slow step, whose slots then hold a `Pending` value. A step starts when
its edges allow, which `_split/cut/order.py` gives it.

    link:  upload 1 | upload 2  | upload 3
    gpu:            | segment 1 | segment 2 | segment 3

On a GPU one lane issues the copies and the launches, so that a copy which is ready goes first, and
others wait for them to end. A lane waits only when another step needs that. So the call returns
once its last steps are issued, as a `jax.jit` does.
"""

import contextlib
import dataclasses
import functools
import heapq
import threading
from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any

import jax
import numpy as np

from devplace._compat import arrays
from devplace._compat.types import HostArray
from devplace._run.execute import workers
from devplace._split.cut.order import Order, Traits, Turn, Version

Env = list[Any]
"""What each slot of a plan holds at the moment."""
Action = Callable[[Env], None]

CALLER = "the calling thread"
"""A lane with no thread of its own. The caller works on it whenever it would otherwise wait."""

_MOST_UNFINISHED = 64
"""How many steps the calling thread may be ahead, so that a long loop is not queued whole."""


@dataclasses.dataclass(frozen=True)
class Job:
    """A step, and how the lanes run it."""

    traits: Traits
    action: Action
    lane: Hashable
    is_slow: bool = True
    is_awaited: bool = True
    """Whether it must have ended, not only begun, before the steps that come after it start."""
    wait_for: Callable[[list[Any]], object] = jax.block_until_ready
    """Waits for its outputs, and raises the error that they carry, if any."""
    waiting_lane: Hashable = None
    """The lane that does so, if its own must be free to issue the next step."""
    finish: Action | None = None
    """The second half of a download, which waits for what `action` has begun."""
    needs_caller: bool = False
    """Whether it calls the user's Python, which expects the user's thread and the written order."""


class _Task(Turn):
    def __init__(self, lanes: "Lanes", job: Job, inputs: dict[int, "Pending"]) -> None:
        super().__init__(job.traits, inputs)
        self.job, self.outputs = job, [Pending(lanes, self) for _ in self.step.outputs]
        self.waits_for = 0
        self.followers, self.next_in_line = list[_Task](), list[_Task]()
        """The tasks that come after it, and those that come behind it."""
        self.is_needed, self.is_issued = job.finish is not None, False

    @property
    def lane(self) -> Hashable:
        return (self.is_issued and self.job.waiting_lane) or self.job.lane

    def forget(self) -> None:
        """Its cycles would keep arrays until a collection."""
        self.inputs, self.outputs, self.after, self.behind = {}, [], [], []


class Pending(Version):
    """What a slot holds while lanes are running: a value, or the task that will give it."""

    def __init__(self, lanes: "Lanes", maker: _Task | None, value: object = None) -> None:
        super().__init__(maker)
        self._lanes, self._task, self.value = lanes, maker, value

    def __array__(self, dtype: None = None, copy: None = None) -> HostArray:
        """This is how a loop reads its condition."""
        if self._task:
            self._lanes.wait([self._task])
        return np.asarray(self.value)


class Lanes:
    """The lanes of one call. As a context, it ends when all is issued, or stops on an error."""

    def __init__(self, slots: int) -> None:
        self._slots, self._order = slots, Order[_Task]()
        self._lock, self._team = threading.Lock(), workers.Team()
        self._ready: dict[Hashable, list[tuple[int, _Task]]] = {CALLER: []}  # For each busy lane.
        self._unfinished: set[_Task] = set()
        self._unwatched: set[_Task] = set()  # Those that are issued, and that no lane waits for.

    def __enter__(self) -> "Lanes":
        return self

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        try:
            if failure is None:
                self.wait([])
                self._wait_until(lambda: not (self._team.unfinished or self._ready[CALLER]))
        finally:
            self._stop()

    def _stop(self) -> None:
        try:
            self._team.stop()
        finally:
            for task in (*self._unfinished.copy(), *self._order.held):
                task.forget()

    def submit(self, job: Job, env: Env) -> None:
        step = job.traits.step
        for slot in step.reads:
            if type(env[slot]) is not Pending:
                env[slot] = Pending(self, None, env[slot])
        task = _Task(self, job, {slot: env[slot] for slot in step.reads})
        for slot, output in zip(step.outputs, task.outputs, strict=True):
            env[slot] = output
        if job.needs_caller:
            self.wait([])
        self._hand_over(self._order.add(task))
        if job.needs_caller:
            self.wait([])

    def wait(self, tasks: Collection[_Task]) -> None:
        """Hand over all that is held back, and wait for some tasks to end."""
        self._hand_over(self._order.flush())
        self._wait_for(tasks)

    def _hand_over(self, tasks: Iterable[_Task]) -> None:
        for task in tasks:
            job, after = task.job, task.after
            # Any other copy holds its thread until it has ended, and then nothing would overlap.
            behind = [copy for copy in task.behind if copy.job.waiting_lane]
            if job.needs_caller:
                self._wait_for([*after, *behind])
            if len(self._unfinished) >= _MOST_UNFINISHED:
                self._watch(self._unfinished.copy())
                self._wait_until(lambda: len(self._unfinished) < _MOST_UNFINISHED)
            with self._lock:
                self._unfinished.add(task)
                waited = [t.followers for t in after if not t.has_ended]
                waited += [t.next_in_line for t in behind if not t.is_issued]
                for waiting in waited:
                    waiting.append(task)
                task.waits_for, task.after, task.behind = len(waited), [], []
            if waited:
                self._watch(after)
            elif job.is_slow and not job.needs_caller:
                self._queue([task])
            else:
                self._advance(task, lane=None)

    def _wait_for(self, tasks: Collection[_Task]) -> None:
        if not all(task.has_ended for task in tasks):
            self._watch(tasks)
            self._wait_until(lambda: all(task.has_ended for task in tasks))

    def _wait_until(self, is_over: Callable[[], bool]) -> None:
        while True:
            self._team.wait_until(lambda: bool(self._ready[CALLER]) or is_over())
            if is_over():
                return
            if task := self._next(CALLER):
                self._advance(task, CALLER)

    def _watch(self, tasks: Collection[_Task]) -> None:
        """Have the lanes of these tasks wait for them to end, since something now depends on it."""
        with self._lock:
            for task in tasks:
                task.is_needed = True
            issued = self._unwatched.intersection(tasks)
            self._unwatched -= issued
        self._queue(issued)

    def _queue(self, tasks: Collection[_Task]) -> None:
        """Give tasks that wait for nothing to their lanes, all at once so that they keep order."""
        if not tasks:
            return
        with self._lock:
            idle = {task.lane for task in tasks}.difference(self._ready)
            for task in tasks:
                heapq.heappush(self._ready.setdefault(task.lane, []), (task.number, task))
        for lane in idle:
            self._team.start(functools.partial(self._work, lane))
        if self._ready[CALLER]:
            self._team.wake()

    def _work(self, lane: Hashable) -> None:
        with arrays.explicit_transfers():
            while task := self._next(lane):
                self._advance(task, lane)

    def _next(self, lane: Hashable) -> _Task | None:
        with self._lock:
            if self._ready[lane] and not self._team.is_stopped:
                return heapq.heappop(self._ready[lane])[1]
            if lane is not CALLER:
                del self._ready[lane]
            return None

    def _advance(self, task: _Task, lane: Hashable) -> None:
        """Issue a task if it has not been, and end it, unless that means a wait on a wrong lane."""
        job = task.job
        if not task.is_issued:
            self._perform(task, job.action, task.inputs)
            with self._lock:
                task.inputs, task.is_issued = {}, True
                ready = _released(task.next_in_line)
            self._queue(ready)
        if job.finish or job.is_awaited:
            outputs = [y.value for y in task.outputs if isinstance(y.value, jax.Array)]
            if job.finish or not all(map(arrays.is_ready, outputs)):
                with self._lock:
                    if not task.is_needed:
                        return self._unwatched.add(task)
                if lane != task.lane:
                    return self._queue([task])
            job.wait_for(outputs)
        if job.finish:
            self._perform(task, job.finish, dict(zip(task.step.outputs, task.outputs, strict=True)))
        with self._lock:
            task.has_ended, task.outputs = True, []
            self._unfinished.remove(task)
            ready = _released(task.followers)
        self._queue(ready)
        self._team.wake()

    def _perform(self, task: _Task, action: Action, given: dict[int, Pending]) -> None:
        env = list[object]([None] * self._slots)
        for slot, x in given.items():
            env[slot] = x.value
        # JAX orders effects within a thread only, so each task waits for its own.
        with arrays.separate_effects() if task.traits.has_effects else contextlib.nullcontext():
            action(env)
        for slot, y in zip(task.step.outputs, task.outputs, strict=True):
            y.value = env[slot]


def _released(waiting: list[_Task]) -> list[_Task]:
    """Take one edge off each of some tasks, and give those that have none left."""
    for task in waiting:
        task.waits_for -= 1
    ready = [task for task in waiting if not task.waits_for]
    waiting.clear()
    return ready


def value_of(x: object) -> Any:
    """What a slot held, once its lanes have ended."""
    return x.value if type(x) is Pending else x
