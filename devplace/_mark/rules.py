"""The rules of `placed`. Each transforms the program's jaxpr and binds again.

So derivatives are made by JAX's own rules, inside the region that they belong to, and the
splitter only ever sees the finished program.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax

from devplace._compat import jaxprs, lowering, traces, transforms
from devplace._compat.types import Array, Axis, Eqn, Jaxpr
from devplace._core import sites, survey
from devplace._core.primitives import placed_p
from devplace._core.program import Program
from devplace._core.sites import Location
from devplace._core.survey import Trait
from devplace._mark import merge, replay, residuals, runner
from devplace._mark.halves import Halves, known_part
from devplace._run import bridge, homes, launch

T = TypeVar("T")

_HOST_OPERATIONS = {"debug_callback", "debug_print", "io_callback", "pure_callback", "check"}


def _impl(*args: Array, program: Program, **_: object) -> list[Array]:
    eqns = program.jaxpr.eqns
    if (
        len(eqns) == 1
        and program.name in _HOST_OPERATIONS
        and eqns[0].primitive.name == program.name
    ):
        return jaxprs.evaluate(program.jaxpr, *args)  # Eagerly these are plain Python.
    return launch.load(program, args)(args)


def _derived(program: Program, key: Hashable, build: Callable[[], T]) -> T:
    """What a rule makes of a program. It is built once for each kind of runner."""
    with runner.deciding():
        return program.memo((key, runner.is_orchestrated()), build)


def _select(items: Sequence[T], mask: Sequence[bool], keep: bool = True) -> list[T]:
    return [item for item, flag in zip(items, mask, strict=True) if flag == keep]


def _merge(mask: Sequence[bool], if_false: Sequence[T], if_true: Sequence[T]) -> list[T]:
    sources = iter(if_false), iter(if_true)
    return [next(sources[flag]) for flag in mask]


def _with_zeros(
    program: Program, nonzero: Sequence[bool], tangents: Sequence[Array]
) -> list[Array]:
    zeros: list[Any] = [
        transforms.Zero(a.to_tangent_aval())
        for a in _select(program.jaxpr.out_avals, nonzero, False)
    ]
    return _merge(nonzero, zeros, tangents)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, program: Program, **_: object
) -> tuple[Any, Any]:
    nonzero = tuple(type(t) is not transforms.Zero for t in tangents)

    def build() -> tuple[Program, list[bool]]:
        jaxpr, nonzero_out = transforms.jvp(program.jaxpr, nonzero)
        in_place = [*program.left_in_place, *_select(program.left_in_place, nonzero_out)]
        return program.derive(
            jaxpr, in_place, linear=_turns_linear(program, nonzero_out)
        ), nonzero_out

    derived, nonzero_out = _derived(program, ("jvp", nonzero), build)
    outputs, count = derived(*primals, *_select(tangents, nonzero)), len(program.left_in_place)
    return outputs[:count], _with_zeros(program, nonzero_out, outputs[count:])


def _turns_linear(program: Program, nonzero_out: Sequence[bool]) -> bool:
    return program.linear or (any(nonzero_out) and program.reverse_only is not None)


def _forward_home(program: Program, args: Sequence[Array]) -> Location | None:
    """The home of a call that is made now, for its backward pass to have too."""
    arrays = [traces.concrete(x) for x in args]
    if any(x is None for x in arrays):
        return program.home
    return homes.of_call(program, [sites.locate(x) for x in arrays])


def _linearize(
    is_vjp: bool, nonzero: Sequence[bool], *primals: Array, program: Program, **_: object
) -> Any:
    home, is_eager = _forward_home(program, primals), not traces.is_staging()

    def build() -> Halves:
        found = transforms.linearize(residuals.parking_each_trip(program), nonzero, is_vjp)
        in_place = program.left_in_place, _select(program.left_in_place, found.later_outputs)
        linear = _turns_linear(program, found.later_outputs)
        return Halves(program, found, *in_place, home=home, linear=linear, is_eager=is_eager)

    halves = _derived(program, ("linearize", tuple(nonzero), is_vjp, home, is_eager), build)
    outputs, saved = halves.run_now(primals)

    def linear(saved: Sequence[Array], *tangents: Array) -> list[Array]:
        results = halves.later(*saved, *map(transforms.instantiate, _select(tangents, nonzero)))
        return _with_zeros(program, halves.later_outputs, results)

    return transforms.linearization(outputs, halves.later_outputs, saved, linear)


def _partial_eval(partial: Any, *tracers: Any, program: Program, **_: object) -> list[Array]:
    unknown = tuple(not t.pval.is_known() for t in tracers)
    known = [t.pval.get_known() for t in _select(tracers, unknown, False)]
    home = _forward_home(program, known) if known else program.home
    is_eager = not traces.is_staging()

    def build() -> Halves:
        found = transforms.partial_eval(residuals.parking_each_trip(program), unknown)
        in_place = [_select(program.left_in_place, found.later_outputs, f) for f in (False, True)]
        return Halves(
            program, found, *in_place, home=home, linear=program.linear, is_eager=is_eager
        )

    halves = _derived(program, ("partial_eval", unknown, home, is_eager), build)
    outputs, saved = halves.run_now(known)
    later = transforms.stage_unknown(
        partial,
        placed_p,
        saved,
        _select(tracers, unknown),
        halves.later.jaxpr,
        **halves.later.params,
    )
    return _merge(halves.later_outputs, outputs, later)


def _transpose(cotangents: Sequence[Array], *args: Array, program: Program, **_: object) -> Any:
    operands, key = transforms.transpose_operands(args, cotangents)

    def build() -> tuple[Program, Any]:
        jaxpr, tree = transforms.transpose(program.jaxpr, key)
        if Trait.TRANSFERS in survey.survey(jaxpr).traits:
            jaxpr = replay.just_in_time(jaxpr, transforms.cotangent_positions(key))
        tag = program.tag and program.tag.transposed()
        return program.derive(
            jaxpr, [False] * len(jaxpr.outvars), tag=tag, linear=False, reverse_only=None
        ), tree

    transposed, tree = _derived(program, ("transpose", key), build)
    return transforms.accumulate(args, tree, transposed(*operands))


def _batch(
    axis: Axis, args: Sequence[Array], dims: Sequence[int | None], *, program: Program, **_: object
) -> Any:
    def build() -> tuple[Program, Sequence[Array]]:
        if program.linear and "custom_lin" in survey.survey(program.jaxpr).primitives:
            raise program.no_forward_mode()
        jaxpr, out_dims = transforms.batch(program.jaxpr, axis, dims)
        return program.derive(jaxpr, program.left_in_place), out_dims

    batched, out_dims = _derived(program, ("batch", axis, tuple(dims)), build)
    return batched(*args), out_dims


def _rebound(call: Eqn, program: Program, derive: Callable[[Jaxpr], Program]) -> Eqn:
    """An equation that JAX's rule for calls made, as a `placed` one again."""
    jaxpr = call.params["call_jaxpr"]
    return call.replace(params=program.memo(("rebound", jaxpr), lambda: derive(jaxpr)).params)


