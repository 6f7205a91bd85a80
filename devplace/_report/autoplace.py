"""`autoplace`: measure where the costly operations run fastest, and place them there."""

import contextlib
import dataclasses
import functools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from devplace._compat import arrays, jaxprs
from devplace._core import avals, sites, survey, tables, targets
from devplace._core.errors import PlacementError, error
from devplace._core.program import Program
from devplace._core.sites import Site
from devplace._core.tags import UNSUPPORTED, Tag
from devplace._format.words import short_lines
from devplace._mark.scope import scope
from devplace._mark.subjects import rewrap, trace
from devplace._report import candidates, display
from devplace._report.candidates import NO_LINE, Occurrence, as_program
from devplace._report.choose import Flow, Operation, choose
from devplace._report.timing import interleaved, short_time
from devplace._run import homes, launch, routes

_MOST_CANDIDATES = 16
_CLEAR_GAIN = 0.95
"""A placement must take less than this share of the time, so that noise does not choose it."""


@dataclasses.dataclass(frozen=True)
class Row:
    """The costly operations of one kind on one line. Times are seconds per call of the function."""

    names: tuple[str, ...]
    line: tuple[str, int]
    seconds: dict[str, float]
    """By device; infinite where it cannot be compiled."""
    transfer_seconds: dict[str, float]
    device: str
    """The choice."""


@dataclasses.dataclass(frozen=True, repr=False)
class Advice:
    """The result of `devplace.autoplace`."""

    fun: Callable[..., Any]
    """The placed function, as from `devplace.jit`."""
    table: list[Row]
    lines: list[str]
    """For each move, the annotation to paste, and the line that it goes around."""
    home: str
    before: float
    """Seconds for a call as it was; infinite if it could not be compiled."""
    after: float
    rejected: float | None = None
    """The seconds of a placement that looked better in parts, but was not when timed whole."""

    def __repr__(self) -> str:
        def show(seconds: float) -> str:
            return short_time(seconds) if math.isfinite(seconds) else "cannot"

        if self.lines and math.isfinite(self.before):
            gain, change = self.before / self.after, f"{show(self.before)} -> {show(self.after)}"
            verdict = f"Placing is {gain:.3g} times as fast: {change}."
        elif self.lines:
            verdict = f"This runs only when placed, in {show(self.after)}."
        else:
            tried = f" Placing took {show(self.rejected)}." if self.rejected else ""
            verdict = f"Leave everything on {self.home}: a call takes {show(self.before)}.{tried}"
        parts = [display.paragraph(verdict)]
        if self.table:
            away = [device for device in self.table[0].seconds if device != self.home]
            rows = [
                [
                    "+".join(row.names),
                    _line_text(row.line),
                    show(row.seconds[self.home]),
                ]
                + [show(times[d]) for d in away for times in (row.seconds, row.transfer_seconds)]
                + [row.device]
                for row in self.table
            ]
            header = [
                "operation",
                "line",
                f"on {self.home}",
                *(h for d in away for h in (f"on {d}", "+ transfer")),
                "choice",
            ]
            parts.append(display.table(header, rows, range(2, len(header) - 1)))
        else:
            parts.append(
                "There is no decomposition, solve or loop that could go to another device."
            )
        parts += ["\n".join(self.lines)] * bool(self.lines)
        parts += [display.paragraph(display.STAND_IN)] * display.is_stand_in()
        return "\n\n".join(parts)

    def _repr_html_(self) -> str:
        return display.preformatted(str(self))


