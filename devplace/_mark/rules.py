"""The rules of `placed`. Each transforms the program's jaxpr and binds again.

So derivatives are made by JAX's own rules, inside the region that they belong to, and the
splitter only ever sees the finished program.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax

from devplace._compat import jaxprs, lowering, traces, transforms
from devplace._compat.types import Array, Axis, Eqn, Jaxpr
from devplace._core import avals, sites, survey
from devplace._core.primitives import placed_p, transfer_p
from devplace._core.program import Program
from devplace._core.sites import Location
from devplace._core.surgery import fix_inputs
from devplace._core.survey import Trait
from devplace._mark import merge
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

    derived, nonzero_out = program.memo(("jvp", nonzero), build)
    outputs, count = derived(*primals, *_select(tangents, nonzero)), len(program.left_in_place)
    return outputs[:count], _with_zeros(program, nonzero_out, outputs[count:])


def _turns_linear(program: Program, nonzero_out: Sequence[bool]) -> bool:
    return program.linear or (any(nonzero_out) and program.reverse_only is not None)


class _Halves:
    """A program cut in two, with residuals from the first half to the second."""

    def __init__(
        self,
        program: Program,
        halves: transforms.Halves,
        in_place_now: Sequence[bool],
        home: Location | None,
        linear: bool,
    ) -> None:
        now, later, self.later_outputs, forwarded = halves
        consts, self._count = program.jaxpr.consts, len(in_place_now)
        if Trait.TRANSFERS in survey.survey(program.jaxpr).traits:
            later = _following(later, [f is None for f in forwarded])
        # A constant that became a residual would be sent again at each call.
        fixed = {
            i: jaxprs.trace(functools.partial(list, [consts[f]]), [])
            for i, f in enumerate(forwarded)
            if f is not None and f < len(consts)
        }
        made = [i for i, f in enumerate(forwarded) if f is None]
        fixed |= _of_tables(now, {i: k for k, i in enumerate(made, self._count)})
        kept = [i not in fixed for i in made]
        if not all(kept):
            now = jaxprs.without_dead_code(now, [True] * self._count + kept)
        self._sources = [
            None if f is None else f - len(consts)
            for i, f in enumerate(forwarded)
            if i not in fixed
        ]
        self.now = _known_part(program, now, [*in_place_now, *[True] * sum(kept)])
        in_place_later = _select(program.left_in_place, self.later_outputs)
        self.later = program.derive(
            fix_inputs(later, fixed), in_place_later, home=home, linear=linear
        )

    def run_now(self, args: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        outputs = self.now(*args) if self.now.jaxpr.outvars or self.now.jaxpr.effects else []
        computed = iter(outputs[self._count :])
        return outputs[: self._count], [
            next(computed) if i is None else args[i] for i in self._sources
        ]


def _of_tables(jaxpr: Jaxpr, outputs: dict[int, int]) -> dict[int, Jaxpr]:
    """A jaxpr for each large output that depends on constants alone, to be hoisted like a table."""
    if Trait.TABLES not in survey.survey(jaxpr).traits:
        return {}
    parts = {
        i: jaxprs.constant_part(jaxpr, k)
        for i, k in outputs.items()
        if avals.nbytes(jaxpr.out_avals[k]) >= avals.TABLE_BYTES
    }
    return {i: part for i, part in parts.items() if part is not None}


def _known_part(program: Program, jaxpr: Jaxpr, in_place: Sequence[bool]) -> Program:
    """What can run before the tangents are known. If there are any, `backward` is for them."""
    if not program.linear:
        return program.derive(jaxpr, in_place)
    tag = program.tag and dataclasses.replace(program.tag, backward=None)
    return program.derive(jaxpr, in_place, tag=tag, linear=False, reverse_only=None)


def _following(jaxpr: Jaxpr, residuals: Sequence[bool]) -> Jaxpr:
    """Let work follow each residual that followed a transfer, as the forward pass did."""

    def follow(*args: Array) -> list[Array]:
        marked = [
            transfer_p.bind(x, x, to=None) if is_residual and avals.is_array(x.aval) else x
            for x, is_residual in zip(args, residuals, strict=False)
        ]
        return jaxprs.evaluate(jaxpr, *marked, *args[len(marked) :])

    return jaxprs.trace(follow, jaxpr.in_avals)


def _forward_home(program: Program, args: Sequence[Array]) -> Location | None:
    """The home of a call that is made now, for its backward pass to have too."""
    arrays = [traces.concrete(x) for x in args]
    if any(x is None for x in arrays):
        return program.home
    return homes.of_call(program, [sites.locate(x) for x in arrays])


def _linearize(
    is_vjp: bool, nonzero: Sequence[bool], *primals: Array, program: Program, **_: object
) -> Any:
    home = _forward_home(program, primals)

    def build() -> _Halves:
        halves = transforms.linearize(program.jaxpr, nonzero, is_vjp)
        return _Halves(
            program, halves, program.left_in_place, home, _turns_linear(program, halves[2])
        )

    halves = program.memo(("linearize", tuple(nonzero), is_vjp, home), build)
    outputs, residuals = halves.run_now(primals)

    def linear(residuals: Sequence[Array], *tangents: Array) -> list[Array]:
        results = halves.later(*residuals, *map(transforms.instantiate, _select(tangents, nonzero)))
        return _with_zeros(program, halves.later_outputs, results)

    return transforms.linearization(outputs, halves.later_outputs, residuals, linear)


def _partial_eval(partial: Any, *tracers: Any, program: Program, **_: object) -> list[Array]:
    unknown = tuple(not t.pval.is_known() for t in tracers)
    known = [t.pval.get_known() for t in _select(tracers, unknown, False)]
    home = _forward_home(program, known) if known else program.home

    def build() -> _Halves:
        halves = transforms.partial_eval(program.jaxpr, unknown)
        return _Halves(
            program, halves, _select(program.left_in_place, halves[2], False), home, program.linear
        )

    halves = program.memo(("partial_eval", unknown, home), build)
    outputs, residuals = halves.run_now(known)
    later = transforms.stage_unknown(
        partial,
        placed_p,
        residuals,
        _select(tracers, unknown),
        halves.later.jaxpr,
        **halves.later.params,
    )
    return _merge(halves.later_outputs, outputs, later)


def _transpose(cotangents: Sequence[Array], *args: Array, program: Program, **_: object) -> Any:
    operands, key = transforms.transpose_operands(args, cotangents)

    def build() -> tuple[Program, Any]:
        jaxpr, tree = transforms.transpose(program.jaxpr, key)
        tag = program.tag and program.tag.transposed()
        return program.derive(
            jaxpr, [False] * len(jaxpr.outvars), tag=tag, linear=False, reverse_only=None
        ), tree

    transposed, tree = program.memo(("transpose", key), build)
    return transforms.accumulate(args, tree, transposed(*operands))


def _batch(
    axis: Axis, args: Sequence[Array], dims: Sequence[int | None], *, program: Program, **_: object
) -> Any:
    def build() -> tuple[Program, Sequence[Array]]:
        if program.linear and "custom_lin" in survey.survey(program.jaxpr).primitives:
            raise program.no_forward_mode()
        jaxpr, out_dims = transforms.batch(program.jaxpr, axis, dims)
        return program.derive(jaxpr, program.left_in_place), out_dims

    batched, out_dims = program.memo(("batch", axis, tuple(dims)), build)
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
        known, staged, unknown, made, residuals = transforms.checkpoint_call(
            eqn, program.jaxpr, *policy_and_flags
        )
    in_place = _select(program.left_in_place, unknown, False)
    in_place += [True] * (len(known.outvars) - len(in_place))
    known = _rebound(known, program, lambda j: _known_part(program, j, in_place))
    staged = _rebound(
        staged, program, lambda j: program.derive(j, _select(program.left_in_place, made))
    )
    return known, staged, unknown, made, residuals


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

    outputs = program.memo("discharge", build)(*args)
    return _merge(refs, [None] * len(refs), outputs[count:]), outputs[:count]


def _lower_types(*args: Array, program: Program, **_: object) -> list[Array]:
    """Replace JAX's high-level primitives by the ordinary ones that they stand for."""

    def build() -> Program:
        return program.derive(transforms.lower_high_types(program.jaxpr), program.left_in_place)

    return program.memo("low", build)(*args)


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
