"""`autoplace`: measure where a function's slow lines run fastest, and place them there.

Trial(program, args)     # The splitter's own plan, which can be run in pieces.
candidates.study(...)    # What its slow lines take on each device, and what their arrays cost.
choose(...)              # The fastest placement by those times, which is then timed whole.
"""

import contextlib
import dataclasses
import functools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from devplace._compat import jaxprs
from devplace._compat.types import Array
from devplace._core import sites, sizes, targets
from devplace._core.errors import Line, PlacementError, error
from devplace._core.program import Program
from devplace._core.sites import Site
from devplace._core.sizes import Budget, Size
from devplace._core.tags import UNSUPPORTED, Tag
from devplace._jit.orchestrate import Orchestrated
from devplace._jit.subjects import Function, Subject, rewrap, trace, trace_as_called
from devplace._jit.tracing import Call
from devplace._on.binds import under
from devplace._on.scope import Scope
from devplace._report import candidates, fitting
from devplace._report.advice import NO_LINE, Advice, MemoryAdvice, Row, line_text
from devplace._report.choose import choose
from devplace._report.stopwatch import interleaved
from devplace._report.trial import Trial
from devplace._run import homes, launch

T = TypeVar("T")

_CLEAR_GAIN = 0.95
"""A placement must take less than this share of the time, so that noise does not choose it."""


class _Case(NamedTuple):
    """The user's function and arguments, and their trace."""

    fun: Function
    args: Sequence[object]
    kwargs: dict[str, object]
    plain: Subject
    call: Call
    home: Site


def autoplace(
    fun: Function, /, *args: object, max_bytes: Size | None = None, **kwargs: object
) -> Advice:
    """Measure where a function's slow lines run fastest, transfers included.

    ```python
    advice = devplace.autoplace(jax.grad(loss), w, x)
    print(advice)  # The measurements, and the lines to paste.
    advice.fun(w, x)
    ```

    Each is timed with its real inputs on each kind of local device, and independent ones may go to
    different devices, to overlap. The best placement is then timed whole, and kept only if it is
    faster than none. Existing annotations stay as they are. The function runs many times, so one
    with effects or `Ref`s is refused; nothing is donated.

    `max_bytes` is a budget for the accelerator's memory, as in `devplace.jit`, and `advice.fun` has
    it. A function that is over it is not run as it is. The advice then says what waits on the CPU
    under that budget, or why the budget cannot be met.
    """
    budget = sizes.budget(max_bytes)
    plain = rewrap(fun, arguments=(args, kwargs), max_bytes=budget)
    call = trace(plain, args, kwargs)
    case = _Case(fun, args, kwargs, plain, call, _home_of(call, budget is not None))
    return _for_speed(case) if budget is None else _within(case, budget)


def _home_of(call: Call, has_budget: bool) -> Site:
    """The home of a call, if autoplace can study it."""
    has_refs = any(isinstance(x, jax.Ref) for x in call.args)
    if has_refs or any(map(jaxprs.is_observable, call.program.jaxpr.effects)):
        raise error(
            "autoplace runs the function many times, which would repeat its prints, callbacks or"
            " writes to a Ref. Call it on a version without them."
        )
    places = [sites.locate(x) for x in call.args]
    home = homes.of_call(call.program, places).site
    real = jax.Array | np.ndarray | np.generic | int | float | complex
    are_real = all(isinstance(x, real) and not isinstance(x, jax.core.Tracer) for x in call.args)
    if not (home.is_local and are_real):
        raise error(
            "autoplace needs real arrays on one local device. Call it outside any transformation,"
            " on one shard's worth of data."
        )
    if has_budget and home.is_cpu:
        raise error(
            f"max_bytes= is a budget for an accelerator, but this call's home is {home.name}. To"
            " bound a CPU's memory, use devplace.chunked."
        )
    return home


def _within(case: _Case, budget: Budget) -> Advice:
    """The advice under a budget, which `case.plain` has already."""
    fun, args, kwargs, plain, undonated, home = case
    call = trace_as_called(plain, args, kwargs)
    before = fitting.peak_without_budget(call, home)
    try:
        plan, operands, needs_placing = fitting.fitted(call)
    except PlacementError as refusal:
        limit = budget if isinstance(budget, int) else None
        memory = MemoryAdvice(limit, before, before, refusal=str(refusal))
        as_it_was = rewrap(fun, arguments=(args, kwargs))
        return Advice(as_it_was, [], [], home.name, math.inf, math.inf, memory=memory)
    memory = MemoryAdvice(plan.max_bytes, before, plan.peak_on(home.devices[0]).nbytes)
    if not memory.was_over:
        try:
            advice = _for_speed(case)
            placed = trace_as_called(rewrap(advice.fun), args, kwargs) if advice.lines else call
            after = fitting.fitted(placed).plan.peak_on(home.devices[0]).nbytes
        except PlacementError:  # The budget binds what is timed too, which donates nothing.
            return Advice(plain, [], [], home.name, math.inf, math.inf, memory=memory)
        return dataclasses.replace(advice, memory=dataclasses.replace(memory, after=after))

    seconds = math.inf
    # Timing donates nothing, and without its donation a call may not fit.
    with contextlib.suppress(PlacementError):
        (seconds,) = time_programs([undonated.program], operands)
    memory = dataclasses.replace(
        memory,
        arguments=fitting.waiting_arguments(plan),
        residuals=fitting.leaving_lines(plan),
    )
    wrapper = "orchestrate" if isinstance(plain, Orchestrated) else "jit"
    why = "needed before the first call" if needs_placing else "optional; it may save transfers"
    lines = [
        f"f = devplace.{wrapper}(f, max_bytes={json.dumps(budget)})  # as advice.fun is",
        f"args = f.place(*args)  # {why}",
    ]
    return Advice(plain, [], lines, home.name, math.inf, seconds, memory=memory)


