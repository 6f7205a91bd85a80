"""`profile`: where the time and memory of a call go.

    print(profile(f, x))    # The slowest lines, and the rows of `f.plan(x)` with their times.

The call runs under a `Recorder`, and `timeline.py` draws what that saw.
"""

import dataclasses
import importlib.util
import itertools
import json
import os
import pathlib
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from string import ascii_lowercase
from typing import TYPE_CHECKING

import jax

from devplace._compat import jaxprs
from devplace._compat.types import Device, Jaxpr
from devplace._core import sites, survey
from devplace._core.errors import Line, Source, error
from devplace._core.primitives import placed_p
from devplace._core.program import Program
from devplace._core.survey import Trait
from devplace._format import outlines
from devplace._format.outlines import MOST_LINES
from devplace._format.plans import Data
from devplace._format.words import short_bytes, short_lines
from devplace._jit.subjects import Function, rewrap, trace_as_called
from devplace._report import display, pieces, stopwatch, timeline
from devplace._report.pieces import Piece
from devplace._report.recording import Recorder, Recording
from devplace._report.stopwatch import short_time
from devplace._report.timeline import TRANSFERS, Event
from devplace._report.trial import Trial
from devplace._run import launch
from devplace._split import describe
from devplace._split.cut.steps import Call, Move, Run, Step, Transfer
from devplace._split.plan import Plan

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_SOURCE_LINES = 10

_COLUMNS = (
    "time is for all of a step's calls, and share is of the steps' sum, which exceeds the warm call"
    " where they overlap. memory is a segment's results and temporaries."
)


