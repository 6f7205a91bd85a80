"""How JAX's transformations (`grad`, `vmap` and the rest) treat the primitive `placed`.

Each rule here has JAX transform the jaxpr inside the program, and binds `placed` again around the
result. So a region's derivative is made by JAX's own rules and is a region too, and the planner
only ever sees the finished program.

    vmap of placed[on("cpu") { svd }]    is    placed[on("cpu") { vmap of svd }]
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax

from devplace._compat import experimental, jaxprs, lowering, traces, transforms
from devplace._compat.types import Array, Atom, Axis, Eqn, Jaxpr, LoweringContext, Tree
from devplace._core import avals, operations, sites, surgery, survey
from devplace._core.options import NO_OPTIONS
from devplace._core.primitives import placed_p
from devplace._core.program import Program
from devplace._core.sites import Location
from devplace._core.survey import Trait
from devplace._on import merge, residuals, runner
from devplace._on.binds import leaves_results, refuse_containers
from devplace._on.halves import Halves, known_part
from devplace._on.scope import Scope
from devplace._run import homes, launch
from devplace._run.execute import bridge

T = TypeVar("T")
Tangent = Array | transforms.Zero


def _impl(*args: Array, program: Program, **_: object) -> list[Array]:
    is_callback = operations.of(program.name).kind is operations.Kind.CALLBACK
    if is_callback and [eqn.primitive.name for eqn in program.jaxpr.eqns] == [program.name]:
        return jaxprs.evaluate(program.jaxpr, *args)  # Eagerly these are plain Python.
    return launch.load(program, args)(args)


def _derived(program: Program, key: Hashable, build: Callable[[], T]) -> T:
    """What a rule makes of a program. The runner is among the settings that key the memo."""
    with runner.deciding():
        return program.memo(key, build)


def _select(items: Sequence[T], mask: Sequence[bool], keep: bool = True) -> list[T]:
    return [item for item, flag in zip(items, mask, strict=True) if flag == keep]


def _merge(mask: Sequence[bool], if_false: Sequence[T], if_true: Sequence[T]) -> list[T]:
    sources = iter(if_false), iter(if_true)
    return [next(sources[flag]) for flag in mask]


def _with_zeros(
    program: Program, nonzero: Sequence[bool], tangents: Sequence[Array]
) -> Sequence[Tangent]:
    """A tangent for every output, given those that are not known to be zero."""
    types = _select(program.jaxpr.out_avals, nonzero, False)
    zeros: list[Tangent] = [transforms.Zero(aval.to_tangent_aval()) for aval in types]
    return _merge(nonzero, zeros, tangents)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, program: Program, **_: object
) -> tuple[Sequence[Array], Sequence[Tangent]]:
    nonzero = tuple(type(t) is not transforms.Zero for t in tangents)

    def build() -> tuple[Program, list[bool]]:
        jaxpr, nonzero_out = transforms.jvp(program.jaxpr, nonzero)
        in_place = [*program.left_in_place, *_select(program.left_in_place, nonzero_out)]
        linear = _turns_linear(program, nonzero_out)
        return program.derive(jaxpr, in_place, linear=linear), nonzero_out

    derived, nonzero_out = _derived(program, ("jvp", nonzero), build)
    outputs, count = derived(*primals, *_select(tangents, nonzero)), len(program.left_in_place)
    return outputs[:count], _with_zeros(program, nonzero_out, outputs[count:])


def _turns_linear(program: Program, nonzero_out: Sequence[bool]) -> bool:
    """Whether the derivative is one that can only be transposed, as with `backward=`."""
    return program.linear or (any(nonzero_out) and program.reverse_only is not None)


def _forward_home(program: Program, args: Sequence[Array]) -> Location | None:
    """The home of a call that is made now, for its backward pass to have too."""
    arrays = [traces.concrete(x) for x in args]
    if any(x is None for x in arrays):
        return program.home
    return homes.of_call(program, [sites.locate(x) for x in arrays])


def _linearize(
    is_vjp: bool, nonzero: Sequence[bool], *primals: Array, program: Program, **_: object
) -> tuple[object, ...]:
    """Run the forward pass, and give JAX the linear program that it will transpose."""
    home, is_eager = _forward_home(program, primals), not traces.is_staging()

    def build() -> Halves:
        found = transforms.linearize(residuals.parking_each_trip(program), nonzero, is_vjp)
        stays = program.tag is None or leaves_results(program.tag, is_staged=True)
        tangents = [left and stays for left in _select(program.left_in_place, found.later_outputs)]
        in_place = program.left_in_place, tangents
        linear = _turns_linear(program, found.later_outputs)
        return Halves(program, found, in_place, home, linear, is_eager)

    halves = _derived(program, ("linearize", tuple(nonzero), is_vjp, home, is_eager), build)
    outputs, saved = halves.run_now(primals)

    def linear(saved: Sequence[Array], *tangents: Array) -> Sequence[Tangent]:
        results = halves.later(*saved, *map(transforms.instantiate, _select(tangents, nonzero)))
        return _with_zeros(program, halves.later_outputs, results)

    return transforms.linearization(outputs, halves.later_outputs, saved, linear)


def _partial_eval(partial: object, *tracers: Array, program: Program, **_: object) -> list[Array]:
    """Run what needs only the known operands, and stage the rest for later."""
    unknown, known = transforms.known_values(tracers)
    home = _forward_home(program, known) if known else program.home
    is_eager = not traces.is_staging()

    def build() -> Halves:
        found = transforms.partial_eval(residuals.parking_each_trip(program), unknown)
        in_place = [_select(program.left_in_place, found.later_outputs, f) for f in (False, True)]
        return Halves(program, found, in_place, home, program.linear, is_eager)

    halves = _derived(program, ("partial_eval", unknown, home, is_eager), build)
    outputs, saved = halves.run_now(known)
    later, operands = halves.later, _select(tracers, unknown)
    staged = transforms.stage_unknown(partial, placed_p, saved, operands, later.jaxpr, later.params)
    return _merge(halves.later_outputs, outputs, staged)


def _transpose(cotangents: Sequence[Array], *args: Array, program: Program, **_: object) -> object:
    operands, key = transforms.transpose_operands(args, cotangents)

    def build() -> tuple[Program, Tree]:
        jaxpr, tree = transforms.transpose(program.jaxpr, key)
        if Trait.TRANSFERS in survey.survey(jaxpr).traits:
            jaxpr = surgery.just_in_time(jaxpr, transforms.cotangent_positions(key))
        tag = program.tag and program.tag.transposed()
        return program.derive(jaxpr, tag=tag, linear=False, reverse_only=None), tree

    transposed, tree = _derived(program, ("transpose", key), build)
    return transforms.accumulate(args, tree, transposed(*operands))


def _batch(
    axis: Axis, args: Sequence[Array], dims: Sequence[int | None], *, program: Program, **_: object
) -> tuple[list[Array], Sequence[int | None]]:
    def build() -> tuple[Program, Sequence[int | None]]:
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
    """Drop the outputs that nothing reads, and the work and inputs behind them."""
    *liveness, eqn = rest
    program = eqn.params["program"]
    used_inputs, call = transforms.dce_call(eqn, program.jaxpr, used, *liveness)
    if call is None:
        return used_inputs, None
    in_place = _select(program.left_in_place, used)
    return used_inputs, _rebound(call, program, lambda jaxpr: program.derive(jaxpr, in_place))


def _split_checkpoint(*args: Any) -> tuple[Eqn, Eqn, Sequence[bool], Sequence[bool], list[Atom]]:
    """Split a program under `jax.checkpoint`: what runs now, and what the backward pass runs."""
    *policy_and_flags, eqn = args
    program = eqn.params["program"]
    with jax.enable_x64(program.x64):
        known, staged, unknown, made, saved = transforms.checkpoint_call(
            eqn, program.jaxpr, *policy_and_flags
        )
    in_place = _select(program.left_in_place, unknown, False)
    count = len(known.outvars) - len(in_place)

    def first(jaxpr: Jaxpr) -> Program:
        jaxpr = residuals.saving(program, jaxpr, count)
        return known_part(program, jaxpr, [*in_place, *[True] * count])

    def second(jaxpr: Jaxpr) -> Program:
        jaxpr = residuals.restoring(program, jaxpr, count)
        return program.derive(jaxpr, _select(program.left_in_place, made))

    return _rebound(known, program, first), _rebound(staged, program, second), unknown, made, saved


def _remat(
    split: experimental.Split, *args: Array, program: Program, **_: object
) -> tuple[list[Array], list[Array], experimental.Again]:
    """The same for JAX's next `jax.checkpoint`, which splits a program while it is traced."""
    with jax.enable_x64(program.x64):
        forward, again = split(program.jaxpr)
        count, in_place = len(program.left_in_place), program.left_in_place
        saved = len(forward.outvars) - count
        forward = residuals.saving(program, forward, saved)
        again = residuals.restoring(program, again, saved)
    outputs = program.derive(forward, [*in_place, *[True] * saved])(*args)
    return outputs[:count], outputs[count:], program.derive(again, in_place)


