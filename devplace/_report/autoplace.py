"""`autoplace`: measure where the costly operations run fastest, and place them there."""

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

from devplace._chunks.staging import check_count
from devplace._compat import jaxprs
from devplace._core import sites, survey, targets
from devplace._core.errors import error
from devplace._core.program import Program
from devplace._core.sites import Location, Site
from devplace._core.tags import UNSUPPORTED, Tag
from devplace._jit.orchestrate import Orchestrated
from devplace._jit.subjects import Function, Subject, rewrap, trace
from devplace._jit.tracing import Call
from devplace._on.scope import Scope
from devplace._report import candidates, prices
from devplace._report.advice import Advice, MemoryAdvice, line_text
from devplace._report.budget import Budget
from devplace._report.candidates import NO_LINE, Occurrence
from devplace._report.choose import Operation, choose
from devplace._report.parking import Kind
from devplace._run import homes, launch, routes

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
    fun: Function, /, *args: object, max_bytes: float | None = None, **kwargs: object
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

    `max_bytes` is a budget for the accelerator's memory. A function that is over it is not run as
    it is. The advice is then which arguments to keep on the CPU and which residuals to park there,
    or that no such choice is enough.
    """
    limit = None if max_bytes is None else check_count("max_bytes", max_bytes)
    plain = rewrap(fun, arguments=(args, kwargs))
    call = trace(plain, args, kwargs)
    study = _Study(fun, args, kwargs, plain, call, _home_of(call, limit is not None))
    if limit is None:
        return _for_speed(study)
    budget = Budget(call, study.home)
    before = budget.fit(()).peak.nbytes
    if before > limit:
        return _for_memory(study, budget, limit)
    advice = _for_speed(study)
    after = _peak(study, rewrap(advice.fun)) if advice.lines else before
    if after > limit:
        advice = Advice(plain, [], [], advice.home, advice.before, advice.before, advice.after)
    memory = MemoryAdvice(limit, before, after if advice.lines else before)
    return dataclasses.replace(advice, memory=memory)


def _home_of(call: Call, has_budget: bool) -> Site:
    """The home of a call, if autoplace can study it."""
    has_refs = any(isinstance(x, jax.Ref) for x in call.args)
    if has_refs or any(map(jaxprs.is_observable, call.program.jaxpr.effects)):
        raise error(
            "autoplace runs the function many times, which would repeat its prints, callbacks or"
            " writes to a Ref. Call it on a version without them."
        )
    # What is too large for the accelerator may well be on the CPU already.
    places = [sites.locate(x) for x in call.args]
    places = [at for at in places if not (has_budget and at.site.is_cpu)]
    home, real = homes.of_call(call.program, places).site, jax.Array | np.ndarray | np.generic
    if not home.is_local or not all(
        isinstance(x, real | int | float | complex) and not isinstance(x, jax.core.Tracer)
        for x in call.args
    ):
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


def _peak(study: _Study, placed: Subject) -> int:
    call = trace(placed, study.args, study.kwargs)
    return launch.plan_of(call.program, call.args).peak_on(study.home.devices[0]).nbytes


def _for_memory(study: _Study, budget: Budget, limit: int) -> Advice:
    fun, args, kwargs, plain, call, home = study
    before, (items, peak) = budget.fit(()).peak.nbytes, budget.search(limit)
    if peak.nbytes > limit:
        memory = MemoryAdvice(limit, before, peak.nbytes, alive=str(peak))
        return Advice(plain, [], [], home.name, math.inf, math.inf, memory=memory)
    names, residuals = budget.argument_names(items, fun, args, kwargs), Kind.RESIDUALS
    can_apply = not isinstance(plain, Orchestrated)
    memory = MemoryAdvice(
        limit, before, peak.nbytes, names, budget.lines(items, residuals), is_applied=can_apply
    )
    placed = rewrap(fun, functools.partial(budget.applied, items, plain), (args, kwargs))
    operands = list(call.args)
    for i in budget.arguments(items):
        operands[i] = routes.move(operands[i], Location(targets.resolve("cpu"), True))
    (after,) = prices.time_programs({0: budget.program(items)}, {0: operands}).values()
    lines = [*budget.to_paste(items, names, plain)]
    return Advice(
        placed if can_apply else plain, [], lines, home.name, math.inf, after, None, memory
    )


def _for_speed(study: _Study) -> Advice:
    fun, args, kwargs, plain, (program, operands, *_), home = study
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
        placed = rewrap(fun, functools.partial(_under, tags), (args, kwargs))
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
    table = [
        dataclasses.replace(row, device=devices[d].name)
        for row, d in zip(rows, choice, strict=True)
    ]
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
