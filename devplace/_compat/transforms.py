"""JAX's transformations of a jaxpr, in one shape for all versions, and their rule tables.

jvp(jaxpr, [True])                # { x -> sin x }  becomes  { x, t -> sin x, t * cos x }
linearize(jaxpr, [True], True)    # or the halves  { x -> sin x, cos x }  and  { c, t -> t * c }
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.extend.core
import jax.interpreters.ad
import jax.interpreters.batching
from jax.experimental.checkify import Error
from jax.extend import source_info_util
from jax.interpreters import partial_eval as public_pe

from devplace._compat import jaxprs, traces
from devplace._compat.private import ad, batching, checkify, core, discharge, effects, pe
from devplace._compat.types import Array, Atom, Aval, Eqn, Jaxpr, Params, Primitive, Tree

_Open: Any = jax.extend.core.Jaxpr
Zero = jax.interpreters.ad.Zero
define_linear = jax.interpreters.ad.deflinear2
instantiate = jax.interpreters.ad.instantiate_zeros


batchers = jax.interpreters.batching.fancy_primitive_batchers
checkers = checkify.error_checks
custom_partial_evals: dict[Primitive, Any] = public_pe.partial_eval_jaxpr_custom_rules
dce_rules: dict[Primitive, Any] = public_pe.dce_rules
jvps = jax.interpreters.ad.primitive_jvps
linearizations = ad.primitive_linearizations
partial_evals = public_pe.custom_partial_eval_rules
simple_transposes = jax.interpreters.ad.primitive_transposes
transposes = ad.fancy_transposes


def lower_high_types(jaxpr: Jaxpr) -> Jaxpr:
    """Replace JAX's high-level primitives by the ordinary ones that they stand for."""
    return pe.lower_jaxpr2(jaxpr)


def jvp(jaxpr: Jaxpr, nonzero: Sequence[bool]) -> tuple[Jaxpr, list[bool]]:
    return ad.jvp_jaxpr(jaxpr, nonzero, False)


def batch(jaxpr: Jaxpr, axis: Any, dims: Sequence[int | None]) -> tuple[Jaxpr, Sequence[Any]]:
    return batching.batch_jaxpr2(jaxpr, axis, tuple(dims))


class Halves(NamedTuple):
    """A jaxpr cut in two. Residuals are the last outputs of `now` and first inputs of `later`."""

    now: Jaxpr
    later: Jaxpr
    later_outputs: Sequence[bool]
    """Which of the whole's outputs, or of their tangents, `later` gives."""
    forwarded: Sequence[int | None]
    """For each residual, None if `now` gives it, else its index in `consts` and then the inputs."""
    consts: Sequence[Array]


def linearize(jaxpr: Jaxpr, nonzero: Sequence[bool], is_vjp: bool) -> Halves:
    primal, _, nonzero_out, forwarded, tangent = ad.linearize_jaxpr(jaxpr, nonzero, is_vjp=is_vjp)
    # Newer versions take some residuals after the tangents.
    late = len(tangent.invars) - len(forwarded) - sum(nonzero)
    if late:
        to_front = [True] * len(forwarded) + [False] * sum(nonzero) + [True] * late
        tangent = pe.move_binders_to_front(tangent, to_front)
    return Halves(primal, tangent, nonzero_out, [*forwarded, *[None] * late], jaxpr.consts)


def linearization(
    outputs: list[Any], nonzero: Sequence[bool], residuals: list[Any], linear: Callable[..., Any]
) -> tuple[Any, ...]:
    """What a linearization rule returns. `linear` takes the residuals, then the tangents."""
    if jax.__version_info__ >= (0, 11, 1):  # There is a place for structured residuals.
        return outputs, nonzero, residuals, None, lambda res, _, *tangents: linear(res, *tangents)
    return outputs, nonzero, residuals, linear


def partial_eval(jaxpr: Jaxpr, unknown: Sequence[bool]) -> Halves:
    known, later, unknown_out, _, forwarded = pe.partial_eval_jaxpr_nounits_fwd(
        jaxpr, tuple(unknown), instantiate=False
    )
    return Halves(known, later, unknown_out, forwarded, jaxpr.consts)


