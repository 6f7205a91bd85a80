"""Making, reading and evaluating jaxprs. A `Jaxpr` here is always a closed one."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeGuard

import jax
import jax.extend.core
from jax.extend import linear_util, source_info_util
from jax.interpreters import ad, partial_eval
from jax.interpreters.mlir import lower_fun

from devplace._compat import private
from devplace._compat.private import core, discharge, effects, mlir, pe
from devplace._compat.types import Array, Atom, Aval, Effect, Eqn, Jaxpr, Params

_Closed: Any = jax.extend.core.ClosedJaxpr

Literal = jax.extend.core.Literal
Primitive: Any = jax.extend.core.Primitive
zeros = ad.zeros_like_aval

_CALL_BODIES = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "linear_call": "callee",
    "custom_vmap_call": "call",
    "remat_opt": "fwd_jaxpr",
}


def trace(fun: Callable[..., Sequence[Any]], avals: Sequence[Aval]) -> Jaxpr:
    """Trace a function of flat arguments and results, without caching."""
    flat = linear_util.wrap_init(
        lambda *args: list(fun(*args)),
        debug_info=jax.api_util.debug_info("devplace", fun, (), {}).with_unknown_names(),
    )
    jaxpr, _, consts = partial_eval.trace_to_jaxpr_dynamic(flat, list(avals))
    return _Closed(jaxpr, consts)


def trace_operation(primitive: Any, avals: Sequence[Aval], params: Params) -> Jaxpr:
    """The jaxpr of one `bind`."""

    def bind(*args: Any) -> Sequence[Any]:
        result = primitive.bind(*args, **params)
        return result if primitive.multiple_results else [result]

    return trace(bind, avals)


def evaluate(jaxpr: Jaxpr, *args: Any) -> list[Array]:
    return jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *args)


def apply(primitive: Any, args: Sequence[Any], params: Params) -> list[Array]:
    """Bind a primitive with the parameters of its equation."""
    result = primitive.bind(*args, **primitive.get_bind_params(params))
    return list(result) if primitive.multiple_results else [result]


def located_at(eqn: Eqn) -> Any:
    """A context in which new equations take this one's line and named scopes."""
    info = eqn.source_info
    names = source_info_util.current_name_stack() + info.name_stack
    return source_info_util.user_context(
        info.traceback if _has_line(eqn) else None, name_stack=names
    )


def _has_line(eqn: Eqn) -> bool:
    return any(private.source_info.user_frames(eqn.source_info.traceback))


def evaluate_here(jaxpr: Jaxpr, *args: Any) -> list[Array]:
    """As `evaluate`, but equations that have no line of the user's take the current one."""
    lines = any(map(_has_line, jaxpr.eqns))
    return jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *args, propagate_source_info=lines)


def is_jaxpr(x: object) -> TypeGuard[Jaxpr]:
    return isinstance(x, jax.extend.core.Jaxpr | _Closed)


def close(jaxpr: Any) -> Jaxpr:
    return jaxpr if hasattr(jaxpr, "consts") else _Closed(jaxpr, ())


def duplicate(jaxpr: Any) -> Any:
    """An equal jaxpr that does not keep the given object alive."""
    if hasattr(jaxpr, "consts"):
        return _Closed(jaxpr.jaxpr.replace(), jaxpr.consts)
    return jaxpr.replace()


def in_params(params: Params) -> Iterator[Any]:
    """The jaxprs, open or closed, among an equation's parameters."""
    for value in params.values():
        yield from filter(is_jaxpr, value if isinstance(value, tuple) else (value,))


def call_body(eqn: Eqn) -> tuple[Jaxpr, list[Atom]] | None:
    """What a call-like equation runs and on which operands, or None if it is not a call."""
    name, params = eqn.primitive.name, eqn.params
    body: Any = params.get(_CALL_BODIES.get(name, "call_jaxpr"))
    if is_jaxpr(body) and len(body.invars) == len(eqn.invars):
        return close(body), eqn.invars
    if name == "custom_linear_solve":
        lengths = params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        operands = eqn.invars[start : start + lengths.solve] + eqn.invars[sum(lengths) :]
        return params["jaxprs"].solve, operands
    expansion = _library_expansion(eqn)
    return None if expansion is None else (expansion, eqn.invars)


