"""`profile`: where the time and memory of a call go.

    print(profile(f, x))    # The rows of `f.plan(x)`, each with its calls, time and memory.

The call runs under a `Recorder`, and `timeline.py` draws what that saw.
"""

import dataclasses
import importlib.util
import json
import os
import pathlib
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from string import ascii_lowercase

import jax

from devplace._compat import jaxprs
from devplace._compat.types import Device, Jaxpr
from devplace._core import sites, survey
from devplace._core.errors import Line, Source, error
from devplace._core.primitives import placed_p
from devplace._core.program import Program
from devplace._core.survey import Trait
from devplace._format import outlines, plans
from devplace._format.plans import Data
from devplace._format.words import short_bytes, short_lines
from devplace._jit.subjects import Function, rewrap, trace
from devplace._report import display, timeline
from devplace._report.recording import Recorder, Recording
from devplace._report.timeline import TRANSFERS, Event
from devplace._report.timing import interleaved, short_time
from devplace._run import launch
from devplace._split import describe
from devplace._split.cut.steps import Move, Run, Step, Transfer
from devplace._split.plan import Plan

_RUNS = 3

_COLUMNS = (
    "time is for all of a step's calls, and share is of the steps' sum, which exceeds the warm call"
    " where they overlap. memory is a segment's results and temporaries."
)


def profile(fun: Function, /, *args: object, **kwargs: object) -> "Profile":
    """Measure a call: tracing, splitting, compiling, and then each segment and transfer.

    ```python
    report = devplace.profile(loss, w, x)
    print(report)
    report.save("timeline.png")
    ```

    The function is traced and compiled afresh, and run several times, so its prints and callbacks
    repeat. Nothing is donated, and `Ref`s are copied first. The steps are timed as they run in a
    warm call, side by side where they can be, and the timeline shows one such call.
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
    options = launch.options_of(program, apart=object())
    loader = launch.loader_for(plan, operands, Recorder, options)
    launcher = launch.Launcher(loader, operands)
    loading = time.perf_counter() - start
    timing = interleaved({0: lambda: launcher(operands)}, 0 if program.jaxpr.effects else 0.3)[0]
    # On a mesh, segments are compiled in the first call.
    phases["compile"] = loading + max(timing.first - timing.median, 0)
    phases["warm call"] = timing.median
    runs = [loader.record(lambda: launcher(operands)) for _ in range(_RUNS)]

    steps, rows = _measured_steps(loader, runs)
    for phase, kinds in (("transfer", {"transfer"}), ("run", {"segment", "nojit"})):
        phases[phase] = sum(r["seconds"] for r in plans.each_row(steps) if r["kind"] in kinds)
    typical = sorted(runs, key=lambda run: run.end - run.start)[_RUNS // 2]
    peaks = {d: plan.replay.peak(d, loader.scratch).nbytes for d in plan.replay.devices()}
    events, memory = [*_events(typical, rows)], loader.memory(typical)
    return Profile(plan, phases, steps, _dead_lines(program), events, peaks, memory)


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
    events: list[Event]
    peak_bytes: Mapping[Device, int]
    """As `Plan.peak_bytes`."""
    memory: timeline.Memory

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the timeline: an image for .png, .svg or .pdf, and a Chrome trace for .json."""
        path = os.path.expanduser(path)
        if path.lower().endswith(".json"):
            trace = timeline.chrome_trace(self.events, self.memory)
            pathlib.Path(path).write_text(json.dumps(trace))
        else:
            display.check_image_path(path, ", or in .json for a Chrome trace")
            display.save_figure(timeline.figure(self.plan.name, self.events, self.memory), path)

    def __repr__(self) -> str:
        took = {phase: short_time(t) for phase, t in self.seconds.items()}
        peaks = [f"{sites.at(d).name} {short_bytes(n)}" for d, n in self.peak_bytes.items()]
        head = [
            f"{self.plan.name}: a warm call takes {took['warm call']}",
            f"  all steps: run {took['run']}, transfer {took['transfer']}",
            f"  once: trace {took['trace']}, split {took['split']}, compile {took['compile']}",
            f"  peak memory: {', '.join(peaks) or 'none'}",
        ]
        header = ["step", "what", "calls", "time", "share", "memory", "lines"]
        table = display.table(header, [*self._rows()], range(2, 6), cut=1)
        notes = map(display.paragraph, self._notes())
        return "\n\n".join(["\n".join(map(display.paragraph, head)), table, *notes])

    def _rows(self) -> Iterator[list[str]]:
        total = (self.seconds["run"] + self.seconds["transfer"]) or 1
        for depth, label, text, row in outlines.outline(self.steps):
            cells = [""] * 4
            if "seconds" in row:
                memory = "" if row.get("memory") is None else short_bytes(row["memory"])
                share = f"{row['seconds'] / total:.0%}"
                cells = [f"{row['calls']:,}", short_time(row["seconds"]), share, memory]
            where = "" if row["kind"] == "transfer" else short_lines(row["lines"], 2)
            where = where if len(where) <= 14 else f"..{where[-12:]}"
            yield ["  " * depth + label, text, *cells, where]

    def _notes(self) -> Iterator[str]:
        yield _COLUMNS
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
        figure = timeline.figure(self.plan.name, self.events, self.memory)
        return display.preformatted(str(self)) + display.inline_image(figure, "timeline")


