"""A program cut in two by differentiation: what runs now, and what waits for the tangents.

on("cpu") { x -> sin x }    becomes    now:   on("cpu") { x -> sin x, cos x }
                                       later: on("cpu") { c, t -> t * c }
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax

from devplace._compat import jaxprs, transforms
from devplace._compat.types import Array, Jaxpr
from devplace._core import avals, surgery, survey
from devplace._core.primitives import transfer_p
from devplace._core.program import Program
from devplace._core.sites import Location
from devplace._core.surgery import fix_inputs
from devplace._core.survey import Trait
from devplace._on import residuals
from devplace._on.residuals import Use


class Halves:
    """The programs `now` and `later`. Residuals go from the first to the second.

    `in_place` has the `left_in_place` of each, without the residuals.
    """

    def __init__(
        self,
        program: Program,
        halves: transforms.Halves,
        in_place: Sequence[Sequence[bool]],
        home: Location | None,
        linear: bool,
        is_eager: bool,
    ) -> None:
        self.later_outputs, self._count = halves.later_outputs, len(in_place[0])
        now, later, self._kept = _without_constants(halves, self._count)
        if self._kept and residuals.applies_to(program, is_eager):
            uses = [Use.RESULT] * self._count + [Use.RESIDUAL] * (len(now.outvars) - self._count)
            links = dict(enumerate(self._kept))
            recut = residuals.recut(program, now, uses, later, links, is_eager)
            now, later, self._kept = recut or (now, later, self._kept)
        is_placed = program.tag and program.tag.is_total
        if not is_placed and Trait.TRANSFERS in survey.survey(program.jaxpr).traits:
            # Work follows each residual that followed a transfer, as it did in the forward pass.
            made = [i for i, at in enumerate(self._kept) if at >= len(now.invars)]
            later = surgery.wrapped(later, dict.fromkeys(made, _drawing_work))
        saved = len(now.outvars) - self._count
        known = known_part(program, now, [*in_place[0], *[True] * saved])
        self.now = dataclasses.replace(known, saved=saved)
        self.later = program.derive(later, in_place[1], home=home, linear=linear)

    def run_now(self, args: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """The outputs that are known now, and the residuals."""
        outputs = self.now(*args) if self.now.jaxpr.outvars or self.now.jaxpr.effects else []
        values = [*args, *outputs]
        return outputs[: self._count], [values[at] for at in self._kept]


def _drawing_work(x: Array) -> Array:
    return transfer_p.bind(x, x, to=None) if avals.is_array(jax.typeof(x)) else x


def _without_constants(halves: transforms.Halves, count: int) -> tuple[Jaxpr, Jaxpr, list[int]]:
    """Move constant residuals into the later half, or they would be sent again at each call.

    Gives the two halves, and where each residual is among the first's inputs and then its outputs.
    """
    now, later, _, forwarded, consts = halves
    given = {i: consts[f] for i, f in enumerate(forwarded) if f is not None and f < len(consts)}
    fixed = {i: jaxprs.trace(functools.partial(list, [x]), []) for i, x in given.items()}
    made = [i for i, f in enumerate(forwarded) if f is None]
    fixed |= _of_tables(now, {i: k for k, i in enumerate(made, count)})
    stays = [i not in fixed for i in made]
    if not all(stays):
        now = jaxprs.without_dead_code(now, [True] * count + stays)
    outputs = iter(range(len(now.invars) + count, len(now.invars) + len(now.outvars)))
    rest = (f for i, f in enumerate(forwarded) if i not in fixed)
    positions = [next(outputs) if f is None else f - len(consts) for f in rest]
    return now, fix_inputs(later, fixed), positions


def _of_tables(jaxpr: Jaxpr, outputs: dict[int, int]) -> dict[int, Jaxpr]:
    """A jaxpr for each large output that depends on constants alone, to be hoisted like a table."""
    if Trait.TABLES not in survey.survey(jaxpr).traits:
        return {}
    large = {
        i: k for i, k in outputs.items() if avals.nbytes(jaxpr.out_avals[k]) >= avals.TABLE_BYTES
    }
    parts = {i: jaxprs.constant_part(jaxpr, k) for i, k in large.items()}
    return {i: part for i, part in parts.items() if part is not None}


def known_part(program: Program, jaxpr: Jaxpr, in_place: Sequence[bool]) -> Program:
    """The part of a program that needs no tangents. It can run even if the whole cannot."""
    if not program.linear:
        return program.derive(jaxpr, in_place)
    tag = program.tag and dataclasses.replace(program.tag, backward=None)
    return program.derive(jaxpr, in_place, tag=tag, linear=False, reverse_only=None)