def known_values(tracers: Sequence[Any]) -> tuple[tuple[bool, ...], list[Array]]:
    """Which operands of a partial evaluation are unknown, and the values of the others."""
    unknown = tuple(not t.pval.is_known() for t in tracers)
    return unknown, [t.pval.get_known() for t in tracers if t.pval.is_known()]


def stage_unknown(
    partial: Any,
    primitive: Any,
    residuals: list[Any],
    unknown: list[Any],
    jaxpr: Jaxpr,
    params: Params,
) -> list[Any]:
    """Record, in a partial evaluation, an equation that runs `jaxpr` later."""
    inputs = [*map(partial.new_instantiated_const, residuals), *unknown]
    blanks = map(public_pe.PartialVal.unknown, jaxpr.out_avals)
    outputs = [public_pe.JaxprTracer(partial, blank, None) for blank in blanks]
    effs, source = core.positional_effects(jaxpr), source_info_util.current()
    eqn = pe.new_eqn_recipe(partial, inputs, outputs, primitive, params, effs, source)
    for output in outputs:
        output.recipe = eqn
    if effects.partial_eval_kept_effects.filter_in(jaxpr.effects):
        partial.effect_handles.append(pe.EffectHandle(inputs, eqn))
    return outputs


def transpose_operands(args: Sequence[Any], cotangents: Sequence[Any]) -> tuple[list[Array], Any]:
    """The flat operands of a transposed jaxpr, and a hashable key that `transpose` takes."""
    known, specs = ad.project_accums(args)
    operands, tree = jax.tree.flatten((known, cotangents))
    return operands, (specs, tree, tuple(map(jax.typeof, operands)))


def cotangent_positions(key: Any) -> range:
    """Where the cotangents are among those operands."""
    _, tree, types = key
    return range(tree.children()[0].num_leaves, len(types))


def transpose(jaxpr: Jaxpr, key: Any) -> tuple[Jaxpr, Tree]:
    specs, in_tree, avals = key

    def backward(known: Any, cotangents: Any) -> Any:
        args = ad.unproject_accums(specs, known)
        logs = ad.backward_pass3(jaxpr.jaxpr, True, jaxpr.consts, args, cotangents)
        return [x.freeze() if isinstance(x, ad.ValAccum) else None for x in args], logs

    return jaxprs.trace_trees(backward, in_tree, avals)


def backward_pass(jaxpr: Jaxpr, args: Sequence[Any], cotangents: Sequence[Any]) -> Any:
    """Transpose an open jaxpr on the spot, as a transpose rule. `args` begin with its constants."""
    count = len(jaxpr.constvars)
    return ad.backward_pass3(jaxpr, False, args[:count], args[count:], cotangents)


def accumulate(args: Sequence[Any], out_tree: Any, results: Sequence[Any]) -> Any:
    """Hand a transposed jaxpr's results to the backward pass; a transpose rule returns this."""
    cotangents, logs = jax.tree.unflatten(out_tree, results)
    for arg, cotangent in zip(args, cotangents, strict=True):
        if isinstance(arg, ad.ValAccum):
            arg.accum(cotangent)
    return logs


def dce_call(eqn: Eqn, jaxpr: Jaxpr, *usage: Any) -> tuple[list[bool], Eqn | None]:
    """JAX's rule for a call of `jaxpr`; the new equation has the new one as `call_jaxpr`."""
    rule: Any = public_pe.dce_jaxpr_closed_call_rule  # Its parameters differ by version.
    return rule(*usage, eqn.replace(params={"call_jaxpr": jaxpr}))


def checkpoint_call(eqn: Eqn, jaxpr: Jaxpr, *policy_and_flags: Any) -> tuple[Any, ...]:
    """JAX's rule for splitting a call under `jax.checkpoint`; `call_jaxpr` as in `dce_call`."""
    call, rule = eqn.replace(params={"call_jaxpr": jaxpr}), pe.closed_call_partial_eval_custom_rule
    return rule("call_jaxpr", lambda *args: args[-2:], *policy_and_flags, call)


