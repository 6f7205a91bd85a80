"""Running a plan from the host. Loading turns its steps into one function, which a call runs.

loader = Loader(plan, Options())
run, env = loader.main(), loader.constants()    # `env` is the list of slots.
env[span(plan.main.params)] = args; run(env)    # The results are now in their slots.
"""

import dataclasses
import functools
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from devplace._compat import arrays, traces
from devplace._core import sites, tables
from devplace._run.compile import compiling, deadlock, kernel_results
from devplace._run.compile.executables import Executable, Options, executable
from devplace._run.execute import exhaustion, script
from devplace._run.execute.lanes import CALLER, Action, Env, Job, Lanes, value_of
from devplace._run.execute.script import Line
from devplace._run.execute.waits import Waits
from devplace._run.move import pinned, placed_tables, remote, routes
from devplace._split.cut.pacing import queues_copies
from devplace._split.cut.steps import (
    Body,
    Call,
    Free,
    Move,
    Repeat,
    Run,
    Step,
    Switch,
    bodies_in,
    walk,
)
from devplace._split.plan import Plan
from devplace._split.policy import LARGE_BYTES
from devplace._split.tune import overlap

Builder = Callable[[Sequence[Step]], list[Line]]


class Loader:
    """Compiles a plan's steps into actions on a list of slots, and holds what they need."""

    observe: Callable[[Step, Action], Action] | None = None
    """A subclass can wrap each segment, move and call here. It may run on any thread."""

    def __init__(
        self, plan: Plan, options: Options, specs: Mapping[int, jax.NamedSharding] | None = None
    ) -> None:
        self.plan, self.options, self.specs = plan, options, specs or {}
        self.executables: dict[Run, Executable] = {}
        self._tables: list[placed_tables.PlacedTable] = []
        self._pacing = plan.pacing
        self._waits = Waits(plan)
        self._read_once = set(_read_once(plan)) - self._waits.awaited
        self._uploads = {} if options.in_callback else kernel_results.uploads(plan)
        self._explain = functools.partial(exhaustion.explain, plan, self.executables)

    def executable(self, step: Run) -> Executable:
        if step not in self.executables:
            options, kind = self.options, deadlock.kind_for(step.segment)
            if not _is_on_a_cpu(step):  # So that it is the one which `place` has compiled.
                options = options._replace(on_caller=False)
            if kind is None and kernel_results.suits(step.segment):
                bound = (
                    (i, self._uploads[s]) for i, s in enumerate(step.outputs) if s in self._uploads
                )
                kind, options = kernel_results.WithKernels, options._replace(uploads=tuple(bound))
            self.executables[step] = executable(step, options, kind)
        return self.executables[step]

    def parts(self) -> list[Executable]:
        """All that the plan compiles."""
        runs = (step for step in self.plan.steps if isinstance(step, Run))
        return list(dict.fromkeys(map(self.executable, runs)))

    def main(self) -> Action:
        """Compile the plan, and give the action of a whole call."""
        compiling.compile_all(self.parts(), self.plan.name)
        main, count = self.plan.main, self._waits.slot_count
        if not self._pacing.has_lanes:
            return self._function(self._paced(main.steps))
        # An upload that is left to its segment's launch could not overlap with anything. Even a
        # small one would hold the segment up, while it waits behind large ones for the link.
        self._read_once.clear()
        hand_over = self._function(self._on_lanes(main.steps))
        has_effects = any(self._pacing.traits(step).has_effects for step in main.steps)

        def side_by_side(env: Env) -> None:
            if has_effects:
                jax.effects_barrier()
            with Lanes(count) as lanes:
                env.append(lanes)
                hand_over(env)
            env[:] = map(value_of, env)

        return side_by_side

    def _on_lanes(self, steps: Sequence[Step]) -> list[Line]:
        """Lines that hand steps to the lanes, which are in the last slot."""

        def hand_over(step: Step) -> list[Line]:
            if isinstance(step, Free) or self._pacing.opens(step):
                return self._lines_of(step, self._on_lanes)
            return [Line("env[-1].submit({}, env)", self._job(step))]

        return [line for step in steps for line in hand_over(step)]

    def _job(self, step: Step) -> Job:
        traits, inner, is_slow = self._pacing.traits(step), [*walk([step])], overlap.is_slow(step)
        is_paced = traits.marks or traits.holds or self._waits.awaited.intersection(step.outputs)
        job = Job(
            traits,
            action=self._function(self._paced([step])) if step.bodies else self.action(step),
            lane=overlap.lane_of(step),
            is_slow=is_slow,
            is_awaited=is_slow or bool(is_paced),
            wait_for=self._function([Line("{}(env)", jax.block_until_ready, step)]),
            needs_caller=any(isinstance(s, Call) for s in inner),
        )
        if self.options.on_caller and any(isinstance(s, Run) and _is_on_a_cpu(s) for s in inner):
            return dataclasses.replace(job, lane=CALLER)
        # Whoever observes a step may wait for it, which must hold up no other.
        return job if self.observe else self._queued(job)

    def _queued(self, job: Job) -> Job:
        """A job as a GPU takes it: issued on the GPU's own lane, and waited for on another."""
        step = job.traits.step
        if isinstance(step, Run) and job.traits.launches:
            return dataclasses.replace(job, waiting_lane=(job.lane, "waiting"))
        if not (isinstance(step, Move) and job.traits.copies):
            return job
        job = dataclasses.replace(job, lane=job.traits.copies[-1], waiting_lane=job.lane)
        if queues_copies(step.end):
            return job
        start, finish = map(self._function, self._halves(step, is_apart=True))
        return dataclasses.replace(job, action=start, finish=finish)

    def constants(self, but: Collection[int] = ()) -> Env:
        """Run the plan's setup. Each call starts from a copy of the slots that this fills."""
        plan = self.plan
        env: Env = [None] * self._waits.slot_count
        # A table that is not only moved is sliced on the host, and a slice shares its memory.
        viewed = {*plan.setup.results}
        viewed.update(s for x in plan.setup.steps if not isinstance(x, Move) for s in x.reads)
        readers = pinned.readers(plan) if plan.setup.params else {}
        with traces.top_level(), arrays.explicit_transfers():
            for slot in plan.setup.params:
                value = plan.slots[slot].value
                env[slot] = value.table
                if slot in viewed and tables.can_change(value.table):
                    self._tables.append(
                        placed_tables.place(env[slot], value.aval, sites.HOST, readers.get(slot))
                    )
                    env[slot] = self._tables[-1].array
            for step in plan.setup.steps:
                if not isinstance(step, Move):
                    self.action(step)(env)
                    continue
                for old, new, t in zip(step.inputs, step.outputs, step.transfers, strict=True):
                    if (table := plan.slots[old].value.table) is None:
                        env[new] = routes.route(t.aval, t.start, t.end)(env[old])
                    elif new not in but:
                        placed = placed_tables.place(table, t.aval, t.end, readers.get(new))
                        env[new] = placed.array
                        self._tables += [placed] if new in plan.setup.results else []
        return env

    def action(self, step: Step) -> Action:
        return self._function(self._lines([step]))

    def _lines(self, steps: Sequence[Step]) -> list[Line]:
        return [line for step in steps for line in self._lines_of(step, self._lines)]

    def _paced(self, steps: Sequence[Step]) -> list[Line]:
        """The same lines, for a thread that would otherwise run far ahead of its devices."""
        around = self._waits.around
        return [line for step in steps for line in around(step, self._lines_of(step, self._paced))]

    def _function(self, lines: Sequence[Line]) -> Action:
        return script.function(lines, self._explain)

    def _lines_of(self, step: Step, build: Builder) -> list[Line]:
        """A step as lines. `build` makes those of the steps inside it."""
        if isinstance(step, Free):
            return script.free(step.slots)
        if isinstance(step, Repeat):
            return self._repeat(step, build)
        if isinstance(step, Switch):
            return self._switch(step, build)
        leaves: dict[type, Callable[[Any], list[Line]]] = {
            Run: self._run,
            Move: self._move,
            Call: self._call,
        }
        lines = leaves[type(step)](step)
        return [script.do(self.observe(step, self._function(lines)))] if self.observe else lines

    def _run(self, step: Run) -> list[Line]:
        ready = self.executable(step)
        if not ready.is_ready:
            ready.compile()
        return [script.launch(ready.call, step)]

    def _move(self, step: Move) -> list[Line]:
        return [line for half in self._halves(step) for line in half]

    def _halves(self, step: Move, is_apart: bool = False) -> tuple[list[Line], list[Line]]:
        """The lines that start a move, and those that finish it. Apart, these read no input."""
        starts, finishes = [], []
        for old, new, t in zip(step.inputs, step.outputs, step.transfers, strict=True):
            if new in self._read_once and new not in self.specs:
                route = routes.into_executable(t.aval, t.start, t.end)
            else:
                spec = self.specs.get(new) if t.spec is None else t.spec
                route = routes.route(t.aval, t.start, t.end, t.copy, spec)
            # A move that is under way waits in its destination's slot.
            if route.start or is_apart:
                starts.append(script.hop(new, route.start or routes.unchanged, old, step))
                old = new
            finishes.append(script.hop(new, route.finish, old, step))
        return starts, finishes

    def _call(self, step: Call) -> list[Line]:
        node, outputs, types = step.node, span(step.outputs), [v.aval for v in step.node.outputs]
        # The annotations with `only=` inside the one that placed the call apply within it.
        tags, home = [tag for tag in node.inner_tags if not tag.is_total], self.plan.home.site

        def call(env: Env) -> None:
            results = node.function(node.site, tags, home, [env[slot] for slot in step.inputs])
            env[outputs] = [
                routes.bring(*pair, node.site) for pair in zip(results, types, strict=True)
            ]

        def skip(env: Env) -> None:
            env[outputs] = [remote.handle(aval, node.site) for aval in types]

        return [script.do(skip if node.site.is_remote else call)]

    def _switch(self, step: Switch, build: Builder) -> list[Line]:
        arms, (index,) = [], step.inputs
        for arm in step.bodies:
            ending = script.assign(step.outputs, arm.results), *script.free(_locals(arm))
            arms.append(self._function([*build(arm.steps), *ending]))

        def switch(env: Env) -> None:
            arms[min(max(int(np.asarray(env[index])), 0), len(arms) - 1)](env)

        return [script.do(switch)]

    def _repeat(self, step: Repeat, build: Builder) -> list[Line]:
        body, carries = step.body, step.body.params[: len(step.inputs)]
        if step.length is None:
            head = Line(f"while {{}}(env[{carries[0]}]):", np.asarray)
        else:
            trips = range(step.length)[:: -1 if step.reverse else 1]
            head = Line(f"for env[{body.params[-1]}] in {{}}:", trips)
        lines = [
            script.assign(carries, step.inputs),
            head,
            *script.indented([*build(body.steps), script.assign(carries, body.results)]),
            script.assign(step.outputs, carries),
            *script.free(_locals(body)),
        ]
        # Python limits how deeply blocks can nest, so each loop is a function of its own.
        return [script.do(self._function(lines))]