def _checkify(*args: object, program: Program, **_: object) -> object:
    context, error, enabled, operands = transforms.check_arguments(args)
    if program.tag and "custom_vjp_call" in survey.survey(program.jaxpr).primitives:
        # JAX can differentiate a checked `custom_vjp` only if it is never put in a jaxpr.
        with jax.enable_x64(program.x64), Scope(program.tag):
            return transforms.check(program.jaxpr, context, enabled, error, operands)
    leaves, tree = jax.tree.flatten((error, operands))
    check = functools.partial(transforms.check, program.jaxpr, context, enabled)
    with jax.enable_x64(program.x64):
        jaxpr, out_tree = jaxprs.trace_trees(check, tree, [*map(jax.typeof, leaves)])
    flags = [False] * (len(jaxpr.outvars) - len(program.left_in_place))
    return out_tree.unflatten(program.derive(jaxpr, [*flags, *program.left_in_place])(*leaves))


def _discharge(
    *args: Array, program: Program, **_: object
) -> tuple[list[Array | None], list[Array]]:
    """Run the program on arrays in place of `Ref`s. Gives their new values, and its outputs."""
    refs = [jaxprs.is_ref(aval) for aval in program.jaxpr.in_avals]
    count = len(program.left_in_place)

    def build() -> Program:
        in_place = [*program.left_in_place, *[False] * sum(refs)]
        return program.derive(jaxprs.without_refs(program.jaxpr), in_place)

    outputs = _derived(program, "discharge", build)(*args)
    return _merge(refs, [None] * len(refs), outputs[count:]), outputs[:count]