def _dce(used: Sequence[bool], *rest: Any) -> tuple[list[bool], Eqn | None]:
    *liveness, eqn = rest
    program = eqn.params["program"]
    used_inputs, call = transforms.dce_call(eqn, program.jaxpr, used, *liveness)
    if call is None:
        return used_inputs, None
    return used_inputs, _rebound(
        call, program, lambda j: program.derive(j, _select(program.left_in_place, used))
    )


def _split_checkpoint(*args: Any) -> tuple[Any, ...]:
    *policy_and_flags, eqn = args
    program = eqn.params["program"]
    with jax.enable_x64(program.x64):
        known, staged, unknown, made, saved = transforms.checkpoint_call(
            eqn, program.jaxpr, *policy_and_flags
        )
    in_place, tag = _select(program.left_in_place, unknown, False), program.tag
    count = len(known.outvars) - len(in_place)

    def first(jaxpr: Jaxpr) -> Program:
        if tag and tag.residuals and count:
            jaxpr = residuals.parking_outputs(jaxpr, count, tag)
        return known_part(program, jaxpr, [*in_place, *[True] * count])

    def second(jaxpr: Jaxpr) -> Program:
        if tag and tag.residuals and count:
            parked = [residuals.can_park(aval) for aval in jaxpr.in_avals[:count]]
            jaxpr = residuals.mapping_inputs(jaxpr, parked, lambda x: residuals.unpark(x, tag))
        return program.derive(jaxpr, _select(program.left_in_place, made))

    return _rebound(known, program, first), _rebound(staged, program, second), unknown, made, saved


def _checkify(*args: Any, program: Program, **_: object) -> Any:
    context, error, enabled, operands = transforms.check_arguments(args)
    flags, error_tree = jax.tree.flatten(error)
    types = tuple(map(jax.typeof, (*flags, *operands)))
    with jax.enable_x64(program.x64):
        jaxpr, tree = transforms.checked(program.jaxpr, context, enabled, error_tree, types)
    in_place = [False] * (len(jaxpr.outvars) - len(program.left_in_place)) + list(
        program.left_in_place
    )
    return jax.tree.unflatten(tree, program.derive(jaxpr, in_place)(*flags, *operands))


def _discharge(
    *args: Array, program: Program, **_: object
) -> tuple[list[Array | None], list[Array]]:
    refs, count = (
        [jaxprs.is_ref(aval) for aval in program.jaxpr.in_avals],
        len(program.left_in_place),
    )

    def build() -> Program:
        return program.derive(
            jaxprs.without_refs(program.jaxpr), [*program.left_in_place, *[False] * sum(refs)]
        )

    outputs = _derived(program, "discharge", build)(*args)
    return _merge(refs, [None] * len(refs), outputs[count:]), outputs[:count]


def _lower_types(*args: Array, program: Program, **_: object) -> list[Array]:
    """Replace JAX's high-level primitives by the ordinary ones that they stand for."""

    def build() -> Program:
        return program.derive(transforms.lower_high_types(program.jaxpr), program.left_in_place)

    return _derived(program, "low", build)(*args)


placed_p.def_impl(_impl)
placed_p.is_high = lambda *_, program, **__: program.jaxpr.is_high
placed_p.to_lojax = _lower_types
transforms.jvps[placed_p] = _jvp
transforms.linearizations[placed_p] = _linearize
transforms.partial_evals[placed_p] = _partial_eval
transforms.transposes[placed_p] = _transpose
transforms.batchers[placed_p] = _batch
transforms.dce_rules[placed_p] = _dce
transforms.custom_partial_evals[placed_p] = _split_checkpoint
transforms.checkers[placed_p] = _checkify
transforms.on_discharge(placed_p, _discharge)
traces.on_staging(placed_p, merge.watch)
lowering.lower_with_devices(placed_p, bridge.lower)