def high_expansion(eqn: Eqn) -> Jaxpr | None:
    """The code that one of JAX's high-level primitives stands for, such as `custom_root`'s solver.

    JAX puts that code in its place only after differentiation. Until then no parameter shows it.
    """
    types = [v.aval for v in eqn.invars]
    if eqn.primitive.name != "call_hi_primitive" or any(map(is_box, types)):
        return None
    with eqn.ctx.manager:
        # Inside a `shard_map` the code may name the axes, though nothing is being mapped now.
        mesh = jax.sharding.get_abstract_mesh()
        with core.extend_axis_env_nd([(name, mesh.shape[name]) for name in mesh.manual_axes]):
            return pe.lower_jaxpr2(trace_operation(eqn.primitive, types, eqn.params))


def is_box(aval: Aval) -> bool:
    """Whether this is the type of a mutable container, whose contents may change their types."""
    return getattr(aval, "has_qdd", False)


def _library_expansion(eqn: Eqn) -> Jaxpr | None:
    """The JAX code behind another library's primitive, which may hide regions in its parameters."""
    rule: Any = getattr(mlir._lowerings.get(eqn.primitive), "rule", None)
    code, cell = _lower_fun_shape()
    if getattr(rule, "__code__", None) is not code:
        return None
    fun = rule.__closure__[cell].cell_contents
    module = getattr(getattr(fun, "func", fun), "__module__", None) or "jax"
    if module.partition(".")[0] in ("jax", "devplace") or has_platform_rule(eqn.primitive):
        return None
    with eqn.ctx.manager:
        types = [v.aval for v in eqn.invars]
        body = trace(lambda *args: jax.tree.leaves(fun(*args, **eqn.params)), types)
        return body if any(map(is_ref, types)) else without_refs(body)


@functools.cache
def _lower_fun_shape() -> tuple[object, int]:
    """The code of the rules that `lower_fun` makes, and which of their cells holds the function.

    Both are read off a sample, so they depend on no name inside JAX.
    """
    sample: Any = lower_fun(close)
    return sample.__code__, [cell.cell_contents is close for cell in sample.__closure__].index(True)


def has_only_jaxs_rules(eqn: Eqn) -> bool:
    """Whether a call with a custom derivative is one of JAX's own, such as `jax.nn.relu`."""
    rules = [p for p in eqn.params.values() if isinstance(p, linear_util.WrappedFun)]
    files = [rule.debug_info.func_filename or "" for rule in rules]
    return bool(files) and all(file.startswith(jax.__path__[0] + os.sep) for file in files)


def has_only_impl(primitive: Any) -> bool:
    """Whether a primitive can run eagerly but cannot be compiled."""
    has_rule = primitive in mlir._lowerings or has_platform_rule(primitive)
    own = vars(primitive)
    return "impl" in own and not has_rule and "to_lojax" not in own and "is_high" not in own


def has_platform_rule(primitive: Any) -> bool:
    return any(primitive in rules for rules in list(mlir._platform_specific_lowerings.values()))


