"""Making, reading and evaluating jaxprs. A `Jaxpr` here is always a closed one.

jaxpr = trace(lambda x: [jnp.linalg.inv(x)], [aval])    # One `jit` equation.
body, args = call_body(jaxpr.eqns[0], [x])              # What that runs, and on what.
evaluate(body, *args)
"""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeGuard, TypeVar

import jax
import jax.extend.core
from jax.extend import linear_util, source_info_util
from jax.interpreters import ad, partial_eval
from jax.interpreters.mlir import lower_fun

from devplace._compat import private
from devplace._compat.private import core, discharge, effects, mlir, pe
from devplace._compat.types import Array, Atom, Aval, Effect, Eqn, Jaxpr, Params, Tree

T = TypeVar("T")
_Closed: Any = jax.extend.core.ClosedJaxpr

Literal = jax.extend.core.Literal
Var: Any = jax.extend.core.Var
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


def trace_trees(fun: Callable[..., Any], tree: Tree, avals: Sequence[Aval]) -> tuple[Jaxpr, Tree]:
    """The same for a function of pytrees, given their leaves' types, and its result's tree."""
    out_trees = []

    def flat(*leaves: Any) -> list[Any]:
        results, out_tree = jax.tree.flatten(fun(*tree.unflatten(leaves)))
        out_trees.append(out_tree)
        return results

    return trace(flat, avals), out_trees[0]


def trace_operation(primitive: Any, avals: Sequence[Aval], params: Params) -> Jaxpr:
    """The jaxpr of one `bind`."""

    def bind(*args: Any) -> Sequence[Any]:
        result = primitive.bind(*args, **params)
        return result if primitive.multiple_results else [result]

    return trace(bind, avals)


def variables(atoms: Iterable[Atom]) -> list[Atom]:
    return [v for v in atoms if not isinstance(v, Literal)]


def types_in(eqn: Eqn) -> list[Aval]:
    """The types of an equation's operands, and then of its results."""
    return [v.aval for v in (*eqn.invars, *eqn.outvars)]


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
    line = info.traceback if _has_line(eqn) else None
    return source_info_util.user_context(line, name_stack=names)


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


def replaced(jaxpr: Any, **changes: object) -> Any:
    """A jaxpr with other `eqns`, `outvars` and so on. It does not keep the given object alive."""
    if hasattr(jaxpr, "consts"):
        return _Closed(jaxpr.jaxpr.replace(**changes), jaxpr.consts)
    return jaxpr.replace(**changes)


def in_params(params: Params) -> Iterator[Any]:
    """The jaxprs, open or closed, among an equation's parameters."""
    for value in params.values():
        yield from filter(is_jaxpr, value if isinstance(value, tuple) else (value,))


def call_body(eqn: Eqn, args: Sequence[T] = ()) -> tuple[Jaxpr, Sequence[T]] | None:
    """What a call-like equation runs, or None if it is not a call.

    If `args` stand for the equation's operands, this gives those of them that the body takes.
    """
    name, params = eqn.primitive.name, eqn.params
    body: Any = params.get(_CALL_BODIES.get(name, "call_jaxpr"))
    if is_jaxpr(body) and len(body.invars) == len(eqn.invars):
        return close(body), args
    if name == "custom_linear_solve":
        lengths = params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        operands = [*args[start : start + lengths.solve], *args[sum(lengths) :]]
        return params["jaxprs"].solve, operands
    expansion = _library_expansion(eqn)
    return None if expansion is None else (expansion, args)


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


def without_dead_code(
    jaxpr: Jaxpr, used: Sequence[bool] | None = None, keep_inputs: bool = True
) -> Jaxpr:
    """Drop the equations that nothing needs, and with `used` the outputs that it does not mark."""
    used = [True] * len(jaxpr.outvars) if used is None else [*used]
    keep = [False] * len(jaxpr.consts) + [keep_inputs] * len(jaxpr.invars)
    live, used_consts, _ = partial_eval.dce_jaxpr_consts(jaxpr.jaxpr, used, keep)
    return _Closed(live, [*itertools.compress(jaxpr.consts, used_consts)])


def used_inputs(jaxpr: Jaxpr) -> list[bool]:
    """For each input, whether a result or an effect depends on it."""
    return partial_eval.dce_jaxpr_consts(jaxpr.jaxpr, [True] * len(jaxpr.outvars))[2]


def named_like(jaxpr: Jaxpr, other: Jaxpr) -> Jaxpr:
    """A jaxpr with another's names for itself, its arguments and its results."""
    return replaced(jaxpr, debug_info=other.jaxpr.debug_info)


def argument_names(jaxpr: Jaxpr) -> tuple[str, ...]:
    """The place of each input among the traced function's arguments, where JAX has kept that."""
    names = jaxpr.jaxpr.debug_info.arg_names or [""] * len(jaxpr.in_avals)
    return tuple(name or f"args[{i}]" for i, name in enumerate(names))


def with_argument_names(jaxpr: Jaxpr, names: Sequence[str]) -> Jaxpr:
    """The names are for the last inputs, since what a function closes over comes first."""
    names = ("closed over",) * (len(jaxpr.in_avals) - len(names)) + tuple(names)
    return replaced(jaxpr, debug_info=jaxpr.jaxpr.debug_info._replace(arg_names=names))


def constant_part(jaxpr: Jaxpr, output: int) -> Jaxpr | None:
    """A jaxpr without inputs that gives one output, or None if that needs inputs or effects."""
    part = without_dead_code(jaxpr, [i == output for i in range(len(jaxpr.outvars))], False)
    return None if part.invars or part.effects else part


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


def calling(
    primitive: Any,
    params: Params,
    body: Jaxpr,
    inputs: Sequence[Atom],
    outputs: Sequence[Atom],
    like: Eqn,
) -> Any:
    """An equation that runs `body`. It has another's line, but is in none of its named scopes."""
    info: Any = like.source_info.replace(name_stack=source_info_util.NameStack())
    new: Any = jax.extend.core.new_jaxpr_eqn
    return new([*inputs], [*outputs], primitive, params, positional_effects(body), info, like.ctx)


def behind_one_equation(body: Any, primitive: Any, params: Params) -> Any:
    """An open jaxpr like `body` whose one equation takes its constants and then its inputs.

    Nothing is traced.
    """
    inputs, outputs = [*body.constvars, *body.invars], [Var(v.aval) for v in body.outvars]
    closed = close(pe.convert_constvars_jaxpr(body) if body.constvars else body)
    eqn = calling(primitive, params, closed, inputs, outputs, body.eqns[0])
    return body.replace(eqns=[eqn], outvars=outputs)


def evaluate_open(jaxpr: Any, args: Sequence[Any]) -> list[Array]:
    """Evaluate an open jaxpr. `args` begin with its constants."""
    count = len(jaxpr.constvars)
    return jax.core.eval_jaxpr(jaxpr, args[:count], *args[count:])