def compiled_segments(plan: Plan, options: Options) -> Mapping[Run, Executable]:
    """Compile a plan without running anything, for `plan.peak_bytes`."""
    loader = Loader(plan, options)
    compiling.compile_all(loader.parts(), plan.name)
    return loader.executables


def _is_on_a_cpu(step: Run) -> bool:
    """Whether a segment takes its memory from the process's heap. The stand-in's do."""
    return step.site.is_local and not queues_copies(step.site)


def span(slots: Sequence[int]) -> slice:
    """The slots that a step defines are consecutive."""
    return slice(slots[0], slots[-1] + 1) if slots else slice(0, 0)


def reader(slots: Sequence[int]) -> Callable[[Env], Sequence[Any]]:
    return operator.itemgetter(*slots) if len(slots) > 1 else operator.itemgetter(span(slots))


def _read_once(plan: Plan) -> Iterator[int]:
    """The slots that are filled for one launch of one segment, which can do the upload itself.

    A large upload is not left to it, so as to be under way while the launch waits for the last.
    """
    for body in bodies_in(plan.main):
        readers = Counter([*body.results, *(slot for step in body.steps for slot in step.reads)])
        made = body.own.difference(body.params)
        for step in (step for step in body.steps if isinstance(step, Run) and step.site.is_local):
            once = (slot for slot in made.intersection(step.inputs) if readers[slot] == 1)
            yield from (s for s in once if step.site.is_cpu or plan.slots[s].nbytes < LARGE_BYTES)


def _locals(body: Body) -> list[int]:
    """The slots of a body that its own `Free` steps may leave filled."""
    return [*body.params, *(slot for slot in body.results if slot not in body.free)]
