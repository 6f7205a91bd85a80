"""One `bind` of a primitive, as a program that can be placed.

found = operation(lax.sin_p, (aval,), params, Tag(cpu), is_staged=False)
found.program(x)    # on("cpu") { x -> sin x }. Each `sin` of this type shares the program.
"""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from devplace._compat import jaxprs, jits, traces
from devplace._compat.types import Array, Aval, Jaxpr, Params, Primitive
from devplace._core import survey
from devplace._core.boundary import Boundary
from devplace._core.cache import Cache
from devplace._core.errors import error
from devplace._core.options import JitOptions
from devplace._core.primitives import placed_p
from devplace._core.program import Program
from devplace._core.sites import Location
from devplace._core.surgery import lift_variables
from devplace._core.tags import Tag

_operations = Cache(4096)


class Operation(NamedTuple):
    program: Program
    closed_over: list[Array]
    """The `Ref`s and tracers that the program takes before the operation's own operands."""


def identify(primitive: Primitive, params: Params) -> tuple[Hashable, Sequence[object]]:
    """A cache key for an operation, and the jaxprs and programs that are left out of it.

    A cache must not keep those alive, since they hold the user's tables.
    """
    if primitive is jits.jit_p:  # Most of `jax.numpy`, so it is worth a shorter way.
        rest = params.copy()
        owners: list[object] = [rest.pop("jaxpr")]
        return tuple(rest.values()), owners
    owners = []

    def disowned(param: object) -> object:
        if jaxprs.is_jaxpr(param) or isinstance(param, Program):
            owners.append(param)
            return None
        return tuple(map(disowned, param)) if isinstance(param, tuple) else param

    return (primitive, *((name, disowned(p)) for name, p in params.items())), owners


def operation(
    primitive: Primitive, types: tuple[Aval, ...], params: Params, tag: Tag | None, is_staged: bool
) -> Operation:
    """The program of one operation. Under a tag its results stay where they are computed."""

    def build() -> Operation:
        refuse_containers(primitive.name, types, jaxprs.in_params(params))
        is_jit = primitive is jits.jit_p and not is_staged
        if is_jit and (tag is None or Boundary.of_jit(params) or params["compiler_options_kvs"]):
            program, variables = of_jit(params, tag, None)
        else:
            own = {name: _duplicate(param) for name, param in params.items()}
            jaxpr, variables = lift_variables(jaxprs.trace_operation(primitive, types, own))
            program = Program(jaxpr, primitive.name, tag)
            if primitive is placed_p:
                program = _standing_for(params["program"], program, len(variables))
        if tag is None:
            return Operation(program, variables)
        reverse_only = "on(..., backward=...)" if tag.backward else None
        in_place = (leaves_results(tag, is_staged),) * len(program.left_in_place)
        program = dataclasses.replace(program, left_in_place=in_place, reverse_only=reverse_only)
        return Operation(program, variables)

    identity, owners = identify(primitive, params)
    key = identity, types, tag, is_staged, traces.configuration()
    return _operations.get(key, build, owners) if is_hashable(key) else build()


def leaves_results(tag: Tag, is_staged: bool) -> bool:
    """Whether a region's results stay where they are made, if it is run by itself.

    On one device they are uncommitted, and so draw no work there. On a mesh they would. Eagerly the
    end of the annotation sees to that, but a jaxpr that is evaluated later has no such end.
    """
    return not (is_staged and tag.site.is_mesh)


def is_hashable(key: object) -> bool:
    try:
        hash(key)
    except TypeError:
        return False
    return True


def of_jit(params: Params, tag: Tag | None, home: Location | None) -> Operation:
    """The program of a `jit` call, given the parameters of JAX's primitive for it."""
    refuse_containers(params["name"], (), [params["jaxpr"]])
    jaxpr, variables = lift_variables(jaxprs.replaced(params["jaxpr"]))
    boundary = Boundary.of_jit(params).after(len(variables))
    if boundary.in_shardings or boundary.out_shardings:
        site = home.site if home else boundary.home(survey.survey(jaxpr).targets)
        jaxpr = boundary.written_into(jaxpr, site)
        home = Location(site, True) if site else None
    jaxpr = jaxprs.with_argument_names(jaxpr, jaxprs.argument_names(params["jaxpr"]))
    options = JitOptions(compiler_options=params["compiler_options_kvs"])
    program = Program(jaxpr, params["name"], tag, home, boundary=boundary, options=options)
    return Operation(program, variables)


def refuse_containers(name: str, types: Iterable[Aval], bodies: Iterable[Jaxpr]) -> None:
    """A program may make and use JAX's experimental mutable types, but cannot take or give one."""
    ends = (v.aval for body in bodies for v in (*body.constvars, *body.invars, *body.outvars))
    for aval in (*types, *ends):
        if jaxprs.is_box(aval):
            raise error(
                f"{name} takes, closes over or returns a {aval.str_short()}, a mutable type that"
                " devplace cannot follow across devices. Pass the value that is in it, or use a"
                " jax.Ref."
            )


def refuse_layouts(params: Params) -> None:
    if any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"])):
        raise error(
            f"{params['name']} asks for array layouts, which a program that is cut into segments"
            " cannot keep. Pass plain shardings, and set the layout afterwards with jax.device_put."
        )


def under(tags: Sequence[Tag], program: Program) -> Program:
    """A program as it is inside some annotations, the innermost first."""
    for tag in tags:
        refuse_containers(program.name, (), [program.jaxpr])
        jaxpr = jaxprs.trace(program, program.jaxpr.in_avals)
        jaxpr = jaxprs.with_argument_names(jaxpr, jaxprs.argument_names(program.jaxpr))
        outer = Program(jaxpr, program.name, tag, left_in_place=program.left_in_place)
        program = _standing_for(program, outer, 0)
    return program


def _standing_for(inner: Program, outer: Program, added: int) -> Program:
    """A program that only calls another takes over what that one's `jit` asked for."""
    asked = {name: getattr(inner, name) for name in ("home", "saved", "options")}
    return dataclasses.replace(outer, boundary=inner.boundary.after(added), **asked)


def _duplicate(param: object) -> object:
    if jaxprs.is_jaxpr(param):
        return jaxprs.replaced(param)
    if isinstance(param, Program):
        return dataclasses.replace(param)
    if isinstance(param, tuple) and any(map(jaxprs.is_jaxpr, param)):
        return getattr(type(param), "_make", tuple)(map(_duplicate, param))
    return param