def _lower_types(*args: Array, program: Program, **_: object) -> list[Array]:
    """Replace JAX's high-level primitives and types by the ordinary ones that they stand for."""
    jaxpr = program.jaxpr
    refuse_containers(program.name, (), [jaxpr])  # A custom rule may have brought one to light.
    counts = [len(aval.lo_ty()) if aval.is_high else 1 for aval in jaxpr.out_avals]

    def build() -> Program:
        pairs = zip(program.left_in_place, counts, strict=True)
        in_place = [is_left for is_left, count in pairs for _ in range(count)]
        return program.derive(transforms.lower_high_types(jaxpr), in_place)

    parts: list[Array] = []
    for aval, x in zip(jaxpr.in_avals, args, strict=True):
        parts += aval.lower_val(x) if aval.is_high else [x]
    results = iter(_derived(program, "low", build)(*parts))
    return [
        aval.raise_val(*itertools.islice(results, count)) if aval.is_high else next(results)
        for aval, count in zip(jaxpr.out_avals, counts, strict=True)
    ]


def _lower(ctx: LoweringContext, *args: object, program: Program, **_: object) -> Sequence[object]:
    program.refuse_budgets_beyond(NO_OPTIONS)
    # A plan takes and gives the data of a custom dtype, which is all that XLA sees of it anyway.
    return bridge.lower(lowering.retyped(ctx, avals.stored), *args, program=program)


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
experimental.on_remat(placed_p, _remat)
traces.on_staging(placed_p, merge.watch)
lowering.lower_with_devices(placed_p, _lower)