def _parts(step: Step) -> Sequence[Step | Transfer]:
    """What has a row of its own in a plan."""
    return [t for t in step.transfers if t.crosses] if isinstance(step, Move) else [step]


def _measured_steps(
    loader: Recorder, runs: Sequence[Recording]
) -> tuple[list[Data], dict[int, Data]]:
    """The plan's rows with their measurements; and the same rows by the `id` of what they show."""
    laps = [run.laps for run in runs]
    calls = Counter(part for lap in laps[0] for part in _parts(lap.step))
    totals: list[dict[Step | Transfer, float]] = [defaultdict(float) for _ in runs]
    for total, run in zip(totals, laps, strict=True):
        for lap in run:
            # Arrays that move together share the time by their sizes.
            weights = {p: p.nbytes + 1 if isinstance(p, Transfer) else 1 for p in _parts(lap.step)}
            each = (lap.end - lap.start) / (sum(weights.values()) or 1)
            for part, weight in weights.items():
                total[part] += each * weight

    def fields(part: Step | Transfer) -> Data:
        seconds = statistics.median(total[part] for total in totals)
        memory = {"memory": _memory(loader, part)} if isinstance(part, Run) else {}
        return {"id": id(part), "calls": calls[part], "seconds": seconds, **memory}

    plan = loader.plan
    steps = describe.as_data(plan.name, plan.home.site, plan.setup, plan.main, plan.names, fields)[
        "steps"
    ]
    return steps, {row.pop("id"): row for row in plans.each_row(steps) if "id" in row}


def _memory(loader: Recorder, step: Run) -> int | None:
    """The bytes that a segment allocates: its temporaries and its results."""
    if not (step.site.is_local and loader.executable(step).is_ready):
        return None
    reused = sum(step.segment.inputs[i].nbytes for i in step.donated)
    return max(0, loader.scratch(step) + sum(v.nbytes for v in step.segment.outputs) - reused)


def _events(run: Recording, rows: Mapping[int, Data]) -> Iterator[Event]:
    """Segments are marked by their numbers in the plan, and other steps by letters."""
    letters: dict[Step, str] = {}
    for step, start, end in sorted(run.laps, key=lambda lap: lap.start):
        shown = [rows[id(part)] for part in _parts(step) if id(part) in rows]
        if not shown:
            continue
        row, (_, _, text, _) = shown[0], next(outlines.outline(shown))
        lane, track, mark = row.get("device", TRANSFERS), "", str(row.get("number", ""))
        if not mark:
            rounds, letter = divmod(len(letters), len(ascii_lowercase))
            mark = letters.setdefault(step, f"{ascii_lowercase[letter]}{rounds or ''}")
        name = f"{mark}. {text}"
        if lane == TRANSFERS:
            track = f"{row['source']} -> {row['destination']}"
            count, size = sum(len(r["types"]) for r in shown), sum(r["nbytes"] for r in shown)
            name = f"{track} {text if len(shown) == 1 else f'{count} arrays  {short_bytes(size)}'}"
        lines = short_lines(row["lines"])
        yield Event(lane, name, lines, start - run.start, end - start, mark, track)


def _dead_lines(program: Program) -> list[str]:
    def lines(jaxpr: Jaxpr, caller: Source | None, placed: bool) -> Iterator[Line]:
        for eqn in jaxpr.eqns:
            source = Source(eqn.source_info, caller)
            inside = placed or (eqn.primitive is placed_p and eqn.params["program"].tag is not None)
            nested = survey.bodies(eqn)
            if placed and not nested:
                yield source.line
            for body in nested:
                if inside or Trait.PLACED in survey.survey(body).traits:
                    yield from lines(body, source, inside)

    alive = jaxprs.without_dead_code(program.jaxpr)
    gone = set(lines(program.jaxpr, None, False)) - set(lines(alive, None, False))
    return [f"{file}:{line}" for file, line in sorted(gone)]