def _for_speed(case: _Case) -> Advice:
    _, args, kwargs, plain, (program, operands, *_), home = case
    cpu = targets.resolve("cpu")
    devices = list(dict.fromkeys([home, cpu, *targets.local_sites()]))
    unsupported = Tag(cpu, frozenset({UNSUPPORTED}))
    study, choice = candidates.Study([], [], [], 0.0, {}), [0]
    if len(devices) > 1:
        trial = _compiled(lambda: Trial(program, operands))
        trial = trial or Trial(under([unsupported], program), operands)
        study = candidates.study(trial, devices, unsupported)
        choice = choose(study.operations, study.flows)
        del trial
    tags, rows, share = _tags(study, choice, devices), study.rows, study.share

    def attempt() -> tuple[Subject, float, float]:
        placed = rewrap(plain, functools.partial(_under, tags))
        programs = [program, trace(placed, args, kwargs).program] if tags else [program]
        before, after, *_ = *time_programs(programs, operands), math.inf
        return placed, before, after

    placed, before, after = attempt()
    if math.isinf(min(before, after)):
        # What was not measured, such as a branch that was not taken, may not compile either.
        tags.insert(0, unsupported)
        placed, before, after = attempt()
    if not after < _CLEAR_GAIN * before:
        if math.isinf(before):
            program(*operands)  # For its error.
        rejected = after if tags else None
        return Advice(plain, rows, [], home.name, before, before, rejected, accounted=share)
    table = [dataclasses.replace(r, device=devices[choice[i]].name) for i, r in enumerate(rows, 1)]
    return Advice(
        placed,
        table,
        [_to_paste(tag, study) for tag in tags],
        home.name,
        before,
        after,
        accounted=share,
    )


def _tags(study: candidates.Study, choice: Sequence[int], devices: Sequence[Site]) -> list[Tag]:
    """One for each line and device. A line whose slow parts are several, and all go, goes whole."""
    going: dict[tuple[Line, int], list[Row]] = defaultdict(list)
    for row, operation, device in zip(study.rows, study.operations[1:], choice[1:], strict=True):
        if device and not (operation.inside and choice[operation.inside]):
            going[row.line, device].append(row)
    tags = []
    for (line, device), rows in going.items():
        names = {name for row in rows for name in row.names}
        is_whole = line != NO_LINE and 1 < len(rows) == sum(row.line == line for row in study.rows)
        only = frozenset(study.names[line] if is_whole else names)
        tags.append(Tag(devices[device], only, line=line if line != NO_LINE else None))
    return tags


def _under(tags: Sequence[Tag], fun: Function) -> Function:
    @functools.wraps(fun, updated=())
    def placed(*args: object, **kwargs: object) -> object:
        with contextlib.ExitStack() as stack:
            for tag in tags:
                stack.enter_context(Scope(tag))
            return fun(*args, **kwargs)

    return placed


def _to_paste(tag: Tag, study: candidates.Study) -> str:
    names = sorted(tag.only or ())
    only = f", only={json.dumps(names if len(names) > 1 else names[0])}"
    if len(names) > 1 and tag.only == study.names.get(tag.line or NO_LINE):
        only = ""
    target = tag.site.name.removesuffix(":0")
    return f'with devplace.on("{target}"{only}):  # around {line_text(tag.line)}'


def _compiled(build: Callable[[], T]) -> T | None:
    """None if a device cannot compile an operation."""
    try:
        return build()
    except PlacementError as failure:
        if not isinstance(failure.__cause__, NotImplementedError):
            raise
    return None


def time_programs(programs: Sequence[Program], args: Sequence[Array]) -> list[float]:
    """The median seconds of each, or infinity if it cannot be compiled."""
    launchers = {
        i: _compiled(functools.partial(launch.load, p, args)) for i, p in enumerate(programs)
    }
    calls = {i: functools.partial(call, args) for i, call in launchers.items() if call}
    times = interleaved(calls, 1.0, 5)
    return [times[i].median if i in times else math.inf for i in launchers]
