"""Join a block's operations into one `placed` equation, when the jaxpr that holds them is complete.

A block marks its operations one at a time. Left like that, each would need a host callback of its
own under a plain `jax.jit`, and would be differentiated on its own by `grad`.

    b = placed[on("cpu") { sin }] a
    c = placed[on("cpu") { cos }] b        become        c = placed[on("cpu") { sin; cos }] a
"""

import weakref
from collections.abc import Sequence
from typing import NamedTuple, cast

import jax

from devplace._compat import jaxprs, sources, traces, transforms
from devplace._compat.types import Array, Atom, Eqn, Jaxpr
from devplace._core import avals, fingerprint, operations
from devplace._core.cache import Cache
from devplace._core.errors import Source
from devplace._core.primitives import placed_p
from devplace._core.program import Program
from devplace._core.tags import Tag
from devplace._on import pairs
from devplace._on.binds import leaves_results

Constants = dict[Atom, Array]
"""The values that a jaxpr closes over. The linear half of a derivative has None in their place."""

_merged = Cache(1024)
_made_in_blocks: weakref.WeakSet[Jaxpr] = weakref.WeakSet()


def note_custom_call(results: Sequence[Array]) -> None:
    """Record that a call with a custom derivative was made inside a block.

    Its rules then belong to the region too, so it becomes one even if it has no neighbour to join.
    """
    _made_in_blocks.update(filter(None, map(transforms.staged_call, results)))


class _Kind(NamedTuple):
    """What two programs must share in order to be joined."""

    tag: Tag
    reverse_only: str | None
    linear: bool


def _programs(eqn: Eqn) -> list[Program] | None:
    """The regions that an equation consists of, or None if it has anything else."""
    if eqn.primitive is placed_p:
        return [eqn.params["program"]]
    if eqn.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
        return None
    if any(map(jaxprs.is_box, jaxprs.types_in(eqn))):
        return None
    body = eqn.params["call_jaxpr"].eqns
    inner = [_programs(e) for e in body if not operations.of(e.primitive.name).glue]
    return None if None in inner else [program for found in inner for program in found or ()]


def _kind(eqn: Eqn) -> _Kind | None:
    programs = _programs(eqn)
    if not programs or any(p.tag is None or p.options.max_bytes for p in programs):
        return None
    kinds = {_Kind(p.tag, p.reverse_only, p.linear) for p in programs if p.tag}
    return kinds.pop() if len(kinds) == 1 else None


def _is_glue(eqn: Eqn) -> bool:
    """Whether JAX's transformations may have put this between two operations of one block."""
    if eqn.primitive.name == "device_put":
        return all(device is None for device in eqn.params["devices"])
    # A custom rule around nothing but glue, such as one that only scales a gradient.
    return operations.of(eqn.primitive.name).glue or _programs(eqn) == []


def _merge(eqns: list[Eqn], outputs: Sequence[Atom], consts: Constants | None) -> list[Eqn]:
    """Join each run of neighbours that are of one kind, with the glue between them."""
    last_read = {id(v): i for i, eqn in enumerate(eqns) for v in eqn.invars}
    last_read.update(dict.fromkeys(map(id, outputs), len(eqns)))
    kinds, merged, start = [_kind(eqn) for eqn in eqns], list[Eqn](), 0
    backward = set[int]()
    while start < len(eqns):
        kind, stop = kinds[start], start + 1
        if kind is None:
            merged.append(eqns[start])
        else:
            for i in range(stop, len(eqns)):
                if kinds[i] == kind:
                    stop = i + 1
                elif not _is_glue(eqns[i]):
                    break
            run = eqns[start:stop]
            results = [v for eqn in run for v in eqn.outvars if last_read.get(id(v), 0) >= stop]
            merged.append(_join(run, kind, results, consts))
            if merged[-1].primitive is placed_p and any(map(_is_transposed, run)):
                backward.add(len(merged) - 1)
        start = stop
    return pairs.recut_all(merged, backward, outputs) if backward and consts is not None else merged


def _is_transposed(eqn: Eqn) -> bool:
    return sources.passes(eqn.source_info.name_stack)[0] > 0


def _join(run: list[Eqn], kind: _Kind, results: list[Atom], consts: Constants | None) -> Eqn:
    """One equation that does the work of a run, and gives those `results` that are read later."""
    made = {id(v) for eqn in run for v in eqn.outvars}
    operands = {id(v): v for eqn in run for v in eqn.invars if id(v) not in made}
    # A table for the CPU goes into the program, where the foreign jit cannot embed it.
    takes_tables = consts is not None and kind.tag.is_total and kind.tag.site.is_cpu
    inputs, fixed = list[Atom](), dict[int, Array]()
    for key, v in operands.items():
        is_literal = isinstance(v, jaxprs.Literal)
        value = v.val if is_literal else (consts or {}).get(v)
        is_table = avals.is_table(value, v.aval)
        if (is_table and takes_tables) or (is_literal and not is_table and consts is not None):
            fixed[key] = cast(Array, value)
        else:
            inputs.append(v)
    is_done = len(run) == 1 and run[0].params.get("call_jaxpr") not in _made_in_blocks
    if is_done and not any(avals.is_table(x, operands[key].aval) for key, x in fixed.items()):
        return run[0]
    programs = [program for eqn in run for program in _programs(eqn) or ()]

    def inline(*args: Array) -> list[Array]:
        env = fixed | {id(v): x for v, x in zip(inputs, args, strict=True)}
        for eqn in run:
            values = [env[id(v)] for v in eqn.invars]
            with jaxprs.located_at(eqn), eqn.ctx.manager:
                if eqn.primitive is placed_p:
                    program = eqn.params["program"]
                    with jax.enable_x64(program.x64):
                        values = jaxprs.evaluate_here(program.jaxpr, *values)
                else:
                    values = jaxprs.apply(eqn.primitive, values, eqn.params)
            env.update(zip(map(id, eqn.outvars), values, strict=True))
        return [env[id(v)] for v in results]

    def build() -> Program:
        # An operation on what the region's mesh has just made takes that mesh for its home.
        mesh = kind.tag.site if kind.tag.site.is_mesh else None
        homes = (program.home for program in programs if program.home)
        home = min(homes, key=lambda home: (home.site == mesh, not home.committed), default=None)
        jaxpr, x64 = jaxprs.trace(inline, [v.aval for v in inputs]), any(p.x64 for p in programs)
        in_place = [leaves_results(kind.tag, is_staged=True)] * len(results)
        return programs[0].derive(jaxpr, in_place, name=str(kind.tag), home=home, x64=x64)

    if consts is None:
        # Eager `grad` stages the same linear operations at every call.
        steps = [eqn.primitive is placed_p or fingerprint.of_operation(eqn) for eqn in run]
        lines = [Source(eqn.source_info).line for eqn in run]
        wiring = fingerprint.of_wiring(inputs, run, results)
        program = _merged.get((*steps, *lines, wiring), build, owners=programs)
    else:
        program = build()
    return jaxprs.calling(placed_p, program.params, program.jaxpr, inputs, results, run[0])


watch = traces.rewriter(_merge)
