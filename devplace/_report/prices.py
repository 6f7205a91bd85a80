"""Measure what `choose` needs: each operation's time on each device, and that of its transfers."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import jax
import numpy as np

from devplace._compat import arrays, jaxprs
from devplace._compat.types import Array
from devplace._core import avals, tables
from devplace._core.errors import PlacementError
from devplace._core.program import Program
from devplace._core.sites import Site
from devplace._core.tags import Tag
from devplace._on.scope import Scope
from devplace._report.advice import Row
from devplace._report.candidates import Occurrence, as_program
from devplace._report.choose import Flow, Operation
from devplace._report.timing import interleaved
from devplace._run import launch, routes

K = TypeVar("K", bound=Hashable)


def time_programs(
    programs: Mapping[K, Program], args: Mapping[K, Sequence[Array]], budget: float = 0.1
) -> dict[K, float]:
    """The median seconds of each program, or infinity if it cannot be compiled."""
    calls = {}
    for name, program in programs.items():
        try:
            calls[name] = functools.partial(launch.load(program, args[name]), args[name])
        except PlacementError as failure:
            if not isinstance(failure.__cause__, NotImplementedError):
                raise
    medians = {name: t.median for name, t in interleaved(calls, budget, 5).items()}
    return dict.fromkeys(programs, math.inf) | medians


def _as_placed(operation: Occurrence, device: Site, home: Site) -> Program:
    """Away from home it would be in a region, where a CPU has its vector kernels."""
    program = as_program(operation.jaxpr, device)
    if device == home:
        return program
    return dataclasses.replace(program, tag=Tag(device))


def _transfer_model(home: Site, device: Site) -> Callable[[int], float]:
    """Seconds to move some bytes one way, with the segment that this adds, fitted on two sizes."""

    def trip(x: Array, through: Site) -> list[Array]:
        y = x + 1
        with Scope(Tag(through)):
            y = y * 2
        return [y - 1]

    sizes, costs = (2**10, 2**23), []
    for size in sizes:
        x = jax.device_put(np.ones(size // 4, np.float32), home.handle)
        programs = {
            d: as_program(jaxprs.trace(functools.partial(trip, through=d), [x.aval]), home)
            for d in (home, device)
        }
        times = time_programs(programs, dict.fromkeys(programs, (x,)))
        costs.append(max(times[device] - times[home], 1e-6) / 2)
    rate = max(costs[1] - costs[0], 0) / (sizes[1] - sizes[0])
    return lambda size: costs[0] + rate * size


def _first_of_each_kind(devices: Sequence[Site]) -> dict[Site, Site]:
    """For each device, the first one of the same model, whose measurements stand for it too."""
    first: dict[tuple[str, str], Site] = {}
    return {d: first.setdefault((d.platform, d.devices[0].device_kind), d) for d in devices}


def _content(x: Array) -> Hashable:
    """Equal arrays count as one value, which sees through the calls between two operations."""
    data = np.asarray(arrays.key_data(x))
    return data.shape, data.dtype, tables.version(data) if data.nbytes else None


def measure(
    groups: Sequence[Sequence[Occurrence]], devices: Sequence[Site]
) -> tuple[list[Operation], list[Flow], list[Row]]:
    """An operation and a row for each group. The first device is home."""
    home, names = devices[0], [d.name for d in devices]
    runs_like, moves_like = _first_of_each_kind(devices), _first_of_each_kind(devices[1:])
    model = functools.cache(functools.partial(_transfer_model, home))
    flows: dict[Hashable, Flow] = {}
    rows = []
    for i, group in enumerate(groups):
        seconds, moving = np.zeros(len(devices)), np.zeros(len(devices))
        for o in group:
            programs = {d: _as_placed(o, d, home) for d in dict.fromkeys(runs_like.values())}
            args = {d: [routes.bring(x, jax.typeof(x), d) for x in o.args] for d in programs}
            times = time_programs(programs, args)
            seconds += [o.calls * times[runs_like[d]] for d in devices]
            results = as_program(o.jaxpr, home, lenient=True)(*o.args)
            for maker, values in ((None, o.args), (i, results)):
                for x in values:
                    size, key = avals.nbytes(jax.typeof(x)), (_content(x), o.inside)
                    price = (0.0, *(o.calls * model(like)(size) for like in moves_like.values()))
                    moving += price
                    flow = flows.setdefault(key, Flow(maker, (), price))
                    flows[key] = dataclasses.replace(flow, readers=(*flow.readers, i))
        on, to = (dict(zip(names, map(float, xs), strict=True)) for xs in (seconds, moving))
        rows.append(Row(tuple(sorted({o.name for o in group})), group[0].line, on, to, home.name))

    index = {o: i for i, group in enumerate(groups) for o in group}
    outers = [index.get(group[0].inside) if group[0].inside else None for group in groups]
    outers = [outer if outer is not None and outer < i else None for i, outer in enumerate(outers)]
    pairs = zip(operations_of(rows, outers), _waits(index, len(groups)), strict=True)
    return [dataclasses.replace(op, after=after) for op, after in pairs], [*flows.values()], rows


def _waits(index: Mapping[Occurrence, int], count: int) -> list[frozenset[int]]:
    """For each group, the earlier ones that it needs, or that need it."""
    waits: list[set[int]] = [set() for _ in range(count)]
    for occurrence, i in index.items():
        for j in {index.get(other, i) for other in occurrence.after} - {i}:
            waits[max(i, j)].add(min(i, j))
    return [*map(frozenset, waits)]


def operations_of(rows: Sequence[Row], outers: Sequence[int | None]) -> list[Operation]:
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