def check_arguments(args: Sequence[Any]) -> tuple[Sequence[Any], Any, Any, Sequence[Any]]:
    """Split a checkify rule's arguments: context (or none), error, enabled errors, operands."""
    at = next(i for i, arg in enumerate(args) if isinstance(arg, Error))
    return args[:at], args[at], args[at + 1], args[at + 2 :]


def check(
    jaxpr: Jaxpr, context: Sequence[Any], enabled: Any, error: Any, args: Sequence[Any]
) -> Any:
    """Evaluate a jaxpr under checkify. A checkify rule returns this."""
    return checkify.checkify_jaxpr(*context, jaxpr, enabled, error, *args)


def on_discharge(primitive: Any, rule: Callable[..., Any]) -> None:
    """Register `rule(*operands, program=...)`, whatever JAX passes before the operands."""

    def adapted(*args: Any, program: Any, **_: Any) -> Any:
        return rule(*args[len(args) - len(program.jaxpr.invars) :], program=program)

    discharge.register_discharge_rule(primitive)(adapted)


def passing_residuals(
    funs: Sequence[Any], params: Params, save: Callable[[Any], Any], restore: Callable[[Any], Any]
) -> tuple[list[Any], Params]:
    """A `custom_vjp` call, with each residual passed through `save` and later through `restore`.

    JAX leaves a residual that is also an operand out of the forward rule's results, and notes its
    position in `out_trees`. Here it is put back, since what is saved in its place is another array.
    """
    (primal, forward, backward), out_trees = funs, params["out_trees"]

    def saving(inner: Callable[..., Any], *flagged: Any) -> list[Any]:
        results, operands = iter(inner(*flagged)), flagged[::2]
        saved = [next(results) if i is None else operands[i] for i in out_trees()[2]]
        return [*(save(x) if isinstance(x, jax.Array) else x for x in saved), *results]

    def restoring(inner: Callable[..., Any], *args: Any) -> Any:
        count = len(out_trees()[2])
        saved = (restore(x) if isinstance(x, jax.Array) else x for x in args[:count])
        return inner(*saved, *args[count:])

    def none_left_out() -> tuple[Any, Any, list[None]]:
        results, saved, positions = out_trees()
        return results, saved, [None] * len(positions)

    funs = [primal, traces.around(forward, saving), traces.around(backward, restoring)]
    return funs, dict(params, out_trees=none_left_out)


def staged_call(x: object) -> Jaxpr | None:
    """The body of the custom-derivative call that gave a tracer, if that call was staged."""
    while isinstance(x, jax.core.Tracer) and not isinstance(x, public_pe.DynamicJaxprTracer):
        x = getattr(x, "val", None)
    eqn = x.parent if isinstance(x, public_pe.DynamicJaxprTracer) else None
    return None if eqn is None else eqn.params.get("call_jaxpr")


def pruned(jaxpr: Jaxpr, eqn: Eqn, outputs: Sequence[Atom]) -> Eqn:
    """One of a jaxpr's equations, with only the work and operands that some outputs need."""
    operands = dict.fromkeys(jaxprs.variables(eqn.invars))
    info = jaxpr.jaxpr.debug_info.with_unknown_names()
    alone = _Open([], [*operands], [*outputs], [eqn], debug_info=info)
    return cast(Eqn, public_pe.dce_jaxpr(alone, [True] * len(outputs))[0].eqns[0])


def to_front(x: Array, dim: int | None, axis: Any) -> Array:
    """An array with the batch axis first. One that has none is broadcast."""
    return jax.interpreters.batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)


def batched(aval: Aval, axis: Any) -> Aval:
    return cast(Aval, jax.extend.core.unmapped_aval(axis.size, 0, aval, axis.explicit_mesh_axis))


def one_example(aval: Aval) -> Aval:
    return cast(Aval, jax.extend.core.mapped_aval(aval.shape[0], 0, aval))
