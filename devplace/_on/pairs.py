"""Choosing a region's residuals once a jaxpr holds both the region and its transpose.

Under `jit(grad(f))` a block is differentiated one operation at a time, so no rule sees all of it.
Its two passes first meet in the finished jaxpr, each merged into one equation.

    y, z = placed { tanh x; 1 - y }                   y = placed { tanh x }
    g    = placed { c * z + c * z * y }    become     g = placed { z = 1 - y; c * z + c * z * y }
"""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence

import jax

from devplace._compat import jaxprs
from devplace._compat.types import Atom, Eqn
from devplace._core.primitives import placed_p
from devplace._core.program import Program
from devplace._on import residuals
from devplace._on.residuals import Use


def recut_all(eqns: list[Eqn], backward: Collection[int], outputs: Sequence[Atom]) -> list[Eqn]:
    """`backward` has the indices of the regions that belong to a backward pass."""
    eqns = list(eqns)
    made_by = {id(v): i for i, eqn in enumerate(eqns) if _saves(eqn) for v in eqn.outvars}
    if not made_by:
        return eqns
    others = (eqn for i, eqn in enumerate(eqns) if i not in backward)
    visible = {*map(id, outputs), *(id(v) for eqn in others for v in eqn.invars)}
    reads = {i: set(map(id, eqns[i].invars)) for i in backward}
    readers = Counter(key for found in reads.values() for key in found)

    def use(value: Atom, by: int) -> Use:
        if id(value) in visible:
            return Use.RESULT
        return Use.SHARED if readers[id(value)] > (id(value) in reads[by]) else Use.RESIDUAL

    for second in sorted(backward):
        for first in sorted({made_by[key] for key in reads[second] if key in made_by})[::-1]:
            uses = [use(v, second) for v in eqns[first].outvars]
            eqns[first], eqns[second] = _recut(eqns[first], uses, eqns[second])
            readers.subtract(reads[second])
            reads[second] = set(map(id, eqns[second].invars))
            readers.update(reads[second])
    return eqns


def _saves(eqn: Eqn) -> bool:
    program = eqn.params["program"] if eqn.primitive is placed_p else None
    return bool(program and program.tag and residuals.applies_to(program))


def _recut(first: Eqn, uses: list[Use], second: Eqn) -> tuple[Eqn, Eqn]:
    forward, backward = first.params["program"], second.params["program"]
    if forward.tag.site != backward.tag.site:
        return first, second
    atoms = [*first.invars, *first.outvars]
    position = {id(v): i for i, v in enumerate(atoms)}
    links = {i: position[id(v)] for i, v in enumerate(second.invars) if id(v) in position}
    x64 = forward.x64 or backward.x64
    with jax.enable_x64(x64):
        recut = residuals.recut(forward, forward.jaxpr, uses, backward.jaxpr, links)
    if recut is None:
        return first, second
    shown = [use is not Use.RESIDUAL for use in uses]
    outputs = [*itertools.compress(first.outvars, shown)]
    in_place = [*itertools.compress(forward.left_in_place, shown)]
    saved = [*map(jaxprs.Var, recut.forward.out_avals[len(outputs) :])]
    atoms = [*first.invars, *outputs, *saved]
    rest = [v for i, v in enumerate(second.invars) if i not in links]
    forward = forward.derive(recut.forward, [*in_place, *[True] * len(saved)], x64=x64)
    backward = backward.derive(recut.backward, backward.left_in_place, x64=x64)
    return (
        _calling(first, forward, first.invars, [*outputs, *saved]),
        _calling(second, backward, [*(atoms[at] for at in recut.kept), *rest], second.outvars),
    )


def _calling(eqn: Eqn, program: Program, inputs: list[Atom], outputs: list[Atom]) -> Eqn:
    new = jaxprs.calling(placed_p, program.params, program.jaxpr, inputs, outputs, eqn)
    return new.replace(source_info=eqn.source_info)