def autoplace(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Advice:
    """Measure where a function's decompositions, solves and loops run fastest, transfers included.

    ```python
    advice = devplace.autoplace(jax.grad(loss), w, x)
    print(advice)  # The measurements, and the lines to paste.
    advice.fun(w, x)
    ```

    Each is timed on the accelerator and the CPU with its real inputs. The best placement is then
    timed whole, and kept only if it is faster than none. Existing annotations stay as they are.
    The function runs many times, so one with effects or `Ref`s is refused; nothing is donated.
    """
    plain = rewrap(fun, arguments=(args, kwargs))
    program, operands, _, _ = trace(plain, args, kwargs)
    if any(map(jaxprs.is_observable, program.jaxpr.effects)) or any(
        isinstance(x, jax.Ref) for x in operands
    ):
        raise error(
            "autoplace runs the function many times, which would repeat its prints, callbacks or"
            " writes to a Ref. Call it on a version without them."
        )
    home = homes.of_call(program, [sites.locate(x) for x in operands]).site
    if not home.is_local or not all(
        isinstance(x, jax.Array | np.ndarray | np.generic | int | float | complex)
        and not isinstance(x, jax.core.Tracer)
        for x in operands
    ):
        raise error(
            "autoplace needs real arrays on one local device. Call it outside any transformation,"
            " on one shard's worth of data."
        )
    devices = list(dict.fromkeys([home, targets.resolve("cpu"), sites.default()]))
    devices = [d for d in devices if d == home or d.platform != home.platform]
    groups = _group(candidates.find(program, operands, home)) if len(devices) > 1 else []
    operations, flows, rows = _measure(groups, devices)
    choice = _effective(operations, choose(operations, flows))
    tags = [
        Tag(devices[d], frozenset(row.names), line=row.line if row.line != NO_LINE else None)
        for row, operation, d in zip(rows, operations, choice, strict=True)
        if d and not (operation.inside is not None and choice[operation.inside])
    ]

    def attempt() -> tuple[Any, float, float]:
        placed, programs = (
            rewrap(fun, functools.partial(_under, tags), (args, kwargs)),
            {"before": program},
        )
        if tags:
            programs["after"] = trace(placed, args, kwargs).program
        times = _time(programs, dict.fromkeys(programs, operands), budget=1.0)
        return placed, times["before"], times.get("after", math.inf)

    (placed, before, after), name = attempt(), home.name
    if math.isinf(min(before, after)):
        # What was not measured, such as a branch that was not taken, may not compile either.
        tags.insert(0, Tag(targets.resolve("cpu"), frozenset({UNSUPPORTED})))
        placed, before, after = attempt()
    if not after < _CLEAR_GAIN * before:
        if math.isinf(before):
            program(*operands)  # For its error.
        return Advice(plain, rows, [], name, before, before, after if tags else None)
    table = [
        dataclasses.replace(row, device=devices[d].name)
        for row, d in zip(rows, choice, strict=True)
    ]
    return Advice(placed, table, [_to_paste(tag) for tag in tags], name, before, after)


def _under(tags: Sequence[Tag], fun: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(fun, updated=())
    def placed(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for tag in tags:
                stack.enter_context(scope(tag))
            return fun(*args, **kwargs)

    return placed


def _to_paste(tag: Tag) -> str:
    names = sorted(tag.only or ())
    only = json.dumps(names if len(names) > 1 else names[0])
    target = tag.site.name.removesuffix(":0")
    return f'with devplace.on("{target}", only={only}):  # around {_line_text(tag.line)}'


def _line_text(line: tuple[str, int] | None) -> str:
    return short_lines(["{}:{}".format(*line)]) if line and line != NO_LINE else "the call"


def _group(found: Sequence[Occurrence]) -> list[list[Occurrence]]:
    groups = defaultdict(list)
    for occurrence in found:
        groups[occurrence.key].append(occurrence)
    for group in groups.values():
        # Beside a decomposition these come from its derivative, which a pasted block cannot name.
        group[:] = [o for o in group if o.name != "triangular_solve"] or group

    def estimate(group: list[Occurrence]) -> float:
        return sum(o.calls * survey.survey(o.jaxpr).cost for o in group)

    costliest = sorted(groups.values(), key=estimate, reverse=True)[:_MOST_CANDIDATES]
    return [group for group in groups.values() if group in costliest]


def _time(
    programs: dict[Any, Program], args: Mapping[Any, Sequence[Any]], budget: float = 0.1
) -> dict[Any, float]:
    """The median seconds of each program, or infinity if it cannot be compiled."""
    calls = {}
    for name, program in programs.items():
        try:
            calls[name] = functools.partial(launch.load(program, args[name]), args[name])
        except PlacementError as failure:
            if not isinstance(failure.__cause__, NotImplementedError):
                raise
    return dict.fromkeys(programs, math.inf) | {
        name: t.median for name, t in interleaved(calls, budget, 5).items()
    }


def _transfer_model(home: Site, device: Site) -> Callable[[int], float]:
    """Seconds to move some bytes one way, with the segment that this adds, fitted on two sizes."""
    sizes, costs = (2**10, 2**23), []
    for size in sizes:
        x = jax.device_put(np.ones(size // 4, np.float32), home.handle)

        def trip(x: Any, through: Site) -> list[Any]:
            y = x + 1
            with scope(Tag(through)):
                y = y * 2
            return [y - 1]

        programs = {
            d: as_program(jaxprs.trace(functools.partial(trip, through=d), [x.aval]), home)
            for d in (home, device)
        }
        times = _time(programs, dict.fromkeys(programs, (x,)))
        costs.append(max(times[device] - times[home], 1e-6) / 2)
    rate = max(costs[1] - costs[0], 0) / (sizes[1] - sizes[0])
    return lambda size: costs[0] + rate * size


def _content(x: Any) -> Hashable:
    """Equal arrays count as one value, which sees through the calls between two operations."""
    data = np.asarray(arrays.key_data(x))
    return data.shape, data.dtype, tables.version(data) if data.nbytes else None


def _measure(
    groups: Sequence[list[Occurrence]], devices: Sequence[Site]
) -> tuple[list[Operation], list[Flow], list[Row]]:
    home, names = devices[0], [d.name for d in devices]
    models = [lambda size: 0.0, *(_transfer_model(home, d) for d in devices[1:] if groups)]
    index = {o: i for i, group in enumerate(groups) for o in group}
    flows: dict[Hashable, Flow] = {}
    rows, outers = [], []
    for i, group in enumerate(groups):
        seconds, moving = np.zeros(len(devices)), np.zeros(len(devices))
        for o in group:
            args = {d: [routes.bring(x, jax.typeof(x), d) for x in o.args] for d in devices}
            times = _time({d: as_program(o.jaxpr, d) for d in devices}, args)
            seconds += [o.calls * times[d] for d in devices]
            results = as_program(o.jaxpr, home, lenient=True)(*o.args)
            for maker, values in ((None, o.args), (i, results)):
                for x in values:
                    price = tuple(o.calls * model(avals.nbytes(jax.typeof(x))) for model in models)
                    moving += price
                    flow = flows.setdefault((_content(x), o.inside), Flow(maker, (), price))
                    flows[_content(x), o.inside] = dataclasses.replace(
                        flow, readers=(*flow.readers, i)
                    )
        outer = index.get(group[0].inside) if group[0].inside else None
        outers.append(outer if outer is not None and outer < i else None)
        by_name = [
            dict(zip(names, map(float, column), strict=True)) for column in (seconds, moving)
        ]
        rows.append(
            Row(
                tuple(sorted({o.name for o in group})),
                group[0].line,
                by_name[0],
                by_name[1],
                names[0],
            )
        )

    return _operations(rows, outers), list(flows.values()), rows


def _operations(rows: Sequence[Row], outers: Sequence[int | None]) -> list[Operation]:
    """Share each loop's time at home between itself and the operations inside it."""
    operations, at_home = [], [next(iter(row.seconds.values())) for row in rows]
    for i, row in enumerate(rows):
        inside = [j for j, outer in enumerate(outers) if outer == i]
        inner = sum(at_home[j] for j in inside)
        if at_home[i] < inner < math.inf:
            # Timed alone, each paid for a dispatch that it does not pay in the loop.
            for j in inside:
                at_home[j] *= at_home[i] / inner
        own = max(at_home[i] - inner, 0) if math.isfinite(inner) else 0.0
        operations.append(Operation((own, *list(row.seconds.values())[1:]), outers[i]))
    return operations


def _effective(operations: Sequence[Operation], choice: Sequence[int]) -> list[int]:
    """The choice in which what is inside a loop that moves has that loop's device."""
    devices: list[int] = []
    for operation, device in zip(operations, choice, strict=True):
        devices.append((operation.inside is not None and devices[operation.inside]) or device)
    return devices
