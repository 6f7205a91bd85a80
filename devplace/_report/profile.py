"""`profile`: where the time and memory of a call go."""

import dataclasses
import importlib.util
import json
import os
import pathlib
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from devplace._compat import jaxprs
from devplace._core import sites, survey
from devplace._core.errors import Source, error
from devplace._core.primitives import placed_p
from devplace._core.program import Program
from devplace._core.survey import Trait
from devplace._format import plans
from devplace._format.plans import Data
from devplace._format.words import short_bytes, short_lines
from devplace._mark.subjects import rewrap, trace
from devplace._report import display, timeline
from devplace._report.timing import interleaved, short_time
from devplace._run import launch
from devplace._run.executables import Executable, Options
from devplace._run.lanes import Action, Env
from devplace._run.orchestrator import Loader
from devplace._split import describe
from devplace._split.plan import Plan
from devplace._split.steps import Call, Move, Run, Step

_RUNS = 3


def profile(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> "Profile":
    """Measure a call: tracing, splitting, compiling, and then each segment and transfer.

    ```python
    report = devplace.profile(loss, w, x)
    print(report)
    report.save("timeline.png")
    ```

    The function is traced and compiled afresh, and run several times, so its prints and callbacks
    repeat. Nothing is donated, and `Ref`s are copied first. Each step is waited for, so the steps
    can add up to more than a warm call, in which they overlap.
    """
    start = time.perf_counter()
    program, operands, _, _ = trace(rewrap(fun, arguments=(args, kwargs)), args, kwargs)
    traced = time.perf_counter()
    if any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in operands):
        raise error("profile runs the function, so it needs real arrays. For shapes use .plan().")
    plan = launch.plan_for(program, [sites.locate(x) for x in operands])
    phases = {"trace": traced - start, "split": time.perf_counter() - traced}

    operands = [jax.new_ref(x[...]) if isinstance(x, jax.Ref) else x for x in operands]
    start = time.perf_counter()
    loader = launch.loader_for(plan, operands, _Stopwatch, Options(apart=object()))
    launcher = launch.Launcher(loader, operands)
    loading = time.perf_counter() - start
    timing = interleaved({0: lambda: launcher(operands)}, 0 if program.jaxpr.effects else 0.3)[0]
    # On a mesh, segments are compiled in the first call.
    phases["compile"] = loading + max(timing.first - timing.median, 0)
    phases["warm call"] = timing.median
    runs = [loader.record(lambda: launcher(operands)) for _ in range(_RUNS)]

    data = describe.as_data(
        plan.name, plan.home.site, plan.setup, plan.main, _measurements(loader, runs)
    )
    rows = list(plans.each_row(data["steps"]))
    for phase, kinds in (("transfer", {"transfer"}), ("run", {"segment", "nojit"})):
        phases[phase] = sum(row["seconds"] for row in rows if row["kind"] in kinds)
    by_id = {
        row.pop("id"): row
        for row in plans.each_row([*data["steps"], *data["setup"]])
        if "id" in row
    }
    typical = sorted(runs, key=lambda run: sum(event.seconds for event in run))[_RUNS // 2]
    events = [
        timeline.Event.of(by_id[id(e.what)], e.start, e.seconds)
        for e in typical
        if id(e.what) in by_id
    ]
    return Profile(plan, phases, data["steps"], _dead_lines(program), events)


@dataclasses.dataclass(frozen=True, repr=False)
class Profile:
    """The result of `devplace.profile`. It prints as a table, and adds a timeline in a notebook."""

    plan: Plan
    seconds: dict[str, float]
    """By phase: "trace", "split", "compile", "warm call", and its "transfer" and "run" parts."""
    steps: list[Data]
    """The steps of `plan.to_dict()`, with `calls`, `seconds` and, for segments, `memory`."""
    dead: list[str]
    """The lines in regions whose results nothing uses, so that they never ran."""
    events: list[timeline.Event]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline: an image for .png, .svg or .pdf, and a Chrome trace for .json."""
        if os.fspath(path).lower().endswith(".json"):
            pathlib.Path(path).write_text(json.dumps(timeline.chrome_trace(self.events)))
        else:
            display.check_image_path(path, ", or in .json for a Chrome trace")
            timeline.figure(self.plan.name, self.events).savefig(path)

    def __repr__(self) -> str:
        took = {phase: short_time(t) for phase, t in self.seconds.items()}
        total = (self.seconds["run"] + self.seconds["transfer"]) or 1
        rows = []
        for depth, label, text, row in plans.outline(self.steps):
            cells = [""] * 4
            if "seconds" in row:
                memory = "" if row.get("memory") is None else short_bytes(row["memory"])
                cells = [
                    f"{row['calls']:,}",
                    short_time(row["seconds"]),
                    f"{row['seconds'] / total:.0%}",
                    memory,
                ]
            where = "" if row["kind"] == "transfer" else short_lines(row["lines"], 2)
            where = where if len(where) <= 14 else f"..{where[-12:]}"
            rows.append(["  " * depth + label, text, *cells, where])
        parts = [
            f"{self.plan.name}: a warm call takes {took['warm call']}",
            f"  step by step: run {took['run']}, transfer {took['transfer']}",
            f"  once: trace {took['trace']}, split {took['split']}, compile {took['compile']}",
            "",
            display.table(
                ["step", "what", "calls", "time", "share", "memory", "lines"],
                rows,
                range(2, 6),
                cut=1,
            ),
        ]
        return "\n".join([*parts, *(f"\n{display.paragraph(note)}" for note in self._notes())])

    def _notes(self) -> Iterator[str]:
        for loop in plans.each_row(self.steps):
            inside = [row for row in plans.each_row([loop]) if row["kind"] == "transfer"]
            if loop["kind"] == "loop" and inside:
                count, spent = (sum(row[field] for row in inside) for field in ("calls", "seconds"))
                size = short_bytes(sum(row["calls"] * row["nbytes"] for row in inside))
                steps = [row["number"] for row in plans.each_row([loop]) if "number" in row]
                which = f", from step {steps[0]}," if steps else ""
                yield (
                    f"The loop at {short_lines(loop['lines'])}{which} crosses devices {count:,}"
                    f" times ({size}, {short_time(spent)})."
                )
        if self.dead:
            lines = short_lines(self.dead, 20)
            yield f"Removed as dead code, because nothing uses it: the region at {lines}."
        if display.is_stand_in():
            yield display.STAND_IN

    def _repr_html_(self) -> str:
        if importlib.util.find_spec("matplotlib") is None:
            return display.preformatted(f"{self}\n\nInstall matplotlib to see the timeline.")
        figure = timeline.figure(self.plan.name, self.events)
        return display.preformatted(str(self)) + display.inline_image(figure, "timeline")


@dataclasses.dataclass(frozen=True)
class _Lap:
    what: Any
    start: float
    seconds: float


class _Stopwatch(Loader):
    """Compiles afresh and, while recording, waits for each step and notes its time."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._laps: list[_Lap] | None = None
        self._read_once.clear()  # So that an upload counts as a transfer, not as its segment.

    def main(self) -> list[Action]:
        return self.actions(self.plan.main.steps)

    def action(self, step: Step) -> Action:
        if not isinstance(step, Move):
            action = super().action(step)
            return (
                self._timed(action, step, step.outputs) if isinstance(step, Run | Call) else action
            )
        parts = [
            self._timed(
                Loader.action(self, Move(inputs=(old,), outputs=(new,), transfers=(t,))), t, (new,)
            )
            for old, new, t in zip(step.inputs, step.outputs, step.transfers, strict=True)
        ]

        def move(env: Env) -> None:
            for part in parts:
                part(env)

        return move

    def _timed(self, action: Action, what: Any, outputs: Sequence[int]) -> Action:
        def timed(env: Env) -> None:
            if self._laps is None:
                return action(env)
            start = time.perf_counter()
            action(env)
            for slot in outputs:
                if isinstance(env[slot], jax.Array):
                    env[slot].block_until_ready()
            self._laps.append(_Lap(what, start, time.perf_counter() - start))

        return timed

    def record(self, call: Callable[[], Any]) -> list[_Lap]:
        laps: list[_Lap] = []
        self._laps = laps
        try:
            call()
        finally:
            self._laps = None
        return [dataclasses.replace(lap, start=lap.start - laps[0].start) for lap in laps]


def _measurements(loader: _Stopwatch, runs: list[list[_Lap]]) -> Callable[[Any], Data]:
    calls = Counter(lap.what for lap in runs[0])
    totals: list[dict[Any, float]] = [defaultdict(float) for _ in runs]
    for total, run in zip(totals, runs, strict=True):
        for lap in run:
            total[lap.what] += lap.seconds

    def fields(what: Any) -> Data:
        found = {
            "id": id(what),
            "calls": calls[what],
            "seconds": statistics.median(t[what] for t in totals),
        }
        return found | (
            {"memory": _memory(loader.executables.get(what))} if isinstance(what, Run) else {}
        )

    return fields


def _memory(segment: Executable | None) -> int | None:
    """The bytes that a segment allocates: its temporaries and its results."""
    if segment is None or not (segment.segment.site.is_local and segment.is_ready):
        return None
    kept = sum(v.nbytes for v in segment.segment.outputs)
    return (
        segment.scratch_bytes()
        + kept
        - sum(segment.segment.inputs[i].nbytes for i in segment.step.donated)
    )


def _dead_lines(program: Program) -> list[str]:
    def lines(jaxpr: Any, caller: Source | None, placed: bool) -> Iterator[tuple[str, int]]:
        for eqn in jaxpr.eqns:
            source = Source(eqn.source_info, caller)
            inside = placed or (eqn.primitive is placed_p and eqn.params["program"].tag is not None)
            nested = survey.bodies(eqn)
            if placed and not nested:
                yield source.line
            for body in nested:
                if inside or Trait.PLACED in survey.survey(body).traits:
                    yield from lines(body, source, inside)

    alive = jaxprs.without_dead_code(program.jaxpr, [True] * len(program.left_in_place))
    gone = set(lines(program.jaxpr, None, False)) - set(lines(alive, None, False))
    return [f"{file}:{line}" for file, line in sorted(gone)]
