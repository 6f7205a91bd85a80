"""Running a plan from the host. Loading turns each step into a closure; a call only runs those."""

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from devplace._compat import arrays, traces
from devplace._run import placed_tables, remote, routes
from devplace._run.executables import Executable, Options, executable
from devplace._split.plan import Plan
from devplace._split.steps import Body, Call, Free, Move, Repeat, Run, Step, Switch

Env = list[Any]
Action = Callable[[Env], None]


class Loader:
    """Compiles a plan's steps into actions on a list of slots, and holds what they need."""

    def __init__(
        self, plan: Plan, options: Options, specs: Mapping[int, jax.P] | None = None
    ) -> None:
        self.plan, self.options, self.specs = plan, options, specs or {}
        self.executables: dict[Run, Executable] = {}
        self._tables: list[placed_tables.PlacedTable] = []
        self._read_once = set(_read_once(plan.main))

    def constants(self) -> Env:
        """Run the plan's setup. Each call starts from a copy of the slots that this fills."""
        plan = self.plan
        env: Env = [None] * len(plan.slots)
        with traces.top_level(), arrays.explicit_transfers():
            for step in plan.setup.steps:
                if not isinstance(step, Move):
                    self.action(step)(env)
                    continue
                for old, new, transfer in zip(
                    step.inputs, step.outputs, step.transfers, strict=True
                ):
                    table = plan.slots[old].value.table
                    if table is None:
                        env[new] = routes.route(transfer.aval, transfer.start, transfer.end)(
                            env[old]
                        )
                        continue
                    placed = placed_tables.place(table, transfer.aval, transfer.end)
                    env[new] = placed.array
                    if new in plan.setup.results:
                        self._tables.append(placed)
        return env

    def actions(self, steps: Sequence[Step]) -> list[Action]:
        return [self.action(step) for step in steps if not self._frees_little(step)]

    def _frees_little(self, step: Step) -> bool:
        """Such a step costs more than it saves: its slots go at the next trip or with the call."""
        slots = step.slots if isinstance(step, Free) else None
        return slots is not None and sum(self.plan.slots[s].value.nbytes for s in slots) < 256

    def action(self, step: Step) -> Action:
        if isinstance(step, Call) and step.site.is_remote:
            return self._skip(step)
        return _BUILDERS[type(step)](self, step)

    def compile(self, step: Run) -> Executable:
        return executable(step, self.options)

    def _skip(self, step: Call) -> Action:
        types = [self.plan.slots[slot].value.aval for slot in step.outputs]

        def skip(env: Env) -> None:
            env[span(step.outputs)] = [remote.handle(aval, step.site) for aval in types]

        return skip

    def _run(self, step: Run) -> Action:
        ready = self.executables[step] = self.compile(step)
        ready.compile()
        call, read, outputs = ready.call, reader(step.inputs), span(step.outputs)

        def run(env: Env) -> None:
            env[outputs] = call(*read(env))

        return run

    def _move(self, step: Move) -> Action:
        starts, finishes = [], []
        for old, new, t in zip(step.inputs, step.outputs, step.transfers, strict=True):
            if new in self._read_once:
                route = routes.into_executable(t.aval, t.start, t.end)
            else:
                route = routes.route(t.aval, t.start, t.end, t.copy, self.specs.get(new))
            # A move that is under way waits in its destination's slot.
            starts += [(old, new, route.start)] if route.start else []
            finishes.append((new if route.start else old, new, route.finish))
        hops = starts + finishes

        def move(env: Env) -> None:
            for old, new, hop in hops:
                env[new] = hop(env[old])

        return move

    def _free(self, step: Free) -> Action:
        slots = step.slots

        def free(env: Env) -> None:
            for slot in slots:
                env[slot] = None

        return free

    def _call(self, step: Call) -> Action:
        node, outputs = step.node, span(step.outputs)

        def call(env: Env) -> None:
            results = node.function(node.site, *[env[slot] for slot in step.inputs])
            env[outputs] = [
                routes.bring(x, v.aval, node.site)
                for x, v in zip(results, node.outputs, strict=True)
            ]

        return call

    def _switch(self, step: Switch) -> Action:
        arms = [(self.actions(arm.steps), arm.results, _locals(arm)) for arm in step.arms]
        (index,), outputs = step.inputs, span(step.outputs)
        table = self.plan.slots[index].value.table

        def switch(env: Env) -> None:
            chosen = int(np.asarray(env[index] if table is None else table))
            actions, results, leftovers = arms[min(max(chosen, 0), len(arms) - 1)]
            for action in actions:
                action(env)
            env[outputs] = [env[slot] for slot in results]
            for slot in leftovers:
                env[slot] = None

        return switch

    def _repeat(self, step: Repeat) -> Action:
        body, count = step.body, len(step.inputs)
        carries, outputs, leftovers = span(body.params[:count]), span(step.outputs), _locals(body)
        results = reader(body.results)
        early = 0 if step.length is None else _steps_ahead(body, count)
        ahead, rest = self.actions(body.steps[:early]), self.actions(body.steps[early:])
        handed = [slot for s in body.steps[:early] for slot in s.outputs] + [*body.params[count:]]

        indices = range(step.length or 0)[:: -1 if step.reverse else 1]

        def trip(env: Env) -> None:
            for action in rest:
                action(env)
            env[carries] = results(env)

        def start(env: Env, index: int) -> list[Any]:
            env[body.params[-1]] = index
            for action in ahead:
                action(env)
            return [env[slot] for slot in handed]

        def repeat(env: Env) -> None:
            env[carries] = [env[slot] for slot in step.inputs]
            if step.length is None:
                while np.asarray(env[body.params[0]]):
                    trip(env)
            elif not ahead:
                for index in indices:
                    env[body.params[-1]] = index
                    trip(env)
            else:
                started = itertools.chain((start(env, i) for i in indices), [[]])
                # `pairwise` starts each trip before it finishes the one before.
                for values, _ in itertools.pairwise(started):
                    for slot, value in zip(handed, values, strict=True):
                        env[slot] = value
                    trip(env)
            env[outputs] = env[carries]
            for slot in leftovers:
                env[slot] = None

        return repeat


