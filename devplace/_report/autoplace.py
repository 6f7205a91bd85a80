"""`autoplace`: measure where the costly operations run fastest, and place them there.

candidates.find(...)    # The costly operations, with their real inputs.
prices.measure(...)     # What each takes on each device, and what moving its arrays takes.
choose(...)             # The fastest placement by those prices, which is then timed whole.
"""

import contextlib
import dataclasses
import functools
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from devplace._compat import jaxprs
from devplace._core import sites, sizes, survey, targets
from devplace._core.errors import PlacementError, error
from devplace._core.program import Program
from devplace._core.sites import Site
from devplace._core.sizes import Budget, Size
from devplace._core.tags import UNSUPPORTED, Tag
from devplace._jit.orchestrate import Orchestrated
from devplace._jit.subjects import Function, Subject, rewrap, trace, trace_as_called
from devplace._jit.tracing import Call
from devplace._on.scope import Scope
from devplace._report import candidates, fitting, prices
from devplace._report.advice import Advice, MemoryAdvice, line_text
from devplace._report.candidates import NO_LINE, Occurrence
from devplace._report.choose import Operation, choose
from devplace._run import homes

_MOST_CANDIDATES = 16
_CLEAR_GAIN = 0.95
"""A placement must take less than this share of the time, so that noise does not choose it."""


class _Study(NamedTuple):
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
    """Measure where a function's decompositions, solves and loops run fastest, transfers included.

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
    study = _Study(fun, args, kwargs, plain, call, _home_of(call, budget is not None))
    return _for_speed(study) if budget is None else _within(study, budget)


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


def _within(study: _Study, budget: Budget) -> Advice:
    """The advice under a budget, which `study.plain` has already."""
    fun, args, kwargs, plain, undonated, home = study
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
            advice = _for_speed(study)
            placed = trace_as_called(rewrap(advice.fun), args, kwargs) if advice.lines else call
            after = fitting.fitted(placed).plan.peak_on(home.devices[0]).nbytes
        except PlacementError:  # The budget binds what is timed too, which donates nothing.
            return Advice(plain, [], [], home.name, math.inf, math.inf, memory=memory)
        return dataclasses.replace(advice, memory=dataclasses.replace(memory, after=after))

    seconds = math.inf
    # Timing donates nothing, and without its donation a call may not fit.
    with contextlib.suppress(PlacementError):
        (seconds,) = prices.time_programs({0: undonated.program}, {0: operands}).values()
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


def _for_speed(study: _Study) -> Advice:
    _, args, kwargs, plain, (program, operands, *_), home = study
    cpu = targets.resolve("cpu")
    devices = list(dict.fromkeys([home, cpu, *targets.local_sites()]))
    groups = _group(candidates.find(program, operands, home)) if len(devices) > 1 else []
    operations, flows, rows = prices.measure(groups, devices)
    choice = _effective(operations, choose(operations, flows))
    tags = [
        Tag(devices[d], frozenset(row.names), line=row.line if row.line != NO_LINE else None)
        for row, operation, d in zip(rows, operations, choice, strict=True)
        if d and not (operation.inside is not None and choice[operation.inside])
    ]

    def attempt() -> tuple[Subject, float, float]:
        placed = rewrap(plain, functools.partial(_under, tags))
        programs: dict[str, Program] = {"before": program}
        if tags:
            programs["after"] = trace(placed, args, kwargs).program
        times = prices.time_programs(programs, dict.fromkeys(programs, operands), budget=1.0)
        return placed, times["before"], times.get("after", math.inf)

    placed, before, after = attempt()
    if math.isinf(min(before, after)):
        # What was not measured, such as a branch that was not taken, may not compile either.
        tags.insert(0, Tag(cpu, frozenset({UNSUPPORTED})))
        placed, before, after = attempt()
    if not after < _CLEAR_GAIN * before:
        if math.isinf(before):
            program(*operands)  # For its error.
        return Advice(plain, rows, [], home.name, before, before, after if tags else None)
    pairs = zip(rows, choice, strict=True)
    table = [dataclasses.replace(row, device=devices[d].name) for row, d in pairs]
    return Advice(placed, table, [_to_paste(tag) for tag in tags], home.name, before, after)


def _under(tags: Sequence[Tag], fun: Function) -> Function:
    @functools.wraps(fun, updated=())
    def placed(*args: object, **kwargs: object) -> object:
        with contextlib.ExitStack() as stack:
            for tag in tags:
                stack.enter_context(Scope(tag))
            return fun(*args, **kwargs)

    return placed


def _to_paste(tag: Tag) -> str:
    names = sorted(tag.only or ())
    only = json.dumps(names if len(names) > 1 else names[0])
    target = tag.site.name.removesuffix(":0")
    return f'with devplace.on("{target}", only={only}):  # around {line_text(tag.line)}'


def _group(found: Sequence[Occurrence]) -> list[list[Occurrence]]:
    """The costliest sets of operations that one pasted line would move, in program order."""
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


def _effective(operations: Sequence[Operation], choice: Sequence[int]) -> list[int]:
    """The choice in which what is inside a loop that moves has that loop's device."""
    devices: list[int] = []
    for operation, device in zip(operations, choice, strict=True):
        devices.append((operation.inside is not None and devices[operation.inside]) or device)
    return devices
