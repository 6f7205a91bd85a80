"""Changing what a forward pass hands to its backward pass.

`keeping` chooses the values. This file rewrites the two jaxprs to match, and adds the transfers
that `residuals=` asks for. It is used wherever both passes are in sight: by the rules that
differentiate a whole program, and by `merge` once a jaxpr holds a region and its transpose.

    forward:  { x -> y = tanh x, z = 1 - y }     becomes     { x -> y = tanh x, park y }
    backward: { y, z, c -> ... }                             { p, c -> y = unpark p; z = 1 - y }
"""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax

from devplace._compat import jaxprs
from devplace._compat.types import Array, Atom, Aval, Eqn, Jaxpr
from devplace._core import avals, sites, surgery, survey
from devplace._core.primitives import placed_p, transfer_p
from devplace._core.program import Program
from devplace._core.sites import HOME
from devplace._core.survey import Trait
from devplace._core.tags import Tag
from devplace._keep import keeping
from devplace._on import runner


class Use(enum.Enum):
    """Who reads an output of a forward pass."""

    RESULT = "the rest of the program"
    RESIDUAL = "this backward pass alone"
    SHARED = "another backward pass"


class Recut(NamedTuple):
    """A forward and a backward pass, with other values between them.

    A position counts the forward pass's inputs, and then its outputs.
    """

    forward: Jaxpr
    """It has the inputs that it had. It gives the outputs that others read, then new residuals."""
    backward: Jaxpr
    """It takes the values at the positions `kept`, and then the other inputs that it had."""
    kept: list[int]


def applies_to(program: Program, is_eager: bool = False) -> bool:
    """Whether JAX's own choice of residuals may be a poor one for this program.

    Fetched weights matter here only if the two passes are run apart. Where one program holds both,
    the splitter has them fetched again, and it knows where each array is.
    """
    if (program.tag and program.tag.residuals) or _travels(program):
        return True
    return is_eager and Trait.TRANSFERS in survey.survey(program.jaxpr).traits


def _travels(program: Program) -> bool:
    """Whether a region's residuals would go home and back.

    With `backward=` they are always sent: another device may give a decomposition other signs.
    """
    tag = program.tag
    if tag is None or tag.backward or runner.is_orchestrated():
        return False
    dtypes = map(str, survey.survey(program.jaxpr).dtypes)
    if not tag.is_total and (tag.only or frozenset()).isdisjoint(dtypes):
        return False
    return tag.site is not HOME and not tag.site.is_mesh and tag.site != sites.default()


def recut(
    program: Program,
    forward: Jaxpr,
    uses: Sequence[Use],
    backward: Jaxpr,
    links: Mapping[int, int],
    is_eager: bool = False,
) -> Recut | None:
    """Choose again what passes between two halves of a program. None if nothing would change.

    `uses` says who reads each output of `forward`. `links` gives, for each input of `backward`
    that is a residual, its position in `forward`.
    """
    tag = program.tag
    target = tag and tag.residuals
    flat = surgery.opened(forward, partial(_open, tag))
    atoms = [*flat.invars, *flat.outvars]
    outputs = [*zip(flat.outvars, uses, strict=True)]
    shown = [v for v, use in outputs if use is not Use.RESIDUAL]
    flow = keeping.Forward(flat, [v for v, use in outputs if use is Use.RESULT])
    wanted = {i: _unparked(atoms[at], flow) if target else atoms[at] for i, at in links.items()}
    needed = flow.varying([*wanted.values()])
    if target:
        choice = keeping.to_park(flow, needed)
    elif tag and _travels(program):
        choice = keeping.through_home(flow, needed, tag.site)
    else:
        choice = keeping.without_fetched(flow, needed)
    kept = [v for v in (*flat.invars, *flow.makers) if v in choice and choice[v] is None]
    repeated = {id(eqn): eqn for eqn in map(choice.get, flow.makers) if eqn}.values()
    if not (target or repeated) and len(kept) == len(links):
        return None

    # A value that is parked is a new output, even if the pass takes or gives it already.
    parked = {id(v) for v in kept if target and _is_worth_parking(v.aval)}
    position = {id(v): i for i, v in enumerate([*flat.invars, *shown]) if id(v) not in parked}
    added = [v for v in kept if id(v) not in position]
    position |= {id(v): i for i, v in enumerate(added, len(flat.invars) + len(shown))}
    others = [aval for i, aval in enumerate(backward.in_avals) if i not in links]

    def first(*args: Array) -> list[Array]:
        values, sent = surgery.Values(flat, args), dict[Atom, Array]()
        for eqn in (None, *flat.eqns):
            if eqn:
                values.run(eqn)
            for v in flat.invars if eqn is None else eqn.outvars:
                if tag and id(v) in parked:
                    sent[v] = park(values[v], tag, is_eager)
        return [*values.read(shown), *(sent.get(v, values[v]) for v in added)]

    def second(*args: Array) -> list[Array]:
        values, rest = surgery.Values(flat), iter(args[len(kept) :])
        for v, x in zip(kept, args, strict=False):
            values[v] = unpark(x, tag) if tag and target else x
        for eqn in repeated:
            values.run(eqn, _apart(eqn) if eqn.primitive is placed_p else None)
        count = len(backward.invars)
        given = [values.read([wanted[i]])[0] if i in links else next(rest) for i in range(count)]
        return jaxprs.evaluate(backward, *given)

    new = jaxprs.trace(first, flat.in_avals)
    later = jaxprs.trace(second, [*(v.aval for v in kept), *others])
    later = surgery.just_in_time(later, range(len(kept), len(later.invars)))
    return Recut(jaxprs.without_dead_code(new), later, [position[id(v)] for v in kept])