_BUILDERS: dict[type, Callable[[Loader, Any], Action]] = {
    Run: Loader._run,
    Move: Loader._move,
    Free: Loader._free,
    Call: Loader._call,
    Switch: Loader._switch,
    Repeat: Loader._repeat,
}


def span(slots: Sequence[int]) -> slice:
    """The slots that a step defines are consecutive."""
    return slice(slots[0], slots[-1] + 1) if slots else slice(0, 0)


def reader(slots: Sequence[int]) -> Callable[[Env], Sequence[Any]]:
    return operator.itemgetter(*slots) if len(slots) > 1 else operator.itemgetter(span(slots))


def _read_once(body: Body) -> Iterator[int]:
    """The slots that are filled for one launch of one segment."""
    readers = Counter([*body.results, *(slot for step in body.steps for slot in step.reads)])
    local = {slot for step in body.steps for slot in step.outputs}
    for step in body.steps:
        if isinstance(step, Run):
            yield from (slot for slot in step.inputs if readers[slot] == 1 and slot in local)
        for inner in step.bodies:
            yield from _read_once(inner)


def _locals(body: Body) -> list[int]:
    """The slots of a body that its own `Free` steps may leave filled."""
    return [*body.params, *(slot for slot in body.results if slot not in body.free)]


def _steps_ahead(body: Body, carried: int) -> int:
    """How many of a loop's first steps can run a trip early, to keep their device busy meanwhile.

    They end with the first heavy segment, and neither read a carry nor have an effect.
    """
    carries = set(body.params[:carried])
    for i, step in enumerate(body.steps):
        if not isinstance(step, Run | Move | Free) or carries & {
            *step.inputs,
            *getattr(step, "slots", ()),
        }:
            return 0
        if isinstance(step, Run):
            if any(node.effects for node in step.segment.nodes):
                return 0
            if step.segment.is_heavy:
                return i + 1
    return 0
