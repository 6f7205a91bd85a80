"""A plan as plain data: version 1 of `plan.to_dict()`.

    Move(...)    becomes    {"kind": "transfer", "source": "gpu:0", "destination": "cpu:0", ...}

`_format/plans.py` prints such data.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from devplace._compat.types import Eqn
from devplace._core import avals, operations
from devplace._core.operations import Kind
from devplace._core.sites import UNPLACED, Site
from devplace._format import modules, outlines, traffic
from devplace._format.plans import Data
from devplace._split import graph, walks
from devplace._split.cut.steps import (
    Body,
    Call,
    Move,
    Repeat,
    Run,
    Segment,
    Slot,
    Step,
    Switch,
    Transfer,
    walk,
)
from devplace._split.graph import Control, Graph, Node, Op, Role, Value

VERSION = 1


def as_data(
    name: str,
    home: Site,
    setup: Body,
    main: Body,
    names: Sequence[str],
    extra: Callable[[Step | Transfer], Data] = lambda _: {},
) -> Data:
    """`names` are the arguments'. `extra` gives more fields for the row of a step or a transfer."""
    numbers, named = itertools.count(1), _named_slots(main, names)

    def rows(body: Body) -> list[Data]:
        found: list[Data] = []
        for step in body.steps:
            if isinstance(step, Move):
                found += [
                    _transfer(t) | {"argument": named.get(slot, "")} | extra(t)
                    for slot, t in zip(step.inputs, step.transfers, strict=True)
                    if t.crosses or (body is setup and t.nbytes > 16)
                ]
            elif isinstance(step, Run):
                found.append(_segment(step.segment, next(numbers)) | extra(step))
            elif isinstance(step, Call):
                called = {
                    "kind": "nojit",
                    "device": step.site.name,
                    "name": step.node.function.name,
                }
                found.append(called | {"lines": [str(step.node.source)]} | extra(step))
            elif isinstance(step, Repeat | Switch):
                bodies = [*map(rows, step.bodies)]
                head: Data = {"kind": "branch"}
                if isinstance(step, Repeat):
                    each_trip = traffic.of(bodies[0], home.name)
                    head = {"kind": "loop", "trips": step.length, "each_trip": each_trip}
                found.append({**head, "lines": [str(step.source)], "bodies": bodies})
        for run in outlines.runs_in(found):
            if run.times > 1:
                found[run.start]["repeats"] = {"steps": run.length, "times": run.times}
        return found

    steps = rows(main)
    return {
        "version": VERSION,
        "name": name,
        "home": home.name,
        "steps": steps,
        "setup": rows(setup),
        "traffic": traffic.of(steps, home.name),
    }


def _named_slots(main: Body, names: Sequence[str]) -> dict[int, str]:
    """The name of the argument that each slot is a copy or a view of."""
    named = dict(zip(main.params, names, strict=False))
    for step in walk(main.steps):
        if isinstance(step, Move):
            named |= {
                b: named[a] for a, b in zip(step.inputs, step.outputs, strict=True) if a in named
            }
        elif isinstance(step, Run):
            inputs = zip(step.segment.inputs, step.inputs, strict=True)
            values = {value: named[slot] for value, slot in inputs if slot in named}
            for node in step.segment.nodes:
                if node.kind is Kind.VIEW and node.inputs[0] in values:
                    values |= dict.fromkeys(node.outputs, values[node.inputs[0]])
            outputs = zip(step.segment.outputs, step.outputs, strict=True)
            named |= {slot: values[value] for value, slot in outputs if value in values}
    return named


def by_module(main: Body, slots: Sequence[Slot], names: Sequence[str], home: Site) -> list[Data]:
    """Where the arguments and the constants are when a call begins, summed by their names."""
    constants = [(i, "closed over") for i in main.free if slots[i].value.literal is None]
    named = [*zip(main.params, names, strict=False), *constants]
    return modules.summed(
        [modules.Named(name, slots[i].nbytes, slots[i].site == home) for i, name in named]
    )