def profile(fun: Function, /, *args: object, **kwargs: object) -> "Profile":
    """Measure a call: tracing, splitting, compiling, and then each step and each source line.

    ```python
    report = devplace.profile(loss, w, x)
    print(report)
    report.save("timeline.png")
    ```

    The function is traced and compiled afresh, and run several times, so its prints and callbacks
    repeat. It is given copies of `Ref`s and of what it donates. The steps are timed as they run in
    a warm call, side by side where they can be, and the timeline shows one such call.
    """
    start = time.perf_counter()
    program, operands, _, _ = trace_as_called(rewrap(fun, arguments=(args, kwargs)), args, kwargs)
    traced = time.perf_counter()
    if any(isinstance(x, jax.ShapeDtypeStruct | jax.core.Tracer) for x in operands):
        raise error("profile runs the function, so it needs real arrays. For shapes use .plan().")
    plan = launch.plan_of(program, operands)
    phases = {"trace": traced - start, "split": time.perf_counter() - traced}

    start = time.perf_counter()
    trial = Trial(program, operands)
    loading, first = time.perf_counter() - start, stopwatch.seconds(trial.prepared())
    count = 3 if program.jaxpr.effects else min(max(int(0.3 / first), 3), 100)
    warm = statistics.median(stopwatch.seconds(trial.prepared()) for _ in range(count))
    # On a mesh, segments are compiled in the first call.
    phases |= {"compile": loading + max(first - warm, 0), "warm call": warm}

    steps, rows = _measured_steps(trial)
    for phase, kinds in (("transfer", {"transfer"}), ("run", {"segment", "nojit"})):
        phases[phase] = sum(r["seconds"] for r in outlines.each_row(steps) if r["kind"] in kinds)
    typical, loader = trial.runs[len(trial.runs) // 2], trial.loader
    peaks = {d: plan.replay.peak(d, loader.scratch).nbytes for d in plan.replay.devices()}
    events, memory = [*_events(typical, rows)], loader.memory(typical)
    return Profile(plan, phases, steps, _lines(trial), _dead_lines(program), events, peaks, memory)


@dataclasses.dataclass(frozen=True, repr=False)
class Profile:
    """The result of `devplace.profile`. It prints as a table, and adds a timeline in a notebook."""

    plan: Plan
    seconds: dict[str, float]
    """By phase: "trace", "split", "compile", "warm call", and its "transfer" and "run" parts."""
    steps: list[Data]
    """The steps of `plan.to_dict()`, with `calls`, `seconds` and, for segments, `memory`."""
    lines: list[Data]
    """For each source `line` and `device`, the `names` of its operations and their `seconds`."""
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
            display.save_figure(self._figure(), path)

    def _figure(self) -> "Figure":
        plan = self.plan
        budget = (plan.home.site.name, plan.max_bytes) if plan.max_bytes else None
        return timeline.figure(plan.name, self.events, self.memory, budget)

    def __repr__(self) -> str:
        took = {phase: short_time(t) for phase, t in self.seconds.items()}
        peaks = [f"{sites.at(d).name} {short_bytes(n)}" for d, n in self.peak_bytes.items()]
        limit, home = self.plan.max_bytes, self.plan.home.site.name
        budget = f"; the budget on {home} is {short_bytes(limit)}" if limit else ""
        head = [
            f"{self.plan.name}: a warm call takes {took['warm call']}{self._bound()}",
            f"  all steps: run {took['run']}, transfer {took['transfer']}",
            f"  once: trace {took['trace']}, split {took['split']}, compile {took['compile']}",
            f"  peak memory: {', '.join(peaks) or 'none'}{budget}",
        ]
        lines = [*outlines.outline(outlines.folded(self.steps))]
        notes = [_COLUMNS, *self._notes()]
        if len(lines) > MOST_LINES:
            kinds = sorted(outlines.kinds(self.steps).values(), key=lambda row: -row["seconds"])
            lines = [*outlines.outline(kinds[: MOST_LINES // 2])]
            notes.insert(0, f"These are the slowest {len(lines)} of {len(kinds):,} kinds of step.")
        header = ["step", "what", "calls", "time", "share", "memory", "where"]
        tables = [
            self._table_of_lines(),
            display.table(header, [*map(self._cells, lines)], range(2, 6), cut=1),
        ]
        return "\n\n".join(
            [
                "\n".join(map(display.paragraph, head)),
                *filter(None, tables),
                *map(display.paragraph, notes),
            ]
        )

    def _bound(self) -> str:
        """The device, or the direction of a link, that is busy for the longest."""
        busy: dict[str, float] = defaultdict(float)
        for row in outlines.kinds(self.steps).values():
            lane = row.get("device") or f"the link ({_track(row)})"
            busy[lane] += row["seconds"]
        return f", bound by {max(busy, key=busy.__getitem__)}" if len(busy) > 1 else ""

    def _share(self, seconds: float) -> str:
        return f"{seconds / (self.seconds['run'] + self.seconds['transfer'] or 1):.0%}"

    def _table_of_lines(self) -> str:
        slowest = sorted(self.lines, key=lambda row: -row["seconds"])
        rows = [
            [
                outlines.end_of(short_lines([row["line"]]), 28),
                ", ".join(row["names"][:3]),
                row["device"],
                short_time(row["seconds"]),
                self._share(row["seconds"]),
            ]
            for row in slowest[:_MOST_SOURCE_LINES]
        ]
        if rest := [row["seconds"] for row in slowest[_MOST_SOURCE_LINES:]]:
            rows.append(
                [f"{len(rest):,} more", "", "", short_time(sum(rest)), self._share(sum(rest))]
            )
        header = ["line", "what", "device", "time", "share"]
        return display.table(header, rows, (3, 4), cut=1) if rows else ""

    def _cells(self, line: outlines.Line) -> list[str]:
        cells, row = [""] * 4, line.row
        text = short_bytes(row["nbytes"]) if row.get("argument") else line.text
        if "seconds" in row:
            memory = "" if row.get("memory") is None else short_bytes(row["memory"])
            seconds = row["seconds"]
            cells = [f"{row['calls']:,}", short_time(seconds), self._share(seconds), memory]
        return [
            "  " * line.depth + line.label,
            text,
            *cells,
            line.where_within(16),
        ]

    def _notes(self) -> Iterator[str]:
        for loop in outlines.each_row(self.steps):
            inside = [row for row in outlines.each_row([loop]) if row["kind"] == "transfer"]
            if loop["kind"] == "loop" and inside:
                count, spent = (sum(row[field] for row in inside) for field in ("calls", "seconds"))
                size = short_bytes(sum(row["calls"] * row["nbytes"] for row in inside))
                steps = [row["number"] for row in outlines.each_row([loop]) if "number" in row]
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
        return display.preformatted(str(self)) + display.inline_image(self._figure(), "timeline")


def _parts(step: Step) -> Sequence[Step | Transfer]:
    """What has a row of its own in a plan."""
    return [t for t in step.transfers if t.crosses] if isinstance(step, Move) else [step]


def _measured_steps(trial: Trial) -> tuple[list[Data], dict[int, Data]]:
    """The plan's rows with their measurements; and the same rows by the `id` of what they show."""
    measured: dict[Step | Transfer, Data] = {}
    for step, seconds in trial.seconds.items():
        # Arrays that move together share the time by their sizes.
        weights = {p: p.nbytes + 1 if isinstance(p, Transfer) else 1 for p in _parts(step)}
        each = seconds / (sum(weights.values()) or 1)
        measured |= {
            p: {"calls": trial.calls[step], "seconds": each * w} for p, w in weights.items()
        }

    def fields(part: Step | Transfer) -> Data:
        memory = {"memory": _memory(trial.loader, part)} if isinstance(part, Run) else {}
        return {"id": id(part), "calls": 0, "seconds": 0.0} | measured.get(part, {}) | memory

    plan = trial.plan
    data = describe.as_data(plan.name, plan.home.site, plan.setup, plan.main, plan.names, fields)
    steps = data["steps"]
    return steps, {row.pop("id"): row for row in outlines.each_row(steps) if "id" in row}


def _lines(trial: Trial) -> list[Data]:
    """A segment that cannot be cut counts for the line of its costliest operation."""
    spent: dict[tuple[Line, str], Counter[str]] = defaultdict(Counter)
    alone = trial.pieces()
    for step, total in trial.seconds.items():
        if isinstance(step, Call):
            spent[step.node.source.line, step.site.name]["nojit"] += total  # type: ignore[assignment]
        elif isinstance(step, Run):
            parts = alone.get(step) or {Piece(step.segment, None): total}
            for piece, seconds in pieces.own(pieces.fitted(parts, total)).items():
                first, *others = piece.names or ["copy"]
                spent[piece.line, step.site.name].update(
                    {first: seconds} | dict.fromkeys(others, 0)
                )
    return [
        {
            "line": f"{file}:{number}",
            "names": [name for name, _ in names.most_common()],
            "device": device,
            "seconds": names.total(),
        }
        for ((file, number), device), names in sorted(spent.items())
    ]


def _memory(loader: Recorder, step: Run) -> int | None:
    """The bytes that a segment allocates: its temporaries and its results."""
    if not (step.site.is_local and loader.executable(step).is_ready):
        return None
    reused = sum(step.segment.inputs[i].nbytes for i in step.donated)
    return max(0, loader.scratch(step) + sum(v.nbytes for v in step.segment.outputs) - reused)


def _events(run: Recording, rows: Mapping[int, Data]) -> Iterator[Event]:
    """Steps of one kind share a mark: the first one's number in the plan, or a letter."""
    shown: dict[Step, Data] = {}
    for step in dict.fromkeys(lap.step for lap in run.laps):
        if found := [rows[id(part)] for part in _parts(step) if id(part) in rows]:
            shown[step] = outlines.together(found) if isinstance(step, Move) else found[0]
    fitting = (k for k in _KINDS if len({*map(k, shown.values())}) <= timeline.MOST_IN_KEY)
    kind_of, marks = next(fitting, _KINDS[-1]), dict[Hashable, str]()
    letters = (f"{letter}{i or ''}" for i in itertools.count() for letter in ascii_lowercase)
    for step, start, end in sorted(run.laps, key=lambda lap: lap.start):
        if not (row := shown.get(step)):
            continue
        kind, text = kind_of(row), next(outlines.outline([row])).text
        mark = marks[kind] = marks.get(kind) or str(row.get("number") or next(letters))
        track = _track(row)
        name = f"{track} {text}" if track else f"{row.get('number', mark)}. {text}"
        lane, lines = row.get("device", TRANSFERS), short_lines(row["lines"])
        times = start - run.start, end - start
        yield Event(lane, name, lines, *times, mark, track, row.get("argument", ""))


def _track(row: Data) -> str:
    return f"{row['source']} -> {row['destination']}" if row["kind"] == "transfer" else ""


_KINDS: list[Callable[[Data], Hashable]] = [
    outlines.looks,
    lambda row: _track(row) or outlines.looks(row),
    lambda row: _track(row) or (row["device"], row.get("name") or row["main"][0]),
]
"""Ever coarser ways to tell steps apart. A timeline takes the first that its key has room for."""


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