def scan_counts(eqn: Eqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" in eqn.params:
        consts, carry, _ = eqn.params["ft_in"].unpack()
        return len(consts), len(carry)
    return eqn.params["num_consts"], eqn.params["num_carry"]


def without_dead_code(jaxpr: Jaxpr, used: Sequence[bool]) -> Jaxpr:
    """Drop unused outputs and the equations behind them. All inputs stay."""
    keep = [False] * len(jaxpr.consts) + [True] * len(jaxpr.invars)
    live, used_consts, _ = partial_eval.dce_jaxpr_consts(jaxpr.jaxpr, list(used), keep)
    return _Closed(live, [c for c, u in zip(jaxpr.consts, used_consts, strict=True) if u])


def used_inputs(jaxpr: Jaxpr) -> list[bool]:
    """For each input, whether a result or an effect depends on it."""
    return partial_eval.dce_jaxpr_consts(jaxpr.jaxpr, [True] * len(jaxpr.outvars))[2]


def named_like(jaxpr: Jaxpr, other: Jaxpr) -> Jaxpr:
    """A jaxpr with another's names for itself, its arguments and its results."""
    return _Closed(jaxpr.jaxpr.replace(debug_info=other.jaxpr.debug_info), jaxpr.consts)


def constant_part(jaxpr: Jaxpr, output: int) -> Jaxpr | None:
    """A jaxpr without inputs that gives one output, or None if that needs inputs or effects."""
    used = [i == output for i in range(len(jaxpr.outvars))]
    live, used_consts, used_inputs = partial_eval.dce_jaxpr_consts(jaxpr.jaxpr, used)
    if any(used_inputs) or live.effects:
        return None
    return _Closed(live, [c for c, u in zip(jaxpr.consts, used_consts, strict=True) if u])


def with_outputs(jaxpr: Jaxpr, atoms: Sequence[Atom]) -> Jaxpr:
    """The jaxpr that gives these of its own variables."""
    return _Closed(jaxpr.jaxpr.replace(outvars=list(atoms)), jaxpr.consts)


def positional_effects(jaxpr: Jaxpr) -> Any:
    """A jaxpr's effects, as an equation that calls it has them."""
    return core.positional_effects(jaxpr)


def hoisted(jaxpr: Jaxpr) -> list[tuple[Array, Aval]]:
    """The constants, at any depth, that `jax.jit` passes in. Older JAX embeds them all."""
    return core.jaxpr_const_args(jaxpr)


def is_ref(aval: Aval) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def without_refs(jaxpr: Jaxpr) -> Jaxpr:
    """The pure form: each `Ref` input becomes an array, and its final value one more output."""
    if jaxpr.is_high:
        jaxpr = pe.lower_jaxpr2(jaxpr)
    internal = any(isinstance(e, core.InternalMutableArrayEffect) for e in jaxpr.effects)
    if internal or any(map(is_ref, jaxpr.in_avals)):
        return discharge.discharge_state(jaxpr)
    return jaxpr


def is_observable(effect: Effect) -> bool:
    """Whether an equation with this effect must run though nothing reads its results."""
    return not (pe.dceable_effects.contains(effect) or isinstance(effect, core.NamedAxisEffect))


def is_ordered(effect: Effect) -> bool:
    return effects.ordered_effects.contains(effect)


def names_an_axis(eqn: Eqn) -> bool:
    return any(isinstance(effect, core.NamedAxisEffect) for effect in eqn.effects)


def behind_one_equation(body: Any, primitive: Any, params: Params) -> Any:
    """An open jaxpr like `body` whose one equation takes its constants and then its inputs.

    Nothing is traced.
    """
    first, outputs = body.eqns[0], [jax.extend.core.Var(v.aval) for v in body.outvars]
    info = first.source_info.replace(name_stack=source_info_util.NameStack())
    inputs, effects = [*body.constvars, *body.invars], positional_effects(_without_consts(body))
    eqn = jax.extend.core.new_jaxpr_eqn(
        inputs, outputs, primitive, params, effects, info, first.ctx
    )
    return body.replace(eqns=[eqn], outvars=outputs)


def _without_consts(jaxpr: Any) -> Jaxpr:
    return close(pe.convert_constvars_jaxpr(jaxpr) if jaxpr.constvars else jaxpr)


def evaluate_open(jaxpr: Any, args: Sequence[Any]) -> list[Array]:
    """Evaluate an open jaxpr. `args` begin with its constants."""
    count = len(jaxpr.constvars)
    return jax.core.eval_jaxpr(jaxpr, args[:count], *args[count:])