def whereabouts(slots: Sequence[Slot], home: Site) -> Data:
    """How many of some arrays are at home and how many away from it, with their bytes."""
    sizes: dict[str, list[int]] = {"at_home": [], "away": [], "on_the_cpu": [], "elsewhere": []}
    for slot in slots:
        if slot.value.literal is None:
            sizes["at_home" if slot.site == home else "away"].append(slot.value.nbytes)
            if slot.site != home:
                is_on_cpu = slot.site.is_cpu or slot.site.memory
                sizes["on_the_cpu" if is_on_cpu else "elsewhere"].append(slot.value.nbytes)
    return {side: {"count": len(found), "nbytes": sum(found)} for side, found in sizes.items()}


def _transfer(transfer: Transfer) -> Data:
    return {
        "kind": "transfer",
        "source": transfer.start.name,
        "destination": transfer.end.name,
        "types": [avals.describe(aval) for aval in transfer.parts or [transfer.aval]],
        "nbytes": transfer.nbytes,
        "lines": [str(transfer.needed_at)],
    }


def _segment(segment: Segment, number: int) -> Data:
    leaves = [n for n in walks.walk(segment.nodes) if isinstance(n, Op)]
    return {
        "kind": "segment",
        "number": number,
        "device": segment.site.name,
        "main": main_operations(segment),
        "threads": segment.threads,
        "kernels": _names(segment.kernels),
        "primitives": sorted(segment.primitives),
        "lines": lines_of(segment),
        "operations": [
            {
                "name": name_of_op(n),
                "line": str(n.source),
                "reason": n.why,
                "kernels": _names([eqn for node, eqn, _ in segment.on_kernels if node is n]),
            }
            for n in leaves
        ],
    }


def _names(eqns: Sequence[Eqn]) -> list[str]:
    return sorted({eqn.primitive.name for eqn in eqns})


def name_of_op(node: Op) -> str:
    """A primitive's name; for a call, that of the decomposition, loop or lone operation in it."""
    inside = node.contents.primitives - operations.CALLS
    notable = sorted(inside & operations.DECOMPOSITIONS) or sorted(inside & operations.LOOPS)
    if notable or len(inside) == 1:
        return "+".join(notable or inside)
    name = str(node.eqn.params.get("name", node.eqn.primitive.name)).strip("_")
    # This is JAX's function of that name, but for its core.
    if name in operations.DECOMPOSITIONS and inside:
        return "dot_general" if "dot_general" in inside else min(inside)
    return name


def _real_work(segment: Segment) -> Sequence[Node]:
    """A segment's nodes without JAX's bookkeeping, unless it has nothing else."""
    return [n for n in walks.walk(segment.nodes) if n.role is Role.WORK] or segment.nodes


def main_operations(segment: Segment, count: int = 3) -> list[str]:
    spent: dict[str, float] = defaultdict(float)
    for node in _real_work(segment):
        if isinstance(node, Op):
            spent[name_of_op(node)] += node.contents.cost
        elif isinstance(node, graph.Loop):
            spent["while" if node.length is None else "scan"] += node.contents.cost
    return sorted(spent, key=lambda name: -spent[name])[:count] or ["copy"]


def lines_of(segment: Segment) -> list[str]:
    return [f"{file}:{line}" for file, line in sorted({n.source.line for n in _real_work(segment)})]


def listing(graph: Graph) -> str:
    """A graph as text, for those who work on the passes."""
    numbers: dict[Value, int] = {}

    def names(values: Sequence[Value]) -> str:
        variables = (v for v in values if v.literal is None)
        return " ".join(f"v{numbers.setdefault(v, len(numbers))}" for v in variables)

    def lines(graph: Graph, indent: str) -> Iterator[str]:
        yield f"{indent}given {names(graph.params)}"
        for node in graph.nodes:
            name = node.name if isinstance(node, Op) else type(node).__name__.lower()
            text = f"{indent}{names(node.outputs)} = {name} {names(node.inputs)}"
            site = "" if node.site is UNPLACED or node.role is Role.REBUILT else node.site.name
            sites = node.sites if isinstance(node, Control) and node.is_driven else ()
            waits = [f"(carries on {', '.join(s.name for s in sites)})"] if sites else []
            role = "" if node.role is Role.WORK else node.role.name.lower()
            yield f"{text:42}{' '.join(filter(None, [site, role, *waits]))}".rstrip()
            for body in node.bodies:
                yield from lines(body, indent + "  ")
        yield f"{indent}return {names(graph.results)}"

    return "\n".join(lines(graph, ""))