def _apart(region: Eqn) -> Program:
    """A region that `merge` will not join to a linear one, which could then not be transposed."""
    jaxpr = jaxprs.trace_operation(placed_p, [v.aval for v in region.invars], region.params)
    return Program(jaxpr, "again", left_in_place=(True,) * len(jaxpr.outvars))


def _open(tag: Tag | None, eqn: Eqn) -> Jaxpr | Eqn:
    """The body of a call that says nothing new about placement, so that a cut can go through it."""
    if eqn.primitive is placed_p:
        inner = eqn.params["program"]
        is_same = inner.tag == tag and not inner.linear and inner.x64 <= jax.config.jax_enable_x64
        return inner.jaxpr if is_same else eqn
    if eqn.primitive.name != "jit":
        return eqn
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    is_plain = not any(isinstance(s, jax.sharding.Sharding) for s in shardings)
    return eqn.params["jaxpr"] if is_plain else eqn


def inheriting(program: Program, outer: Tag) -> Program:
    """A region inside another. It says where work runs, and the outer one where residuals wait."""
    if program.tag is None or program.tag.residuals or not outer.residuals:
        return program
    return program.changed(tag=dataclasses.replace(program.tag, residuals=outer.residuals))


def parking_each_trip(program: Program) -> Jaxpr:
    """A region's jaxpr, in which the body of each scan is a region too.

    With `residuals=`, each trip then parks its own, and they are never stacked on the device.
    """
    tag = program.tag
    if not (tag and tag.residuals and "scan" in survey.survey(program.jaxpr).primitives):
        return program.jaxpr

    def open_(eqn: Eqn) -> Jaxpr | Eqn:
        if eqn.primitive is placed_p and _open(tag, eqn) is eqn:
            inner = eqn.params["program"]
            jaxpr = parking_each_trip(inheriting(inner, tag))
            return eqn.replace(params=dataclasses.replace(inner, jaxpr=jaxpr).params)
        if eqn.primitive.name != "scan":
            return _open(tag, eqn)
        body = eqn.params["jaxpr"]
        region = program.derive(body, [True] * len(body.outvars), home=None)
        return eqn.replace(params=eqn.params | {"jaxpr": jaxprs.trace(region, body.in_avals)})

    return surgery.opened(program.jaxpr, open_)


def _is_worth_parking(aval: Aval) -> bool:
    return avals.is_array(aval) and avals.size(aval) > 1 and not avals.is_float0(aval)


def park(x: Array, tag: Tag, is_eager: bool = False) -> Array:
    """Send a residual to where it waits, unless it is a scalar or has no data.

    The planner drops a marked transfer if it frees nothing, as for an argument of the program.
    Eagerly a program is one operation, whose arguments the caller is about to let go.
    """
    parking = None if is_eager else "out"
    return (
        transfer_p.bind(x, to=tag.residuals, parking=parking)
        if _is_worth_parking(jax.typeof(x))
        else x
    )


def unpark(x: Array, tag: Tag) -> Array:
    """Fetch a parked value. The second transfer goes nowhere, so that no work follows the first."""
    for site in (tag.transposed().site, None) if _is_worth_parking(jax.typeof(x)) else ():
        x = transfer_p.bind(x, to=site, parking="back")
    return x


def saving(program: Program, forward: Jaxpr, count: int) -> Jaxpr:
    """A checkpoint's forward pass, which parks its last `count` results if `residuals=` asks."""
    if not (program.tag and program.tag.residuals):
        return forward
    last = range(len(forward.outvars) - count, len(forward.outvars))
    return surgery.wrapped(forward, {}, dict.fromkeys(last, partial(park, tag=program.tag)))


def restoring(program: Program, again: Jaxpr, count: int) -> Jaxpr:
    """The pass that takes those values first, and fetches them."""
    if not (program.tag and program.tag.residuals):
        return again
    return surgery.wrapped(again, dict.fromkeys(range(count), partial(unpark, tag=program.tag)))


def _unparked(atom: Atom, flow: keeping.Forward) -> Atom:
    eqn = None if isinstance(atom, jaxprs.Literal) else flow.makers.get(atom)
    is_park = eqn and eqn.primitive is transfer_p and eqn.params.get("parking") == "out"
    return _unparked(eqn.invars[0], flow) if eqn and is_park else atom
